"""How far a proposer's figures may lie from a checker's own.

Measurements differ a little between machines and precisions. The bounds are wide enough for that,
and too narrow to turn no work into proven work. Whatever is not measured must match exactly.
"""

from collections.abc import Sequence

from node.protocol.errors import Malformed
from node.protocol.figures import Probe, Trial
from node.protocol.record import Finding, Record
from node.protocol.units import MICRO

MAX_ERROR = 0.5
"""Of one figure, in its standard errors."""
MAX_BIAS = 0.25
"""Of the mean over a round's updates, in standard errors. It holds from four updates up."""
MAX_ERROR_RATIO = 1.1
MAX_LOSS_GAP = MICRO // 500


def check_findings(theirs: Sequence[Finding], ours: Sequence[Finding]) -> None:
    if len(theirs) != len(ours):
        raise Malformed(f"it lists {len(theirs)} UIDs, not {len(ours)}")
    gaps = []
    for their, our in zip(theirs, ours, strict=True):
        for field in Finding.model_fields:
            if field == "probe" and their.probe and our.probe:
                gaps.append(_gaps(our.uid, their.probe, our.probe))
            elif getattr(their, field) != getattr(our, field):
                raise Malformed(f"it has the wrong {field} for UID {our.uid}")
    if any(abs(sum(column)) > MAX_BIAS * max(4, len(gaps)) for column in zip(*gaps, strict=True)):
        raise Malformed("its measurements all lean one way")


def _gaps(uid: int, their: Probe, our: Probe) -> list[float]:
    """How far each of their figures is from ours, in standard errors."""
    gaps = [
        (their.gain - our.gain) / our.gain_error,
        (their.curvature - our.curvature) / our.curvature_error,
    ]
    ratios = [their.gain_error / our.gain_error, their.curvature_error / our.curvature_error]
    if their.work and our.work:
        gaps.append((their.work.deviations - our.work.deviations) / MICRO)
        gaps.append((their.work.effect - our.work.effect) / our.work.effect_error)
        ratios.append(their.work.effect_error / our.work.effect_error)
    if (
        (their.work is None) != (our.work is None)
        or max(map(abs, gaps)) > MAX_ERROR
        or max(max(ratio, 1 / ratio) for ratio in ratios) > MAX_ERROR_RATIO
    ):
        raise Malformed(f"its measurements of UID {uid} are off")
    return gaps


def check_trial(theirs: Trial, ours: Trial, rolled_back: bool) -> None:
    """A record that is rolled back repeats its parent's losses of the sources, not the trial's."""
    if abs(theirs.held_out_loss - ours.held_out_loss) > MAX_LOSS_GAP:
        their_loss, our_loss = theirs.held_out_loss / MICRO, ours.held_out_loss / MICRO
        raise Malformed(f"its held-out loss is {their_loss:.4f}, not {our_loss:.4f}")
    if theirs.rise is None or abs(theirs.rise - (ours.rise or 0)) > MAX_LOSS_GAP:
        raise Malformed("its rise in loss on the drawn sample is off")
    their_losses, our_losses = theirs.source_losses, ours.source_losses
    if not rolled_back and (
        their_losses.keys() != our_losses.keys()
        or any(abs(their_losses[key] - loss) > MAX_LOSS_GAP for key, loss in our_losses.items())
    ):
        raise Malformed("its held-out losses of the sources are off")


def check_record(theirs: Record, ours: Record) -> None:
    """`ours` was derived from their findings, so the two must be equal."""
    for name in Record.model_fields:
        if getattr(theirs, name) != getattr(ours, name):
            raise Malformed(f"the field '{name}' does not follow from its findings")
