"""Running things side by side. Unlike a TaskGroup, these raise a failure as it is."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar, TypeVarTuple

from node.protocol.errors import Unavailable

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
PARALLEL = 8


class OwnThread:
    """Runs blocking work in order, on one thread.

    Work that was cancelled goes on in that thread, so whatever comes next queues behind it.
    """

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)

    async def __call__(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


async def for_each(
    items: Iterable[T], work: Callable[[T], Awaitable[object]], parallel: int = PARALLEL
) -> None:
    """Work through items a few at a time. The first failure ends it, and is raised as it is."""
    queue = iter(items)

    async def drain(first: T) -> None:
        for item in chain([first], queue):
            await work(item)

    await run_all(*map(drain, list(islice(queue, parallel))))


async def run_all(*work: Awaitable[object]) -> None:
    """Wait for all. The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(part) for part in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def run_with_chore(chore: Awaitable[object], work: Coroutine[Any, Any, T]) -> T:
    """As `run_all`, with the result of `work`."""
    task = asyncio.ensure_future(work)
    await run_all(chore, task)
    return task.result()


async def run_beside(chore: Awaitable[object], work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`. The chore is cancelled if it outlasts that."""

    async def chore_and_no_end() -> T:
        await chore
        return await asyncio.Future()

    return await race(chore_and_no_end(), work)


async def race(helper: Coroutine[Any, Any, T], work: Coroutine[Any, Any, T]) -> T:
    """The result of whichever ends first, and of `work` if both do. The other is cancelled."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(helper)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_all(tasks)


async def before_block(
    block: int, reached: Callable[[int], Awaitable[None]], work: Coroutine[Any, Any, T]
) -> T:
    """`Chain.before`, for an adapter that has a way to wait for a block."""

    async def expire() -> T:
        await reached(block)
        raise Unavailable(f"not done by block {block}")

    return await race(expire(), work)


async def cancel_all(tasks: list[asyncio.Task[T]]) -> None:
    """Cancel these tasks, and wait until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
