"""Other ways to train together, as swarms that differ from muster's in their aggregate.

None overlaps its exchange with training, and each keeps the outer momentum that it is given.
"""

from collections.abc import Sequence
from math import log2

import numpy as np

from node.exchange.codecs import TwoBit
from node.exchange.exchange import Exchange
from node.exchange.layout import Vector, layer_of
from node.rehearsal.honest_swarm import HonestSwarm

CHUNK = 4096


class DiLoCo(HonestSwarm):
    """Nesterov momentum on the mean change (arXiv 2311.08105). With Muon inside, it is MuLoCo."""

    def stepping(self) -> Exchange:
        return self.exchange

    def as_pieces(self, mean: Vector) -> list[bytes]:
        return self.exchange.encode(mean, np.zeros_like(mean))[0]


class IsoLoCo(DiLoCo):
    """Each matrix of the mean change has its singular values set to their mean (2607.03011)."""

    def aggregate(self, changes: Sequence[Vector]) -> list[bytes]:
        mean = self.exchange.decode_all(super().aggregate(changes))
        for name, matrix in self.state.layout.views(mean).items():
            if matrix.ndim == 2 and layer_of(name) is not None:
                left, values, right = np.linalg.svd(matrix, full_matrices=False)
                matrix[:] = values.mean() * left @ right
        return self.as_pieces(mean)


class SparseLoCo(DiLoCo):
    """The largest values of each chunk at two bits, with decaying error feedback (2508.15706)."""

    kept = 128
    """Of each chunk's values."""

    @staticmethod
    def bits_a_parameter(kept: int) -> float:
        """With the places coded as tightly as possible."""
        share = kept / CHUNK
        places = -sum(each * log2(each) for each in (share, 1 - share) if each)
        return 2 * share + places

    def aggregate(self, changes: Sequence[Vector]) -> list[bytes]:
        # As in the paper, the first twentieth of the rounds keep no error.
        decay = self.spec.exchange.error_decay * (self.rounds > self.spec.rounds / 20)
        total = np.zeros_like(changes[0])
        for uid, change in enumerate(changes):
            wanted = np.float32(decay) * self.residuals[uid] + change
            sent = self._largest(wanted)
            self.residuals[uid] = wanted - sent
            total += sent / len(changes)
        return self.as_pieces(total)

    def _largest(self, values: Vector) -> Vector:
        chunks = np.pad(values, (0, -len(values) % CHUNK)).reshape(-1, CHUNK)
        places = np.argpartition(np.abs(chunks), -self.kept)[:, -self.kept :]
        chosen, sent = np.take_along_axis(chunks, places, 1).ravel(), np.zeros_like(chunks)
        rounded = TwoBit().decode(TwoBit().encode(chosen), len(chosen))
        np.put_along_axis(sent, places, rounded.reshape(places.shape), 1)
        return sent.ravel()[: len(values)]
