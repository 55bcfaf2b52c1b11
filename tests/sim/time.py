"""An event loop on virtual time."""

import asyncio
import selectors
from collections.abc import Callable
from typing import Any

WORK_SECONDS = 0.02


class _Skipping(selectors.SelectSelector):
    """A selector that advances the virtual clock where a real one would sleep."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("deadlock: every task waits, and no timer is set")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of sleeping, and does threads' work itself, in order."""

    def __init__(self) -> None:
        self._clock = _Skipping()
        super().__init__(self._clock)
        self.spent = 0.0
        """The seconds that the work in hand takes beyond the usual. That work adds to it."""

    def time(self) -> float:
        return self._clock.now

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        """Time passes on both sides, so that a crash can fall before the work or after it."""
        done: asyncio.Future[Any] = self.create_future()

        def finish(setter: Callable[[Any], None], outcome: object) -> None:
            if not done.cancelled():
                setter(outcome)

        def work() -> None:
            if done.cancelled():
                return
            self.spent = 0
            try:
                result = func(*args)
            except Exception as error:  # noqa: BLE001 - it is raised in whoever awaits the work
                self.call_later(WORK_SECONDS + self.spent, finish, done.set_exception, error)
            else:
                self.call_later(WORK_SECONDS + self.spent, finish, done.set_result, result)

        self.call_later(WORK_SECONDS, work)
        return done
