"""Measuring a model's loss at given weights."""

from statistics import fmean
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from node.data.corpus import Batch, Corpus
from node.data.masks import target_share
from node.data.mix import MixedCorpus
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.protocol.units import MICRO

MAX_LOSS = 100.0
"""Higher losses, and NaN, count as this."""


class LossMeter(Protocol):
    """A model on a device, as `node.training` implements it."""

    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        """The loss at every position of every row."""


def bounded_losses(meter: LossMeter, weights: Ranged, batch: Batch) -> NDArray[np.float64]:
    return np.fmin(meter.measure(weights, batch).astype(np.float64), MAX_LOSS)


def mean_loss(meter: LossMeter, weights: Ranged, batch: Batch) -> float:
    """In nats, over the tokens that are not masked."""
    return float(bounded_losses(meter, weights, batch).mean()) / target_share(batch)


def held_out_losses(
    meter: LossMeter, corpus: Corpus, weights: Ranged
) -> tuple[int, dict[str, int]]:
    """The loss on the sequences that nobody trains on, in millionths of a nat, and each source's.

    The loss of a mix is the mean of its sources' losses, by their weights.
    """
    if not isinstance(corpus, MixedCorpus):
        return round(mean_loss(meter, weights, corpus.held_out) * MICRO), {}
    found, start, losses = bounded_losses(meter, weights, corpus.held_out), 0, {}
    for name, _, source in corpus.sources:
        rows = found[start : (start := start + len(source.held_out))]
        losses[name] = round(float(rows.mean()) / target_share(source.held_out) * MICRO)
    return round(fmean(losses.values(), [source.weight for source in corpus.sources])), losses


def held_out_loss(meter: LossMeter, corpus: Corpus, weights: Ranged) -> int:
    return held_out_losses(meter, corpus, weights)[0]
