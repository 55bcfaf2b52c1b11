"""Measuring a model's loss at given weights."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from node.data.corpus import Batch, Corpus
from node.protocol.units import MICRO
from node.reduce.layout import Vector
from node.reduce.vectors import Ranged

MAX_LOSS = 100.0
"""Higher losses, and NaN, count as this."""


class LossMeter(Protocol):
    """A model on a device, as `node.training` implements it."""

    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        """The loss at every position of every row."""


def bounded_losses(meter: LossMeter, weights: Ranged, batch: Batch) -> NDArray[np.float64]:
    return np.fmin(meter.measure(weights, batch).astype(np.float64), MAX_LOSS)


def held_out_loss(meter: LossMeter, corpus: Corpus, weights: Ranged) -> int:
    """The mean loss on the sequences that nobody trains on, in millionths of a nat."""
    return round(float(bounded_losses(meter, weights, corpus.held_out).mean()) * MICRO)
