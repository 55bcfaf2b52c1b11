"""Ends a process that has stalled, so that its supervisor can start it again."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable

from node.observe.events import Dialled, Emit, Event, Stopped, Trouble

UNHEALTHY_ROUNDS = 3
SILENT_ROUNDS = 10
_CHECKS = 10


class Watchdog:
    """Passes events on, and takes them as signs of life: a working node emits some every round."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._silent_rounds = self._missed_ticks = 0

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Trouble | Dialled):  # These also come from beside the main loop.
            self._silent_rounds = 0
        self._emit(event)

    def healthy(self) -> bool:
        """False after several silent rounds.

        None pass during an outage of the chain, which a restart would not mend.
        """
        return self._silent_rounds < UNHEALTHY_ROUNDS

    async def watch_rounds(self, next_round: Callable[[], Awaitable[None]]) -> None:
        """Exit if the main loop waits on something that never ends, such as a hung device."""
        while self._silent_rounds < SILENT_ROUNDS:
            await next_round()
            self._silent_rounds += 1
        self._exit(f"no progress for {SILENT_ROUNDS} rounds")

    async def watch_loop(self, seconds: float) -> None:
        """Exit if the event loop is blocked.

        Missed checks are counted instead of time, so that being suspended is not a stall.
        """
        done = threading.Event()

        def check() -> None:
            while not done.wait(seconds / _CHECKS):
                self._missed_ticks += 1
                if self._missed_ticks > _CHECKS:
                    self._exit(f"the event loop was blocked for {seconds:g} s")

        threading.Thread(target=check, daemon=True).start()
        try:
            while True:
                self._missed_ticks = 0
                await asyncio.sleep(seconds / _CHECKS)
        finally:
            done.set()

    def _exit(self, cause: str) -> None:
        # Nothing is cleaned up, since that might hang on the very thing that is stuck.
        self._emit(Stopped(f"stalled: {cause}"))
        os._exit(1)
