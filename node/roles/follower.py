"""Keeps a node on the newest decided record and its state."""

import asyncio
from collections.abc import Callable

from node.observe.events import Applied, Judged, Recorded, Restored, Synced, Trouble, Void
from node.protocol.commitment import Pointer
from node.protocol.errors import ConfigError, Malformed, Outdated, Pruned, Unavailable
from node.protocol.explanation import explain
from node.protocol.record import Head, Outcome, Record
from node.protocol.run import Run
from node.protocol.tally import named_by_majority, tally
from node.protocol.units import MICRO
from node.protocol.wire import Signed
from node.reduce.outer import OuterStep
from node.reduce.state import State
from node.roles.allreduce import AllReduce
from node.roles.context import Node
from node.roles.peers import Peers
from node.roles.ports import Chain
from node.roles.sources import Sources
from node.roles.tasks import beside

REPLAY_ROUNDS = 8
"""Further behind than this, a checkpoint is less to download than the aggregates."""


async def newest_decided(
    chain: Chain, run: Run, last: int, after: int
) -> tuple[Pointer | None, bool]:
    """Look at the tallies from round `last` back to the one after `after`. False if unsure."""
    for number in range(last, after, -1):
        try:
            found = tally(run, await chain.subnet(run.round(number).tally), number)
        except Pruned:
            found = named_by_majority(run, await chain.subnet(await chain.head()))
            return found, found is not None
        if found:
            return found, True
    return None, True


class Follower:
    def __init__(
        self, node: Node, peers: Peers, genesis: State, allreduce: AllReduce | None
    ) -> None:
        """Without `allreduce`, as for a validator, aggregates come straight from validators."""
        self._node, self._peers, self._allreduce = node, peers, allreduce
        self.head, self.state = Head(node.run), genesis
        self._expected: State | None = None
        self._unsaved: Record | None = None
        self._saving = asyncio.Lock()
        self.listeners: list[Callable[[Head, State], None]] = []
        if node.folder.state.exists():
            try:
                self.head, self.state = node.folder.load_state(
                    node.run, genesis.layout, node.verify
                )
            except Outdated as error:
                raise ConfigError(str(error)) from None
            except Malformed as error:
                node.emit(Trouble("loading the saved state", f"{error}; it will be fetched again"))
        self.decided = self.head.pointer
        self._tallied = self._looked = self.head.round
        if self.head.record:
            node.database.add_decided(self.head.record)

    @property
    def in_sync(self) -> bool:
        return self.head.digest == self.decided.digest

    def expect(self, state: State) -> None:
        """A state that judging has produced, which then need not be computed again."""
        self._expected = state

    async def read_tallies(self, block: int) -> None:
        """Learn the newest decided record from the chain alone."""
        node = self._node
        if self.decided.round < node.spec.rounds:
            last = node.spec.schedule.round_at(block).number - 1
            found, sure = await newest_decided(node.chain, node.run, last, self._tallied)
            self.decided = max(self.decided, found or self.decided)
            if last > max(self._looked, self.decided.round):
                node.emit(Void(last))
            self._looked = last
            if sure:
                self._tallied = max(self._tallied, last)

    async def catch_up(self) -> None:
        if self.in_sync:
            return
        sources = Sources(self._node, self._peers)
        subnet = await self._peers.refresh()
        miners = [n.hotkey for n in subnet.neurons if n.commitment and not n.commitment.validator]
        newest = await sources.record(self.decided, miners[:REPLAY_ROUNDS])
        if newest.body.parent != self.head.digest:  # Being one record behind is part of a round.
            self._node.emit(Synced(False))
        try:
            for record in await self._path(sources, newest):
                await self._apply(sources, record)
        except (Unavailable, Malformed) as error:
            self._node.emit(Trouble("replaying aggregates", f"{error}; asking peers for the state"))
            await self._restore(newest, await sources.live_state(newest.body), "peers")

    async def _path(self, sources: Sources, newest: Signed[Record]) -> list[Signed[Record]]:
        """The records to apply, oldest first. From far behind, it jumps to a checkpoint."""
        far = newest.body.round - self.head.round > REPLAY_ROUNDS
        checkpoints = await sources.checkpoint_rounds() if far else set()
        path = [newest]
        while path[-1].body.parent != self.head.digest:
            record = path[-1]
            if record.body.round in checkpoints and (
                state := await sources.checkpoint(Head(self._node.run, record))
            ):
                await self._restore(path.pop(), state, "the Hub")
                break
            if record.body.parent_round <= self.head.round:
                raise Malformed("the decided records do not follow on from this node's")
            path.append(await sources.record(record.body.parent_pointer, []))
        return path[::-1]

    async def _apply(self, sources: Sources, record: Signed[Record]) -> None:
        node, body = self._node, record.body
        state, self._expected = self._expected, None
        if state and state.digest != body.state:
            state = None
        if body.outcome is not Outcome.APPLIED:
            state = state or node.exchange.apply(self.state, body, node.database.piece)
        elif state:
            await sources.aggregate(body)
        else:
            step = await asyncio.to_thread(node.exchange.begin_step, self.state)
            await self._reduce(record, step)
            await sources.aggregate(body)
            state = await asyncio.to_thread(step.finish, body.aggregate, node.database.piece)
        await self._adopt(record, state)

    async def _reduce(self, record: Signed[Record], step: OuterStep) -> None:
        """Take part in the all-reduce if there is time, and step along as its pieces arrive."""
        node, allreduce, names = self._node, self._allreduce, record.body.aggregate
        after = node.spec.schedule.round(record.body.round + 1)
        if not allreduce or await node.chain.head() >= (
            deadline := (after.opens + after.commit) // 2
        ):
            return

        async def step_along() -> None:
            while step.done < len(names):
                await allreduce.holds(names[step.done])
                await asyncio.to_thread(step.advance, names, node.database.find_piece)
            await asyncio.Future()  # Peers may still need this node's part of the all-reduce.

        with node.tolerating("all-reduce"):
            await beside(step_along(), allreduce.run(record, deadline))

    async def _restore(self, record: Signed[Record], state: State, source: str) -> None:
        await self._adopt(record, state)
        await self.save()
        self._node.emit(Restored(record.body.round, source))

    async def _adopt(self, record: Signed[Record], state: State) -> None:
        head = Head(self._node.run, record)
        if await asyncio.to_thread(lambda: state.digest) != head.state:
            raise Malformed(f"this node's state differs from the record of round {head.round}")
        await self.save()
        self._node.database.add_decided(record)
        self.head, self.state, self._unsaved = head, state, record.body

    async def save(self) -> None:
        """Put the state on disk, and only then report it. The next round need not wait for this.

        After a crash before it, the aggregate in the database is applied to the older state again.
        """
        async with self._saving:
            if record := self._unsaved:
                await asyncio.to_thread(self._node.folder.save_state, self.head, self.state)
                self._unsaved = None
                self._report(record)

    def _report(self, body: Record) -> None:
        node, head, state = self._node, self.head, self.state
        node.emit(Recorded(body))
        traffic = node.transport.sent, node.transport.received
        node.emit(
            Applied(
                head.round, head.digest, body.outcome, body.loss / MICRO, state.digest, *traffic
            )
        )
        if entry := body.entry(node.hotkey):
            mine = explain(body, entry)
            words = " ".join(mine.lines())
            node.emit(Judged(mine.round, mine.status, mine.reason, mine.credit, mine.weight, words))
        for listener in self.listeners:
            listener(head, state)
