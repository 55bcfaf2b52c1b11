"""Named tensors that are saved together, whole or not at all.

Long vectors are files of their own, which count once the main file names them. Vectors never
change, so one that the last save held is neither hashed nor written again.
"""

import json
import secrets
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node.exchange import vectors
from node.exchange.state import digest_tensors
from node.exchange.vectors import Allocator
from node.protocol import formats
from node.protocol.errors import Malformed
from node.protocol.wire import canonical, digest_of
from node.store.files import (
    Tensors,
    format_in,
    read_notes,
    read_tensors,
    write_tensors,
    write_vector,
)


@dataclass
class _Known:
    """What an earlier save found out about a vector that is still alive."""

    vector: "weakref.ref[NDArray[Any]]"
    digest: str = ""
    place: str | int | None = None
    """A file's name, or the length if all values are zero."""


class Snapshot:
    """Saves and loads one set of tensors, such as the state or a miner's work."""

    def __init__(self, path: Path, allocator: Allocator) -> None:
        self._path, self._allocator = path, allocator
        self._known: list[_Known] = []
        self._lock = threading.RLock()  # A cancelled task leaves its thread running.

    def _about(self, tensor: NDArray[Any]) -> _Known:
        with self._lock:
            self._known = [known for known in self._known if known.vector() is not None]
            found = next((known for known in self._known if known.vector() is tensor), None)
            if not found:
                found = _Known(weakref.ref(tensor))
                self._known += [found] * self._is_long(tensor)
            return found

    def digest(self, tensors: Tensors) -> str:
        digests = {}
        for name, tensor in tensors.items():
            known = self._about(tensor)
            digests[name] = known.digest = known.digest or digest_tensors({"": tensor})
        return digest_of(canonical(digests))

    def save(self, tensors: Tensors, notes: dict[str, str]) -> None:
        with self._lock:
            kept = self._files()
            try:
                outside = {name: self._place(t) for name, t in tensors.items() if self._is_long(t)}
                inside = {name: tensor for name, tensor in tensors.items() if name not in outside}
                notes = notes | {
                    "muster": str(formats.SNAPSHOT.newest),
                    "vectors": json.dumps(outside),
                }
                write_tensors(self._path, inside, notes)
                kept = set(map(str, outside.values()))
            finally:
                self._keep_only(kept)

    def save_with_digest(self, tensors: Tensors, notes: dict[str, str]) -> None:
        """For tensors that no record vouches for."""
        self.save(tensors, notes | {"digest": self.digest(tensors)})

    def load_checked(self) -> tuple[Tensors, dict[str, str]]:
        tensors, notes = self.load()
        if notes.get("digest") != self.digest(tensors):
            raise Malformed(f"{self._path} does not match its digest")
        return tensors, notes

    def sweep(self) -> None:
        """Remove the vectors that a killed save left, which could otherwise fill the disk."""
        with suppress(Malformed, ValueError, KeyError, AttributeError):
            named = json.loads(read_notes(self._path)["vectors"]) if self._path.exists() else {}
            self._keep_only(set(map(str, named.values())))

    def _keep_only(self, names: set[str]) -> None:
        for name in self._files() - names:
            self._path.with_name(name).unlink(missing_ok=True)

    def _files(self) -> set[str]:
        path = self._path
        return {file.name for file in path.parent.glob(f"{path.stem}-*{path.suffix}")}

    def _place(self, vector: NDArray[Any]) -> str | int:
        known, path = self._about(vector), self._path
        if isinstance(known.place, int) or known.place in self._files():
            return known.place
        if any(vector[where].view(np.uint32).any() for where in vectors.strides(len(vector))):
            known.place = f"{path.stem}-{secrets.token_hex(8)}{path.suffix}"
            write_vector(path.with_name(known.place), vector)
        else:
            known.place = len(vector)
        return known.place

    def load(self) -> tuple[Tensors, dict[str, str]]:
        tensors, notes = read_tensors(path := self._path, self._allocator)
        formats.SNAPSHOT.require(format_in(notes), str(path))
        try:
            for name, where in json.loads(notes["vectors"]).items():
                if isinstance(where, int):
                    tensors[name] = np.zeros(where, np.float32)
                else:
                    found, _ = read_tensors(path.with_name(where), self._allocator)
                    tensors[name] = found[vectors.TENSOR]
        except (ValueError, KeyError, MemoryError):
            raise Malformed(f"{path} does not name its vectors") from None
        return tensors, notes

    def _is_long(self, tensor: NDArray[Any]) -> bool:
        limit = min(vectors.LONG_BYTES, self._allocator.above_bytes)
        return tensor.ndim == 1 and tensor.nbytes > limit
