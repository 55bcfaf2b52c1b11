"""The outer step, which moves the agreed weights once a round.

It is Nesterov momentum, with the aggregate as the gradient.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from node.exchange import kernels
from node.exchange.codecs import Codec
from node.exchange.layout import piece_ranges
from node.exchange.state import CHUNK, State
from node.exchange.threads import THREADS, spread
from node.protocol.errors import ConfigError, Malformed
from node.protocol.spec import ExchangeSpec

T = TypeVar("T")


class OuterStep:
    """Builds and hashes the next state piece by piece, so it can go on while pieces arrive."""

    def __init__(self, spec: ExchangeSpec, codec: Codec, state: State) -> None:
        self._settings = np.float32(spec.outer_learning_rate), np.float32(spec.outer_momentum)
        self._codec, self._ranges = codec, piece_ranges(state.layout.size, spec.piece_size)
        self._old, self._new = state, State.unfilled(state.layout, state.allocator)
        self._lock = threading.Lock()  # A cancelled task leaves its thread running.
        self._piece_size, self.done = spec.piece_size, 0

    def advance(self, digests: Sequence[T], read: Callable[[T], bytes | None]) -> None:
        """Step along the pieces in order, and stop at the first that `read` does not have yet."""
        if len(digests) != len(self._ranges):
            raise Malformed("the aggregate has the wrong number of pieces")
        with self._lock:
            while pieces := _there(map(read, digests[self.done : self.done + 4 * THREADS])):
                spread(self._step, list(enumerate(pieces, self.done)), self._piece_size)
                self.done += len(pieces)

    def _step(self, piece: tuple[int, bytes]) -> None:
        _require_subnormals()
        whole, old, new = self._ranges[piece[0]], self._old, self._new
        gradient = self._codec.decode(piece[1], whole.stop - whole.start)
        for part in piece_ranges(len(gradient), CHUNK):
            where = slice(whole.start + part.start, whole.start + part.stop)
            kernels.nesterov(
                gradient[part],
                old.weights[where],
                old.momentum[where],
                *self._settings,
                new.weights[where],
                new.momentum[where],
            )
            new.hash_if_chunk(where)

    def finish(self, digests: Sequence[T], read: Callable[[T], bytes]) -> State:
        self.advance(digests, read)
        return self._new


def _require_subnormals() -> None:
    """Refuse to run on a thread that flushes subnormal floats to zero.

    Momentum that gets no gradient decays into them, so such a thread would compute other bits.
    """
    if not np.float32(2.0**-126) * np.float32(0.5):
        raise ConfigError(
            "this process rounds the smallest floats to zero, so its weights would differ from "
            "its peers': remove any library built with -ffast-math, and set_flush_denormal"
        )


def _there(found: Iterable[bytes | None]) -> list[bytes]:
    """The pieces before the first one that is missing."""
    pieces = []
    for data in found:
        if data is None:
            break
        pieces.append(data)
    return pieces
