"""Where a run stands: its newest decided record, or its start."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from node.protocol.amendments import Adopted, Amendment, Rewind
from node.protocol.carried import Carried
from node.protocol.commitment import Pointer
from node.protocol.figures import Standing
from node.protocol.messages import Claim, steps_in
from node.protocol.record import Holder, Outcome, Record, Waste, renamed
from node.protocol.run import Run
from node.protocol.sizing import Course
from node.protocol.wire import Signed

REWIND_ROUNDS = 3
"""A rewind lapses if most of the stake has not got its state within so many rounds, so that a
missing checkpoint cannot stop the run."""


class NamedState(NamedTuple):
    """A round's state, as a head names it, for when the round's record is not at hand."""

    run: Run
    round: int
    state: str


@dataclass(frozen=True)
class Head:
    """The newest decided record, or the start of the run, which the run's id names."""

    run: Run
    """With just the course that the record carries, whichever the given run had."""
    record: Signed[Record] | None = None
    swaps: Mapping[str, str] = field(default_factory=dict)
    """Old hotkey -> new. The running totals are given under the new ones."""

    def __post_init__(self) -> None:
        course = self.record.body.course if self.record else Course()
        object.__setattr__(self, "run", self.run.on(course))

    @property
    def round(self) -> int:
        return self.record.body.round if self.record else 0

    @property
    def digest(self) -> str:
        return self.record.digest if self.record else self.run.id

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.round, self.digest)

    @property
    def state(self) -> str:
        return (self.record.body if self.record else self.run.spec.genesis).state

    @property
    def loss(self) -> int:
        return (self.record.body if self.record else self.run.spec.genesis).loss

    @property
    def source_losses(self) -> dict[str, int]:
        return (self.record.body if self.record else self.run.spec.genesis).source_losses

    @property
    def carried(self) -> Carried | None:
        return self.run.spec.genesis.carried

    @property
    def norm(self) -> int:
        return self.record.body.norm if self.record else 0

    @cached_property
    def standings(self) -> dict[str, Standing]:
        if self.record:
            return renamed(self.record.body.standings, self.swaps)
        return self.carried.standings if self.carried else {}

    @cached_property
    def waste(self) -> dict[str, Waste]:
        return renamed(self.record.body.waste, self.swaps) if self.record else {}

    def after_swaps(self, holders: Iterable[Holder]) -> "Head":
        """This head for a later subnet, so that standing follows the registration."""
        swaps = self.record.body.swaps(holders) if self.record else {}
        return self if swaps == self.swaps else replace(self, swaps=swaps)

    @property
    def progress(self) -> int:
        """How many of the run's `rounds` are used up."""
        return (
            self.record.body.learned
            if self.record
            else self.carried.progress
            if self.carried
            else 0
        )

    @property
    def is_trained(self) -> bool:
        """Whether these are the run's last weights."""
        return self.is_over(self.round)

    def is_over(self, round_number: int) -> bool:
        """Whether these weights are the last as of this round, with no rewind still to come."""
        return self.run.is_over(round_number, self.progress) and not self._open_rewinds

    def rests(self, round_number: int) -> bool:
        """Whether nobody trains in this round, on top of this head."""
        return self.run.rests(round_number, self.progress) or bool(self.rewinding(round_number))

    def rewinding(self, round_number: int) -> Amendment | None:
        """The amendment whose rewind this round is to carry out. Of several, the newest counts."""
        due = (each for each in self._open_rewinds[::-1] if each.holds_from <= round_number)
        return next((each.amendment.body for each in due), None)

    @property
    def _open_rewinds(self) -> list[Adopted]:
        later = self.run.amendments[self.record.body.rewound_by :] if self.record else ()
        return [
            each
            for each in later
            if each.amendment.body.rewind and self.round < each.holds_from + REWIND_ROUNDS - 1
        ]

    def as_rewind(self) -> Rewind:
        """What an amendment must say to bring the run back to here."""
        return Rewind(
            round=self.round,
            state=self.state,
            loss=self.loss,
            source_losses=self.source_losses,
            norm=self.norm,
            learned=self.progress,
            tokens=self.tokens,
        )

    @property
    def final(self) -> bool:
        """Whether this is the run's last record. One more is needed to judge the last updates."""
        return self.is_trained and not (self.record and self.record.body.pending)

    @property
    def is_closing(self) -> bool:
        """Whether this record came after the last weights, only to judge and pay their updates."""
        record = self.record.body if self.record and self.run.is_current else None
        if not record or record.outcome in (Outcome.APPLIED, Outcome.REWOUND):
            return False
        return self.is_over(record.parent_round)

    @property
    def shown_round(self) -> int:
        """The round as users count it, for whom a closing record completes the round before."""
        return self.record.body.parent_round if self.record and self.is_closing else self.round

    @property
    def tokens(self) -> int:
        return (
            self.record.body.tokens if self.record else self.carried.tokens if self.carried else 0
        )

    @property
    def is_checkpoint(self) -> bool:
        """Whether validators publish this state.

        A round that leaves the weights alone has a checkpoint only if the owner ends or pauses the
        run in it.
        """
        if self.record and self.record.body.rewind:
            return True
        spec = self.run.spec_in(self.round)
        before = self.run.spec_in(self.record.body.parent_round if self.record else 0)
        applied = self.record is not None and self.record.body.outcome is Outcome.APPLIED
        was_trained = self.progress - applied >= before.rounds
        if (self.is_trained and not was_trained) or (spec.paused and not before.paused):
            return True
        return applied and spec.is_checkpoint(self.progress)

    def is_established(self, hotkey: str) -> bool:
        """Whether a hotkey is trusted or proven."""
        standing, trusted = self.standings.get(hotkey), self.run.spec_in(self.round).scoring.trusted
        return hotkey in trusted or bool(standing and standing.account.is_proven)

    def standing(self, hotkey: str, registered: int) -> Standing:
        """A new registration starts from nothing, except that it does not end a ban."""
        known = self.standings.get(hotkey)
        if known and known.registered == registered:
            return known
        return Standing(registered=registered, banned_until=known.banned_until if known else 0)

    def metadata(self, claim: Claim | None = None) -> dict[str, Any]:
        """The keys that muster adds to config.json, for the agreed state or a miner's `claim`."""
        entries = self.record.body.entries if self.record else ()
        accepted = self.record.body.accepted if self.record else []
        claims = [e.finding.claim for e in accepted] if claim is None else [claim]
        return {
            "all_reduce_scores": {str(e.finding.uid): e.verdict.status.value for e in entries},
            "last_allreduce_block": self.run.round(self.round).tally,
            "inner_step": max(map(steps_in, claims), default=0),
            "block_list": sorted({stretch.block for each in claims for stretch in each}),
        }
