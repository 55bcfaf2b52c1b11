"""An event loop that a crowd of peers cannot hold up.

In each pass, asyncio's own loop serves every socket that is ready and every job that a thread has
finished. With 256 busy callers, timers then wait for more than a tenth of a second. This loop takes
a few of each in a pass, and the others keep their place in a queue.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from selectors import EVENT_READ, DefaultSelector, SelectorKey
from typing import Any, TypeVar

SOCKETS_AT_ONCE = 8
JOBS_AT_ONCE = 16

T = TypeVar("T")
Ready = tuple[SelectorKey, int]


class _QueueingSelector(DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self._queue: deque[Ready] = deque()
        self.never_queued: list[Ready] = []

    def select(self, timeout: float | None = None) -> list[Ready]:
        if self._queue:
            ahead = self.never_queued
        else:
            ahead = []
            self._queue.extend(super().select(timeout))
        batch = [self._queue.popleft() for _ in range(min(SOCKETS_AT_ONCE, len(self._queue)))]
        # A socket may have closed while it waited, and another may have its number by now.
        watched = self.get_map()
        return ahead + [(key, events) for key, events in batch if watched.get(key.fd) is key]


class PacedLoop(asyncio.SelectorEventLoop):
    """The loop of the daemons, and of the commands."""

    def __init__(self) -> None:
        super().__init__(selector := _QueueingSelector())
        # A new loop has one socket, by which threads and signals wake it. If that one had to
        # queue, the threads could fill it, and a SIGTERM would be lost.
        selector.never_queued = [(key, EVENT_READ) for key in selector.get_map().values()]
        self._jobs = asyncio.Semaphore(JOBS_AT_ONCE)

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        """Jobs for the shared pool wait here. In its own queue, hundreds would end together."""
        start = partial(super().run_in_executor, executor, func, *args)

        async def in_turn() -> T:
            async with self._jobs:
                return await start()

        return start() if executor else self.create_task(in_turn())
