"""The work and harm tests: what a small step along an update does to the loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Protocol

import numpy as np

from node.data.corpus import Batch, Corpus
from node.proof.statistics import Gains, rank_test
from node.protocol.draws import draw, sample
from node.protocol.messages import Manifest
from node.protocol.record import MICRO, NORM_UNIT, WINDOWS, Probe
from node.protocol.spec import Run
from node.reduce.layout import Vector
from node.reduce.state import State

STEP = 0.25
"""The probing step, as a share of a typical update."""
BANDS = 4
"""One in this many layers is stepped along."""
RESOLUTION = 1e-4
"""Smaller gains are ties. Otherwise rounding noise would rank them, differently on each machine."""
MAX_LOSS = 100.0


class Scale(Protocol):
    def measure(self, weights: Vector, batch: Batch) -> Vector:
        """The loss at every position of every row."""


@dataclass(frozen=True)
class Setting:
    """What is the same for all updates of a round."""

    state: State
    seed: str
    """The hash of the commit block, which nobody knew when they committed."""
    block_hashes: Mapping[int, str]
    typical_norm: int


def held_out_loss(scale: Scale, corpus: Corpus, weights: Vector) -> int:
    return round(float(_losses(scale, weights, corpus.held_out).mean()) * MICRO)


def _losses(scale: Scale, weights: Vector, batch: Batch) -> Gains:
    losses = scale.measure(weights, batch).astype(np.float64)
    return np.fmin(losses, MAX_LOSS)


class Prober:
    """Costs five forward passes over `scoring.samples` sequences per update, whatever it claims."""

    def __init__(self, run: Run, corpus: Corpus, scale: Scale) -> None:
        self._run = run
        self._corpus = corpus
        self._scale = scale

    def loss(self, weights: Vector) -> int:
        return held_out_loss(self._scale, self._corpus, weights)

    def probe(self, setting: Setting, manifest: Manifest, update: Vector, norm: int) -> Probe:
        assigned, decoys = self._draw(setting, manifest)
        weights, batch = setting.state.weights, self._corpus.batch(assigned + decoys)
        before = _losses(self._scale, weights, batch)

        gains = before - _losses(self._scale, self._step_in_band(setting, update), batch)
        windows = np.stack([w.mean(axis=1) for w in np.array_split(gains, WINDOWS, axis=1)], axis=1)
        ticks = np.round(windows / RESOLUTION)
        ranks, rank_error = rank_test(ticks[: len(assigned)], ticks[len(assigned) :])

        # Harm is measured on the update as it would be averaged: whole, and clipped.
        kept = min(1.0, self._run.spec.scoring.clip_ratio * setting.typical_norm / norm)
        stepped = weights - update * np.float32(STEP * kept)
        after = _losses(self._scale, stepped, batch[len(assigned) :])
        decoy_gains = (before[len(assigned) :] - after).mean(axis=1)
        return Probe(
            ranks=tuple(round(rank * MICRO) for rank in ranks),
            # Ties shrink the deviation. The floor stops a few untied rows from counting for much.
            rank_error=round(max(rank_error, 0.25 / sqrt(len(assigned))) * MICRO),
            gain=round(float(decoy_gains.mean()) * MICRO),
            gain_error=round(max(float(decoy_gains.std()) / sqrt(len(decoys)), RESOLUTION) * MICRO),
        )

    def _draw(self, setting: Setting, manifest: Manifest) -> tuple[list[int], list[int]]:
        """Sequences spread evenly over all claimed steps, and decoys from outside that sample."""
        spec, hotkey = self._run.spec, manifest.signer
        slots = [(s.block, s.steps * spec.training.batch_size) for s in manifest.claim]
        claimed = sum(count for _, count in slots)
        size = min(spec.scoring.samples, claimed, len(self._corpus) // 2)
        assigned = []
        for stratum in range(size):
            low, high = stratum * claimed // size, (stratum + 1) * claimed // size
            counter = low + draw(high - low, "sample", setting.seed, hotkey, stratum)
            for block, count in slots:
                if counter < count:
                    block_hash = setting.block_hashes[block]
                    assigned.append(
                        self._corpus.assigned(self._run.id, hotkey, block_hash, counter)
                    )
                    break
                counter -= count
        labels = ("decoy", setting.seed, hotkey)
        return assigned, sample(spec.scoring.samples, len(self._corpus), *labels, without=assigned)

    def _step_in_band(self, setting: Setting, update: Vector) -> Vector:
        """The weights after a step of a fixed length along a few neighbouring layers."""
        layout = setting.state.layout
        first = draw(len(layout.layers), "band", setting.seed)
        layers = (layout.layers * 2)[first : first + max(1, len(layout.layers) // BANDS)]
        band = [where for layer in layers for where in layer]
        length = sqrt(sum(float(np.square(update[w], dtype=np.float64).sum()) for w in band))
        share = sum(where.stop - where.start for where in band) / layout.size
        wanted = STEP * setting.typical_norm / NORM_UNIT * sqrt(share)
        stepped = setting.state.weights.copy()
        for where in band:
            stepped[where] -= update[where] * np.float32(wanted / max(length, 1e-20))
        return stepped
