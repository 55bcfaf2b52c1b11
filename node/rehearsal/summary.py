"""What the JSON of the demo and of a rehearsal says of each round."""

from collections.abc import Mapping, Sequence
from typing import Any

from node.protocol.record import Record
from node.protocol.units import MICRO


def round_summaries(
    records: Sequence[Record], states: Mapping[int, Mapping[int, str]], is_closed: bool
) -> list[dict[str, Any]]:
    """`states` has the digest that each UID holds after each round.

    A round's credit is that for its own updates, which the next record gives. With `is_closed`, the
    last record is there only for that, and is no round of its own.
    """
    following = [*records[1:], None]
    rounds = [
        _summary(record, after, states.get(record.round, {}))
        for record, after in zip(records, following, strict=False)
    ]
    return rounds[:-1] if is_closed else rounds


def _summary(record: Record, after: Record | None, states: Mapping[int, str]) -> dict[str, Any]:
    verdicts = {str(entry.finding.uid): entry.verdict for entry in record.entries}
    later = {str(entry.finding.uid): entry.verdict for entry in after.entries} if after else {}
    return {
        "round": record.round,
        "loss": record.loss / MICRO,
        "statuses": {uid: verdict.status for uid, verdict in verdicts.items()},
        "reasons": {uid: verdict.reason for uid, verdict in verdicts.items()},
        "reviews": {uid: each.review.result for uid, each in later.items() if each.review},
        "credit": {uid: later[uid].credit if uid in later else 0 for uid in verdicts},
        "state": {str(uid): digest for uid, digest in states.items()},
    }
