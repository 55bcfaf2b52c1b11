"""What a step along an update does to the loss of data that it was not assigned."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.protocol.figures import Probe
from node.protocol.spec import ScoringSpec
from node.protocol.units import MICRO
from node.protocol.verdicts.credit import CLEARLY
from node.protocol.weighted import weighted_quantile

REPEATED_HARM = 2 * CLEARLY
"""Standard errors of harm, summed over rounds, that count like one clear case."""
MEMORY = 0.95
"""The share of a hotkey's harm that lasts from one probe to the next."""


def assess(scoring: ScoringSpec, probe: Probe, earlier: int) -> tuple[int, bool]:
    """A hotkey's recent harm with this probe added, and whether the update counts as harmful.

    Good rounds pay off earlier harm, but build no store of goodwill.
    """
    harm = (-probe.gain - scoring.harm_margin * MICRO) / probe.gain_error
    total = min(max(0.0, MEMORY * earlier / MICRO + harm), 2 * REPEATED_HARM)
    return round(total * MICRO), harm >= CLEARLY or (harm > 0 and total >= REPEATED_HARM)


def rise(probe: Probe, step: float) -> float:
    """What this share of the clipped update adds to the loss, in nats.

    A step s gains slope * s - curvature * s * s, and `gain` is that of a quarter step.
    """
    slope = 4 * probe.gain + probe.curvature / 4
    return (probe.curvature * step - slope) * step / MICRO


def doubt(probe: Probe) -> float:
    """The most that chance can have added to the rise of a whole step, in nats."""
    return CLEARLY * (4 * probe.gain_error + 0.75 * probe.curvature_error) / MICRO


@dataclass(frozen=True)
class UsualStep:
    """What a round's typical update does. It decides weights in the aggregate, and never pay."""

    gain: int
    most_curvature: float
    """Clipping by norm treats all weights alike. This ceiling goes by their effect on the loss."""


def usual_step(scoring: ScoringSpec, probes: Sequence[tuple[Probe, int]]) -> UsualStep:
    """From these probes, each with its say and with one error's benefit of the doubt.

    The gain is that of the upper three tenths, so that useless updates cannot set it by numbers.
    """
    gain = weighted_quantile([(p.gain - p.gain_error, say) for p, say in probes], 7, 10)
    highs = [(p.curvature + p.curvature_error, say) for p, say in probes]
    curvature = max(0, weighted_quantile(highs, 1, 2) or 0)
    margin = scoring.harm_margin * MICRO
    return UsualStep(gain or 0, scoring.clip_ratio * scoring.clip_ratio * curvature + margin)


def helpfulness(probe: Probe, usual: UsualStep) -> float:
    """Lowers the weight of an update that neither helps nor harms, and would dilute the others."""
    if usual.gain <= 0:
        return 1.0
    share = min(max((probe.gain + 2 * probe.gain_error) / (0.8 * usual.gain), 0.25), 1.0)
    return share * share


def restraint(probe: Probe, usual: UsualStep) -> float:
    """Lowers the weight of an update that helps in a small step, and overshoots in a whole one."""
    curvature = probe.curvature - CLEARLY * probe.curvature_error
    return usual.most_curvature / curvature if curvature > usual.most_curvature else 1.0
