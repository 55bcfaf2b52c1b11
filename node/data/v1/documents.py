"""Local files as protocol 1 reads them: JSON Lines, Parquet, and all else as plain text."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from node.data.passages import Passage, passages, passages_of
from node.data.v1 import rows
from node.protocol.errors import ConfigError, printable
from node.text import decode_text

_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def data_files(path: Path, include: Sequence[str]) -> list[Path]:
    if not path.exists():
        raise ConfigError(f"the data path {path} does not exist")
    if not path.is_dir():
        return [path]
    found = {file for pattern in include for file in path.rglob(pattern) if file.is_file()}
    names = sorted(file.relative_to(path).parts for file in found)
    return [path.joinpath(*parts) for parts in names if not any(p.startswith(".") for p in parts)]


def documents(
    path: Path, include: Sequence[str] = ("*",), column: str = "text"
) -> Iterator[Passage]:
    """A text file is one document, and so is a row. In a folder, binary files are passed over."""
    for file in data_files(path, include):
        try:
            yield from _read(file, column, alone=file == path)
        except UnicodeError:
            decode_text(file.read_bytes(), file)  # It names the line.
            raise ConfigError(f"{file} is not UTF-8 text") from None
        except (OSError, ValueError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or printable(error)
            raise ConfigError(f"cannot read the data file {file}: {cause}") from None


def _read(file: Path, column: str, alone: bool) -> Iterator[Passage]:
    name = file.name.lower()
    if name.endswith(rows.PARQUET):
        with rows.open_parquet(file, column) as table:
            for group in range(table.num_row_groups):
                yield from passages_of(rows.parquet_texts(table, group, column))
        return
    json_lines = name.removesuffix(".gz").endswith(rows.JSON_LINES)
    raw: IO[bytes] | gzip.GzipFile
    with gzip.open(file) if json_lines and name.endswith(".gz") else file.open("rb") as raw:
        start = raw.read(8192)
        raw.seek(0)
        if b"\0" in start and not start.startswith(_UTF16):
            if alone:
                raise ConfigError(f"the data file {file} is binary, not text")
            return
        lines = io.TextIOWrapper(raw, "utf-16" if start.startswith(_UTF16) else "utf-8")
        yield from passages_of(rows.json_texts(lines, column)) if json_lines else passages(lines)


def require_text(path: Path, include: Sequence[str] = ("*",), column: str = "text") -> None:
    if not any(documents(path, include, column)):
        raise ConfigError(f"the data set {path} is empty: it holds no text")
