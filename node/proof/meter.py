"""What the probe needs from a model on a device."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from node.data.corpus import Batch
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.proof.losses import LossMeter

Scores = NDArray[np.float64]
"""By sequence, half of the sequence, matrix and direction."""


class WorkMeter(LossMeter, Protocol):
    """`node.training.gradients` implements it. The weights stay on the device between updates."""

    def load(self, weights: Ranged, halfway: Ranged) -> None:
        """The round's starting weights, and those at which gradients are taken."""

    def starting_losses(self, batch: Batch) -> Vector:
        """The loss at every position, at the starting weights."""

    def losses_along(self, step: Ranged, scales: Sequence[float], batch: Batch) -> list[Vector]:
        """Likewise for each scale, with `scale * step` taken from them. No scale may be 0."""

    def study(self, band: Sequence[str], calibration: Batch, decoys: Batch) -> None:
        """Learn how to whiten these matrices' gradients, and keep the decoys' gradients."""

    def scores(self, assigned: Batch, directions: Sequence[Ranged]) -> Scores:
        """Each whitened gradient times each direction: the assigned rows, and then the decoys."""

    def release(self) -> None:
        """Free the device's memory. `load` and `study` must come before the next score."""
