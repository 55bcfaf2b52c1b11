"""From credit to a score, by which the pay is divided.

The score is the plain mean of the credit of the last rounds. Unlike a fading average, it brings a
newcomer level with a veteran in a fixed time, and every token is still paid for equally long.
"""

from node.protocol.figures import Standing
from node.protocol.spec import ScoringSpec
from node.protocol.units import MICRO

MOST_AVERAGED_ROUNDS = 100
"""Each record holds this many credits of every hotkey, at most."""


def averaged_rounds(scoring: ScoringSpec) -> int:
    return min(scoring.average_rounds, MOST_AVERAGED_ROUNDS)


def with_credit(scoring: ScoringSpec, standing: Standing, credit: int) -> Standing:
    span = averaged_rounds(scoring)
    recent = (*standing.recent, credit)[-span:]
    totals = {
        "credit": standing.credit + credit,
        "recent": recent if any(recent) else (),
        "score": sum(recent) * MICRO // span,
    }
    return standing.model_copy(update=totals)
