"""A limit on the requests from one address, as the public endpoints have."""

from aiolimiter import AsyncLimiter
from cachetools import LRUCache


class RateLimit:
    """Allows `per_second` requests a second, and saves up no more than a second's worth."""

    def __init__(self, per_second: float) -> None:
        self._gap, self._burst = 1 / per_second, max(1.0, per_second)
        self._limiters: LRUCache[object, AsyncLimiter] = LRUCache(maxsize=4096)

    async def delay(self, address: object) -> float:
        """The seconds that this address must wait. If none, the request is counted."""
        fresh = AsyncLimiter(self._burst, self._burst * self._gap)
        if not (limiter := self._limiters.setdefault(address, fresh)).has_capacity():
            return self._gap
        await limiter.acquire()
        return 0
