"""How a piece is written as bytes.

Every node must encode the aggregate to the same bytes. So the codecs use only single elementwise
operations, whose results IEEE 754 fixes, and they sum in integers, where order does not matter.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from node.reduce.layout import Vector


class Codec(Protocol):
    def size(self, count: int) -> int:
        """The bytes that `count` values take."""

    def encode(self, values: Vector) -> bytes: ...

    def decode(self, data: bytes, count: int) -> Vector:
        """`data` must have the right size. Any such bytes decode, but maybe to NaN."""


class Float32:
    """No compression: the baseline."""

    def size(self, count: int) -> int:
        return 4 * count

    def encode(self, values: Vector) -> bytes:
        return values.astype("<f4", copy=False).tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        return np.frombuffer(data, "<f4", count).astype(np.float32)


class TwoBit:
    """A sign and a high/low bit per value, and per group the mean magnitude of either class.

    The bytes are the groups' (low, high) means as bfloat16, then the sign bits, then the class
    bits. The last group is padded with zeros, which count towards no mean.
    """

    GROUP = 256
    _LEVELS = 2**20

    def size(self, count: int) -> int:
        return -(-count // self.GROUP) * (4 + self.GROUP // 4)

    def encode(self, values: Vector) -> bytes:
        padding = -len(values) % self.GROUP
        groups = (np.pad(values, (0, padding)) if padding else values).reshape(-1, self.GROUP)
        members = np.full(len(groups), self.GROUP)
        members[-1] -= padding

        magnitudes = np.abs(groups)
        unit = np.maximum(magnitudes.max(axis=1), np.float32(2**-100)) / np.float32(self._LEVELS)
        magnitudes /= unit[:, None]
        levels = magnitudes.astype(np.int32)
        total = levels.sum(axis=1, dtype=np.int32)
        high = levels > (total * np.int64(6) // (5 * members)).astype(np.int32)[:, None]

        high_bits = np.packbits(high, axis=1)
        high_count = np.bitwise_count(high_bits).sum(axis=1, dtype=np.int64)
        levels *= high
        high_total = levels.sum(axis=1, dtype=np.int32)
        sums = np.stack([total - high_total, high_total], axis=1)
        counts = np.stack([members - high_count, high_count], axis=1)
        means = (sums / np.maximum(counts, 1)).astype(np.float32) * unit[:, None]
        return _bfloat16(means).tobytes() + np.packbits(groups < 0).tobytes() + high_bits.tobytes()

    def decode(self, data: bytes, count: int) -> Vector:
        groups = -(-count // self.GROUP)
        means = np.frombuffer(data, "<u2", 2 * groups).reshape(groups, 2)
        planes = np.unpackbits(np.frombuffer(data, np.uint8, offset=4 * groups))
        negative, high = planes.reshape(2, groups, self.GROUP)
        low_mean, high_mean = means[:, :1], means[:, 1:]
        # The floats are put together from their bits, which is exact and avoids a slow gather.
        bits = high * (high_mean ^ low_mean)
        bits ^= low_mean
        bits ^= negative * np.uint16(0x8000)
        wide = np.left_shift(bits, 16, dtype=np.uint32)
        values: Vector = wide.view(np.float32).ravel()[:count]
        return values


def _bfloat16(values: Vector) -> NDArray[np.uint16]:
    return ((values.view(np.uint32) + np.uint32(0x8000)) >> 16).astype("<u2")
