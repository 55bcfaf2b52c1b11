"""When a node tries something again: after a growing pause, or a few times before a deadline."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar, cast

import tenacity
from tenacity import AsyncRetrying, RetryCallState

from node.concurrency import run_all
from node.failures.reporting import tolerating, trouble_of
from node.observe.events import Emit
from node.ports import Chain
from node.protocol.errors import NeedsOperator, Unavailable

T = TypeVar("T")
Attempt = Callable[[], Coroutine[Any, Any, object]]
ATTEMPTS_BEFORE_DEADLINE = 4
PAUSES = 0.5, 30


def failure_of(state: RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def growing_pause(first: float, longest: float) -> Callable[[RetryCallState], float]:
    """A wait for tenacity: seconds that double, and are never fewer than the server asked for."""
    doubling = tenacity.wait_exponential(multiplier=first, max=longest)

    def seconds(state: RetryCallState) -> float:
        error = failure_of(state)
        return max(doubling(state), error.retry_after if isinstance(error, Unavailable) else 0)

    return seconds


async def retried(
    emit: Emit,
    task: str,
    attempt: Callable[[], Awaitable[T]],
    failures: tuple[type[Exception], ...],
    **policy: Any,
) -> T | None:
    """Try under a policy of tenacity's, and report each failure. None if the policy gives up."""

    async def once() -> T:
        return await attempt()

    def report(state: RetryCallState) -> None:
        emit(trouble_of(task, failure_of(state)))

    retrying = AsyncRetrying(
        after=report,
        retry_error_callback=lambda _: None,
        **{"sleep": asyncio.sleep, "retry": tenacity.retry_if_exception_type(failures), **policy},
    )
    result: T | None = await retrying(once)
    return result


async def patiently(
    emit: Emit,
    task: str,
    attempt: Callable[[], Awaitable[T]],
    failures: tuple[type[Exception], ...] = (Unavailable,),
    pauses: tuple[float, float] = PAUSES,
) -> T:
    """Try until it works. The pause doubles from the first of `pauses`, up to the second."""
    return cast(T, await retried(emit, task, attempt, failures, wait=growing_pause(*pauses)))


async def at_start(emit: Emit, task: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """`patiently` for a node that is starting: what needs the operator is raised at once."""
    passing = tenacity.retry_if_exception(
        lambda error: isinstance(error, Unavailable) and not isinstance(error, NeedsOperator)
    )
    return cast(
        T, await retried(emit, task, attempt, (), wait=growing_pause(*PAUSES), retry=passing)
    )


async def before_deadline(
    chain: Chain, emit: Emit, deadline: int, tasks: Mapping[str, Attempt]
) -> bool:
    """Try named tasks side by side, a few times over the blocks left. True if all of them worked.

    The attempts start within the first half of those blocks, so that the last has time to finish.
    """
    left = dict(tasks)

    async def attempt(task: str) -> None:
        with tolerating(emit, task):
            await chain.before(deadline, left[task]())
            del left[task]

    async def worth_another_try() -> bool:
        if await chain.head() >= deadline:
            return False
        await run_all(*map(attempt, list(left)))
        return bool(left)

    async def skip_blocks(attempts_left: float) -> None:
        head = await chain.head()
        blocks = max(1, int((deadline - head) // (2 * attempts_left)))
        await chain.wait(min(deadline, head + blocks))

    await AsyncRetrying(
        retry=tenacity.retry_if_result(bool),
        stop=tenacity.stop_after_attempt(ATTEMPTS_BEFORE_DEADLINE),
        wait=lambda state: ATTEMPTS_BEFORE_DEADLINE + 1 - state.attempt_number,
        sleep=skip_blocks,
        retry_error_callback=lambda _: None,
    )(worth_another_try)
    return not left
