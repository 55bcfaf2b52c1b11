"""What a judge is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from node.protocol.messages import Manifest
from node.protocol.record import Finding, Head
from node.protocol.rules import Rules
from node.reduce.exchange import Exchange, exchange_for
from node.reduce.state import State


@dataclass(frozen=True)
class RoundInputs:
    """All that a round's record is made from, before anything is measured."""

    parent: Head
    state: State
    """The parent's, which the updates were trained on."""
    round: int
    block_hash: str
    """Of the commit block. It seeds the round's draws, and nobody knew it when they committed."""
    arrivals: Sequence[Finding]
    """Per UID: who it is, its heartbeat, its commitment, and any reason its update is missing."""
    manifests: Mapping[str, Manifest]
    """By digest, those of the updates that are held in full."""
    read: Callable[[str], bytes]
    """Gives a piece by its digest."""
    block_hashes: Mapping[int, str]
    """Of the blocks that the updates claim."""
    accusations: tuple[str, ...] = ()

    @property
    def rules(self) -> Rules:
        return self.parent.run.rules(self.round)

    @property
    def exchange(self) -> Exchange:
        return exchange_for(self.parent.run, self.round)
