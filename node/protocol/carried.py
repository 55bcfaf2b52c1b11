"""What a migrated run carries over from the earlier run that it goes on from."""

from node.protocol.figures import Standing
from node.protocol.wire import Count, Digest, Hotkey, Model


class Earnings(Model):
    """One hotkey's line in the earlier run's ledger."""

    hotkey: Hotkey
    uid: Count
    submitted: Count
    accepted: Count
    tokens: Count
    credit: Count


class Carried(Model):
    """The new run numbers its rounds from 1, and its starting checkpoint holds the momentum."""

    run: Digest
    round: Count
    """The earlier run's last decided round."""
    record: Digest
    progress: Count
    """How many of the spec's `rounds` are used up."""
    standings: dict[Hotkey, Standing]
    """Their bans end at rounds of the new run."""
    ledger: tuple[Earnings, ...]

    @property
    def tokens(self) -> int:
        return sum(line.tokens for line in self.ledger)
