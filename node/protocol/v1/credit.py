"""From evidence to tokens of credit.

A probe is noisy, and work is a curved function of it, so converting each probe on its own would
pay for noise. Credit is therefore linear in the probes, and the curve's slope is read off the
miner's track (the sums over its recent probes), which is far steadier. Claims stay open until
their probes together give a precise figure. Until then each round pays an advance, and a later
round corrects it.
"""

from math import sqrt

from node.protocol.units import MICRO
from node.protocol.v1.calibration import estimate_work, expected_rank
from node.protocol.v1.evidence import Reading, coverage, expectation, level
from node.protocol.v1.figures import Arrears, Track

PRECISION = 0.08
"""The relative error at which claims are closed."""
ALLOWANCE = 0.92
"""Showing this share of what the best peers show counts as all of the claim."""


def accrue(arrears: Arrears, reading: Reading, signal: float, tokens: int) -> Arrears:
    error = reading.work * reading.error
    return Arrears(
        tokens=arrears.tokens + tokens,
        shown=arrears.shown + round(reading.work * reading.rank * MICRO),
        noise=arrears.noise + round(error * error * MICRO),
        expected=arrears.expected + expectation(reading.work, signal),
        paid=arrears.paid,
        headroom=arrears.headroom,
    )


def credit_due(arrears: Arrears, track: Track, work: float, signal: float) -> tuple[int, Arrears]:
    """A proven miner's credit for this round, and the claims that are still open after it."""
    limit = arrears.tokens + arrears.headroom
    earned = min(round(arrears.tokens * _share(arrears, track, work, signal)), limit)
    credit = max(0, earned - arrears.paid)
    if earned <= 0 or sqrt(arrears.noise * MICRO) > PRECISION * arrears.expected:
        return credit, arrears.model_copy(update={"paid": arrears.paid + credit})
    headroom = min(limit - earned, arrears.tokens // 2)
    return credit, Arrears(paid=arrears.paid + credit - earned, headroom=headroom)


def _share(arrears: Arrears, track: Track, work: float, signal: float) -> float:
    shown = min(arrears.shown / arrears.expected, coverage(track)) / ALLOWANCE
    steady = min(min(level(track), coverage(track)) / ALLOWANCE, 1.0)
    if shown <= 0 or steady <= 0:
        return 0.0
    slope = estimate_work(steady * expected_rank(work, signal), work, signal) / (work * steady)
    # Luck pays an overstated claim more than bad luck costs it, so doubt counts against one.
    doubt = sqrt(track.noise * MICRO) / (PRECISION * track.expected)
    return shown * slope / (1 + doubt * doubt * max(0, ALLOWANCE - steady))
