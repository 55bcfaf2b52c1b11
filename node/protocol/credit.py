"""From evidence to tokens of credit.

A probe is noisy, and work is a curved function of it, so converting each probe on its own would
pay for noise. Credit is therefore linear in the unpaid probes, and the curve's slope is read off
the miner's whole track, which is far steadier.
"""

from math import sqrt

from node.protocol.calibration import estimate_work, expected_rank
from node.protocol.evidence import Reading, coverage, expectation, level
from node.protocol.record import MICRO, Arrears, Track


def accrue(arrears: Arrears, reading: Reading, signal: float, tokens: int) -> Arrears:
    return Arrears(
        tokens=arrears.tokens + tokens,
        shown=arrears.shown + round(reading.work * reading.rank * MICRO),
        expected=arrears.expected + expectation(reading.work, signal),
        headroom=arrears.headroom,
    )


def settle(arrears: Arrears, track: Track, work: float, signal: float) -> tuple[int, Arrears]:
    """The credit for a proven miner's arrears, and what is left of them."""
    shown = min(arrears.shown / arrears.expected, coverage(track))
    steady = min(level(track), coverage(track), 1.0)
    if shown <= 0 or steady <= 0:
        return 0, arrears  # A bad probe stays on the books, and counts against the next.
    slope = estimate_work(steady * expected_rank(work, signal), work, signal) / (work * steady)
    # Claiming more than was done must pay less than an honest claim, even on a lucky streak.
    slope *= sqrt(sqrt(steady))
    limit = arrears.tokens + arrears.headroom
    credit = min(round(arrears.tokens * shown * slope), limit)
    return credit, Arrears(headroom=min(limit - credit, arrears.tokens))
