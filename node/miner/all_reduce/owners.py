"""Which miner reduces which piece of an aggregate."""

from collections.abc import Iterable, Sequence

from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.rules import Rules
from node.protocol.subnet import Subnet


def _fit_to_own(hotkeys: Iterable[str], subnet: Subnet) -> list[str]:
    """The miners that can be dialled. Validators own no pieces, as they have traffic enough."""
    neurons = map(subnet.by_hotkey.get, hotkeys)
    return [
        n.hotkey
        for n in neurons
        if n and n.commitment and n.commitment.address and not n.commitment.validator
    ]


def expected_updates(parent: Head, round_number: int, subnet: Subnet) -> list[str]:
    """The hotkeys that a round takes updates from, those accepted in the last round first."""
    submitters, parent = subnet.submissions(round_number), parent.after_swaps(subnet.neurons)
    left_out = Rules.of(parent.run, round_number).exclusions(parent, submitters)
    known = set(_accepted(parent.record.body if parent.record else None))
    return sorted((key for key in submitters if key not in left_out), key=lambda k: k not in known)


def planned_owners(parent: Head, round_number: int, subnet: Subnet) -> list[str]:
    """Who will probably own pieces, as far as the subnet of the commit block can tell.

    Those are the miners that were accepted in the last round, unless most submitters are new.
    """
    candidates = _fit_to_own(expected_updates(parent, round_number, subnet), subnet)
    known = set(_accepted(parent.record.body if parent.record else None))
    veterans = [hotkey for hotkey in candidates if hotkey in known]
    return veterans if 2 * len(veterans) > len(candidates) else candidates


def _accepted(record: Record | None) -> list[str]:
    return [entry.finding.hotkey for entry in record.accepted] if record else []


def in_turn(hotkeys: Sequence[str], round_number: int, index: int) -> str:
    """Whose piece this is, if these hotkeys take the pieces in turn."""
    return hotkeys[(index + round_number) % len(hotkeys)]


class Owners:
    """A piece stays with its planned owner, if that one's update was accepted.

    The accepted miners take the other pieces in turn.
    """

    def __init__(self, record: Record, subnet: Subnet, planned: Sequence[str]) -> None:
        self.hotkeys = _fit_to_own(_accepted(record), subnet)
        self._places = {hotkey: place for place, hotkey in enumerate(self.hotkeys)}
        self._round, self._planned = record.round, planned or self.hotkeys

    def of(self, index: int) -> list[str]:
        """A piece's owner, and then its stand-in: the miner to ask if the owner fails."""
        if not (count := len(self.hotkeys)):
            return []
        planned = in_turn(self._planned, self._round, index)
        first = self._places.get(planned, index + self._round)
        return [self.hotkeys[(first + turn) % count] for turn in range(min(2, count))]
