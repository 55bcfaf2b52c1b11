"""From a row to the document that it holds: a text or a chat."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from node.data.cells import clean, is_empty
from node.data.chats import MAX_CHAT_CHARACTERS, MAX_MESSAGES, USER, Chat
from node.data.formats.columns import MAX_ROW_CHARACTERS, Row, find, too_long
from node.data.shapes import TEXT, Shape, chat_in, content_columns, is_chat, shapes_of
from node.data.splits import SPLIT, names_a_held_out_split
from node.data.tally import Tally
from node.protocol.spec import Origin

_MAX_NOTED_COLUMNS = 64
_NOT_BLANK = re.compile(r"\S")


class Document(NamedTuple):
    where: str
    content: str | Chat
    reserved: bool = False
    """Whether the data's publisher has held it out."""


def wanted_columns(names: Collection[str], origin: Origin, tally: Tally) -> list[str]:
    """Which columns of a Parquet file are to be read at all."""
    try:
        wanted = [name for shape in shapes_of(names, origin) for name in shape.columns]
    except ValueError as error:
        raise ValueError(f"it {error}") from None
    _note_unused(names, wanted := [*wanted, *filter(None, [find(SPLIT, names)])], tally)
    return list(dict.fromkeys(wanted))


def _note_unused(names: Iterable[str], used: Iterable[str], tally: Tally) -> None:
    if len(tally.unused_columns) < _MAX_NOTED_COLUMNS:
        tally.unused_columns.update(sorted(set(names) - {"", *used})[:_MAX_NOTED_COLUMNS])


def documents_in(rows: Iterable[Row], origin: Origin, tally: Tally) -> Iterator[Document]:
    """Rows with nothing to learn are counted in the tally. A row that is wrong is a ValueError."""
    columns = content_columns(origin)
    for where, value in rows:
        if _is_only_text(value, origin):  # Most rows of the Hub's Parquet, which must be quick.
            document = Document(where, clean(value[TEXT]))
        elif inner := wrapped_rows(value, columns):
            yield from documents_in(
                (Row(f"row {number} at {where}", each) for number, each in enumerate(inner, 1)),
                origin,
                tally,
            )
            continue
        else:
            document = _document(where, value, origin, tally)
        if reason := _useless(document.content, origin):
            tally.skipped_rows[reason] += 1
        elif isinstance(document.content, str) and len(document.content) > MAX_ROW_CHARACTERS:
            raise too_long(where)
        else:
            yield document


def _is_only_text(row: Any, origin: Origin) -> bool:
    usual = type(row) is dict and len(row) == 1 and not origin.prompt
    return usual and type(row.get(TEXT)) is str and origin.column in (None, TEXT)


def wrapped_rows(value: Any, columns: tuple[str, ...]) -> list[Any] | None:
    """The rows of an export such as {"version": 1, "data": [...]}."""
    if not isinstance(value, Mapping):
        return None
    lists = [
        each
        for each in value.values()
        if isinstance(each, list) and each and isinstance(each[0], Mapping)
    ]
    if len(lists) != 1 or any(find(column, value) for column in columns):
        return None
    return lists[0] if any(find(column, lists[0][0]) for column in columns) else None


@lru_cache(maxsize=16)
def _reading_of(names: tuple[str, ...], origin: Origin) -> tuple[list[Shape], str | None]:
    """Most rows have the same columns as the row before."""
    return shapes_of(names, origin), find(SPLIT, names)


def _document(where: str, row: Any, origin: Origin, tally: Tally) -> Document:
    if isinstance(row, str | None) or row == {}:
        return Document(where, clean(row or ""))
    if not isinstance(row, Mapping):
        raise ValueError(f"{where} is not a JSON object")
    try:
        shapes, split = _reading_of(tuple(row), origin)
    except ValueError as error:
        raise ValueError(f"{where} {error}") from None
    blank = [shape.content for shape in shapes if is_empty(row[shape.content])]
    filled = [each for each in shapes if each.content not in blank]
    shape = (filled or shapes)[0]
    value, reserved = row[shape.content], bool(split and names_a_held_out_split(row[split]))
    if is_chat(shape, value):
        _note_unused(row, [*shape.columns, *blank], tally)
        try:
            return Document(where, chat_in(row, shape), reserved)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
    _note_unused(row, [shape.content, *blank], tally)
    if not (isinstance(value, str) or is_empty(value)):
        raise ValueError(f"{where}: {shape.content!r} holds {type(value).__name__}, not text")
    return Document(where, clean(value) if isinstance(value, str) else "", reserved)


def _useless(content: str | Chat, origin: Origin) -> str | None:
    if isinstance(content, str):
        return None if _NOT_BLANK.search(content) else "empty"
    if not content.messages:
        return "empty"
    if any(each["role"] == USER and not each["content"].strip() for each in content.messages):
        return "an answer without a question"
    if len(content.messages) > MAX_MESSAGES or content.characters > MAX_CHAT_CHARACTERS:
        return f"a chat of over {MAX_MESSAGES} messages or {MAX_CHAT_CHARACTERS:,} characters"
    ruled_out = any(not message.get("weight", 1) for message in content.messages[-1:])
    learned = content.answered or (origin.loss == "all" and not ruled_out)
    return None if learned else "a chat without an answer"
