"""Chain weights, as a pure function of the newest record."""

from collections.abc import Container, Sequence

from node.protocol.record import Holder, Record, renamed


def weights(record: Record, holders: Sequence[Holder] | None = None) -> dict[int, float]:
    """UID -> share of the pay. Empty if nobody has earned anything.

    `holders` are the UIDs as the chain has them now, so that one that changed hands since the
    record inherits nothing. By default they are the record's own.
    """
    if holders is None:
        holders = [entry.finding for entry in record.entries]
    standings = renamed(record.standings, record.swaps(holders))
    validators = {entry.finding.uid for entry in record.entries if entry.finding.validates}
    scores = {
        holder.uid: standing.score
        for holder in holders
        if (standing := standings.get(holder.hotkey))
        if standing.registered == holder.registered and standing.score > 0
        if holder.uid not in validators
    }
    total = sum(scores.values())
    return {uid: score / total for uid, score in scores.items()}


def same_weights(
    expected: dict[int, float], shown: dict[int, float], recycled: Container[int] = ()
) -> bool:
    """Up to the chain's rounding to 16 bits. It zeroes the weight of a UID that it recycles."""
    expected, shown = _without(expected, recycled), _without(shown, recycled)
    return all(abs(expected.get(uid, 0) - shown.get(uid, 0)) < 1e-4 for uid in {*expected, *shown})


def _without(shares: dict[int, float], uids: Container[int]) -> dict[int, float]:
    kept = {uid: share for uid, share in shares.items() if share and uid not in uids}
    return {uid: share / sum(kept.values()) for uid, share in kept.items()}
