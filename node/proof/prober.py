"""The work and harm tests: what a small step along an update does to the loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Protocol

import numpy as np

from node.data.corpus import Batch, Corpus, Stream
from node.proof.statistics import Gains, rank_test
from node.protocol.draws import draw
from node.protocol.messages import Manifest
from node.protocol.run import Run
from node.protocol.units import MICRO, NORM_UNIT
from node.protocol.v1.figures import WINDOWS, Probe
from node.reduce.layout import Vector
from node.reduce.state import State
from node.reduce.vectors import Computed, Ranged, parts

STEP = 0.25
"""The probing step, as a share of a typical update."""
BANDS = 4
"""One in this many layers is stepped along."""
RESOLUTION = 1e-4
"""Smaller gains are ties. Otherwise rounding noise would rank them, differently on each machine."""
MAX_LOSS = 100.0


class Scale(Protocol):
    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        """The loss at every position of every row."""


@dataclass(frozen=True)
class Setting:
    """What is the same for all updates of a round."""

    state: State
    seed: str
    """The hash of the commit block, which nobody knew when they committed."""
    block_hashes: Mapping[int, str]
    typical_norm: int


def held_out_loss(scale: Scale, corpus: Corpus, weights: Ranged) -> int:
    return round(float(_losses(scale, weights, corpus.held_out).mean()) * MICRO)


def _losses(scale: Scale, weights: Ranged, batch: Batch) -> Gains:
    losses = scale.measure(weights, batch).astype(np.float64)
    return np.fmin(losses, MAX_LOSS)


class Prober:
    """Costs five forward passes over `scoring.samples` sequences per update, whatever it claims."""

    def __init__(self, run: Run, corpus: Corpus, scale: Scale) -> None:
        self._run = run
        self._corpus = corpus
        self._scale = scale

    def loss(self, weights: Ranged) -> int:
        return held_out_loss(self._scale, self._corpus, weights)

    def probe(self, setting: Setting, manifest: Manifest, update: Ranged, norm: int) -> Probe:
        assigned, decoys = self._draw(setting, manifest)
        weights, batch = setting.state.weights, np.concatenate([assigned, decoys])
        before = _losses(self._scale, weights, batch)

        gains = before - _losses(self._scale, self._step_in_band(setting, update), batch)
        windows = np.stack([w.mean(axis=1) for w in np.array_split(gains, WINDOWS, axis=1)], axis=1)
        ticks = np.round(windows / RESOLUTION)
        ranks, rank_error = rank_test(ticks[: len(assigned)], ticks[len(assigned) :])

        # Harm is measured on the update as it would be averaged: whole, and clipped.
        kept = min(1.0, self._run.spec.scoring.clip_ratio * setting.typical_norm / norm)
        stepped = Computed(len(weights), lambda w: weights[w] - update[w] * np.float32(STEP * kept))
        after = _losses(self._scale, stepped, batch[len(assigned) :])
        decoy_gains = (before[len(assigned) :] - after).mean(axis=1)
        return Probe(
            ranks=tuple(round(rank * MICRO) for rank in ranks),
            # Ties shrink the deviation. The floor stops a few untied rows from counting for much.
            rank_error=round(max(rank_error, 0.25 / sqrt(len(assigned))) * MICRO),
            gain=round(float(decoy_gains.mean()) * MICRO),
            gain_error=round(max(float(decoy_gains.std()) / sqrt(len(decoys)), RESOLUTION) * MICRO),
        )

    def _draw(self, setting: Setting, manifest: Manifest) -> tuple[Batch, Batch]:
        spec, hashes = self._run.spec, setting.block_hashes
        claimed = [
            (
                Stream(self._run.id, manifest.signer, hashes[s.block]),
                s.steps * spec.training.batch_size,
            )
            for s in manifest.claim
        ]
        return self._corpus.evidence(claimed, spec.scoring.samples, setting.seed)

    def _step_in_band(self, setting: Setting, update: Ranged) -> Ranged:
        """The weights after a step of a fixed length along a few neighbouring layers."""
        layout = setting.state.layout
        first = draw(len(layout.layers), "band", setting.seed)
        layers = (layout.layers * 2)[first : first + max(1, len(layout.layers) // BANDS)]
        band = [where for layer in layers for where in layer]
        values = (part for where in band for _, part in parts(update, where))
        length = sqrt(sum(float(np.square(part, dtype=np.float64).sum()) for part in values))
        share = sum(where.stop - where.start for where in band) / layout.size
        wanted = STEP * setting.typical_norm / NORM_UNIT * sqrt(share)
        scale = np.float32(wanted / max(length, 1e-20))

        def stepped(where: slice) -> Vector:
            weights = setting.state.weights[where].copy()
            for tensor in band:
                if (low := max(where.start, tensor.start)) < (high := min(where.stop, tensor.stop)):
                    weights[low - where.start : high - where.start] -= update[low:high] * scale
            return weights

        return Computed(layout.size, stepped)
