"""Tells by a table's column names what it holds, for an owner who has written no spec.

What is found goes into the spec as `prompt` and `column`, so nodes never guess.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from glob import escape
from itertools import islice
from pathlib import Path
from typing import Any

from node.data import listing
from node.data.documents import wrapped_rows
from node.data.formats import json_rows, parquet, tables
from node.data.formats.columns import bounded_lines, find
from node.data.reading import UNREADABLE, unpacked
from node.data.shapes import TEXT, content_columns, shapes_of
from node.protocol.spec import Origin
from node.text import as_text

QUESTIONS = (
    *("question", "questions", "prompt", "instruction", "query", "problem", "input", "user"),
    *("human", "q"),
)
ANSWERS = (
    *("answer", "answers", "response", "completion", "output", "reply", "solution", "assistant"),
    "a",
)
TEXTS = ("content", "body", "document")
_KNOWN = (*ANSWERS, *content_columns(Origin()), *TEXTS)
Settings = dict[str, Any]


def readings_of(path: Path, origin: Origin) -> list[Settings]:
    """The settings that the files need: one set, or one for each shape that a folder's tables have.

    A file that cannot be told gets none, and reading it then says what is wrong.
    """
    if origin.prompt or origin.column or not path.exists():
        return [{}]
    if not path.is_dir():
        return [_settings_for(path, origin)]
    names = [name for name in listing.names_in(path) if not listing.passed_over(name, origin)]
    shapes = {
        name: _settings_for(path / name, origin)
        for name in names
        if listing.format_of(name, origin) != "text"
    }
    kinds = [dict(each) for each in dict.fromkeys(tuple(s.items()) for s in shapes.values())]
    if len(kinds) < 2:
        return kinds or [{}]
    others = ([escape(n) for n in names if shapes.get(n, kinds[0]) != kind] for kind in kinds)
    return [
        kind | {"exclude": [*origin.exclude, *rest]}
        for kind, rest in zip(kinds, others, strict=True)
    ]


def _settings_for(file: Path, origin: Origin) -> Settings:
    with suppress(*UNREADABLE):
        for names in _headers(file, origin) if file.is_file() else ():
            if (found := _settings_by(names)) is not None:
                return found
    return {}


def _headers(file: Path, origin: Origin) -> Iterator[Collection[str]]:
    """A table may have several lines that could be its header."""
    kind = listing.format_of(file.name, origin)
    with unpacked(file) as raw:
        if kind == "parquet":
            yield parquet.Table(raw).names
            return
        with as_text(raw) as text:
            if kind == "csv":
                for line in islice(bounded_lines(text), tables.HEADER_LINES):
                    if header := tables.header_in(line, _KNOWN):
                        yield header[1]
            for _, row in islice(json_rows.rows(text), 8) if kind == "json" else ():
                if isinstance(row := (wrapped_rows(row, _KNOWN) or [row])[0], Mapping):
                    yield list(row)


def _settings_by(names: Collection[str]) -> Settings | None:
    """A chat that needs no setting comes first, then questions with answers, and then a text."""

    def first_of(usual: tuple[str, ...]) -> str | None:
        return next((each for each in usual if find(each, names)), None)

    with suppress(ValueError):
        if shapes_of(names, Origin())[0].content != find(TEXT, names):
            return {}
    if (question := first_of(QUESTIONS)) and (answer := first_of(ANSWERS)):
        return {"prompt": question, "column": answer}
    if find(TEXT, names):
        return {}
    return {"column": column} if (column := first_of(TEXTS)) else None
