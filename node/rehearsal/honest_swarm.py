"""Honest miners in one process, with the real trainer, codec, overlap and outer step.

There is no judge, so a round costs little more than its training. That suits questions of learning.
"""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from node.data.corpus import Stream
from node.exchange.exchange import MAX_VALUE, Exchange, Part
from node.exchange.layout import Vector
from node.miner.local_model import Diverged
from node.proof.losses import held_out_loss
from node.protocol.spec import Recipe, TrainingSpec
from node.protocol.units import FACTOR_UNIT, MICRO
from node.protocol.verdicts.momentum import swarm_momentum
from node.runs.genesis import Created
from node.training.model import LanguageModel
from node.training.trainer import Trainer

SHARES_OF_THE_DEVICE = 2
"""A micro-batch may take only a part of the free memory, as more miners may join."""


def pace(training: TrainingSpec, speed: float) -> tuple[int, int]:
    """The steps and the batch size of a miner that is this many times as fast as the usual one.

    It takes fewer steps only at the smallest batch.
    """
    sizes, wanted = training.batch_sizes, training.batch_size * speed
    size = min(max(round(wanted), sizes[0]), sizes[-1])
    return max(1, round(training.inner_steps * min(1, wanted / sizes[0]))), size


def own_trainer(model: LanguageModel, spec: Recipe, bf16: bool) -> Trainer:
    """A trainer for a copy of the model. All copies share a LoRA run's base."""
    frozen = {id(p): p for p in model.module.parameters() if not p.requires_grad}
    trainer = Trainer(deepcopy(model, frozen), spec.training, bf16=bf16)
    trainer.fit(spec.data.sequence_length, trainer.room() // SHARES_OF_THE_DEVICE)
    return trainer


class HonestSwarm:
    """Trains a new run's model under `spec`, whose model and data must be the run's.

    With one seed, every swarm draws the same sequences in the same order.
    """

    def __init__(
        self, made: Created, spec: Recipe, speeds: Sequence[float], seed: int, bf16: bool = False
    ) -> None:
        self.made, self.spec, self.state = made, spec, made.state
        self.rounds = self.tokens = 0
        self.exchange = Exchange(spec.exchange, made.state.layout.size)
        self._stream, self._drawn = Stream("rehearsal", "", str(seed)), 0
        self._paces = [pace(spec.training, speed) for speed in speeds]
        made.model.set_weights(made.state.weights)
        self._trainers = [own_trainer(made.model, spec, bf16) for _ in speeds]
        self.residuals: list[Vector] = [np.zeros_like(made.state.weights) for _ in speeds]
        work = [steps * size for steps, size in self._paces]
        self.shares = [FACTOR_UNIT * each // sum(work) for each in work]

    def loss(self) -> float:
        """On the held-out data, in nats."""
        return held_out_loss(self.made.model, self.made.corpus, self.state.weights) / MICRO

    def play(self, rounds: int) -> "HonestSwarm":
        for _ in range(rounds):
            self._play_round()
        return self

    def _play_round(self) -> None:
        training, before = self.spec.training, self.state
        overlaps = [
            steps * training.overlap_steps // training.inner_steps for steps, _ in self._paces
        ]
        for uid, (steps, size) in enumerate(self._paces):
            self._train(uid, range(overlaps[uid] if self.rounds else 0, steps))
            self.tokens += steps * size * self.spec.data.sequence_length
        submitted = [trainer.weights() for trainer in self._trainers]
        stepping = self.stepping()
        changes = [before.weights - weights for weights in submitted]
        if not all(np.abs(change).max() < MAX_VALUE / 4 for change in changes):
            raise Diverged
        self.state = stepping.step(before, self.aggregate(changes))
        self.rounds += 1
        for uid, (trainer, own) in enumerate(zip(self._trainers, submitted, strict=True)):
            if self.rounds < self.spec.rounds:
                self._train(uid, range(overlaps[uid]))
            resumed = stepping.resumed(before, self.state, own)[0 : len(own)]
            trainer.set_weights(resumed + (trainer.weights() - own))

    def _train(self, uid: int, steps: range) -> None:
        training, size = self.spec.training, self._paces[uid][1]
        for step in steps:
            batch = self.made.corpus.assigned(self._stream, range(self._drawn, self._drawn + size))
            self._drawn += size
            rate = training.rate(self.rounds * training.inner_steps + step, self.spec.rounds)
            self._trainers[uid].step(batch, rate)

    def aggregate(self, changes: Sequence[Vector]) -> list[bytes]:
        updates = []
        for uid, change in enumerate(changes):
            pieces, self.residuals[uid] = self.exchange.encode(change, self.residuals[uid])
            updates.append(pieces)
        return [
            self.exchange.reduce(index, map(Part, self.shares, self.shares, pieces))
            for index, pieces in enumerate(zip(*updates, strict=True))
        ]

    def stepping(self) -> Exchange:
        momentum = swarm_momentum(self.spec.exchange, self.shares)
        settings = self.spec.exchange.model_copy(update={"outer_momentum": momentum})
        return Exchange(settings, self.state.layout.size)
