"""A file of tokens, four bytes each, which is mapped and not loaded."""

import mmap
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from blake3 import blake3

from node.data.tokens import Tokens


class TokenFile(NamedTuple):
    tokens: Tokens
    digest: str

    @classmethod
    def of(cls, file: IO[bytes]) -> "TokenFile":
        """The tokens stay readable after the file is closed."""
        file.flush()
        file.seek(0)
        hasher = blake3()
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
        if not (count := file.tell() // 4):
            return cls(np.zeros(0, np.uint32), hasher.hexdigest())
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        return cls(np.frombuffer(mapped, np.uint32, count), hasher.hexdigest())

    @classmethod
    def kept(cls, path: Path, digest: str) -> "TokenFile | None":
        """None if the file is missing, or holds other tokens."""
        if not path.is_file():
            return None
        with path.open("rb") as file:
            found = cls.of(file)
        return found if found.digest == digest else None
