"""When a daemon that is told to stop does so: at once, unless a vote is nearly cast."""

import asyncio
import signal
from contextlib import suppress

from node.concurrency import race
from node.observe.events import Abstained, Emit, Entered, Event, Finishing, Phase, Trouble, Voted


class Stopping:
    """An event sink that knows whether a validator is between judging and its vote.

    A validator that is stopped there loses its judging, and the round may be void for want of its
    stake. Once it has voted, its record is on disk, and it serves that again after a restart.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._round = 0
        self._owes_no_vote = asyncio.Event()
        self._owes_no_vote.set()
        self._signals: asyncio.Queue[signal.Signals] = asyncio.Queue()

    def __call__(self, event: Event) -> None:
        match event:
            case Entered(phase=Phase.JUDGING | Phase.VOTING):
                self._round = event.round
                self._owes_no_vote.clear()
            case Entered() | Voted() | Abstained():
                self._owes_no_vote.set()

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.receive, number)

    def receive(self, number: signal.Signals) -> None:
        self._signals.put_nowait(number)

    async def signalled(self, emit: Emit) -> str:
        """Returns the signal's name, once the daemon should stop."""
        first = await self._signals.get()
        if first is signal.SIGTERM and self._timeout and not self._owes_no_vote.is_set():
            emit(Finishing(self._round, self._timeout))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await race(self._another_signal(), self._vote_cast())
                return first.name
            late = f"the vote of round {self._round} was not cast within stop_timeout"
            emit(Trouble("stopping", late))
        return first.name

    async def _another_signal(self) -> None:
        await self._signals.get()

    async def _vote_cast(self) -> None:
        while not self._owes_no_vote.is_set():  # It is set for an instant when judging ends.
            await self._owes_no_vote.wait()
