"""Local text files, read the same way whichever system saved them."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path

from node.protocol.errors import ConfigError


def decode_text(raw: bytes, path: Path, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line ending."""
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


def documents(path: Path, include: Sequence[str] = ("*",)) -> Iterator[str]:
    """The text of a file, or of each file in a folder, without blank lines.

    In a folder, hidden and binary files are passed over.
    """
    if not path.exists():
        raise ConfigError(f"the data path {path} does not exist")
    for file in _files(path, include) if path.is_dir() else [path]:
        raw = read_file(file, "data file")
        if b"\0" in raw[:8192] and not raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            if file == path:
                raise ConfigError(f"the data file {path} is binary, not text")
            continue
        if lines := [line for line in decode_text(raw, file).split("\n") if line.strip()]:
            yield "\n".join(lines) + "\n"


def require_text(path: Path, include: Sequence[str] = ("*",)) -> None:
    if not any(documents(path, include)):
        raise ConfigError(f"the data set {path} is empty: it holds no text")


def _files(folder: Path, include: Sequence[str]) -> list[Path]:
    found = {file for pattern in include for file in folder.rglob(pattern) if file.is_file()}
    names = sorted(file.relative_to(folder).parts for file in found)
    return [folder.joinpath(*parts) for parts in names if not any(p.startswith(".") for p in parts)]
