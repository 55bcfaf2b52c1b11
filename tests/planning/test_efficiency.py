"""The plan's estimate, against what `scripts/bench-efficiency --seed 101` measured."""

import pytest

from node.planning.efficiency import Training

TOKENS = 3_145_728


@pytest.mark.parametrize(
    ("miners", "steps", "overlap_steps", "measured"),
    [(4, 12, 2, 0.69), (16, 6, 1, 0.54), (64, 3, 0, 0.29)],
)
def test_the_estimate_is_within_a_quarter(miners, steps, overlap_steps, measured):
    training = Training(miners, 128, overlap_steps / steps, TOKENS / 128 / steps, TOKENS)
    assert training.efficiency() == pytest.approx(measured, rel=0.25)
