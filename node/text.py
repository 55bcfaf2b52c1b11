"""Local text files, read the same way whichever system saved them."""

import codecs
from pathlib import Path

from node.protocol.errors import ConfigError


def decode_text(raw: bytes, path: Path, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 with a byte order mark, and make all line endings alike."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_file(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
