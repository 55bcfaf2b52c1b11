"""The subnet as the chain shows it at one finalized block."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from node.protocol.commitment import Commitment
from node.protocol.errors import Malformed

MOST_HIDDEN_WEIGHTS = 10
"""How often a validator may set weights in one epoch, under commit-reveal."""


@dataclass(frozen=True)
class Neuron:
    """One UID, and the hotkey that holds it."""

    uid: int
    hotkey: str
    coldkey: str
    registered: int
    """The block at which this hotkey got the UID."""
    stake: int
    """The stake in rao, of which a billion make one TAO."""
    permit: bool
    weights_block: int = 0
    commitment: Commitment | None = None
    """Present only if it is well formed and about this run."""
    commitment_block: int = 0
    incentive: float = 0
    """Its share of the miners' pay at the last epoch."""

    @property
    def sets_weights(self) -> bool:
        """Whether it runs as a validator of this run, and has a permit."""
        return self.permit and self.commitment is not None and self.commitment.validator


@dataclass(frozen=True)
class Subnet:
    """Every UID, with its stake and its commitment."""

    block: int
    hash: str
    neurons: tuple[Neuron, ...]

    @cached_property
    def by_hotkey(self) -> dict[str, Neuron]:
        return {neuron.hotkey: neuron for neuron in self.neurons}

    @cached_property
    def by_peer(self) -> dict[str, list[Neuron]]:
        found: dict[str, list[Neuron]] = {}
        for neuron in self.neurons:
            if neuron.commitment:
                found.setdefault(neuron.commitment.peer, []).append(neuron)
        return found

    def submissions(self, round_number: int) -> dict[str, str]:
        """Hotkey -> the manifest digest that it has committed for this round."""
        return {
            n.hotkey: submission.digest
            for n in self.neurons
            if n.commitment and (submission := n.commitment.submission)
            if submission.round == round_number
        }


ANY_RUN = "*"
"""In place of a run's id, for a view of the subnet that shows every run's commitments."""


def commitment_for(run_id: str, raw: bytes) -> Commitment | None:
    with suppress(Malformed):
        if run_id.startswith((commitment := Commitment.decode(raw)).run) or run_id == ANY_RUN:
            return commitment
    return None


@dataclass(frozen=True)
class SubnetSettings:
    """The subnet's own settings, which its owner may change at any time. Lengths are in blocks."""

    tempo: int
    """The length of an epoch. Each one pays, gives out permits and renews the commitment budget."""
    next_epoch: int
    finality_lag: int
    """How far the newest final block trailed the newest block when this was read."""
    commitment_budget: int
    """The bytes that one hotkey may write in an epoch."""
    commitments_burn: bool
    """Whether commitments must be paid for, by the coldkey."""
    immunity: int
    """How long a newcomer is safe from eviction."""
    activity_cutoff: int
    """A validator's stake is ignored once it has set no weights for this long."""
    weights_rate_limit: int
    least_weights: int
    reveal_epochs: int
    """For how many epochs commit-reveal hides weights. Without commit-reveal, none."""
    owner: str
    """The owner's coldkey. The chain burns the incentive of all its hotkeys."""
    null_consensus: bool = False
    """Whether the chain gives only one hotkey a permit."""

    @property
    def weights_gap(self) -> int:
        """The least time between a validator's weights that the chain takes, epoch after epoch."""
        spread = ceil(self.tempo / (MOST_HIDDEN_WEIGHTS - 1)) if self.reveal_epochs else 0
        return max(self.weights_rate_limit, spread)

    @property
    def pay_delay(self) -> int:
        """The longest time from a decided record to the epoch that pays by its weights."""
        return self.weights_gap + (self.reveal_epochs + 1) * self.tempo
