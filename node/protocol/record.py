"""A round's outcome. It holds integers only, so that all nodes can derive the same one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self, TypeVar

from pydantic import Field, model_validator

from node.protocol import figures as v2
from node.protocol import formats
from node.protocol.amendments import Amendments
from node.protocol.commitment import Pointer
from node.protocol.messages import Accusations, Claim, Presence, steps_in
from node.protocol.reasons import BY_OWNER, MISSING, Reason, Status
from node.protocol.spec import SourceLosses
from node.protocol.standing import BaseStanding
from node.protocol.v1 import figures as v1
from node.protocol.wire import (
    Count,
    Digest,
    Document,
    Hotkey,
    Integer,
    Model,
    Signed,
    absent_unless_set,
)

if TYPE_CHECKING:
    from node.protocol.run import Run

T = TypeVar("T")
S = TypeVar("S", bound=BaseStanding)
Standing = v1.Standing | v2.Standing


class Holder(Protocol):
    """A UID's hotkey, on chain or in a record. A swap changes only the hotkey."""

    @property
    def uid(self) -> int: ...

    @property
    def hotkey(self) -> str: ...

    @property
    def registered(self) -> int: ...


class Finding(Model):
    """What the chain shows, and the proposer saw, of one UID. The verdicts follow from these."""

    uid: Count
    hotkey: Hotkey
    registered: Count
    validates: bool = absent_unless_set(False)
    """From protocol 2 on, whether the hotkey sets chain weights. It is then given none."""
    presence: Presence | None = None
    manifest: Digest | None = None
    obstacle: Reason | None = None
    """Why a committed update was not probed."""
    claim: Claim = ()
    norm: Count = 0
    probe: v1.Probe | v2.Probe | None = None

    def on_arrival(self) -> "Finding":
        """This finding as it stood before the update was opened."""
        missing = self.obstacle if self.obstacle in MISSING else None
        return self.model_copy(update={"obstacle": missing, "claim": (), "norm": 0, "probe": None})

    @property
    def examined(self) -> bool:
        """Whether the verdict rests on the update's own bytes."""
        unread = {*MISSING, Reason.BANNED, Reason.BACKED_OFF, Reason.OVER_CAP, *BY_OWNER}
        return self.manifest is not None and (self.norm > 0 or self.obstacle not in unread)


class Verdict(Model):
    """What a round's rules make of one UID's finding: its status, its pay and its weight."""

    status: Status
    reason: Reason
    estimate: Integer = 0
    """The tokens trained this round, as measured. Noise can make it negative."""
    confidence: Integer = 0
    """The evidence of work so far, in standard deviations."""
    credit: Count = 0
    """The tokens credited this round, with any that were still owed for earlier rounds."""
    claimed: Count | None = absent_unless_set()
    """The tokens that the update claims. Protocol 1 does not record them."""
    factor: Count = 0
    """What the update is multiplied by in the aggregate."""
    share: Count = 0
    """The update's factor before clipping. The accepted updates' shares add up to one."""


class Entry(Model):
    """One UID's line in a record."""

    finding: Finding
    verdict: Verdict


class Waste(Model):
    """How a hotkey has lately wasted the validators' time."""

    rounds: Count
    """Its updates in a row that were missing or of no use."""
    until: Count
    """The last round that it sits out."""


class Outcome(StrEnum):
    """What became of the aggregate: applied, thrown away as harmful, or never made."""

    APPLIED = "applied"
    ROLLED_BACK = "rolled_back"
    EMPTY = "empty"


