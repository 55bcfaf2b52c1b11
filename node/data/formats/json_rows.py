"""JSON and JSON Lines, a row at a time.

People use either name for either layout, so both are read alike: as values one after another,
where a list at the top stands for its items. The standard library parses each row, because
streaming parsers refuse what people do save: NaN from pandas, and a comma after each row.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from node.data.formats.columns import MAX_ROW_CHARACTERS, Row, too_long

_CHUNK = 1 << 16
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


def rows(text: IO[str]) -> Iterator[Row]:
    window = _Window(text)
    while start := window.peek():
        if start != "[":
            yield window.row()
            continue
        window.skip()
        while (following := window.peek()) != "]":
            if not following:
                raise ValueError(f"it ends at line {window.line}, in the middle of a list")
            yield window.row()
        window.skip()


class _Window:
    """The part of a file that holds the next value."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._held, self._at, self.line = text, "", 0, 1

    def _grow(self) -> bool:
        rest = self._held[self._at :]
        more = self._text.read(min(max(_CHUNK, len(rest)), MAX_ROW_CHARACTERS + 1 - len(rest)))
        if more:
            self._held, self._at = rest + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._held.count("\n", self._at, position)
        self._at = position

    def skip(self) -> None:
        self._at += 1

    def peek(self) -> str:
        """The next character that is not blank, or none at the end of the file."""
        while True:
            blank = _BLANK.match(self._held, self._at)
            self._move_to(blank.end() if blank else self._at)
            if self._at < len(self._held) or not self._grow():
                return self._held[self._at : self._at + 1]

    def row(self) -> Row:
        """The next value. A comma may follow it, whether or not it is in a list."""
        found = self._value()
        if self.peek() == ",":
            self.skip()
        return found

    def _value(self) -> Row:
        where = f"line {self.line}"
        value: Any
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except RecursionError:
                raise ValueError(f"{where} is nested too deeply") from None
            except json.JSONDecodeError as error:
                # The window may end inside a string, or inside a short word such as "null".
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._held) - 16
                if cut_off and len(self._held) - self._at > MAX_ROW_CHARACTERS:
                    raise too_long(f"the row at {where}") from None
                if not (cut_off and self._grow()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise ValueError(f"the row at {where} is not valid JSON: {cause}") from None
            else:
                self._move_to(end)
                return Row(where, value)
