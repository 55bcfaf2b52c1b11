"""Keeps a node's run up to date with the course that the decided records carry."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from node.chain.registration import newest_subnet
from node.concurrency import for_each
from node.following.decisions import Decision, newest_decision
from node.following.sources import Sources
from node.observe.events import Amended, Emit
from node.ports import Chain
from node.protocol.adoption import as_amended_in
from node.protocol.amendments import NOTICE_ROUNDS
from node.protocol.commitment import Pointer
from node.protocol.errors import Malformed, Unavailable
from node.protocol.outlook import changes_of
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.sizing import Course
from node.protocol.subnet import Subnet
from node.protocol.vouching import named_by, vouched_run
from node.protocol.wire import Signed, Verify

SEARCHES = 4
_UNHEARD = (
    "the run's schedule may have changed since round {}, and too few of the records that the "
    "validators name could be fetched to tell"
)


@dataclass(eq=False, kw_only=True)
class Amending:
    """The only writer of the node's `Run`. The follower shows it every decided record."""

    run: Run
    chain: Chain
    new_sources: Callable[[], Sources]
    verify: Verify
    emit: Emit

    def __post_init__(self) -> None:
        self._newest = Pointer(0, self.run.id)
        self._read_through = 0
        """Every amendment and sizing from this round or earlier is known."""

    def learn(self, record: Signed[Record], announce: bool = True) -> None:
        """Take over the course of a decided record, unless a newer one has been read."""
        if record.body.round > self._newest.round:
            known, amended = self.run.amendments, as_amended_in(self.run, record.body, self.verify)
            if not amended.course.begins_with(self.run.course):
                raise Malformed(f"the record of round {record.body.round} drops an amendment")
            self.run.take_over(amended)
            self._newest = Pointer(record.body.round, record.digest)
            self._read_through = max(self._read_through, record.body.round)
            if announce and known != amended.amendments:
                for change in changes_of(amended)[len(known) :]:
                    self.emit(Amended(change.number, change.holds_from, "; ".join(change.lines)))

    async def newest_decision(self, block: int, decided: Pointer, known_through: int) -> Decision:
        """What the tallies up to this block show, each counted by the rules of its round.

        `decided` is the newest record of the rounds up to `known_through`. On return, the run has
        the right rules for the round that is open at `block`.
        """
        if decided == self._newest:
            self._read_through = max(self._read_through, known_through)
        decision = await self._decision_at(block, known_through)
        # The tally of a record that was learned on the way is not read again.
        is_news = not decision.record and self._newest.round > decided.round
        return replace(decision, record=self._newest) if is_news else decision

    async def _decision_at(self, block: int, known_through: int) -> Decision:
        while (now := self.run.round_at(block).number) > self._read_through + NOTICE_ROUNDS:
            if decision := await self._search(block):
                return decision
            if not await self._count_on():
                raise Unavailable(_UNHEARD.format(self._read_through))
        return await newest_decision(self.chain, self.run, now - 1, known_through)

    async def _count_on(self) -> bool:
        """Read the next tallies, whose rules are still known. Returns whether that told anything.

        The validators may name no course by a majority, as when this one holds half of the stake.
        """
        after, last = self._read_through, self._read_through + NOTICE_ROUNDS
        decision = await newest_decision(self.chain, self.run, last, after)
        if (found := decision.record) and after < found.round <= last:
            self.learn(await self.new_sources().record(found))
        elif len(decision.voids) == last - after:
            self._read_through = last
        return self._read_through > after

    async def _search(self, block: int) -> Decision | None:
        """Finds a record that the tally decides under the very course that it carries."""
        subnet, sources = await newest_subnet(self.chain), self.new_sources()
        run = vouched_run(self.run, subnet, await self._read_named(subnet, sources))
        for _ in range(SEARCHES):
            if not run:
                break
            last = run.round_at(block).number - 1
            decision = await newest_decision(self.chain, run, last, self._read_through)
            record, carried = None, self.run
            if (found := decision.record) and found.round > self._newest.round:
                record = await sources.record(found)
                carried = as_amended_in(self.run, record.body, self.verify)
            if carried.course == run.course:
                if record:
                    self.learn(record)
                return decision
            run = carried if decision.certain else None
        return None

    async def _read_named(self, subnet: Subnet, sources: Sources) -> dict[Pointer, Course]:
        named = sorted({pointer for neuron in subnet.neurons for pointer in named_by(neuron)})
        # A record that is no newer than ours has nothing to add.
        carried = {pointer: Course() for pointer in named if pointer.round <= self._newest.round}

        async def read(pointer: Pointer) -> None:
            with suppress(Unavailable, Malformed):
                record = await sources.find_record(pointer)
                carried[pointer] = as_amended_in(self.run, record.body, self.verify).course

        await for_each([pointer for pointer in named if pointer not in carried], read)
        return {pointer: carried[pointer] for pointer in named if pointer in carried}
