"""The agreed weights and outer momentum."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node.exchange.layout import Layout, Vector, piece_ranges
from node.exchange.threads import spread
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator
from node.protocol.wire import Digest, Model, canonical, digest_of

CHUNK = 1 << 18


class Index(Model):
    """What a state's digest hashes. With it, a state can be fetched and checked chunk by chunk."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    chunks: tuple[Digest, ...]


@dataclass(frozen=True, eq=False)
class State:
    """The weights and outer momentum that all nodes hold after a round.

    A state is never changed in place. A round makes a new one, and so is applied whole or not at
    all.
    """

    layout: Layout
    weights: Vector
    momentum: Vector
    allocator: Allocator = DEFAULT_ALLOCATOR
    """Makes the vectors of the states and updates that come from this one."""
    _digests: dict[int, str] = field(default_factory=dict, init=False, repr=False)
    """The chunks' digests, by their start."""

    @classmethod
    def at_rest(
        cls, layout: Layout, weights: Vector, allocator: Allocator = DEFAULT_ALLOCATOR
    ) -> "State":
        """A state with these weights and no momentum."""
        return cls(layout, weights, np.zeros(layout.size, np.float32), allocator)

    @classmethod
    def unfilled(cls, layout: Layout, allocator: Allocator = DEFAULT_ALLOCATOR) -> "State":
        return cls(layout, allocator.blank(layout.size), allocator.blank(layout.size), allocator)

    def fill(self, number: int, chunk: bytes) -> None:
        """Write one chunk of an `unfilled` state. Its digest must not have been asked for yet."""
        where = slice(number * CHUNK, (number + 1) * CHUNK)
        self.weights[where], self.momentum[where] = np.frombuffer(chunk, "<f4").reshape(2, -1)

    def _halves(self, where: slice) -> tuple[memoryview, memoryview]:
        return _bytes(self.weights[where]), _bytes(self.momentum[where])

    def hash_if_chunk(self, where: slice) -> None:
        """For a range that has just been written, and so is still in the processor's cache."""
        if not where.start % CHUNK and where.stop == min(where.start + CHUNK, self.layout.size):
            self._digests[where.start] = digest_of(*self._halves(where))

    @cached_property
    def _chunks(self) -> list[tuple[str, slice]]:
        ranges = piece_ranges(self.layout.size, CHUNK)
        spread(self.hash_if_chunk, [w for w in ranges if w.start not in self._digests], CHUNK)
        return [(self._digests[where.start], where) for where in ranges]

    @cached_property
    def _index(self) -> bytes:
        return canonical(Index(shapes=self.layout.shapes, chunks=tuple(n for n, _ in self._chunks)))

    @cached_property
    def digest(self) -> str:
        return digest_of(self._index)

    def part(self, digest: str) -> bytes | None:
        """The index or the chunk with this digest."""
        if digest == self.digest:
            return self._index
        where = next((where for known, where in self._chunks if known == digest), None)
        return where and b"".join(self._halves(where))


def flatten(
    layout: Layout, tensors: Mapping[str, NDArray[Any]], allocator: Allocator = DEFAULT_ALLOCATOR
) -> Vector:
    vector = allocator.blank(layout.size)
    for name, view in layout.views(vector).items():
        view[...] = tensors[name]
    return vector


def _bytes(tensor: NDArray[Any]) -> memoryview:
    return tensor.ravel().view(np.uint8).data


def digest_tensors(tensors: Mapping[str, NDArray[Any]]) -> str:
    return digest_of(
        canonical(
            {name: (t.dtype.str, t.shape, digest_of(_bytes(t))) for name, t in tensors.items()}
        )
    )
