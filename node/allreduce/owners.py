"""Which miner reduces which piece of an aggregate."""

from node.protocol.record import Record
from node.protocol.subnet import Subnet


class Owners:
    """The accepted miners that can be dialled take the pieces in turn.

    Validators own none, as they have traffic enough.
    """

    def __init__(self, record: Record, subnet: Subnet) -> None:
        neurons = (subnet.by_hotkey.get(entry.finding.hotkey) for entry in record.accepted)
        self.hotkeys = [
            n.hotkey
            for n in neurons
            if n and n.commitment and n.commitment.address and not n.commitment.validator
        ]
        self._round = record.round

    def of(self, index: int) -> list[str]:
        """A piece's owner, and then its stand-in: the miner to ask if the owner fails."""
        count = len(self.hotkeys)
        return [self.hotkeys[(index + self._round + turn) % count] for turn in range(min(2, count))]
