"""How a node that has missed decisions gets back to the newest state."""

from dataclasses import dataclass
from typing import Protocol

from node.exchange.state import State
from node.following.follower import Follower
from node.following.sources import Sources
from node.observe.events import Emit, Restored, Synced, Trouble
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.wire import Signed

REPLAY_ROUNDS = 8
"""Further behind than this, a checkpoint is less to download than the aggregates."""


class Applier(Protocol):
    """The last two steps of a miner's or a validator's round, which catching up repeats."""

    async def next_state(self, record: Signed[Record], sources: Sources) -> State:
        """The state that this record makes of the follower's."""

    async def adopt(self, record: Signed[Record], state: State) -> None: ...


@dataclass(frozen=True)
class CatchUp:
    """One attempt. It replays the missed records, starting from a checkpoint if they are many.

    If that fails, it copies the newest state from peers.
    """

    follower: Follower
    role: Applier
    sources: Sources
    emit: Emit

    async def run(self) -> None:
        if self.follower.in_sync:
            return
        newest = await self.sources.record(self.follower.decided)
        if newest.body.parent != self.follower.head.digest:
            self.emit(Synced(False))  # Being only one record behind is a normal part of a round.
        try:
            for record in await self._missed_records(newest):
                await self.role.adopt(record, await self.role.next_state(record, self.sources))
        except (Unavailable, Malformed) as error:
            self.emit(Trouble("replaying aggregates", f"{error}; asking peers for the state"))
            await self._restore(newest, await self.sources.live_state(newest.body), "peers")

    async def _missed_records(self, newest: Signed[Record]) -> list[Signed[Record]]:
        """Oldest first. From far behind, it restores a checkpoint, and gives those after that."""
        head, sources = self.follower.head, self.sources
        far = newest.body.round - head.round > REPLAY_ROUNDS
        checkpoints = await sources.checkpoint_rounds() if far else set()
        missed = [newest]
        while (record := missed[-1]).body.parent != head.digest:
            if record.body.round in checkpoints and (
                state := await sources.checkpoint(Head(head.run, record))
            ):
                await self._restore(missed.pop(), state, "the Hub")
                break
            if record.body.parent_round <= head.round:
                raise Malformed("the decided records do not follow on from this node's")
            missed.append(await sources.record(record.body.parent_pointer))
        return missed[::-1]

    async def _restore(self, record: Signed[Record], state: State, source: str) -> None:
        await self.role.adopt(record, state)
        await self.follower.save()
        self.emit(Restored(record.body.round, source))
