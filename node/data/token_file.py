"""A file of tokens, four bytes each, of which only the stretches in use are read."""

import os
import weakref
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from blake3 import blake3

from node.data.tokens import Tokens


class StoredTokens:
    """Sliced like an array. A mapping would take megabytes of memory for each place it touched."""

    def __init__(self, file: IO[bytes], count: int) -> None:
        self._descriptor, self._count = os.dup(file.fileno()), count
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, where: slice) -> Tokens:
        start, stop, _ = where.indices(self._count)
        return np.frombuffer(os.pread(self._descriptor, 4 * (stop - start), 4 * start), "<u4")


class TokenFile(NamedTuple):
    tokens: StoredTokens
    digest: str

    @classmethod
    def of(cls, file: IO[bytes]) -> "TokenFile":
        """The tokens stay readable after the file is closed."""
        file.flush()
        file.seek(0)
        hasher = blake3()
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
        return cls(StoredTokens(file, file.tell() // 4), hasher.hexdigest())

    @classmethod
    def kept(cls, path: Path, digest: str) -> "TokenFile | None":
        """None if the file is missing, or holds other tokens."""
        if not path.is_file():
            return None
        with path.open("rb") as file:
            found = cls.of(file)
        return found if found.digest == digest else None
