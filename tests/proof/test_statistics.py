import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from node.proof import work_test
from node.proof.ranks import rank_test
from node.protocol.units import MICRO

ASSIGNED, DECOYS = 48, 96


def measured(scores, assigned=range(ASSIGNED), decoys=range(DECOYS)):
    found = work_test.test_work(scores, np.array(assigned), np.array(decoys))
    return np.array([found.deviations, found.effect, found.effect_error]) / MICRO


def noise(random):
    """By row, half, matrix and direction. The update's scores share a drift with the others."""
    scores = random.standard_normal((ASSIGNED + DECOYS, 2, 1, 3))
    scores[..., 0] += 2 * scores[..., 1]
    return scores


def effect_of(gains):
    random, found = np.random.default_rng(0), []
    for _ in range(30):
        scores = noise(random)
        scores[:ASSIGNED, :, 0, 0] += gains
        found.append(measured(scores)[1])
    return np.mean(found)


def test_without_work_the_deviations_are_standard_even_with_heavy_tails():
    random = np.random.default_rng(0)
    found = [measured(noise(random) ** 3)[0] for _ in range(1000)]
    assert abs(np.mean(found)) < 0.1 and np.std(found) == pytest.approx(1, abs=0.07)


def test_rows_from_one_download_count_for_less():
    random, found = np.random.default_rng(0), []
    clusters = np.arange(ASSIGNED + DECOYS) // 8
    for _ in range(500):
        scores = noise(random)
        scores[..., 0] += random.standard_normal(clusters.max() + 1)[clusters, None, None]
        found.append(measured(scores, clusters[:ASSIGNED], clusters[ASSIGNED:])[0])
    assert np.std(found) < 1.15


def test_the_stated_error_of_an_effect_is_about_its_scatter():
    random, found = np.random.default_rng(0), []
    for _ in range(300):
        scores = noise(random)
        scores[:ASSIGNED, ..., 0] += 1
        found.append(measured(scores)[1:])
    effects, errors = np.transpose(found)
    assert effects.std() == pytest.approx(errors.mean(), rel=0.2)


def test_the_same_gain_counts_for_less_on_half_of_the_rows_or_of_each_row():
    even = effect_of(2.0)
    half_the_rows = effect_of(4.0 * (np.arange(ASSIGNED) % 2)[:, None])
    assert half_the_rows < 0.7 * even and effect_of(np.array([4.0, 0.0])) < 0.4 * even


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_scores_without_information_show_no_work(value):
    assert list(measured(np.full((ASSIGNED + DECOYS, 2, 3, 2), value))[:2]) == [0, 0]


def test_the_rank_statistic_is_the_mann_whitney_auc_with_ties():
    assigned, decoys = (
        np.random.default_rng(n).integers(0, 5 + n, (20 + n, 1)) * 1.0 for n in (3, 0)
    )
    auc = mannwhitneyu(assigned[:, 0], decoys[:, 0]).statistic / (23 * 20)
    assert rank_test(assigned, decoys)[0] == pytest.approx([2 * auc - 1])


def test_the_stated_error_holds_when_windows_are_correlated():
    random, scores = np.random.default_rng(0), []
    for _ in range(2000):
        gains = random.standard_normal((60, 1)) + random.standard_normal((60, 4))
        ranks, error = rank_test(gains[:12], gains[12:])
        scores.append(np.mean(ranks) / error)
    assert np.std(scores) == pytest.approx(1, abs=0.05) and abs(np.mean(scores)) < 0.07
