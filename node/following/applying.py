"""Computing the state that a decided record leads to."""

import asyncio

from node.exchange.exchange import exchange_stepping
from node.exchange.outer import OuterStep
from node.exchange.state import State
from node.following.aggregate import Aggregate
from node.protocol.record import Outcome, Record
from node.protocol.run import Run
from node.protocol.wire import Signed
from node.store.database import Database


class NextState:
    """Takes the outer step from the old state into a new one, and leaves the old one as it is."""

    def __init__(self, run: Run, database: Database, old: State, record: Signed[Record]) -> None:
        self._exchange = exchange_stepping(run, record.body.round, record.body.entries)
        self._old = old
        self.aggregate = Aggregate(record, database)
        self.needs_aggregate = record.body.outcome is Outcome.APPLIED
        """False if no update was accepted, or if the aggregate was rolled back."""
        self._step: OuterStep | None = None

    async def _begun(self) -> OuterStep:
        self._step = self._step or await asyncio.to_thread(self._exchange.begin_step, self._old)
        return self._step

    async def step_as_pieces_arrive(self) -> None:
        """Work through the aggregate in order, for as long as the all-reduce fills it."""
        step, aggregate = await self._begun(), self.aggregate
        while step.done < len(aggregate.digests) and await aggregate.wait_for(step.done):
            await asyncio.to_thread(step.advance, aggregate.digests, aggregate.find)

    async def finish(self) -> State:
        """The new state. If it needs the aggregate, all of that must be here by now."""
        aggregate = self.aggregate
        if not self.needs_aggregate:
            return self._exchange.apply(self._old, aggregate.record.body, aggregate.read)
        step = await self._begun()
        return await asyncio.to_thread(step.finish, aggregate.digests, aggregate.read)
