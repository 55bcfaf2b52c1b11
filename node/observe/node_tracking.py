"""A node's rounds, and its own figures in each, on their way to the trackers."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from cachetools import FIFOCache

from node.concurrency import cancel_all
from node.observe import events
from node.observe.board import Board
from node.observe.events import Emit, Event
from node.observe.trackers import CLOSING_SECONDS, Scalars, Tracker, scalars_of
from node.protocol.errors import Unavailable
from node.protocol.rewards import weights

WAITING_ROUNDS = 1000


class NodeTracking:
    """An event sink. It leaves out the rounds before this start, which an earlier one logged."""

    def __init__(self, trackers: Sequence[Tracker], board: Board, emit: Emit) -> None:
        self._board, self._emit = board, emit
        self._news = {tracker: asyncio.Event() for tracker in trackers}
        self._rounds: FIFOCache[int, Scalars] = FIFOCache(WAITING_ROUNDS)

    def __call__(self, event: Event) -> None:
        if isinstance(event, events.Applied) and not event.closing:
            for number, scalars in scalars_of(self._board.chronicle, event.round - 1).items():
                self._rounds[number] = scalars | self._own_figures()
            for news in self._news.values():
                news.set()

    def _own_figures(self) -> Scalars:
        board, record = self._board, self._board.record
        figures = {
            "node/training_loss": board.last(events.Trained, "loss"),
            "node/tokens_per_second": board.last(events.Trained, "tokens_per_second"),
        }
        if record and (entry := record.entry(board.hotkey)):
            figures["node/credit"] = entry.verdict.credit
            figures["node/weight"] = weights(record).get(entry.finding.uid, 0.0)
        return {tag: value for tag, value in figures.items() if value is not None}

    async def _log(self, tracker: Tracker) -> None:
        if head := self._board.chronicle.head:
            try:
                await tracker.log(head.run, dict(sorted(self._rounds.items())))
            except Unavailable as error:
                self._emit(events.Trouble(f"logging to {tracker.title}", str(error)))

    async def _keep_logging(self, tracker: Tracker) -> None:
        while await self._news[tracker].wait():
            self._news[tracker].clear()
            await self._log(tracker)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.ensure_future(self._keep_logging(tracker)) for tracker in self._news]
        try:
            yield
        finally:
            await cancel_all(tasks)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*map(self._log, self._news)), CLOSING_SECONDS)
