"""The rank test: whether a step helps the assigned sequences more than it helps the decoys."""

from math import sqrt

import numpy as np
from numpy.typing import NDArray

Gains = NDArray[np.float64]


def rank_test(assigned: Gains, decoys: Gains) -> tuple[list[float], float]:
    """2 AUC - 1 for each column, and the standard deviation of their mean under chance.

    A row is a sequence, and a column is a stretch of its positions. Stretches of one sequence are
    not independent, so the deviation is the exact one for relabelling whole rows at random.
    """
    gains = np.concatenate([assigned, decoys])
    scores = np.empty_like(gains)
    for index, column in enumerate(gains.T):
        ordered = np.sort(column)
        below = np.searchsorted(ordered, column, "left")
        above = len(column) - np.searchsorted(ordered, column, "right")
        scores[:, index] = below - above
    rows, pairs = scores.mean(axis=1), len(assigned) * len(decoys)
    variance = float(rows @ rows) / (len(gains) * (len(gains) - 1) * pairs)
    return list(scores[: len(assigned)].sum(axis=0) / pairs), sqrt(variance)
