"""The rank test."""

from math import sqrt

import numpy as np
from numpy.typing import NDArray

Gains = NDArray[np.float64]


def rank_test(assigned: Gains, decoys: Gains) -> tuple[float, float]:
    """2 AUC - 1, averaged over the columns, and its standard deviation under chance.

    A row is a sequence, and a column is a stretch of its positions. Stretches of one sequence are
    not independent, so the deviation is the exact one for relabelling whole rows at random.
    """
    gains = np.concatenate([assigned, decoys])
    scores = np.zeros(len(gains))
    for column in gains.T:
        ordered = np.sort(column)
        below = np.searchsorted(ordered, column, "left")
        above = len(column) - np.searchsorted(ordered, column, "right")
        scores += (below - above) / gains.shape[1]
    pairs = len(assigned) * len(decoys)
    variance = float(scores @ scores) / (len(gains) * (len(gains) - 1) * pairs)
    return float(scores[: len(assigned)].sum()) / pairs, sqrt(variance)
