"""A node's device in the simulator, on which judging and training take virtual time."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from node.data.corpus import Batch
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.proof.meter import Scores
from tests.sim.time import VirtualLoop
from tests.sim.toy import Bigram


def _spend(seconds: float) -> None:
    loop = asyncio.get_running_loop()
    assert isinstance(loop, VirtualLoop)
    loop.spent += seconds


class Pauses(NamedTuple):
    """The seconds for which a miner's device stands still, once a round each."""

    submitting: float = 0.0
    loading: float = 0.0


class TimedTrainer(Bigram):
    """The toy model on a device whose seconds for each sequence may change at any time."""

    def __init__(self, seconds: Callable[[], float], pauses: Pauses) -> None:
        super().__init__()
        self._seconds, self._pauses = seconds, pauses

    def set_weights(self, weights: Ranged) -> None:
        _spend(self._pauses.loading)
        super().set_weights(weights)

    def optimizer_state(self) -> dict[str, NDArray[Any]]:
        _spend(self._pauses.submitting)
        return super().optimizer_state()

    def step(self, batch: Batch, rate: float) -> float:
        _spend(self._seconds() * len(batch))
        return super().step(batch, rate)


class TimedMeter(Bigram):
    """The toy model, as slow as a large one: each sequence that it passes costs `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def _spend(self, batch: Batch) -> None:
        _spend(self.seconds * len(batch))

    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        self._spend(batch)
        return super().measure(weights, batch)

    def scores(self, assigned: Batch, directions: Sequence[Ranged]) -> Scores:
        self._spend(assigned)
        return super().scores(assigned, directions)
