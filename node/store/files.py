"""Files that are either whole or absent."""

import json
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from node.exchange import vectors
from node.exchange.layout import Vector
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator
from node.protocol import formats
from node.protocol.errors import Malformed, printable

Tensors = dict[str, NDArray[Any]]
_DTYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        flush(partial)
        partial.replace(path)
        flush(path.parent)
    except OSError as error:
        if error.errno and not error.filename:  # A write that fails does not say which file it was.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, data: bytes, mode: int = 0o644) -> None:
    with replacing(path) as partial:
        partial.touch(mode)
        partial.write_bytes(data)


def write_tensors(
    path: Path, tensors: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None
) -> None:
    with replacing(path) as partial:
        _save(dict(tensors), partial, metadata)


def _save(tensors: Tensors, path: Path, metadata: dict[str, str] | None) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None


def write_blobs(path: Path, sizes: Mapping[str, int], read: Callable[[str], bytes]) -> None:
    """A safetensors file of byte tensors, of which only one is in memory at a time."""
    header: dict[str, Any] = {"__metadata__": {"muster": str(formats.BUNDLE.newest)}}
    for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end - size, end]}
    text = json.dumps(header).encode()
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(map(read, sizes))


def write_vector(path: Path, vector: Vector) -> None:
    """Save a vector in the cheapest way that its memory and the file system allow."""
    with replacing(path) as partial:
        try:
            if file := vectors.file_of(vector):
                return os.link(file, partial)
            if (image := vectors.image_of(vector)) and hasattr(os, "O_DIRECT"):
                return _write_directly(partial, image, vectors.file_bytes(vector))
        except OSError:
            partial.unlink(missing_ok=True)
        _save({vectors.TENSOR: vector}, partial, None)


def _write_directly(path: Path, image: mmap.mmap, size: int) -> None:
    """Write past the page cache, which takes no copy and almost no processor time."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o644)
    with open(descriptor, "wb", buffering=0) as file, memoryview(image) as pages:
        while file.tell() < len(pages):
            file.write(pages[file.tell() :])
        file.truncate(size)


def format_in(notes: Mapping[str, str]) -> int | None:
    """The format version that muster wrote into a safetensors file's metadata."""
    version = notes.get("muster", "")
    return int(version) if version.isdecimal() and len(version) < 10 else None


def read_notes(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return dict(file.metadata() or {})
    except (SafetensorError, OSError) as error:
        raise Malformed(f"cannot read {path}: {printable(error)}") from None


def read_tensors(
    path: Path, allocator: Allocator = DEFAULT_ALLOCATOR
) -> tuple[Tensors, dict[str, str]]:
    """A file that the allocator would not keep in memory is mapped, not read."""
    try:
        with safe_open(path, "numpy") as file:
            names, notes = file.keys(), file.metadata() or {}
            if path.stat().st_size <= allocator.above_bytes:
                return {name: file.get_tensor(name) for name in names}, notes
        return _mapped(path, names), notes
    except (SafetensorError, OSError, TypeError, ValueError, AttributeError, KeyError) as error:
        raise Malformed(f"cannot read {path}: {printable(error)}") from None


def _mapped(path: Path, names: list[str]) -> Tensors:
    """Map a file's tensors. safetensors has checked the header by now, but can only copy."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[file.tell() :]

    def tensor(dtype: str, shape: list[int], data_offsets: list[int]) -> NDArray[Any]:
        return np.frombuffer(memory[slice(*data_offsets)], _DTYPES[dtype]).reshape(shape)

    return {name: tensor(**header[name]) for name in names}


def digest_file(path: Path) -> str:
    return blake3().update_mmap(path).hexdigest()
