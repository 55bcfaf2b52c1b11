"""From the scores of assigned sequences and decoys to a test of work."""

from math import erf, sqrt

import numpy as np
from numpy.typing import NDArray

from node.data.corpus import Clusters
from node.proof.meter import Scores
from node.proof.ranks import rank_test
from node.protocol.figures import LIMIT, WorkTest
from node.protocol.units import MICRO

Values = NDArray[np.float64]
REMOVED = 0.9
"""The share of the common drift that is taken out of a score. Of an update that is nothing but
drift, taking out all would leave only rounding errors, on which validators would differ."""
UNEVENNESS = 0.35
"""How much the effect of honest training varies from row to row, as a share of its mean."""
REPEATABILITY = 0.03
"""The least relative error of an effect, as precisions differ by a part of that."""


def figure(value: float, least: int = -LIMIT) -> int:
    """In a record's units and bounds."""
    return min(max(round(value * MICRO), least), LIMIT)


def test_work(scores: Scores, assigned: Clusters, decoys: Clusters) -> WorkTest:
    """The first direction of `scores` is the update's. The others are drift that it may share."""
    count = len(assigned)
    scores = np.nan_to_num(scores, nan=0.0, posinf=0.0, neginf=0.0)

    # Nothing in this one depends on which rows are assigned, so its rate of false passes is exact.
    blind = _own_parts(scores, scores - scores.mean(axis=0)).sum(axis=0)[:, None]
    (rank,), rank_error = rank_test(blind[:count], blind[count:])

    # Here each group is centred apart, or a large effect would count towards its own noise.
    groups = np.split(scores, [count])
    halves = _own_parts(scores, np.concatenate([group - group.mean(axis=0) for group in groups]))
    # A row counts by its weaker half, so training on a part of each sequence shows little work.
    weaker = (halves - halves[:, count:].mean(axis=1, keepdims=True)).min(axis=0)
    ours, theirs = np.split(weaker, [count])
    if not (spread := float(theirs.std())) or not rank_error:
        return WorkTest(deviations=0, effect=0, effect_error=figure(sqrt(1 / count)))
    effect = _even_part(float(ours.mean() - theirs.mean()) / spread, ours, theirs)

    inflation = _cluster_inflation(theirs, assigned, decoys)
    variance = (1 / count + 1 / len(theirs)) * inflation + effect**2 / (2 * len(theirs))
    variance += (UNEVENNESS * effect) ** 2 / count
    return WorkTest(
        deviations=figure(rank / (rank_error * sqrt(inflation))),
        effect=figure(effect),
        effect_error=figure(sqrt(variance + (REPEATABILITY * effect) ** 2), least=1),
    )


def _even_part(effect: float, assigned: Values, decoys: Values) -> float:
    """The effect, cut down if the ranks show that only some of the assigned rows carry it."""
    (rank,), _ = rank_test(assigned[:, None], decoys[:, None])
    size = max(abs(effect), 1e-6)
    rank_if_even = erf(size / sqrt(4 + 2 * (UNEVENNESS * size) ** 2))
    return min(effect, size * rank / rank_if_even)


def _own_parts(scores: Scores, centred: Scores) -> Values:
    """By half and row. Both halves are scaled to the same noise."""
    halves = []
    for half in (0, 1):
        own, noise = _own_part(scores[:, half], centred[:, half])
        halves.append(own / (noise.std() or 1))
    return np.array(halves)


def _own_part(scores: Values, centred: Values) -> tuple[Values, Values]:
    """Each row's score without the drift, summed over matrices that all count alike."""
    total, noise = np.zeros((2, len(scores)))
    for matrix in range(scores.shape[1]):
        drift = centred[:, matrix, 1:]
        sizes = np.maximum(drift.std(axis=0), 1e-300)
        # A little damping keeps the fit steady when two kinds of drift are nearly the same.
        gram = (drift / sizes).T @ (drift / sizes) + 0.01 * len(drift) * np.eye(len(sizes))
        slopes = np.linalg.solve(gram, (drift / sizes).T @ centred[:, matrix, 0]) / sizes
        weights = np.concatenate([[1.0], -REMOVED * slopes])
        if spread := float((centred[:, matrix] @ weights).std()):
            total += scores[:, matrix] @ weights / spread
            noise += centred[:, matrix] @ weights / spread
    return total, noise


def _cluster_inflation(decoy_scores: Values, assigned: Clusters, decoys: Clusters) -> float:
    """How much more the gap varies by chance because rows of one download resemble each other.

    The resemblance is measured on the decoys. It is 1 for rows that were drawn one by one.
    """
    _, members, sizes = np.unique(decoys, return_inverse=True, return_counts=True)
    if not (pairs := int(sizes @ (sizes - 1))):
        return 1.0
    standard = (decoy_scores - decoy_scores.mean()) / decoy_scores.std()
    sums = np.bincount(members, standard)
    # A few downloads give only a rough estimate, so it is raised to stay on the safe side.
    estimate = float(sums @ sums - len(standard)) / pairs * (1 + 4 / len(sizes))
    alike = min(max(estimate, 0.0), 1.0)

    def variance(clusters: Clusters, resemblance: float) -> float:
        counts = np.unique(clusters, return_counts=True)[1]
        return (1 + resemblance * (float(counts @ counts) / len(clusters) - 1)) / len(clusters)

    clustered, independent = (variance(assigned, r) + variance(decoys, r) for r in (alike, 0.0))
    return clustered / independent
