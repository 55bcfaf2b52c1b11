"""How far a proposer's figures may lie from a checker's own.

Measured losses differ a little between machines. The bounds are wide enough for that, and too
narrow to turn no work into proven work. Whatever is not measured must match exactly.
"""

from collections.abc import Sequence

from node.protocol.errors import Malformed
from node.protocol.record import Finding
from node.protocol.units import MICRO
from node.protocol.v1.figures import Probe

MAX_ERROR = 0.5
"""How far any one figure may be off, in its standard errors."""
MAX_BIAS = 0.25
"""How far a round's figures may be off on average, in standard errors.

A round with fewer than four updates is allowed the same total as one with four.
"""
MAX_ERROR_RATIO = 1.1
MAX_LOSS_GAP = MICRO // 500


def check_loss(theirs: int, ours: int) -> None:
    if abs(theirs - ours) > MAX_LOSS_GAP:
        raise Malformed(f"its held-out loss is {theirs / MICRO:.4f}, not {ours / MICRO:.4f}")


def check_findings(theirs: Sequence[Finding], ours: Sequence[Finding]) -> None:
    if len(theirs) != len(ours):
        raise Malformed(f"it lists {len(theirs)} UIDs, not {len(ours)}")
    gaps = []
    for their, our in zip(theirs, ours, strict=True):
        for field in Finding.model_fields:
            if field == "probe" and isinstance(their.probe, Probe) and isinstance(our.probe, Probe):
                gaps.append(_gaps(our.uid, their.probe, our.probe))
            elif getattr(their, field) != getattr(our, field):
                raise Malformed(f"it has the wrong {field} for UID {our.uid}")
    if any(abs(sum(column)) > MAX_BIAS * max(4, len(gaps)) for column in zip(*gaps, strict=True)):
        raise Malformed("its measurements all lean one way")


def _gaps(uid: int, their: Probe, our: Probe) -> tuple[float, float]:
    gaps = (their.rank - our.rank) / our.rank_error, (their.gain - our.gain) / our.gain_error
    ratios = their.rank_error / our.rank_error, their.gain_error / our.gain_error
    # A window has a quarter of the tokens, and so about twice the error.
    windows = [(a - b) / (2 * our.rank_error) for a, b in zip(their.ranks, our.ranks, strict=True)]
    if (
        max(map(abs, [*gaps, *windows])) > MAX_ERROR
        or max(max(r, 1 / r) for r in ratios) > MAX_ERROR_RATIO
    ):
        raise Malformed(f"its measurements of UID {uid} are off")
    return gaps
