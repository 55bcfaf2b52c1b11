"""A limit on the requests from one address, as the public endpoints have."""

import asyncio

from cachetools import LRUCache


class RateLimit:
    """Allows `per_second` requests a second, and saves up no more than a second's worth."""

    def __init__(self, per_second: float) -> None:
        self._gap = 1 / per_second
        self._spent_until: LRUCache[object, float] = LRUCache(maxsize=4096)

    def delay(self, address: object) -> float:
        """The seconds that this address must wait. If none, the request is counted."""
        now = asyncio.get_running_loop().time()
        spent_until = max(now, self._spent_until.get(address, now))
        if (early := spent_until - max(0, 1 - self._gap) - now) > 1e-3:
            return early
        self._spent_until[address] = spent_until + self._gap
        return 0
