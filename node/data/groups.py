"""A remote data set's groups: Parquet row groups, or stretches of a JSON Lines file."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

from node.data import rows
from node.protocol.errors import Malformed, printable

JSON_GROUP_BYTES = 4 << 20
_OVERHANG = 1 << 16
_FOOTERS = 16


@dataclass(frozen=True, order=True)
class File:
    """One file of a data set, as the Hub lists it."""

    name: str
    size: int
    hash: str


class Source(Protocol):
    """A repo at one commit. Each call raises Unavailable if it fails."""

    def files(self) -> Iterable[File]: ...

    def read(self, name: str, start: int, size: int) -> bytes: ...


class _Ranges(io.RawIOBase):
    """A remote file as pyarrow wants it. Each read is one request."""

    def __init__(self, source: Source, file: File) -> None:
        self._source, self._file, self._at = source, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._at)
        if (size := left if size < 0 else min(size, left)) > rows.MAX_GROUP_BYTES:
            raise ValueError(f"a group of {size:,} bytes is too large")
        data = self._source.read(self._file.name, self._at, size) if size else b""
        self._at += len(data)
        return data


class Groups:
    """Reads a remote file's texts, one group at a time.

    A fault in the file raises Malformed, and a failed download raises Unavailable.
    """

    def __init__(self, source: Source, column: str) -> None:
        self._source, self._column = source, column
        self._footer = lru_cache(_FOOTERS)(self._read_footer)

    def _read_footer(self, file: File) -> Any:
        try:
            return rows.open_parquet(_Ranges(self._source, file), self._column).metadata
        except ValueError as error:
            raise Malformed(printable(f"{file.name}: {error}")) from None

    def count(self, file: File) -> int:
        if file.name.lower().endswith(rows.PARQUET):
            return int(self._footer(file).num_row_groups)
        return max(1, file.size // JSON_GROUP_BYTES)

    def texts(self, file: File, group: int) -> Iterator[str]:
        stream, size = _Ranges(self._source, file), 0
        try:
            if file.name.lower().endswith(rows.PARQUET):
                table = rows.open_parquet(stream, self._column, self._footer(file))
                found = rows.parquet_texts(table, group, self._column)
            else:
                found = rows.json_texts(self._lines(stream, file, group), self._column)
            for text in found:
                if (size := size + len(text)) > rows.MAX_GROUP_BYTES:
                    raise ValueError("it holds too much text")
                yield text
        except ValueError as error:
            raise Malformed(printable(f"{file.name}, group {group}: {error}")) from None

    def _lines(self, stream: _Ranges, file: File, group: int) -> Iterator[str]:
        """The lines that begin within the group's bytes."""
        start, end = (file.size * edge // self.count(file) for edge in (group, group + 1))
        length = end - stream.seek(max(0, start - 1))
        data = stream.read(length + _OVERHANG)
        while (stop := data.find(b"\n", length - 1)) < 0 and (more := stream.read(len(data))):
            data += more
        lines = data[: stop if stop >= 0 else None].split(b"\n")
        return (line.decode() for line in lines[1 if start else 0 :])
