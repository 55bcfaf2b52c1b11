"""What every protocol must decide. `Run.rules` gives the answers for one round."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from node.protocol.errors import Malformed
from node.protocol.messages import Manifest
from node.protocol.reasons import Reason
from node.protocol.record import Entry, Finding, Head, Outcome, Record, Standing, Waste
from node.protocol.spec import RunSpec


@dataclass(frozen=True)
class Verdicts:
    """The part of a record that follows exactly from its parent and its findings."""

    entries: tuple[Entry, ...]
    standings: dict[str, Standing]
    norm: int


@dataclass(frozen=True)
class RunTotals:
    """The running totals beside the standings. Protocol 1 keeps none."""

    learned: int | None = None
    waste: dict[str, Waste] = field(default_factory=dict)
    tokens: int | None = None


@dataclass(frozen=True)
class Trial:
    """What trying a round's aggregate showed, in millionths of a nat."""

    held_out_loss: int
    rise: int | None = None
    """Of the loss of a freshly drawn sample. Protocol 1 does not measure it."""
    source_losses: dict[str, int] = field(default_factory=dict)
    """The held-out loss of each source of a mix."""


@dataclass(frozen=True)
class Rules(ABC):
    """One round's settings, and its protocol's decisions. Ask the run again for the next round.

    `parent` is always the newest record that was decided before this round.
    """

    spec: RunSpec
    """The settings that hold in this round."""
    round: int
    record_format: ClassVar[int] = 1
    shares: ClassVar[bool] = False
    """Whether validators agree on what arrived before they judge, and judge against a deadline."""
    ranks_by_stake: ClassVar[bool] = False
    """Whether a validator ranks first as often as its share of the stake, or as any other does."""
    pays_validators: ClassVar[bool] = True
    """Whether a validator that trains gets chain weight, although the chain drops its own."""
    waits: ClassVar[bool] = False
    """Whether only the rounds that change the weights count towards the run's length."""

    def most_steps(self, parent: Head) -> int:
        """The most steps that an update may claim. Void rounds since the parent add theirs."""
        return self.spec.training.allowance(self.round - parent.round)

    def learning_rate(self, parent: Head, steps_taken: int) -> float:
        """The rate of a miner's next step, after this many on top of the parent's state."""
        training = self.spec.training
        return training.rate(parent.progress * training.inner_steps + steps_taken, self.spec.rounds)

    def rests(self, parent: Head) -> bool:
        """Whether nobody trains: the run is paused or ended, or it waits for its extension."""
        used_up = self.waits and parent.progress >= self.spec.rounds
        return self.spec.paused or self.spec.ended or used_up

    def progress(self, parent: Head) -> int:
        """How many of the run's `rounds` are used up if this round learns."""
        return parent.progress + 1 if self.waits else self.round

    def passed_over(
        self, parent: Head, block_hash: str, sound: Sequence[Finding]
    ) -> dict[str, Reason]:
        """The hotkeys whose well-formed updates are not probed, however much time there is."""
        return {}

    def outer_momentum(self, entries: Sequence[Entry]) -> float:
        """That of the step along the aggregate of a record with these entries."""
        return self.spec.exchange.outer_momentum

    def run_totals(self, parent: Head, entries: Sequence[Entry], outcome: Outcome) -> RunTotals:
        return RunTotals()

    @abstractmethod
    def oldest_block(self, parent: Head, hotkey: str, registered: int) -> int:
        """The first block whose data a hotkey may claim."""

    @abstractmethod
    def exclusions(
        self, parent: Head, block_hash: str, submitters: Iterable[str], convicts: set[str]
    ) -> dict[str, Reason]:
        """The hotkeys whose updates are not judged in this round, and why."""

    @abstractmethod
    def manifest_fault(self, parent: Head, finding: Finding, manifest: Manifest) -> Reason | None:
        """What is wrong with a manifest, as far as that can be told without its pieces."""

    @abstractmethod
    def verdicts(self, parent: Head, findings: Sequence[Finding], convicts: set[str]) -> Verdicts:
        """Decide on every UID. `convicts` are proven to have signed a wrong piece."""

    @abstractmethod
    def rolls_back(self, parent: Head, trial: Trial) -> bool:
        """Whether an aggregate with this trial is thrown away."""

    @abstractmethod
    def check_findings(self, theirs: Sequence[Finding], ours: Sequence[Finding]) -> None:
        """Raises Malformed if a proposer's findings are further from ours than machines differ."""

    @abstractmethod
    def check_trial(self, theirs: Trial, ours: Trial) -> None:
        """Raises Malformed if a proposer's trial is too far from ours."""


def check_record(theirs: Record, ours: Record) -> None:
    """`ours` was derived from their findings, so the two must be equal."""
    for name in Record.model_fields:
        if getattr(theirs, name) != getattr(ours, name):
            raise Malformed(f"the field '{name}' does not follow from its findings")
