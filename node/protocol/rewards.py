"""Chain weights, as a pure function of the newest record."""

from collections.abc import Iterable

from node.protocol.record import Record


def weights(
    record: Record, holders: Iterable[tuple[int, str, int]] | None = None
) -> dict[int, float]:
    """UID -> share of the pay. Empty if nobody has earned anything.

    `holders` gives (uid, hotkey, registration block) as the chain has them now, so that a UID that
    changed hands since the record inherits nothing. By default they are the record's own.
    """
    if holders is None:
        holders = ((e.finding.uid, e.finding.hotkey, e.finding.registered) for e in record.entries)
    scores = {
        uid: standing.score
        for uid, hotkey, registered in holders
        if (standing := record.standings.get(hotkey))
        if standing.registered == registered and standing.score > 0
    }
    total = sum(scores.values())
    return {uid: score / total for uid, score in scores.items()}


def same_weights(expected: dict[int, float], shown: dict[int, float]) -> bool:
    """Up to the chain's rounding to 16 bits."""
    return all(abs(expected.get(uid, 0) - shown.get(uid, 0)) < 1e-4 for uid in {*expected, *shown})
