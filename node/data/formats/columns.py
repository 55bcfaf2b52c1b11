"""What all formats share: rows, the limit on their size, and how a column is found by its name."""

from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

MAX_ROW_CHARACTERS = 1 << 25


class Row(NamedTuple):
    where: str
    """Its place in the file, such as "line 7"."""
    value: Any
    """Normally a mapping from columns to their values."""


def too_long(where: str) -> ValueError:
    return ValueError(f"{where} is over the limit of {MAX_ROW_CHARACTERS:,} characters: split it")


def bounded_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"line {number}")
        yield line


def plain_name(name: str) -> str:
    """People type "Text" and "text " for "text"."""
    return name.strip(" \t\r\n\u00a0\u200b\ufeff").casefold()


def find(column: str, names: Iterable[str]) -> str | None:
    """The name that stands for this column. One that matches exactly wins."""
    alike = [name for name in names if plain_name(name) == plain_name(column)]
    found = [name for name in alike if name == column] or alike
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are named {column!r}: rename all but one")
    return found[0] if found else None


def lacks(column: str, names: Iterable[str]) -> str:
    return f"has no {column!r}, but {', '.join(list(filter(None, names))[:12])}: set data.column"
