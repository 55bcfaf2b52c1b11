"""Updates in, aggregate out, state forward: all of it piece by piece, and exact.

A multiplication and an addition are always two operations here, in a fixed order. Fused or
reordered, they round differently from one processor to the next.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import sqrt
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from node.exchange.codecs import Codec, Float32, TwoBit
from node.exchange.layout import Vector, piece_ranges
from node.exchange.outer import OuterStep
from node.exchange.sparse import Places, Sparse, top
from node.exchange.state import State
from node.exchange.threads import spread
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator, Computed, Ranged, TwoBitPieces
from node.protocol.errors import Malformed
from node.protocol.reasons import Reason
from node.protocol.record import Entry, Outcome, Record
from node.protocol.run import Run
from node.protocol.spec import ExchangeSpec
from node.protocol.units import FACTOR_UNIT, NORM_UNIT
from node.protocol.verdicts.momentum import swarm_momentum

T = TypeVar("T")
MAX_VALUE = 2.0**16
"""No real update comes near this, and below it no sum can overflow."""


CODECS: dict[str, Codec] = {"2bit": TwoBit(), "thin": Sparse(), "fp32": Float32()}


class Part(NamedTuple):
    """One update's piece, with its verdict's factor and share."""

    factor: int
    share: int
    data: bytes


class Encoder(Protocol):
    """Does the heavy part of encoding an update elsewhere, as on a GPU."""

    def two_bit(self, change: Vector, residual: Vector, decay: float, left: Vector) -> bytes:
        """Encodes `residual * decay + change`, and writes what that leaves out to `left`."""

    def largest(self, values: Vector, length: int, kept: int) -> Places: ...


class Exchange:
    """A run's arithmetic: encodes updates, reduces them to an aggregate, and applies that.

    Miners, validators and audits all use it, and get it from `exchange_for`.
    """

    def __init__(self, spec: ExchangeSpec, parameters: int) -> None:
        self._spec = spec
        self._codec = CODECS[spec.codec]
        self.ranges = piece_ranges(parameters, spec.piece_size)
        self.sizes = [self._codec.size(where.stop - where.start) for where in self.ranges]
        self._sparse = self._codec if isinstance(self._codec, Sparse) else None
        self.thin = self._sparse is not None
        self.largest = self._sparse.largest(spec.piece_size) if self._sparse else self.sizes[0]
        """The most bytes that a piece of an aggregate can have. `sizes` are an update's."""

    def aggregate_bytes(self, updates: int) -> int:
        """An estimate of the size of an aggregate of this many updates, for planning."""
        if not self._sparse:
            return sum(self.sizes)
        counts, width = map(self._count, range(len(self.ranges))), self._spec.thin_width
        return sum(self._sparse.merged(count, updates, width) for count in counts)

    def decode(self, index: int, data: bytes) -> Vector:
        return self._codec.decode(data, self._count(index))

    def _count(self, index: int) -> int:
        return int(self.ranges[index].stop - self.ranges[index].start)

    def decoded(self, read: Callable[[int], bytes]) -> Computed:
        """An update or aggregate as a vector, of which only the ranges asked for are decoded."""
        size, piece = self._spec.piece_size, lru_cache(2)(lambda i: self.decode(i, read(i)))

        def compute(where: slice) -> Vector:
            indices = range(where.start // size, (where.stop - 1) // size + 1)
            cut = [
                piece(i)[max(0, where.start - i * size) : where.stop - i * size] for i in indices
            ]
            return cut[0] if len(cut) == 1 else np.concatenate(cut)

        pieces = TwoBitPieces(size, read) if self._spec.codec == "2bit" else None
        return Computed(self.ranges[-1].stop, compute, pieces)

    def decode_all(self, pieces: Sequence[bytes]) -> Vector:
        return self.decoded(pieces.__getitem__)[0 : self.ranges[-1].stop]

    def encode(
        self,
        change: Ranged,
        residual: Vector,
        encoder: Encoder | None = None,
        allocator: Allocator = DEFAULT_ALLOCATOR,
    ) -> tuple[list[bytes], Vector]:
        """An update's pieces, and the new residual: what the codec could not express."""
        self._require_whole(change, residual)
        if sparse := self._sparse:  # What it leaves out stays in the weights: see `resumed`.
            select = encoder.largest if encoder else None
            return self.per_piece(lambda i: sparse.encode(change[self.ranges[i]], select)), residual
        left, decay = allocator.blank(len(change)), np.float32(self._spec.error_decay)

        def encode(index: int) -> bytes:
            where, codec = self.ranges[index], self._codec
            if not isinstance(codec, TwoBit):
                left[where] = residual[where] * decay + change[where]
                codec.add(data := codec.encode(left[where]), np.float32(-1), left[where])
                return data
            if encoder:
                return encoder.two_bit(change[where], residual[where], float(decay), left[where])
            return codec.encode_carried(change, residual, decay, left, where)

        return self.per_piece(encode), left

    def change_behind(self, update: Ranged, residual: Vector, left: Vector) -> Ranged:
        """What `encode` was given, to within rounding. Not for a `thin` codec, which forgets it."""
        decay = np.float32(self._spec.error_decay)
        return Computed(len(left), lambda w: update[w] + left[w] - residual[w] * decay)

    def per_piece(self, work: Callable[[int], T]) -> list[T]:
        return spread(work, range(len(self.ranges)), self._spec.piece_size)

    def _require_whole(self, *vectors: Ranged) -> None:
        if any(len(vector) != self.ranges[-1].stop for vector in vectors):
            raise Malformed("a vector is not as long as the run's model")

    def resumed(self, before: State, after: State, submitted: Vector) -> Ranged:
        """The weights that a miner whose update was accepted goes on from.

        With the thin codec, it keeps part of its own change wherever the aggregate has no value.
        Unlike a residual, the next steps see that change, and so do not make it again.
        """
        decay, kept = np.float32(self._spec.outer_momentum), np.float32(self._spec.error_decay)

        def compute(where: slice) -> Vector:
            own = submitted[where] - before.weights[where]
            own *= after.momentum[where] == before.momentum[where] * decay
            return after.weights[where] + own * kept

        return Computed(len(submitted), compute) if self._sparse else after.weights

    def needed(self, digests: tuple[str, ...]) -> tuple[str, ...]:
        """The pieces that it takes to judge an update: none, if even their number is wrong."""
        return digests if len(digests) == len(self.ranges) else ()

    def inspect(self, digests: Sequence[str], read: Callable[[str], bytes]) -> int | Reason:
        """The norm of a stranger's update, or what is wrong with its form."""
        if len(digests) != len(self.ranges):
            return Reason.MALFORMED

        def measure(index: int) -> float | Reason:
            if len(data := read(digests[index])) != self.sizes[index]:
                return Reason.MALFORMED
            try:
                extent = self._codec.extent(data, self._count(index))
            except Malformed:
                return Reason.MALFORMED
            return extent.square if extent.top <= MAX_VALUE else Reason.NON_FINITE

        square = 0.0
        for found in self.per_piece(measure):
            if isinstance(found, Reason):
                return found
            square += found
        return int(sqrt(square) * NORM_UNIT) or Reason.MALFORMED

    def reduce(self, index: int, parts: Iterable[Part]) -> bytes:
        """Compute one piece of the aggregate. `parts` must come in the record's order."""
        total = np.zeros(self._count(index), np.float32)
        if self._sparse:
            return _reduce_sparse(self._sparse, total, parts, self._spec.thin_width)
        for part in parts:
            self._codec.add(part.data, np.float32(part.factor / FACTOR_UNIT), total)
        return self._codec.encode(total)

    def weighted_sum(
        self, terms: Sequence[tuple[float, Callable[[int], bytes]]], allocator: Allocator
    ) -> Vector:
        """Of updates, each given as its factor and a function from an index to that piece."""
        total = allocator.blank(self.ranges[-1].stop)

        def add(index: int) -> None:
            total[where := self.ranges[index]] = 0
            for factor, read in terms:
                self._codec.add(read(index), np.float32(factor), total[where])

        self.per_piece(add)
        return total

    def begin_step(self, state: State) -> OuterStep:
        self._require_whole(state.weights, state.momentum)
        return OuterStep(self._spec, self._codec, state)

    def step(self, state: State, aggregate: Sequence[bytes]) -> State:
        return self.begin_step(state).finish(aggregate, lambda data: data)

    def undone(self, state: State, read: Callable[[int], bytes]) -> tuple[Ranged, Ranged]:
        """The weights before the step that led to this state, and their momentum's direction.

        `read` gives the pieces of that step's aggregate. The results are right to within rounding.
        """
        aggregate, size = self.decoded(read), state.layout.size
        rate, decay = self._spec.outer_learning_rate, self._spec.outer_momentum

        def weights(where: slice) -> Vector:
            step = (state.momentum[where] * np.float32(decay) + aggregate[where]) * np.float32(rate)
            return np.add(state.weights[where], step, dtype=np.float32)

        return Computed(size, weights), Computed(size, lambda w: state.momentum[w] - aggregate[w])

    def apply(self, state: State, record: Record, read: Callable[[str], bytes]) -> State:
        """The state after a record. The caller compares its digest with the record's."""
        if record.outcome is Outcome.APPLIED:
            return self.begin_step(state).finish(record.aggregate, read)
        if record.outcome is Outcome.ROLLED_BACK:
            return State.at_rest(state.layout, state.weights, state.allocator)
        return state


_shared_exchange = lru_cache(maxsize=4)(Exchange)


def exchange_for(run: Run, round_number: int) -> Exchange:
    """For encoding and reducing in this round. The outer step needs `exchange_stepping`."""
    return _shared_exchange(run.spec_in(round_number).exchange, run.spec.genesis.parameters)


def exchange_stepping(run: Run, round_number: int, entries: Sequence[Entry]) -> Exchange:
    """As `exchange_for`, with the outer step that a record with these entries takes."""
    given = run.spec_in(round_number).exchange
    momentum = swarm_momentum(given, [entry.verdict.share for entry in entries])
    spec = given.model_copy(update={"outer_momentum": momentum})
    return _shared_exchange(spec, run.spec.genesis.parameters)


def _reduce_sparse(codec: Sparse, total: Vector, parts: Iterable[Part], width: int) -> bytes:
    """Each value is the mean over the updates that hold it, and not over all.

    It is divided by at least the largest share, or a slight update would count in full wherever
    it is alone. Only as many places as `width` updates hold are kept: those with the largest sums.
    """
    shares, largest, count = np.zeros_like(total), 1, 0
    for part in parts:
        places, values = codec.unpack(part.data, len(total))
        total[places] += values * np.float32(part.factor / FACTOR_UNIT)
        shares[places] += np.float32(part.share / FACTOR_UNIT)
        largest, count = max(largest, part.share), count + 1
    if count > width:
        places = top(total, width)
        places = places[shares[places] > 0]
    else:
        places = np.flatnonzero(shares > 0)
    divisors = np.maximum(shares[places], np.float32(largest / FACTOR_UNIT))
    return codec.pack(len(total), places, np.divide(total[places], divisors, dtype=np.float32))
