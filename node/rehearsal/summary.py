"""What the JSON of the demo and of a rehearsal says of each round."""

from collections.abc import Mapping
from typing import Any

from node.protocol.record import Record
from node.protocol.units import MICRO


def round_summary(record: Record, states: Mapping[int, str]) -> dict[str, Any]:
    """`states` has the digest that each UID holds after this round."""
    verdicts = {str(entry.finding.uid): entry.verdict for entry in record.entries}
    return {
        "round": record.round,
        "loss": record.loss / MICRO,
        "statuses": {uid: verdict.status for uid, verdict in verdicts.items()},
        "reasons": {uid: verdict.reason for uid, verdict in verdicts.items()},
        "credit": {uid: verdict.credit for uid, verdict in verdicts.items()},
        "state": {str(uid): digest for uid, digest in states.items()},
    }
