"""The subnet as the chain shows it at one finalized block."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from node.protocol.commitment import Commitment
from node.protocol.errors import Malformed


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
    unreadable_format: int | None = None
    """The version of a commitment about this run that is too new to be read here."""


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


def commitment_for(run_id: str, raw: bytes) -> Commitment | None:
    with suppress(Malformed):
        if run_id.startswith((commitment := Commitment.decode(raw)).run):
            return commitment
    return None


@dataclass(frozen=True)
class WeightRules:
    """The subnet's own rules on setting weights."""

    rate_limit: int
    """The blocks that must pass between two of a validator's settings."""
    commit_reveal: bool
