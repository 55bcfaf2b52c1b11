"""Order statistics in which some values count for more than others."""

from collections.abc import Sequence
from typing import TypeVar

N = TypeVar("N", int, float)


def weighted_quantile(pairs: Sequence[tuple[N, int]], above: int, out_of: int) -> N | None:
    """Of (value, weight) pairs, the value with `above / out_of` of the weight below it.

    On an exact tie it is the higher of the two. None if there is no weight.
    """
    remaining = above * sum(weight for _, weight in pairs)
    for value, weight in sorted(pairs):
        if (remaining := remaining - out_of * weight) < 0:
            return value
    return None


def weighted_median(pairs: Sequence[tuple[float, int]]) -> float:
    """Half-way between the two middle values if there are two. 0 if there is no weight."""
    higher = weighted_quantile(pairs, 1, 2) or 0
    lower = -(weighted_quantile([(-value, weight) for value, weight in pairs], 1, 2) or 0)
    return (lower + higher) / 2
