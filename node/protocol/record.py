"""A round's outcome. It holds integers only, so that all nodes can derive the same one."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated, Protocol, TypeVar

from pydantic import Field

from node.protocol import formats
from node.protocol.amendments import Amendments, Rewind
from node.protocol.commitment import Pointer
from node.protocol.figures import Probe, Standing
from node.protocol.messages import Accusations, Claim, Presence
from node.protocol.reasons import MISSING, NOT_TAKEN_IN, Reason, Status
from node.protocol.schedule import MOST_RELAY_STEPS
from node.protocol.sizing import Course, Sizings
from node.protocol.spec import SourceLosses
from node.protocol.wire import (
    Count,
    Digest,
    Hotkey,
    Integer,
    Model,
    Statement,
    absent_unless_set,
)

T = TypeVar("T")


class Holder(Protocol):
    """A UID's hotkey, on chain or in a record. A swap changes only the hotkey."""

    @property
    def uid(self) -> int: ...

    @property
    def hotkey(self) -> str: ...

    @property
    def registered(self) -> int: ...


class Finding(Model):
    """What the chain shows, and the validators report, of one UID. Verdicts follow from these."""

    uid: Count
    hotkey: Hotkey
    registered: Count
    validates: bool = absent_unless_set(False)
    """Whether the hotkey sets chain weights. It is then given none."""
    presence: Presence | None = None
    manifest: Digest | None = None
    obstacle: Reason | None = None
    """Why a committed update cannot be averaged."""
    claim: Claim = ()
    norm: Count = 0
    probe: Probe | None = None
    """Of the UID's update in the parent record, and not of the one above."""

    def on_arrival(self) -> "Finding":
        """This finding as it stood before the update was opened."""
        missing = self.obstacle if self.obstacle in MISSING else None
        return self.model_copy(update={"obstacle": missing, "claim": (), "norm": 0})

    @property
    def examined(self) -> bool:
        """Whether the verdict rests on the update's own bytes."""
        unread = {*MISSING, *NOT_TAKEN_IN, Reason.OVER_CAP}
        return self.manifest is not None and (self.norm > 0 or self.obstacle not in unread)


class Result(StrEnum):
    """What its probe showed of an update."""

    PASSED = "passed"
    UNPROBED = "unprobed"
    UNPROVEN = "unproven"
    HARMFUL = "harmful"
    OVERSHOT = "overshot"
    """Its round was rolled back, and would have been with this update in place of all."""


class Review(Model):
    """The verdict on the work behind a UID's update in the parent record."""

    round: Count
    claimed: Count
    result: Result


class Verdict(Model):
    """What a round's rules make of one UID's finding: its status, its weight and its pay."""

    status: Status
    reason: Reason
    claimed: Count | None = absent_unless_set()
    """The tokens that this round's update claims."""
    factor: Count = 0
    """What the update is multiplied by in the aggregate."""
    share: Count = 0
    """The update's factor before clipping. The accepted updates' shares add up to one."""
    pending: bool = absent_unless_set(False)
    """Whether the update is still to be probed. The next record has its review."""
    review: Review | None = absent_unless_set()
    estimate: Integer = 0
    """The tokens behind the reviewed update, as measured."""
    confidence: Integer = 0
    """The evidence of work after that review, in standard deviations."""
    credit: Count = 0
    """The tokens credited for the reviewed update, with any that were owed for earlier ones."""


class Entry(Model):
    """One UID's line in a record."""

    finding: Finding
    verdict: Verdict

    @property
    def is_accepted(self) -> bool:
        return self.verdict.status is Status.SUCCESS


class Panel(Model):
    """The validators of a round."""

    validators: Annotated[tuple[Hotkey, ...], Field(fail_fast=True)]
    """All that were eligible and offered to validate, at the commit block."""
    reporters: Annotated[tuple[Hotkey, ...], Field(fail_fast=True)]
    """Those whose reports the findings come from."""
    relay_steps: Annotated[int, Field(ge=1, le=MOST_RELAY_STEPS)] = 1
    """The steps that it takes for no minority of their stake to set the rest apart."""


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
    REWOUND = "rewound"
    """Nobody trained, and the owner's amendment has brought an earlier round's state back."""


class Record(Statement):
    """A round's outcome, which every honest validator derives alike, signs and votes for.

    Each names the last decided record as its parent, so the decided records form a chain.
    """

    kind = "record"
    form = formats.RECORD
    format: int = formats.RECORD.newest
    parent: Digest
    parent_round: Count
    block_hash: Digest
    """The hash of the commit block, which seeds every draw of the round."""
    panel: Panel
    data_hashes: Annotated[tuple[tuple[Count, Digest], ...], Field(fail_fast=True)]
    """The hash of each block that the judged updates claim."""
    accusations: Accusations
    entries: Annotated[tuple[Entry, ...], Field(fail_fast=True)]
    standings: dict[Hotkey, Standing]
    norm: Count
    """The usual size of an update, by which larger ones are clipped."""
    norm_is_limited: bool = absent_unless_set(False)
    """Whether `norm` is held down, as a recent aggregate was rolled back."""
    pays: bool = absent_unless_set(False)
    """Whether the run has begun to pay for proven work."""
    outcome: Outcome
    aggregate: Annotated[tuple[Digest, ...], Field(fail_fast=True)]
    trial_loss: Count
    """The held-out loss with the aggregate applied."""
    loss_rise: Integer | None = absent_unless_set()
    """How far the aggregate raises the loss of a freshly drawn sample."""
    loss: Count
    source_losses: SourceLosses = absent_unless_set({})
    """Of a mix, each source's part of `loss`."""
    state: Digest
    learned: Count
    """How many rounds so far have changed the weights. Only those use up the run's `rounds`."""
    waste: dict[Hotkey, Waste] = absent_unless_set({})
    tokens: Count
    """The tokens that all the updates in the weights so far have claimed."""
    amendments: Amendments = absent_unless_set(())
    """All that the run has adopted so far, so that one record tells every later round's rules."""
    rewound_by: Count = absent_unless_set(0)
    """The number of the last amendment whose rewind has been carried out."""
    sizings: Sizings = absent_unless_set(())
    """Each time so far that the round was fitted to the swarm."""

    def may_be_signed_by(self, hotkey: str) -> bool:
        return hotkey in self.panel.validators

    @property
    def course(self) -> Course:
        return Course(self.amendments, self.sizings)

    @property
    def rewind(self) -> Rewind | None:
        """The one that this record carries out."""
        found = self.amendments[self.rewound_by - 1 : self.rewound_by]
        return found[0].amendment.body.rewind if found and self.outcome is Outcome.REWOUND else None

    @property
    def parent_pointer(self) -> Pointer:
        return Pointer(self.parent_round, self.parent)

    @property
    def accepted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_accepted]

    @property
    def pending(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.verdict.pending]

    def swaps(self, holders: Iterable[Holder]) -> dict[str, str]:
        """Old hotkey -> new, for each UID that has swapped since."""
        findings = (entry.finding for entry in self.entries)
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
