"""The agreed weights and outer momentum."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node.protocol.wire import Digest, Model, canonical, digest
from node.reduce.layout import Layout, Vector, piece_ranges

CHUNK = 1 << 18


class Index(Model):
    """What a state's digest hashes. With it, a state can be fetched and checked chunk by chunk."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    chunks: tuple[Digest, ...]


@dataclass(frozen=True, eq=False)
class State:
    """Never changed in place: a round makes a new one, so it is applied whole or not at all."""

    layout: Layout
    weights: Vector
    momentum: Vector

    @classmethod
    def at_rest(cls, layout: Layout, weights: Vector) -> "State":
        return cls(layout, weights, np.zeros(layout.size, np.float32))

    @classmethod
    def from_chunks(cls, index: Index, chunks: Mapping[str, bytes]) -> "State":
        halves = [np.frombuffer(chunks[name], "<f4").reshape(2, -1) for name in index.chunks]
        weights, momentum = np.concatenate(halves, axis=1, dtype=np.float32)
        return cls(Layout(index.shapes), weights, momentum)

    def _chunk(self, where: slice) -> bytes:
        return np.concatenate([self.weights[where], self.momentum[where]], dtype="<f4").tobytes()

    @cached_property
    def _chunks(self) -> list[tuple[str, slice]]:
        return [(digest(self._chunk(w)), w) for w in piece_ranges(self.layout.size, CHUNK)]

    @cached_property
    def _index(self) -> bytes:
        return canonical(Index(shapes=self.layout.shapes, chunks=tuple(n for n, _ in self._chunks)))

    @cached_property
    def digest(self) -> str:
        return digest(self._index)

    def part(self, name: str) -> bytes | None:
        """The index or the chunk with this digest."""
        if name == self.digest:
            return self._index
        return next((self._chunk(where) for known, where in self._chunks if known == name), None)


def digest_tensors(tensors: Mapping[str, NDArray[Any]]) -> str:
    return digest(
        canonical(
            {name: (t.dtype.str, t.shape, digest(t.tobytes())) for name, t in tensors.items()}
        )
    )
