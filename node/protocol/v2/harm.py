"""What a step along an update does to the loss of data that it was not assigned."""

from collections.abc import Sequence
from math import sqrt

from node.protocol.spec import ScoringSpec
from node.protocol.units import MICRO
from node.protocol.v2.credit import CLEARLY, MEMORY
from node.protocol.v2.figures import Probe
from node.protocol.weighted import weighted_quantile

REPEATED_HARM = 2 * CLEARLY
"""Standard errors of harm, summed over rounds, that count like one clear case."""


def assess(scoring: ScoringSpec, probe: Probe, earlier: int) -> tuple[int, bool]:
    """A hotkey's recent harm with this probe added, and whether the update counts as harmful.

    Good rounds pay off earlier harm, but build no store of goodwill.
    """
    harm = (-probe.gain - scoring.harm_margin * MICRO) / probe.gain_error
    total = min(max(0.0, MEMORY * earlier / MICRO + harm), 2 * REPEATED_HARM)
    return round(total * MICRO), harm >= CLEARLY or (harm > 0 and total >= REPEATED_HARM)


def usual_gain(probes: Sequence[tuple[Probe, int]]) -> int:
    """The median over these (probe, tokens), less its error."""
    return weighted_quantile([(p.gain - p.gain_error, tokens) for p, tokens in probes], 1, 2) or 0


def helpfulness(probe: Probe, usual: int) -> float:
    """What an update's weight in the aggregate is multiplied by. It changes no pay.

    Without it, updates that neither help nor harm would water the aggregate down.
    """
    if usual <= 0:
        return 1.0
    share = min(max((probe.gain + 2 * probe.gain_error) / (0.8 * usual), 0.25), 1.0)
    return share * share


def most_curvature(scoring: ScoringSpec, probes: Sequence[tuple[Probe, int]]) -> float:
    """Clipping by norm treats all weights alike. This ceiling goes by their effect on the loss."""
    highs = [(probe.curvature + probe.curvature_error, tokens) for probe, tokens in probes]
    usual = max(0, weighted_quantile(highs, 1, 2) or 0)
    return scoring.clip_ratio * scoring.clip_ratio * usual + scoring.harm_margin * MICRO


def restraint(probe: Probe, most: float) -> float:
    """What an update is scaled by, so that it overshoots little more than the usual one does."""
    curvature = probe.curvature - CLEARLY * probe.curvature_error
    return sqrt(most / curvature) if curvature > most else 1.0
