"""The test of harm: what steps along an update do to the loss of data that it was not assigned."""

from math import sqrt

import numpy as np

from node.data.corpus import Batch
from node.data.masks import is_target
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.proof.losses import MAX_LOSS
from node.proof.meter import WorkMeter
from node.proof.work_test import Values, figure
from node.protocol.figures import Probe, WorkTest

SMALL_STEP = 0.25
"""As a share of the clipped update. An honest update's noise may undo the whole step's gain."""
TOKENS, LEAST_ROWS = 4096, 4
"""The sample is small, since losses are subtracted here and so must be taken in fp32."""
LEAST_STRETCHES = 16
"""A few long rows are cut into this many stretches, whose scatter gives the standard errors."""
LEAST_ERROR = 1e-4


class HarmTest:
    """One round's sample, and its loss before any step. The meter holds the round's weights."""

    def __init__(self, meter: WorkMeter, decoys: Batch) -> None:
        self._meter = meter
        self._rows = decoys[: max(LEAST_ROWS, TOKENS // (decoys.shape[1] - 1))]
        self._before = self._by_stretch(meter.starting_losses(self._rows))

    def probe(self, update: Ranged, kept: float, work: WorkTest | None) -> Probe:
        """`kept` is the share of the update that clipping leaves."""
        after = self._meter.losses_along(update, [kept, kept * SMALL_STEP], self._rows)
        whole, small = (self._before - self._by_stretch(losses) for losses in after)
        # A step s gains about slope * s - curvature * s * s.
        curvatures = (small / SMALL_STEP - whole) / (1 - SMALL_STEP)
        return Probe(
            work=work,
            gain=figure(float(small.mean())),
            gain_error=_error(small),
            curvature=figure(float(curvatures.mean())),
            curvature_error=_error(curvatures),
        )

    def _by_stretch(self, losses: Vector) -> Values:
        learned = np.fmin(losses.astype(np.float64), MAX_LOSS)[is_target(self._rows[:, 1:])]
        count = min(max(LEAST_STRETCHES, len(losses)), len(learned))
        stretches = np.array_split(learned, count) if count else [np.zeros(1)]
        return np.array([stretch.mean() for stretch in stretches])


def _error(values: Values) -> int:
    return figure(max(float(values.std()) / sqrt(len(values)), LEAST_ERROR))
