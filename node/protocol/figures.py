"""What is measured of an update, and what is remembered of a hotkey between rounds."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from node.protocol.units import MICRO
from node.protocol.wire import Count, Hotkey, Integer, Model, absent_unless_set

PROVEN = 4.0
"""Standard deviations of evidence that prove work. Chance reaches them once in 30,000 rounds."""
LIMIT = 1000 * MICRO
_Figure = Annotated[int, Field(ge=-LIMIT, le=LIMIT)]
_Error = Annotated[int, Field(ge=1, le=LIMIT)]


class WorkTest(Model):
    """How much better an update fits its assigned sequences than decoys, in millionths."""

    deviations: _Figure
    """By rank, in standard deviations of chance. This says whether any work was done."""
    effect: _Figure
    """The gap between the two groups' mean scores, over the decoys' spread. This says how much."""
    effect_error: _Error


class Probe(Model):
    """All that a validator measures of one update."""

    work: WorkTest | None
    """None in a round in which no miner has to prove its work."""
    gain: _Figure
    """How far a small step along the update lowers the loss of decoys, in millionths of a nat."""
    gain_error: _Error
    curvature: _Figure
    """By how much the whole step lowers their loss less than the slope promises, in those units."""
    curvature_error: _Error

    @property
    def deviations(self) -> float | None:
        return self.work.deviations / MICRO if self.work else None


@dataclass(frozen=True)
class Trial:
    """What trying a round's aggregate showed, in millionths of a nat."""

    held_out_loss: int
    rise: int | None = None
    """How far the loss of a freshly drawn sample rose. None if there was no aggregate to try."""
    source_losses: dict[str, int] = field(default_factory=dict)
    """The held-out loss of each source of a mix."""


class Account(Model):
    """Sums over a hotkey's recent rounds. Once its work is proven, older rounds fade."""

    evidence: Integer = 0
    """The sum of its tests' deviations, in millionths, each times its claim's share of `size`."""
    chance: Count = 0
    """The standard deviation of that sum, for a miner that does no work."""
    claimed: Count = 0
    """In tokens, as are the next two fields."""
    paid: Count = 0
    unprobed: Count = absent_unless_set(0)
    """Claims that the validators had no time for. The next probe that passes vouches for them."""
    compared: Count = 0
    """The claims of the rounds in which there was a standard, each times what that asked of it."""
    shown: Integer = 0
    """Those claims, each times the strength that it showed."""
    noise: Count = 0
    """The standard error of `shown`."""
    size: Count = absent_unless_set(0)
    """The largest recent claim that has shown work, in tokens."""

    @property
    def confidence(self) -> float:
        """The evidence of work, in standard deviations."""
        return self.evidence / self.chance if self.chance else 0.0

    @property
    def is_proven(self) -> bool:
        return self.confidence >= PROVEN


class Standing(Model):
    """A hotkey's running totals: its pay, its evidence of work and its record of conduct."""

    registered: Count
    position: Count = 0
    """The newest block that it has claimed."""
    missed: Count = absent_unless_set(0)
    """The rounds in a row that it has missed since, as far as their steps can still be claimed."""
    credit: Count = 0
    score: Count = 0
    """The average of its recent credit, in millionths of a token."""
    strikes: Count = 0
    banned_until: Count = 0
    """The last round of its ban."""
    recent: tuple[Count, ...] = ()
    """Its credit in each of the rounds that its score averages, oldest first."""
    formerly: tuple[Hotkey, ...] = absent_unless_set(())
    """The hotkey that it was last swapped from, and any earlier ones that the owner has blocked."""
    account: Account = Account()
    refuted: bool = False
    """Whether its last claims were shown to be false. It is then left out until it is proven."""
    passes: Count = absent_unless_set(0)
    """The probes that it has passed since it last failed one, or was forgiven."""
    offences: Count = absent_unless_set(0)
    """Its failed probes. Each doubles its probation, and many good rounds take one back."""
    discount: Annotated[int, Field(ge=0, le=MICRO)] = absent_unless_set(0)
    """By how many millionths its last probe lowers its weight in the aggregate."""
    harm: Count = 0
    """Standard errors of harm in its recent rounds, in millionths."""
