"""A remote data set's groups: Parquet row groups, or stretches of a JSON Lines file."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import Protocol

from fsspec.spec import AbstractBufferedFile

from node.data.footers import Footers
from node.data.formats import parquet
from node.protocol.draws import Label, draw
from node.protocol.errors import printable
from node.protocol.wire import canonical, digest_of

JSON_GROUP_BYTES = 4 << 20
_OVERHANG = 1 << 16
MAX_GROUP_BYTES = 256 << 20
MAX_GROUP_SEQUENCES = 512
"""The most sequences that a stream takes from one group, unless the run spec says otherwise."""
DRAWS = 64
"""How many groups are tried in search of a usable one."""
DOWNLOADS = 4


@dataclass(frozen=True, order=True)
class File:
    """One file of a data set, as the Hub lists it."""

    name: str
    size: int
    hash: str

    @property
    def is_parquet(self) -> bool:
        return self.name.lower().endswith(".parquet")


Place = tuple[File, int]
"""A file, and the number of one of its groups."""


class Source(Protocol):
    """A repo at one commit. Each call raises Unavailable if it fails."""

    def commit(self) -> str: ...

    def files(self) -> Iterable[File]: ...

    def read(self, name: str, start: int, size: int) -> bytes: ...


class _Ranges(AbstractBufferedFile):  # type: ignore[misc]
    """A remote file as pyarrow wants it. Each read is one request."""

    def __init__(self, source: Source, file: File) -> None:
        super().__init__(None, file.name, cache_type="none", size=file.size)
        self._source = source

    def _fetch_range(self, start: int, end: int) -> bytes:
        if (size := min(end, self.size) - start) > MAX_GROUP_BYTES:
            raise ValueError(f"a group of {size:,} bytes is too large")
        return self._source.read(self.path, start, size)


class Groups:
    """Draws groups from some remote files, and opens them. A failed download raises Unavailable."""

    def __init__(self, source: Source, files: list[File], footers: Footers | None = None) -> None:
        self._source, self.files, self._footers = source, files, footers or Footers(None)
        self._ends = list(accumulate(file.size for file in files))
        self._counts: dict[File, int] = {}
        self.listing = digest_of(canonical([astuple(file) for file in files]))
        self.fault = ""
        """What was wrong with the last broken file or group, in brackets, for an error message."""

    def count(self, file: File) -> int:
        """A broken file has no groups."""
        if not file.is_parquet:
            return max(1, file.size // JSON_GROUP_BYTES)
        if file not in self._counts:
            try:
                self._counts[file] = int(self.table(file).footer.num_row_groups)
            except ValueError as error:
                self.fault, self._counts[file] = f" ({printable(f'{file.name}: {error}')})", 0
        return self._counts[file]

    def place(self, *labels: Label) -> Place:
        """Draw a group. A file's odds are in proportion to its size."""
        file = self.files[bisect_right(self._ends, draw(self._ends[-1], "file", *labels))]
        return file, draw(max(1, self.count(file)), "group", *labels)

    def scale(self, places: Iterable[Place]) -> float:
        """About how many times the whole data set is as large as these groups."""
        return self._ends[-1] / sum(file.size / self.count(file) for file, _ in places)

    def table(self, file: File) -> parquet.Table:
        """If the file is broken, that is a ValueError."""
        stream, key = _Ranges(self._source, file), digest_of(canonical(astuple(file)))
        return parquet.Table(stream, self._footers.get(key, stream))

    def lines(self, file: File, group: int) -> Iterator[str]:
        """The lines that begin within the group's bytes."""
        stream = _Ranges(self._source, file)
        start, end = (file.size * edge // self.count(file) for edge in (group, group + 1))
        length = end - stream.seek(max(0, start - 1))
        data = stream.read(length + _OVERHANG)
        while (stop := data.find(b"\n", length - 1)) < 0 and (more := stream.read(len(data))):
            data += more
        lines = data[: stop if stop >= 0 else None].split(b"\n")
        return (line.decode() for line in lines[1 if start else 0 :])
