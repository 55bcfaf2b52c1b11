"""Vectors as long as the model. The longest live in files, which the kernel pages in and out.

A long vector's memory is laid out as a safetensors file with one tensor, so that saving it is a
hard link or one direct write.
"""

import json
import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from node.exchange.layout import Vector, piece_ranges

TENSOR = "values"
LONG_BYTES = 8 << 20
_PAGE = 4096
_STRIDE = 1 << 18
_RESERVED_VECTORS = 5
"""Room for so many stays free, as a new vector takes no memory until it is filled, and those in
files need the page cache."""


_files: "weakref.WeakKeyDictionary[mmap.mmap, Path]" = weakref.WeakKeyDictionary()
_spare: deque[mmap.mmap] = deque(maxlen=8)
"""The memory of dropped vectors, for reuse.

In a virtual machine, new pages can cost 20 times more.
"""


@dataclass(frozen=True)
class Allocator:
    """Makes vectors: in memory, or in a mapped file when they are larger than `above_bytes`."""

    folder: Path | None = None
    """Where those files go. Without one they are nameless, in the system's temporary folder."""
    above_bytes: int = 128_000_000
    memory: Callable[[], tuple[int, int]] | None = None
    """Gives the machine's total and available bytes. With it, a larger vector stays in memory too
    while there is plenty, since all that is put into a file gets written to the disk."""

    def blank(self, size: int) -> Vector:
        """An unset vector, to be filled once and then never changed."""
        if 4 * size <= self.above_bytes or self._has_room_for(size):
            return _in_memory(size)
        return _in_file(size, self.folder)

    def _has_room_for(self, size: int) -> bool:
        if not self.memory:
            return False
        total, available = self.memory()
        reusable = _length(size) in map(len, _spare.copy())
        return reusable or available - 4 * size >= max(total // 2, _RESERVED_VECTORS * 4 * size)


DEFAULT_ALLOCATOR = Allocator()
"""The allocator for tools that have no node's folder."""


def _length(size: int) -> int:
    """The bytes of a long vector's memory: a page for the header, and whole pages of values."""
    return _PAGE + -(-4 * size // _PAGE) * _PAGE


def _in_memory(size: int) -> Vector:
    if 4 * size <= LONG_BYTES:
        return np.empty(size, np.float32)
    memory = _reused(_length(size))
    memory[:_PAGE] = _header(size)
    vector = np.frombuffer(memory, np.float32, size, _PAGE)
    weakref.finalize(vector, _spare.append, memory)  # Every view keeps `vector` alive.
    return vector


def _reused(length: int) -> mmap.mmap:
    with suppress(IndexError):  # Another thread may take the last one.
        for _ in range(len(_spare)):
            if len(memory := _spare.popleft()) == length:
                return memory
            _spare.append(memory)
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _header(size: int) -> bytes:
    header = {TENSOR: {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}}
    return (_PAGE - 8).to_bytes(8, "little") + json.dumps(header).encode().ljust(_PAGE - 8)


def _in_file(size: int, folder: Path | None) -> Vector:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=folder)
    memory = None
    try:
        # Reserved now, since a full disk under a mapping would kill the process.
        os.posix_fallocate(descriptor, 0, _PAGE + 4 * size)
        os.write(descriptor, _header(size))
        memory = mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
        if memory is not None and folder:
            _files[memory] = Path(name)
            weakref.finalize(memory, _remove, name)
        else:
            _remove(name)
    return np.frombuffer(memory, np.float32, size, _PAGE)


def _remove(name: str) -> None:
    with suppress(OSError):
        os.unlink(name)


def image_of(vector: Vector) -> mmap.mmap | None:
    """The memory of a whole long vector from `blank`, as a file padded to whole pages."""
    memory = getattr(vector.base, "obj", None)
    ours = isinstance(memory, mmap.mmap) and memory[:_PAGE] == _header(len(vector))
    return memory if ours else None


def file_of(vector: Vector) -> Path | None:
    image = image_of(vector)
    return None if image is None else _files.get(image)


def file_bytes(vector: Vector) -> int:
    return _PAGE + vector.nbytes


def strides(size: int) -> list[slice]:
    """Ranges short enough for a temporary to stay in the processor's cache."""
    return piece_ranges(size, _STRIDE)


class Ranged(Protocol):
    """A vector, or something that computes any range of one."""

    def __len__(self) -> int: ...

    def __getitem__(self, where: slice, /) -> Vector: ...


@dataclass(frozen=True)
class TwoBitPieces:
    length: int
    """The values in each piece but the last."""
    read: Callable[[int], bytes]


@dataclass(frozen=True)
class Computed:
    """A vector whose ranges are computed when asked for, so that it is never all in memory."""

    size: int
    compute: Callable[[slice], Vector]
    two_bit: TwoBitPieces | None = None
    """What it is decoded from, if that is all there is to it. A GPU decodes those by itself."""

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, where: slice, /) -> Vector:
        return self.compute(where)


def parts(values: Ranged, within: slice) -> Iterator[tuple[slice, Vector]]:
    """A range's values a stride at a time, with their places from the range's start."""
    for where in strides(within.stop - within.start):
        yield where, values[within.start + where.start : within.start + where.stop]
