"""How far a record's measurements may lie from an auditor's own.

They differ a little between machines and precisions. The bounds are wide enough for that, and too
narrow to turn no work into proven work.
"""

from collections.abc import Mapping

from node.protocol.errors import Malformed
from node.protocol.figures import Probe, Trial
from node.protocol.record import Outcome, Record
from node.protocol.units import MICRO
from node.protocol.verdicts.credit import CLEARLY

MAX_ERROR = 1.0
"""Of one figure, in its standard errors."""
MAX_BIAS = 0.5
"""Of the mean over a round's updates, in standard errors. It holds from four updates up."""
MAX_ERROR_RATIO = 1.5
MAX_LOSS_GAP = MICRO // 500


def check_probes(record: Record, ours: Mapping[int, Probe]) -> None:
    probed = (entry.finding for entry in record.entries)
    gaps = [_gaps(f.uid, f.probe, ours[f.uid]) for f in probed if f.probe]
    if any(abs(sum(column)) > MAX_BIAS * max(4, len(gaps)) for column in zip(*gaps, strict=True)):
        raise Malformed("its measurements all lean one way")


def _gaps(uid: int, their: Probe, our: Probe) -> list[float]:
    """How far each of their figures is from ours, in standard errors."""
    gaps = [
        (their.gain - our.gain) / our.gain_error,
        (their.curvature - our.curvature) / our.curvature_error,
    ]
    ratios = [their.gain_error / our.gain_error, their.curvature_error / our.curvature_error]
    # The scores of an update that changes nothing are rounding errors, and differ on each device.
    tests = [test for test in (their.work, our.work) if test]
    if len(tests) == 2 and max(test.deviations for test in tests) >= CLEARLY * MICRO:
        theirs, ours = tests
        gaps.append((theirs.deviations - ours.deviations) / MICRO)
        gaps.append((theirs.effect - ours.effect) / ours.effect_error)
        ratios.append(theirs.effect_error / ours.effect_error)
    else:
        gaps += [0, 0]
    if (
        len(tests) == 1
        or max(map(abs, gaps)) > MAX_ERROR
        or max(max(ratio, 1 / ratio) for ratio in ratios) > MAX_ERROR_RATIO
    ):
        raise Malformed(f"its measurements of UID {uid} are off")
    return gaps


def check_trial(record: Record, ours: Trial) -> None:
    """A record that is rolled back repeats its parent's losses of the sources, not the trial's."""
    if abs(record.trial_loss - ours.held_out_loss) > MAX_LOSS_GAP:
        their_loss, our_loss = record.trial_loss / MICRO, ours.held_out_loss / MICRO
        raise Malformed(f"its held-out loss is {their_loss:.4f}, not {our_loss:.4f}")
    if record.loss_rise is None or abs(record.loss_rise - (ours.rise or 0)) > MAX_LOSS_GAP:
        raise Malformed("its rise in loss on the drawn sample is off")
    their_losses, our_losses = record.source_losses, ours.source_losses
    if record.outcome is Outcome.APPLIED and (
        their_losses.keys() != our_losses.keys()
        or any(abs(their_losses[key] - loss) > MAX_LOSS_GAP for key, loss in our_losses.items())
    ):
        raise Malformed("its held-out losses of the sources are off")
