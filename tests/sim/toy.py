"""A run small enough to simulate by the thousand: a table of which token follows which."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from node.data.corpus import Batch, Corpus
from node.data.local import LocalCorpus
from node.exchange.layout import Layout, Vector
from node.exchange.state import State, digest_tensors
from node.exchange.vectors import Ranged
from node.proof.losses import LossMeter, held_out_loss
from node.proof.meter import Scores
from node.protocol.head import Head
from node.protocol.run import Run
from node.protocol.spec import DataSpec, Genesis, RunSpec
from node.rehearsal.reference import amended
from node.store import checkpoint
from node.store.weights import WEIGHTS, write_weights

TOKENS = 48
LAYOUT = Layout((("table", (TOKENS, TOKENS)),))
DATA = DataSpec(sequence_length=16, held_out=16)
CORPORA = 3
"""How many different data sets the nodes have, for an owner to choose from."""
REPO = "owner/genesis"


def _log_probabilities(weights: Vector) -> Vector:
    table = weights.reshape(TOKENS, TOKENS)
    result: Vector = table - np.log(np.exp(table).sum(axis=1, keepdims=True))
    return result


class Bigram:
    """Serves as both a miner's trainer and a validator's loss meter."""

    micro_batch = 1

    def __init__(self) -> None:
        self._weights = np.zeros(LAYOUT.size, np.float32)
        self._velocity = np.zeros(LAYOUT.size, np.float32)
        # Each weight has its own, as with a real optimizer. If all moved alike, a thin update would
        # keep only the step with the highest rate, and show no work on the other steps' data.
        self._step_sizes = (
            np.random.default_rng(0).uniform(0.5, 1.5, LAYOUT.size).astype(np.float32)
        )

    def weights(self) -> Vector:
        return self._weights.copy()

    def set_weights(self, weights: Ranged) -> None:
        self._weights = weights[0 : LAYOUT.size].copy()

    def shift_weights(self, change: Ranged) -> None:
        self.set_weights(self._weights + change[0 : LAYOUT.size])

    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        return -_log_probabilities(weights[0 : LAYOUT.size])[batch[:, :-1], batch[:, 1:]]

    def step(self, batch: Batch, rate: float) -> float:
        pairs = (batch[:, :-1] * TOKENS + batch[:, 1:]).ravel()
        counts = np.bincount(pairs, minlength=LAYOUT.size).reshape(TOKENS, TOKENS)
        logs = _log_probabilities(self._weights)
        gradient = np.exp(logs) * counts.sum(axis=1, keepdims=True) - counts
        self._velocity = (0.05 * self._velocity + gradient.ravel()).astype(np.float32)
        self._weights -= np.float32(rate) * self._step_sizes * self._velocity
        return float(-(logs * counts).sum() / len(pairs))

    def load(self, weights: Ranged, halfway: Ranged) -> None:
        self._start, self._halfway = weights[0 : LAYOUT.size], halfway[0 : LAYOUT.size]

    def starting_losses(self, batch: Batch) -> Vector:
        return self.measure(self._start, batch)

    def losses_along(self, step: Ranged, scales: Sequence[float], batch: Batch) -> list[Vector]:
        values = step[0 : LAYOUT.size]
        return [self.measure(self._start - values * np.float32(s), batch) for s in scales]

    def study(self, band: Sequence[str], calibration: Batch, decoys: Batch) -> None:
        """A table needs no whitening: no direction stands out in its gradients."""
        self._decoys = decoys

    def scores(self, assigned: Batch, directions: Sequence[Ranged]) -> Scores:
        batch = np.concatenate([assigned, self._decoys])
        tables = np.stack(
            [each[0 : LAYOUT.size].reshape(TOKENS, TOKENS) for each in directions], -1
        )
        chances = np.exp(_log_probabilities(self._halfway))[..., None]
        by_pair = (chances * tables).sum(axis=1, keepdims=True) - tables
        by_position = by_pair[batch[:, :-1], batch[:, 1:]]
        halves = [half.mean(axis=1, keepdims=True) for half in np.array_split(by_position, 2, 1)]
        return np.stack(halves, axis=1, dtype=np.float64)

    def release(self) -> None:
        pass

    def optimizer_state(self) -> dict[str, NDArray[Any]]:
        return {"velocity": self._velocity}

    def set_optimizer_state(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        self._velocity = tensors.get("velocity", np.zeros(LAYOUT.size, np.float32))


@cache
def corpus(number: int = 0) -> Corpus:
    strides = np.random.default_rng(number).integers(0, TOKENS * 3 // 4, 60_000)
    length = DATA.sequence_length
    rows = sliding_window_view(np.cumsum(strides) % TOKENS, length + 1)[::length]
    return LocalCorpus.of_rows(rows, DATA.held_out)


def create(
    folder: Path,
    text: Corpus,
    validators: Sequence[str],
    meter: LossMeter | None = None,
    state: State | None = None,
    /,
    **changes: Any,
) -> tuple[Run, State]:
    """Write a starting checkpoint: the bigram's, unless another state and its meter are given."""
    state, config = state or State.at_rest(LAYOUT, Bigram().weights()), {"model_type": "bigram"}
    genesis = Genesis(
        repo=REPO,
        state=state.digest,
        loss=held_out_loss(meter or Bigram(), text, state.weights),
        parameters=state.layout.size,
        buffers=(),
        buffers_digest=digest_tensors({}),
        config=checkpoint.config_digest(config),
        files={},
        byte_tokens=True,
        data=text.digest,
    )
    fields: dict[str, Any] = {
        "name": "toy",
        "netuid": 1,
        "rounds": 10,
        "checkpoint_every": 4,
        "model": {"config": config},
        "data": DATA,
        "training": {"inner_steps": 2, "batch_size": 8, "learning_rate": 0.05, "warmup_steps": 0},
        "exchange": {"piece_size": 768},
        "scoring": {"samples": 16, "grace_rounds": 1},
        "schedule": {"start_block": 4, "train_blocks": 40, "deliver_blocks": 20, "slot_blocks": 10},
        "validators": {"first": validators},
        "genesis": genesis,
    }
    head = Head(Run.seal(RunSpec.model_validate(amended(fields, changes))))
    tensors = state.layout.views(state.weights)
    write_weights(folder, tensors, dict.fromkeys(tensors, WEIGHTS))
    checkpoint.write_config(folder, config | head.metadata())
    checkpoint.describe(folder, head)
    return head.run, state
