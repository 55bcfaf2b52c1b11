"""The one place where the bytes of a user's file become text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import webencodings

from node.protocol.errors import ConfigError


@contextmanager
def as_text(raw: IO[bytes], errors: str = "strict") -> Iterator[IO[str]]:
    """UTF-8, or what a byte order mark says, with all line endings made alike.

    Bytes that are not text raise a ValueError that names their line. `raw` stays open.
    """
    start = raw.read(3)
    first, encoding = webencodings.decode(start, "utf-8", "ignore")
    raw.seek(0)
    text = io.TextIOWrapper(raw, encoding.codec_info.name, errors)
    try:
        if start.decode(encoding.codec_info.name, "ignore") != first:
            text.read(1)  # The byte order mark.
        yield text
    except UnicodeDecodeError as error:
        # The error holds only the last chunk that was read, so the lines before it are counted.
        left, line = raw.tell() - len(error.object) + error.start, 1
        raw.seek(0)
        while left > 0 and (chunk := raw.read(min(left, 1 << 20))):
            left, line = left - len(chunk), line + chunk.count(b"\n")
        raise ValueError(f"line {line}: not UTF-8 text; save the file as UTF-8") from None
    finally:
        text.detach()


def decode_text(raw: bytes, path: Path, errors: str = "strict") -> str:
    try:
        with as_text(io.BytesIO(raw), errors) as text:
            return text.read()
    except ValueError as error:
        raise ConfigError(f"{path}, {error}") from None


def read_file(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
