"""The agreed state that a node holds, and whether it is the newest."""

import asyncio
from dataclasses import InitVar, dataclass, replace

from node.exchange.state import State
from node.failures.reporting import tolerating
from node.following import loss_curve
from node.following.amending import Amending
from node.following.applying import NextState
from node.following.idleness import IdleRounds
from node.following.sources import Sources
from node.observe.events import Alert, Applied, Emit, Judged, Recorded, Trouble, Void
from node.ports import Chain, Transport
from node.protocol.errors import ConfigError, Malformed, Outdated
from node.protocol.explanation import explain
from node.protocol.head import Head
from node.protocol.record import Outcome, Record
from node.protocol.run import Run
from node.protocol.units import MICRO
from node.protocol.voids import VoidRound
from node.protocol.wire import Signed, Verify
from node.store.database import Database
from node.store.folder import Folder
from node.store.saved_state import SavedState

RECALLED_LOSSES = 32
"""The rounds that a restarted node looks back on, to tell whether the held-out loss is rising."""


@dataclass(eq=False, kw_only=True)
class Follower:
    """Holds `head`, the newest record that this node has applied, and `state`, its weights.

    `decided` points to the newest record that the chain's votes have decided. While that is not
    the head, the node is behind, and neither trains nor judges.
    """

    run: Run
    hotkey: str
    chain: Chain
    amending: Amending
    folder: Folder
    database: Database
    transport: Transport
    """Only its byte counts are used, for the report on each round."""
    emit: Emit
    genesis: InitVar[State]
    verify: InitVar[Verify]

    def __post_init__(self, genesis: State, verify: Verify) -> None:
        self.head, self.state = Head(self.run), genesis
        if self.folder.state.exists():
            try:
                self.head, self.state = self.folder.load_state(self.run, genesis.layout, verify)
            except Outdated as error:
                raise ConfigError(str(error)) from None
            except Malformed as error:
                self.emit(Trouble("loading the saved state", f"{error}; it will be fetched again"))
        self.saved = SavedState(self.folder, self.database)
        self.head, self.state = self.saved.replayed(self.head, self.state)
        if self.head.record:
            self.database.add_decided(self.head.record)
            self.amending.learn(self.head.record, announce=False)
        self.decided = self.head.pointer
        self._known_through = self._reported_through = self.head.round
        self._unsaved: Record | None = None
        self._saving = asyncio.Lock()
        self._foreseen: VoidRound | None = None
        self._idle = IdleRounds(self.run)
        self._curve = loss_curve.LossCurve(Head(self.run))
        for record in self.database.decided(0, RECALLED_LOSSES, newest=True):
            if record.body.round <= self.head.round:
                self._curve.add(Head(self.run, record))

    @property
    def in_sync(self) -> bool:
        return self.head.digest == self.decided.digest

    async def read_tallies(self) -> int:
        """Bring `decided` up to date from the chain. Returns the block that this holds at."""
        block = await self.chain.head(fresh=True)
        if self.head.final:
            return block
        decision = await self.amending.newest_decision(block, self.decided, self._known_through)
        last = self.run.round_at(block).number - 1
        self.decided = max(self.decided, decision.record or self.decided)
        news, self._reported_through = max(self._reported_through, self.decided.round), last
        if decision.certain:
            self._known_through = max(self._known_through, last)
        for void in decision.voids:
            if void.round > news:
                await self._report_void(void)
        return block

    def foresee(self, void: VoidRound) -> None:
        """Give a cause that the chain cannot show, in case that round turns out void."""
        self._foreseen = void

    async def _report_void(self, void: VoidRound) -> None:
        if (foreseen := self._foreseen) and foreseen.round == void.round:
            void = replace(foreseen, detail=f"{foreseen.detail}; {void.detail}")
        with tolerating(self.emit, "noting a void round"):
            await asyncio.to_thread(self.database.add_void, void)
        self.emit(Void(void.round, void.cause, void.meaning, void.remedy))

    async def next_record(self, sources: Sources) -> Signed[Record] | None:
        """The record that was just decided on top of the head.

        None if nothing new was decided, and for a node that is further behind and must catch up.
        """
        await self.read_tallies()
        if self.in_sync:
            return None
        record = await sources.record(self.decided)
        self.amending.learn(record)
        return record if record.body.parent == self.head.digest else None

    def begin_next_state(self, record: Signed[Record]) -> NextState:
        return NextState(self.run, self.database, self.state, record)

    async def adopt(self, record: Signed[Record], state: State) -> None:
        """Make this record the head, if the state is bit for bit the one that it names."""
        head = Head(self.run, record)
        if await asyncio.to_thread(lambda: state.digest) != head.state:
            raise Malformed(f"this node's state differs from the record of round {head.round}")
        self.amending.learn(record)
        await self.save()
        await asyncio.to_thread(self.database.add_decided, record)
        self.head, self.state, self._unsaved = head, state, record.body

    async def save(self) -> None:
        """Put the adopted state on disk, and only then report it.

        The next round need not wait for this. After a crash before it, the aggregate in the
        database is applied to the older state again.
        """
        async with self._saving:
            if record := self._unsaved:
                await asyncio.to_thread(self.saved.save, self.head, self.state)
                self._unsaved = None
                self._report(record)

    def _report(self, record: Record) -> None:
        closing = self.head.is_closing
        self.emit(Recorded(self.head))
        self.emit(
            Applied(
                round=record.round,
                record=self.head.digest,
                outcome=record.outcome,
                loss=record.loss / MICRO,
                state=self.state.digest,
                bytes_sent=self.transport.sent,
                bytes_received=self.transport.received,
                closing=closing,
            )
        )
        if entry := record.entry(self.hotkey):
            mine = explain(record, entry)
            verdict = mine.round, mine.status, mine.reason, mine.credit, mine.weight
            words = " ".join(mine.closing_lines() if closing else mine.lines())
            self.emit(Judged(*verdict, words, closing))
        if warning := self._idle.after(record):
            self.emit(Trouble("learning", warning))
        self._curve.add(self.head)
        if record.outcome is Outcome.APPLIED and (rise := self._curve.rise):
            self.emit(Alert(loss_curve.TASK, rise, loss_curve.REMEDY))
