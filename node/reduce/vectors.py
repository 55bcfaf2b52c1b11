"""Vectors as long as the model. Long ones live in files, which the kernel pages in and out.

Each such file is a safetensors file with one tensor, so that saving a vector is a hard link.
"""

import json
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from node.reduce.layout import Vector, piece_ranges

TENSOR = "values"
_HEADER_BYTES = 4096
_STRIDE = 1 << 18


@dataclass
class Spill:
    folder: Path | None = None
    """Without one, files are nameless, in the system's temporary folder."""
    above_bytes: int = 64_000_000


spill = Spill()
_files: "weakref.WeakKeyDictionary[mmap.mmap, Path]" = weakref.WeakKeyDictionary()


def blank(size: int) -> Vector:
    """To be filled once, and then left as it is."""
    if 4 * size <= spill.above_bytes:
        return np.empty(size, np.float32)
    header = {TENSOR: {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}}
    text = json.dumps(header).encode().ljust(_HEADER_BYTES - 8)
    if spill.folder:
        spill.folder.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=spill.folder)
    memory = None
    try:
        # Reserved now, since a full disk under a mapping would kill the process.
        os.posix_fallocate(descriptor, 0, _HEADER_BYTES + 4 * size)
        os.write(descriptor, len(text).to_bytes(8, "little") + text)
        memory = mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
        if memory is not None and spill.folder:
            _files[memory] = Path(name)
            weakref.finalize(memory, _remove, name)
        else:
            _remove(name)
    return np.frombuffer(memory, np.float32, size, _HEADER_BYTES)


def _remove(name: str) -> None:
    with suppress(OSError):
        os.unlink(name)


def file_of(vector: Vector) -> Path | None:
    """The file behind a whole vector from `blank`."""
    memory = getattr(vector.base, "obj", None)
    return _files.get(memory) if isinstance(memory, mmap.mmap) else None


def strides(size: int) -> list[slice]:
    """Ranges short enough for a temporary to stay in the processor's cache."""
    return piece_ranges(size, _STRIDE)


class Ranged(Protocol):
    """A vector, or something that computes any range of one."""

    def __len__(self) -> int: ...

    def __getitem__(self, where: slice, /) -> Vector: ...


@dataclass(frozen=True)
class Computed:
    size: int
    compute: Callable[[slice], Vector]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, where: slice, /) -> Vector:
        return self.compute(where)


def parts(values: Ranged, within: slice) -> Iterator[tuple[slice, Vector]]:
    """A range's values a stride at a time, with their places from the range's start."""
    for where in strides(within.stop - within.start):
        yield where, values[within.start + where.start : within.start + where.stop]
