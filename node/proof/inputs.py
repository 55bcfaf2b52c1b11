"""What a judge is given: a round's updates to average, or the last record's to probe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from node.exchange.exchange import Exchange, exchange_for
from node.exchange.state import State
from node.protocol.deciding import Facts
from node.protocol.head import Head
from node.protocol.messages import Manifest
from node.protocol.record import Finding
from node.protocol.rules import Rules


@dataclass(frozen=True)
class Updates:
    """The updates of one round that a node holds in full."""

    manifests: Mapping[str, Manifest]
    """By their digests."""
    read: Callable[[str], bytes]
    """Gives a piece by its digest."""

    def reader(self, finding: Finding) -> Callable[[int], bytes]:
        """Gives the pieces of this UID's update by their index."""
        digests = self.manifests[finding.manifest or ""].pieces
        return lambda index: self.read(digests[index])


@dataclass(frozen=True)
class RoundInputs:
    """All that a round's aggregate is made from."""

    parent: Head
    state: State
    """The parent record's state, which the updates were trained on."""
    facts: Facts
    """Its findings are those of the reports, before any update is opened."""
    updates: Updates

    def __post_init__(self) -> None:
        object.__setattr__(self, "parent", self.parent.after_swaps(self.facts.findings))

    @property
    def rules(self) -> Rules:
        return Rules.of(self.parent.run, self.facts.round)

    @property
    def exchange(self) -> Exchange:
        return exchange_for(self.parent.run, self.facts.round)
