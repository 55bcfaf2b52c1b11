"""From a rank statistic to an amount of work.

Work is counted in full rounds. The more sequences an update was trained on, the less each one
stands out, roughly with the square root of their number. One figure, the `signal`, says how well
they stand out in this round. It is read off the miners themselves.

Only +, -, *, / and sqrt appear here. IEEE 754 fixes their results, so all machines agree.
"""

from collections.abc import Sequence
from math import copysign, sqrt
from typing import TypeVar

N = TypeVar("N", int, float)


def expected_rank(work: float, signal: float) -> float:
    """The statistic of a miner that trained on all of the `work` that it claims."""
    return signal / sqrt(work + signal * signal)


def implied_signal(rank: float, work: float) -> float:
    """The signal at which an honest claim of `work` would score `rank`."""
    rank = min(max(rank, 0.0), 0.999)
    return rank * sqrt(work / (1 - rank * rank))


def estimate_work(rank: float, claimed: float, signal: float) -> float:
    """The work behind a statistic, with its sign, and at most the claim in size.

    Doing x of a claim scores (x / claimed) * expected_rank(x), and this solves for x. So the
    result does not depend on how much more than x was claimed.
    """
    shown, power = (rank * claimed) * (rank * claimed), signal * signal
    work = (shown + sqrt(shown * shown + 4 * shown * power * power)) / (2 * power)
    return copysign(min(work, claimed), rank)


def weighted_median(pairs: Sequence[tuple[N, int]], default: N) -> N:
    """The lower median of (value, weight) pairs."""
    remaining = sum(weight for _, weight in pairs)
    for value, weight in sorted(pairs):
        if (remaining := remaining - 2 * weight) <= 0:
            return value
    return default
