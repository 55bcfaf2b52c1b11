"""What a judge is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from node.exchange.exchange import Exchange, exchange_for
from node.exchange.state import State
from node.protocol.head import Head
from node.protocol.messages import Manifest
from node.protocol.record import Finding
from node.protocol.rules import Rules
from node.protocol.turns import EVERY_TURN


@dataclass(frozen=True)
class RoundInputs:
    """All that a round's record is made from, before anything is measured."""

    parent: Head
    state: State
    """The parent record's state, which the updates were trained on."""
    round: int
    block_hash: str
    """The commit block's hash. It seeds the round's draws, and no miner knew it in time."""
    arrivals: Sequence[Finding]
    """Per UID: who it is, its heartbeat, its commitment, and any reason its update is missing."""
    manifests: Mapping[str, Manifest]
    """The manifests of the updates that this node holds in full, by digest."""
    read: Callable[[str], bytes]
    """Gives a piece by its digest."""
    block_hashes: Mapping[int, str]
    """The hash of each block that the updates claim."""
    accusations: tuple[str, ...] = ()
    reach: int = EVERY_TURN
    """Updates whose turn is this or later are not probed, for lack of time."""
    amendments: tuple[str, ...] = ()
    """The owner's signed amendments that the record is to adopt."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "parent", self.parent.after_swaps(self.arrivals))

    @property
    def rules(self) -> Rules:
        return Rules.of(self.parent.run, self.round)

    @property
    def exchange(self) -> Exchange:
        return exchange_for(self.parent.run, self.round)
