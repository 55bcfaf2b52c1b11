"""Packs units into rows of `length + 1` tokens, so that none is cut that fits into one row.

Each begins a document of its own, and so sees nothing else in its row. Gaps are masked.
"""

from collections.abc import Callable, Iterator

import numpy as np

from node.data.masks import as_document, is_target, masked
from node.data.tokens import Tokens

OPEN_ROWS = 32
"""How many partly filled rows wait for a unit that fits. More leave fewer gaps."""


class Packer:
    """Puts each unit into the fullest of the open rows that has room for it."""

    def __init__(self, write: Callable[[bytes], object], length: int) -> None:
        self._write, self._width = write, length + 1
        self._open: list[Tokens] = []
        self.rows = 0
        """How many there are so far, the open ones included."""

    def _parts(self, tokens: Tokens) -> Iterator[Tokens]:
        """A later part begins with the last token of the one before, so that no target is lost."""
        for start in range(0, len(tokens) - 1, self._width - 1):
            if is_target((part := tokens[start : start + self._width])[1:]).any():
                yield part

    def _row_for(self, part: Tokens) -> int | None:
        room = self._width - len(part)
        return next((index for index, row in enumerate(self._open) if len(row) <= room), None)

    def rows_with(self, tokens: Tokens) -> int:
        """How many rows there would be after `add`."""
        return self.rows + sum(self._row_for(part) is None for part in self._parts(tokens))

    def add(self, tokens: Tokens) -> None:
        for part in map(as_document, self._parts(tokens)):
            index = self._row_for(part)
            self.rows += index is None
            row = part if index is None else np.concatenate([self._open.pop(index), part])
            if len(row) == self._width:
                self._write(row.tobytes())
                continue
            self._open.append(row)
            self._open.sort(key=len, reverse=True)
            if len(self._open) > OPEN_ROWS:
                self._close(self._open.pop(0))

    def _close(self, row: Tokens) -> None:
        gap = as_document(masked(np.zeros(self._width - len(row), "<u4")))
        self._write(row.tobytes() + gap.tobytes())

    def finish(self) -> None:
        while self._open:
            self._close(self._open.pop(0))
