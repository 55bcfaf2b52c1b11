"""How a piece is written as bytes.

Every node must encode the aggregate to the same bytes. So the codecs use only single elementwise
operations, whose results IEEE 754 fixes, and they sum in integers or in a fixed order.
"""

from typing import NamedTuple, Protocol

import numpy as np

from node.exchange import kernels
from node.exchange.kernels import GROUP, LEVELS, SMALLEST, Bytes
from node.exchange.layout import Vector
from node.protocol.errors import Malformed


class Extent(NamedTuple):
    """How large a piece's values are, for an update's norm and the check for absurd values."""

    top: float
    """The largest magnitude, which may be NaN."""
    square: float
    """The sum of the squares."""


class Codec(Protocol):
    """Writes a piece's values as bytes, and reads them back.

    Reading raises Malformed if `data` has the wrong form. The values may still be NaN.
    """

    def size(self, count: int) -> int:
        """The bytes that `count` values take."""

    def encode(self, values: Vector) -> bytes: ...

    def decode(self, data: bytes, count: int) -> Vector: ...

    def extent(self, data: bytes, count: int) -> Extent: ...

    def add(self, data: bytes, factor: np.float32, total: Vector) -> None:
        """Multiply the values by `factor`, and then add them to `total`."""


def require_size(data: bytes, size: int) -> None:
    if len(data) != size:
        raise Malformed("a piece has the wrong size")


class Float32:
    """No compression: the baseline."""

    def size(self, count: int) -> int:
        return 4 * count

    def encode(self, values: Vector) -> bytes:
        return values.astype("<f4", copy=False).tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        require_size(data, self.size(count))
        return np.frombuffer(data, "<f4").astype(np.float32)

    def extent(self, data: bytes, count: int) -> Extent:
        values = self.decode(data, count)
        with np.errstate(invalid="ignore"):
            top = float(np.abs(values).max())
            unit = np.float32(max(top, SMALLEST) / LEVELS)
            levels = (values / unit).astype(np.int64)
        return Extent(top, int(levels @ levels) * float(unit) * float(unit))

    def add(self, data: bytes, factor: np.float32, total: Vector) -> None:
        total += self.decode(data, len(total)) * factor


class TwoBit:
    """A sign and a high/low bit per value, and per group the mean magnitude of either class.

    The bytes are the groups' (low, high) means as bfloat16, then the sign bits, then the class
    bits. The last group is padded with zeros, which count towards no mean.
    """

    def size(self, count: int) -> int:
        return -(-count // GROUP) * (4 + GROUP // 4)

    def encode(self, values: Vector) -> bytes:
        raw = np.empty(self.size(len(values)), np.uint8)
        kernels.encode(np.ascontiguousarray(values), *_sections(raw))
        return raw.tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        kernels.decode(*self.read(data, count), False, values := np.empty(count, np.float32))
        return values

    def add(self, data: bytes, factor: np.float32, total: Vector) -> None:
        means, signs, classes = self.read(data, len(total))
        kernels.decode(means * factor, signs, classes, True, total)

    def extent(self, data: bytes, count: int) -> Extent:
        """Computed from the means and the size of each class, without decoding."""
        means, _, classes = self.read(data, count)
        high = np.bitwise_count(classes.view(np.uint64)).reshape(-1, 4) @ np.ones(4, np.int64)
        low, last = GROUP - high, (count - 1) % GROUP + 1
        high[-1] = np.unpackbits(classes[-GROUP // 8 :], count=last).sum()
        low[-1] = last - high[-1]
        members = np.stack([low, high], axis=1).ravel()
        with np.errstate(invalid="ignore"):
            used = np.abs(means[members > 0]).astype(np.float64)
            squares = used * used * members[members > 0]
            return Extent(float(used.max()), float(np.cumsum(squares)[-1]))

    def read(self, data: bytes, count: int) -> tuple[Vector, Bytes, Bytes]:
        require_size(data, self.size(count))
        means, signs, classes = _sections(np.frombuffer(data, np.uint8))
        return np.left_shift(means, 16, dtype=np.uint32).view(np.float32), signs, classes


def _sections(raw: Bytes) -> tuple[kernels.Means, Bytes, Bytes]:
    groups = len(raw) // (4 + GROUP // 4)
    signs, classes = raw[4 * groups :].reshape(2, groups * GROUP // 8)
    return raw[: 4 * groups].view(np.uint16), signs, classes
