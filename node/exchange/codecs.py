"""How a piece is written as bytes.

Every node must encode the aggregate to the same bytes. So the codecs use only single elementwise
operations, whose results IEEE 754 fixes, and they sum in integers or in a fixed order.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from node.exchange import kernels
from node.exchange.kernels import GROUP, GROUP_WORDS, LEVELS, SMALLEST, WORD, Words
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.protocol.errors import Malformed

_CACHED_VALUES = 1 << 16
"""A change is computed so many values at a time, which then stay in the core's own cache."""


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
        return -(-count // GROUP) * GROUP_WORDS * 4

    def encode(self, values: Vector) -> bytes:
        piece = np.empty(self.size(len(values)) // 4, np.uint32)
        kernels.encode(np.ascontiguousarray(values), piece)
        return piece.tobytes()

    def encode_carried(
        self, change: Ranged, residual: Vector, decay: np.float32, left: Vector, where: slice
    ) -> bytes:
        """Encodes this range of `residual * decay + change`, and writes what it loses to `left`."""
        piece = np.empty(self.size(where.stop - where.start) // 4, np.uint32)
        for start in range(where.start, where.stop, _CACHED_VALUES):
            part = slice(start, min(start + _CACHED_VALUES, where.stop))
            first = (start - where.start) // GROUP
            kernels.encode_carried(residual[part], decay, change[part], left[part], piece, first)
        return piece.tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        kernels.decode(self._words(data, count), values := np.empty(count, np.float32))
        return values

    def add(self, data: bytes, factor: np.float32, total: Vector) -> None:
        kernels.add(self._words(data, len(total)), factor, total)

    def extent(self, data: bytes, count: int) -> Extent:
        """Computed from the means and the size of each class, without decoding."""
        piece, words = self._words(data, count), GROUP // WORD
        highs = np.bitwise_count(piece[-(len(piece) // GROUP_WORDS) * words :])
        if padding := -count % GROUP:  # A stranger may have set its bits, which count for nothing.
            last = np.unpackbits(piece[-words:].view(np.uint8))
            last[-padding:] = 0
            highs[-words:] = last.reshape(words, WORD).sum(1)
        return Extent(*kernels.extent(piece, highs, count))

    def read(self, data: bytes, count: int) -> tuple[Vector, NDArray[np.uint8], NDArray[np.uint8]]:
        """The means, the sign bits and the class bits, for a device that decodes by itself."""
        words = self._words(data, count)
        means, flags = np.split(words, [len(words) // GROUP_WORDS])
        signs, classes = flags.view(np.uint8).reshape(2, -1)
        widened = np.left_shift(means.view(np.uint16), 16, dtype=np.uint32)
        return widened.view(np.float32), signs, classes

    def _words(self, data: bytes, count: int) -> Words:
        require_size(data, self.size(count))
        return np.frombuffer(data, np.uint32)
