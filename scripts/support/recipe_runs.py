"""The runs behind scripts/bench-recipes: honest miners in one process, without a judge."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice, pairwise
from typing import Any

import numpy as np

from node.exchange.codecs import TwoBit
from node.exchange.exchange import Exchange, Part
from node.exchange.layout import Vector
from node.proof.losses import held_out_loss
from node.protocol.spec import ExchangeSpec
from node.protocol.units import FACTOR_UNIT
from node.protocol.verdicts.momentum import swarm_momentum
from node.runs.genesis import Created
from node.training.trainer import Trainer

BATCH = 4
Curve = list[tuple[float, float]]
"""The bytes that a miner has sent and received, and the held-out loss, at six points of a run."""


@dataclass(frozen=True)
class Recipe:
    """One way to train together."""

    rate: float
    """Where the search for the learning rate starts."""
    optimizer: str = "muon"
    exchange: Mapping[str, Any] = field(default_factory=dict)
    overlaps: bool = False
    batches: tuple[int, ...] = (BATCH,)
    """The miners' batch sizes, repeated as often as the swarm needs."""


def _plain_outer_step(rate: float, momentum: float) -> dict[str, Any]:
    return {"codec": "fp32", "outer_learning_rate": rate, "outer_momentum": momentum}


RECIPES = {
    "alone": Recipe(6e-3),
    "every-step": Recipe(12e-3),
    "diloco": Recipe(3e-3, "adamw", _plain_outer_step(0.7, 0.9)),
    "templar": Recipe(3e-3, "adamw", _plain_outer_step(1.0, 0.0)),
    "fp32": Recipe(12e-3, exchange={"codec": "fp32"}),
    "2bit": Recipe(12e-3),
    "2bit-overlap": Recipe(12e-3, overlaps=True),
    "2bit-unequal": Recipe(12e-3, batches=(2, 2, 4, 8)),
    "thin": Recipe(6e-3, exchange={"codec": "thin"}),
}


@dataclass(frozen=True)
class Case:
    """What one run is made of."""

    recipe: str
    rate: float
    miners: int
    rounds: int
    steps: int
    seed: int
    bf16: bool
    exchange: Mapping[str, Any]
    training: Mapping[str, Any]


def _templar_encode(change: Vector, residual: Vector) -> tuple[Vector, Vector]:
    """The top 64 of each 4,096, at two bits, with error feedback that decays by 0.95."""
    wanted = np.pad(0.95 * residual + change, (0, -len(change) % 4096)).reshape(-1, 4096)
    top, sent = np.argpartition(np.abs(wanted), -64)[:, -64:], np.zeros_like(wanted)
    values = np.take_along_axis(wanted, top, 1).ravel()
    rounded = TwoBit().decode(TwoBit().encode(values), len(values))
    np.put_along_axis(sent, top, rounded.reshape(-1, 64), 1)
    return sent.ravel()[: len(change)], (wanted - sent).ravel()[: len(change)]


class Swarm:
    """The miners of one run. With one seed, every recipe sees the same sequences at each step."""

    def __init__(self, made: Created, case: Case) -> None:
        self._made, self._case, self._recipe = made, case, RECIPES[case.recipe]
        self._batches = {
            "alone": [BATCH],
            # Averaged gradients are those of one larger batch.
            "every-step": [BATCH * case.miners],
        }.get(case.recipe) or list(islice(cycle(self._recipe.batches), case.miners))
        changes = {"learning_rate": case.rate, "optimizer": self._recipe.optimizer}
        changes |= {"batch_size": min(16, max(self._batches)), "inner_steps": case.steps}
        self._training = made.run.spec.training.model_copy(update={**changes, **case.training})
        self._spec = ExchangeSpec(piece_size=1 << 15, **{**self._recipe.exchange, **case.exchange})
        self._state, self._traffic = made.state, 0.0
        self._size = made.state.layout.size
        self._exchange = Exchange(self._spec, self._size)
        made.model.set_weights(self._state.weights)
        self._trainers = [
            Trainer(deepcopy(made.model), self._training, bf16=case.bf16) for _ in self._batches
        ]
        self._residuals = [np.zeros(self._size, np.float32) for _ in self._batches]

    def train(self) -> Curve:
        case, curve = self._case, []
        overlap, done = case.steps // 5 * self._recipe.overlaps, 0
        for number in range(1, case.rounds + 1):
            self._take(range(done, done := number * case.steps))
            weights = self._trainers[0].weights()
            if case.recipe == "every-step":
                self._traffic += case.steps * 4 * (1 - 1 / case.miners) * 4 * self._size
            elif case.recipe != "alone":
                weights = self._settle(range(done, done := done + overlap * (number < case.rounds)))
            if (case.rounds - number) % max(1, case.rounds // 6) == 0:
                loss = held_out_loss(self._made.model, self._made.corpus, weights) / 1e6
                curve.append((self._traffic, loss))
        return curve

    def _take(self, steps: Iterable[int]) -> None:
        corpus, bounds = self._made.corpus, list(accumulate(self._batches, initial=0))
        for step in steps:
            random = np.random.default_rng([self._case.seed, step])
            batch = corpus.batch(random.integers(len(corpus), size=bounds[-1]))
            rate = self._training.rate(step, self._case.rounds)
            for trainer, (start, stop) in zip(self._trainers, pairwise(bounds), strict=True):
                trainer.step(batch[start:stop], rate)

    def _settle(self, overlapped: range) -> Vector:
        """Average the miners' changes, while they take these steps. Returns the new weights."""
        submitted = [trainer.weights() for trainer in self._trainers]
        shares = [FACTOR_UNIT * batch // sum(self._batches) for batch in self._batches]
        aggregate = [
            self._exchange.reduce(index, map(Part, shares, shares, pieces))
            for index, pieces in enumerate(zip(*self._encode(submitted), strict=True))
        ]
        spec = self._spec
        if self._recipe.optimizer == "muon":  # The others keep their own projects' settings.
            spec = spec.model_copy(update={"outer_momentum": swarm_momentum(spec, shares)})
        stepping, before = Exchange(spec, self._size), self._state
        self._state = stepping.step(before, aggregate)
        self._take(overlapped)
        for trainer, own in zip(self._trainers, submitted, strict=True):
            resumed = stepping.resumed(before, self._state, own)[0 : self._size]
            trainer.set_weights(resumed + (trainer.weights() - own))
        self._traffic += self._round_traffic(sum(map(len, aggregate)))
        return self._state.weights

    def _encode(self, submitted: list[Vector]) -> list[list[bytes]]:
        templar, sent = self._case.recipe == "templar", []
        encode: Any = _templar_encode if templar else self._exchange.encode
        for uid, own in enumerate(submitted):
            update, self._residuals[uid] = encode(self._state.weights - own, self._residuals[uid])
            sent.append(update)
        if not templar:
            return sent
        # Each value is the mean over the miners that sent one.
        mean = np.sum(sent, 0) / np.maximum(np.count_nonzero(sent, 0), 1, dtype=np.float32)
        return [self._exchange.encode(mean, 0 * mean)[0]] * len(sent)

    def _round_traffic(self, aggregate: int) -> float:
        miners, update = self._case.miners, sum(self._exchange.sizes)
        if self._case.recipe == "templar":  # Its own goes to a bucket, and it reads all the others.
            return miners * self._size * 0.15 / 8
        delivery = update * (self._case.recipe != "diloco")
        return delivery + 2 * (1 - 1 / miners) * (update + aggregate)
