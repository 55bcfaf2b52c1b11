"""Updates in, aggregate out, state forward: all of it piece by piece, and exact.

A multiplication and an addition are always two operations here, in a fixed order. Fused or
reordered, they round differently from one processor to the next.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import sqrt

import numpy as np

from node.protocol.errors import Malformed
from node.protocol.reasons import Reason
from node.protocol.record import FACTOR_UNIT, NORM_UNIT, Outcome, Record
from node.protocol.spec import ExchangeSpec
from node.reduce.codecs import CODECS
from node.reduce.layout import Vector, piece_ranges
from node.reduce.state import State
from node.reduce.vectors import Computed, Ranged, blank

MAX_VALUE = 2.0**16
"""No real update comes near this, and below it no sum can overflow."""


class Exchange:
    def __init__(self, spec: ExchangeSpec, parameters: int) -> None:
        self._spec = spec
        self._codec = CODECS[spec.codec]
        self.ranges = piece_ranges(parameters, spec.piece_size)
        self.sizes = [self._codec.size(where.stop - where.start) for where in self.ranges]

    def decode(self, index: int, data: bytes) -> Vector:
        where = self.ranges[index]
        return self._codec.decode(data, where.stop - where.start)

    def decoded(self, read: Callable[[int], bytes]) -> Computed:
        """An update or aggregate as a vector, of which only the ranges asked for are decoded."""
        size, piece = self._spec.piece_size, lru_cache(2)(lambda i: self.decode(i, read(i)))

        def compute(where: slice) -> Vector:
            indices = range(where.start // size, (where.stop - 1) // size + 1)
            return np.concatenate(
                [piece(i)[max(0, where.start - i * size) : where.stop - i * size] for i in indices]
            )

        return Computed(self.ranges[-1].stop, compute)

    def decode_all(self, pieces: Sequence[bytes]) -> Vector:
        return self.decoded(pieces.__getitem__)[0 : self.ranges[-1].stop]

    def encode(self, change: Ranged, residual: Vector) -> tuple[list[bytes], Vector]:
        """An update's pieces, and the new residual: what the codec could not express."""
        pieces, left = [], blank(len(change))
        for index, where in enumerate(self.ranges):
            wanted = residual[where] * np.float32(self._spec.error_decay)
            wanted += change[where]
            pieces.append(self._codec.encode(wanted))
            np.subtract(wanted, self.decode(index, pieces[-1]), out=left[where])
        return pieces, left

    def needed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The pieces that it takes to judge an update: none, if even their number is wrong."""
        return names if len(names) == len(self.ranges) else ()

    def inspect(self, names: Sequence[str], read: Callable[[str], bytes]) -> int | Reason:
        """The norm of a stranger's update, or what is wrong with its form."""
        if len(names) != len(self.ranges):
            return Reason.MALFORMED
        square = 0.0
        for index, name in enumerate(names):
            if len(data := read(name)) != self.sizes[index]:
                return Reason.MALFORMED
            values = self.decode(index, data)
            with np.errstate(invalid="ignore"):
                top = float(np.abs(values).max())
            if not top <= MAX_VALUE:
                return Reason.NON_FINITE
            unit = np.float32(max(top, 2**-100) / 2**20)
            levels = (values / unit).astype(np.int64)
            square += int(levels @ levels) * float(unit) * float(unit)
        return int(sqrt(square) * NORM_UNIT) or Reason.MALFORMED

    def reduce(self, index: int, parts: Iterable[tuple[int, bytes]]) -> bytes:
        """One piece of the aggregate, from (factor, piece) in the record's order."""
        where = self.ranges[index]
        total = np.zeros(where.stop - where.start, np.float32)
        for factor, data in parts:
            values = self.decode(index, data)
            values *= np.float32(factor / FACTOR_UNIT)
            total += values
        return self._codec.encode(total)

    def step(self, state: State, aggregate: Iterable[bytes]) -> State:
        """The outer step: Nesterov momentum, with the aggregate as the gradient."""
        rate = np.float32(self._spec.outer_learning_rate)
        decay = np.float32(self._spec.outer_momentum)
        weights, momentum = blank(state.layout.size), blank(state.layout.size)
        for (index, where), data in zip(enumerate(self.ranges), aggregate, strict=True):
            if len(data) != self.sizes[index]:
                raise Malformed("the aggregate's pieces have the wrong number or size")
            gradient = self.decode(index, data)
            momentum[where] = state.momentum[where] * decay + gradient
            weights[where] = state.weights[where] - (momentum[where] * decay + gradient) * rate
        return State(state.layout, weights, momentum)

    def apply(self, state: State, record: Record, read: Callable[[str], bytes]) -> State:
        """The state after a record. The caller compares its digest with the record's."""
        if record.outcome is Outcome.APPLIED:
            if len(record.aggregate) != len(self.ranges):
                raise Malformed("the aggregate's pieces have the wrong number or size")
            return self.step(state, map(read, record.aggregate))
        if record.outcome is Outcome.ROLLED_BACK:
            return State.at_rest(state.layout, state.weights)
        return state
