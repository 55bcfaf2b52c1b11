"""The outer momentum, which follows the size of the swarm from round to round."""

from collections.abc import Sequence
from math import sqrt

from node.protocol.spec import ExchangeSpec

USUAL_MINERS = 4
"""A spec's `outer_momentum` is meant for swarms of up to this many."""
MOST_MOMENTUM = 0.9


def swarm_momentum(spec: ExchangeSpec, shares: Sequence[int]) -> float:
    """For an aggregate of updates with these shares.

    The mean of more updates is less noisy and can be followed further, so the momentum's memory
    grows with the root of their number. Slight updates count as parts of one. A thin aggregate
    holds other values as the swarm grows, rather than better ones, and keeps the spec's momentum.
    """
    given = spec.outer_momentum
    miners = sum(shares) ** 2 / max(1, sum(share * share for share in shares))
    if miners <= USUAL_MINERS or spec.codec == "thin":
        return given
    memory = given / (1 - given) * sqrt(miners / USUAL_MINERS)
    return max(given, min(memory / (1 + memory), MOST_MOMENTUM))
