"""The bytes of pieces, appended to one file per round for updates and one for the aggregate.

They are written once and dropped a file at a time. In SQLite they would be written three times:
to its log, to its pages, and again to close the gaps.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from node.store.files import flush


class Shelf(NamedTuple):
    """One file of the spool: a round's updates, or its aggregate."""

    round: int
    aggregate: bool

    @property
    def name(self) -> str:
        return f"{self.round}.{'aggregate' if self.aggregate else 'updates'}"


class Spool:
    """The files that hold the `Database`'s pieces. One thread at a time may append or drop."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def append(self, shelf: Shelf, data: bytes) -> int:
        """Returns where the data starts."""
        self._folder.mkdir(exist_ok=True)
        with (self._folder / shelf.name).open("ab") as file:
            start = file.tell()
            file.write(data)
        return start

    def flush(self, shelf: Shelf) -> None:
        for path in filter(Path.exists, (self._folder / shelf.name, self._folder)):
            flush(path)

    def read(self, shelf: Shelf, start: int, size: int) -> bytes:
        """Returns fewer than `size` bytes if the file is cut short or missing."""
        try:
            with (self._folder / shelf.name).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, start)
        except FileNotFoundError:
            return b""

    def length(self, shelf: Shelf) -> int:
        path = self._folder / shelf.name
        return path.stat().st_size if path.exists() else 0

    def size(self) -> int:
        return sum(file.stat().st_size for file in self._files())

    def keep_only(self, shelves: Collection[Shelf]) -> None:
        names = {shelf.name for shelf in shelves}
        for file in self._files():
            if file.name not in names:
                file.unlink()

    def _files(self) -> Iterator[Path]:
        return self._folder.glob("*")
