"""The thin codec: only the largest values of a piece are sent, at two bits each."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from node.exchange import kernels
from node.exchange.codecs import Extent, TwoBit, require_size
from node.exchange.layout import Vector
from node.protocol.errors import Malformed

BLOCK = 4096
KEPT = 124
"""Values sent from each block. With their places, an update is 115 times smaller than fp32."""

Places = NDArray[np.intp]
Select = Callable[[Vector, int, int], Places]
"""(values, a block's length, how many to keep) -> the places of each block's largest, ascending."""
_VALUES = TwoBit()


def _largest(values: Vector, length: int, kept: int) -> Places:
    places = np.empty(len(values) // length * kept, np.intp)
    kernels.largest(np.ascontiguousarray(values), length, kept, places)
    return places


class Sparse:
    """The number of values, their places, and then the values as the 2-bit codec writes them.

    Places are in Elias-Fano code: the low bits of each, then a bitmap with a bit set at each
    one's high bits plus its rank. Where a plain bitmap is no longer, that is used.
    """

    def size(self, count: int) -> int:
        """The bytes of an update's piece of `count` values. An aggregate's may be larger."""
        return _size(count, sum(_kept(length) * blocks for blocks, length in _blocks(count)))

    def merged(self, count: int, updates: int, width: int) -> int:
        """The expected bytes of an aggregate's piece, if updates pick places independently."""
        return _size(
            count, round(count * min(1 - (1 - KEPT / BLOCK) ** updates, width * KEPT / BLOCK))
        )

    def largest(self, count: int) -> int:
        return _size(count, count) + 32  # In a tiny piece, rounding can make a sparser one longer.

    def encode(self, values: Vector, select: Select | None = None) -> bytes:
        return self.pack(len(values), places := top(values, 1, select), values[places])

    def pack(self, count: int, places: Places, values: Vector) -> bytes:
        low, width = _shape(count, len(places))
        bitmap = np.zeros(width, np.bool_)
        bitmap[(places >> low) + np.arange(len(places)) if low else places] = True
        planes = [np.packbits((places >> bit).astype(np.uint8) & 1) for bit in range(low)]
        head = len(places).to_bytes(4, "little") + b"".join(
            map(bytes, [*planes, np.packbits(bitmap)])
        )
        return head + (_VALUES.encode(values) if len(places) else b"")

    def unpack(self, data: bytes, count: int) -> tuple[Places, Vector]:
        places, rest = self._places(data, count)
        return places, _VALUES.decode(rest, len(places))

    def _places(self, data: bytes, count: int) -> tuple[Places, bytes]:
        """The places that a piece holds, and the bytes of their values."""
        if (held := int.from_bytes(data[:4], "little")) > count:
            raise Malformed("a piece has more values than places")
        require_size(data, _size(count, held))
        (low, width), raw, plane = _shape(count, held), np.frombuffer(data, np.uint8), _bytes(held)
        start = 4 + low * plane
        places = np.flatnonzero(np.unpackbits(raw[start:], count=width).view(np.bool_))
        if low and len(places) == held:
            places = (places - np.arange(held)) << low
            for bit in range(low):
                places |= np.unpackbits(raw[4 + bit * plane :], count=held).astype(np.intp) << bit
        if len(places) != held or (np.diff(places, append=count) <= 0).any():
            raise Malformed("a piece's places are out of order")
        return places, data[start + _bytes(width) :]

    def decode(self, data: bytes, count: int) -> Vector:
        places, found = self.unpack(data, count)
        values = np.zeros(count, np.float32)
        values[places] = found
        return values

    def extent(self, data: bytes, count: int) -> Extent:
        places, rest = self._places(data, count)
        return _VALUES.extent(rest, len(places)) if len(places) else Extent(0, 0)

    def add(self, data: bytes, factor: np.float32, total: Vector) -> None:
        places, values = self.unpack(data, len(total))
        total[places] += values * factor


def top(values: Vector, updates: int, select: Select | None = None) -> Places:
    """The places of each block's largest values: as many as so many updates hold."""
    start, found, select = 0, [], select or _largest
    for blocks, length in _blocks(len(values)):
        kept = min(length, updates * _kept(length))
        found.append(start + select(values[start:][: blocks * length], length, kept))
        start += blocks * length
    return np.concatenate(found)


def _blocks(count: int) -> list[tuple[int, int]]:
    """(how many, their length), for the whole blocks and for what is left."""
    return [pair for pair in ((count // BLOCK, BLOCK), (1, count % BLOCK)) if all(pair)]


def _kept(length: int) -> int:
    return -(-length * KEPT // BLOCK)


def _bytes(bits: int) -> int:
    return -(-bits // 8)


def _shape(count: int, held: int) -> tuple[int, int]:
    """The low bits of a place, and the length of the bitmap."""
    low = (count // max(1, held)).bit_length() - 1
    return (low, held + (count >> low)) if low >= 2 else (0, count)


def _size(count: int, held: int) -> int:
    low, width = _shape(count, held)
    return 4 + low * _bytes(held) + _bytes(width) + _VALUES.size(held)
