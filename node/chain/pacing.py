"""Keeping to an endpoint's rate limit, one request at a time.

A refused request is sent again by itself, so the call that it is part of carries on. That matters
most for a write, which has already reached the chain when its last requests are made.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TypeVar

from node.protocol.errors import LONGEST_WAIT, Unavailable

T = TypeVar("T")
USUAL_GAP = 1.0
"""Seconds between requests that the public endpoints allow. Also the wait, if none is named."""
TIMEOUTS_IN_LINE = 4
WIDEST_SPREAD = 8
"""The most gaps by which a request that is refused again and again is put off at random."""
CAREFUL_SECONDS = 600
"""For this long after a refusal, requests are spaced out before they are refused."""


class Throttled(Unavailable):
    """The endpoint has refused a request for its rate limit."""


class Pacer:
    """Sends the requests to one endpoint. It outlives the socket, as the endpoint's limit does."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._not_before = self._careful_until = self._gap = 0.0
        self._reason = ""

    async def send(self, request: Callable[[], Awaitable[T]], patient: bool = False) -> T:
        """Raises Throttled if one wait would exceed the timeout, or with `patient` an hour.

        Short waits may add up to several timeouts, as other nodes behind this address take turns.
        """
        clock, longest = asyncio.get_running_loop().time, LONGEST_WAIT if patient else self.timeout
        give_up = clock() + max(longest, TIMEOUTS_IN_LINE * self.timeout)
        for refusals in count():
            await self._turn(min(give_up, clock() + longest))
            try:
                async with asyncio.timeout(self.timeout):
                    return await request()
            except Throttled as refusal:
                asked = refusal.retry_after or USUAL_GAP
                # The wait is what is left of the endpoint's gap, which is half of it on average.
                self._gap, self._reason = min(max(self._gap, 2 * asked), USUAL_GAP), str(refusal)
                # Nodes behind one address are all told the same time, and must not all come then.
                spread = self._gap * random.uniform(0, min(2 * 2**refusals, WIDEST_SPREAD))
                self._not_before = max(self._not_before, clock() + asked + spread)
                self._careful_until = self._not_before + CAREFUL_SECONDS
        raise AssertionError("the loop has no end")

    async def _turn(self, give_up: float) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            if self._not_before > give_up:
                left = self._not_before - clock()
                raise Throttled(f"it asks us to wait for {left:.0f} s: {self._reason}", left)
            if (left := self._not_before - clock()) <= 0:
                break
            await asyncio.sleep(left)
        if clock() < self._careful_until:
            self._not_before = clock() + self._gap