class Record(Document):
    """A round's outcome, as one validator proposes it and the others vote on it.

    Each names the last decided record as its parent, so the decided records form a chain.
    """

    kind = "record"
    form = formats.RECORD
    parent: Digest
    parent_round: Count
    block_hash: Digest
    """The hash of the commit block, which seeds every draw of the round."""
    data_hashes: Annotated[tuple[tuple[Count, Digest], ...], Field(fail_fast=True)]
    """The hash of each block that the judged updates claim."""
    accusations: Accusations
    entries: Annotated[tuple[Entry, ...], Field(fail_fast=True)]
    standings: dict[Hotkey, Standing]
    norm: Count
    """The size of a typical update: the credit-weighted median of the last accepted ones."""
    outcome: Outcome
    aggregate: Annotated[tuple[Digest, ...], Field(fail_fast=True)]
    trial_loss: Count
    """The held-out loss with the aggregate applied."""
    loss_rise: Integer | None = absent_unless_set()
    """From protocol 2 on, how far the aggregate raises the loss of a freshly drawn sample."""
    loss: Count
    source_losses: SourceLosses = absent_unless_set({})
    """Of a mix, each source's part of `loss`."""
    state: Digest
    learned: Count | None = absent_unless_set()
    """From protocol 2 on, how many rounds so far have changed the weights."""
    waste: dict[Hotkey, Waste] = absent_unless_set({})
    tokens: Count | None = absent_unless_set()
    """From protocol 2 on, the tokens that all the updates in the weights so far have claimed."""
    amendments: Amendments = absent_unless_set(())
    """All that the run has adopted so far, so that one record tells every later round's rules."""

    @model_validator(mode="after")
    def _figures_are_of_its_format(self) -> Self:
        figures = v1 if self.format == 1 else v2
        probes = (entry.finding.probe for entry in self.entries if entry.finding.probe)
        if not (
            all(isinstance(probe, figures.Probe) for probe in probes)
            and all(isinstance(each, figures.Standing) for each in self.standings.values())
            and not (self.format == 1 and self.source_losses)
        ):
            raise ValueError(f"its figures are not those of format {self.format}")
        return self

    @property
    def parent_pointer(self) -> Pointer:
        return Pointer(self.parent_round, self.parent)

    @property
    def progress(self) -> int:
        """In protocol 1 every round uses up one of the run's. Later, only one that learns does."""
        return self.round if self.learned is None else self.learned

    @property
    def accepted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.verdict.status is Status.SUCCESS]

    def swaps(self, holders: Iterable[Holder]) -> dict[str, str]:
        """Old hotkey -> new, for each UID that has swapped since. Protocol 1 knows no swaps."""
        findings = (entry.finding for entry in self.entries if self.format > 1)
        then = {(finding.uid, finding.registered): finding.hotkey for finding in findings}
        pairs = ((then.get((h.uid, h.registered), h.hotkey), h.hotkey) for h in holders)
        return {old: new for old, new in pairs if old != new}

    def entry(self, hotkey: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.finding.hotkey == hotkey), None)


def renamed(by_hotkey: dict[str, T], swaps: Mapping[str, str]) -> dict[str, T]:
    if not swaps:
        return by_hotkey
    changed = {*swaps, *swaps.values()}
    moved = {new: by_hotkey[old] for old, new in swaps.items() if old in by_hotkey}
    return {key: value for key, value in by_hotkey.items() if key not in changed} | moved


@dataclass(frozen=True)
class Head:
    """The newest decided record, or the start of the run, which the run's id names."""

    run: "Run"
    """With just the amendments that the record carries, whichever the given run had."""
    record: Signed[Record] | None = None
    swaps: Mapping[str, str] = field(default_factory=dict)
    """Old hotkey -> new. The running totals are given under the new ones."""

    def __post_init__(self) -> None:
        carried = self.record.body.amendments if self.record else ()
        object.__setattr__(self, "run", self.run.amended(carried))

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
    def norm(self) -> int:
        return self.record.body.norm if self.record else 0

    @cached_property
    def standings(self) -> dict[str, Standing]:
        return renamed(self.record.body.standings, self.swaps) if self.record else {}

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
        return self.record.body.progress if self.record else 0

    @property
    def final(self) -> bool:
        return self.run.is_over(self.round, self.progress)

    @property
    def tokens(self) -> int:
        return (self.record.body.tokens or 0) if self.record else 0

    @property
    def is_checkpoint(self) -> bool:
        """Whether validators publish this state.

        Of the rounds that the run waits in, only its last and the first of a pause add one.
        """
        rules = self.run.rules(self.round)
        before = self.run.rules(self.record.body.parent_round if self.record else 0)
        if self.final or (rules.spec.paused and not before.spec.paused):
            return True
        applied = self.record is not None and self.record.body.outcome is Outcome.APPLIED
        return (applied or not rules.waits) and rules.spec.is_checkpoint(self.progress)

    def standing(self, hotkey: str, registered: int, kind: type[S]) -> S:
        """A new registration starts from nothing, except that it does not end a ban."""
        known = self.standings.get(hotkey)
        if isinstance(known, kind) and known.registered == registered:
            return known
        return kind(registered=registered, banned_until=known.banned_until if known else 0)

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
