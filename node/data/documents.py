"""From a row to the document that it holds: a text or a chat."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from node.data.chats import MAX_CHAT_CHARACTERS, MAX_MESSAGES, Chat, chat_of
from node.data.formats.columns import MAX_ROW_CHARACTERS, Row, find, lacks, plain_name, too_long
from node.data.tally import Tally
from node.protocol.spec import Origin

_CHAT_COLUMNS = ("messages", "conversations")
_TEXT, _TOOLS = Origin().column, "tools"
_MAX_NOTED_COLUMNS = 64
_NOT_BLANK = re.compile(r"\ufeff*+\s*+\S")


class Document(NamedTuple):
    where: str
    content: str | Chat


def content_columns(origin: Origin) -> tuple[str, ...]:
    """Where a row's document may stand, best first. Chats are found without a setting."""
    usual = origin.column == _TEXT and not origin.prompt
    return (origin.column, *(_CHAT_COLUMNS if usual else ()))


def wanted_columns(origin: Origin) -> tuple[str, ...]:
    return (*content_columns(origin), *filter(None, [origin.prompt]), _TOOLS)


def note_unused(names: Iterable[str], used: Iterable[str | None], tally: Tally) -> None:
    if len(tally.unused_columns) < _MAX_NOTED_COLUMNS:
        tally.unused_columns.update(sorted(set(names) - {"", *used})[:_MAX_NOTED_COLUMNS])


def documents_in(rows: Iterable[Row], origin: Origin, tally: Tally) -> Iterator[Document]:
    """Rows with nothing to learn are counted in the tally. A row that is wrong is a ValueError."""
    columns = content_columns(origin)
    for where, value in rows:
        if _is_only_text(value, origin):  # Most rows of the Hub's Parquet, which must be quick.
            content = value[origin.column]
        elif inner := _wrapped_rows(value, columns):
            yield from documents_in(
                (Row(f"row {number} at {where}", each) for number, each in enumerate(inner, 1)),
                origin,
                tally,
            )
            continue
        else:
            content = _content(where, value, origin, columns, tally)
        if reason := _useless(content, origin):
            tally.skipped_rows[reason] += 1
        elif isinstance(content, str) and len(content) > MAX_ROW_CHARACTERS:
            raise too_long(where)
        else:
            yield Document(where, content)


def _is_only_text(row: Any, origin: Origin) -> bool:
    usual = type(row) is dict and len(row) == 1 and not origin.prompt
    return usual and type(row.get(origin.column)) is str and origin.column == _TEXT


def _wrapped_rows(value: Any, columns: tuple[str, ...]) -> list[Any] | None:
    """The rows of an export such as {"version": 1, "data": [...]}."""
    if not isinstance(value, Mapping) or any(find(column, value) for column in columns):
        return None
    lists = [
        each
        for each in value.values()
        if isinstance(each, list) and each and isinstance(each[0], Mapping)
    ]
    fits = len(lists) == 1 and any(find(column, lists[0][0]) for column in columns)
    return lists[0] if fits else None


def _content(
    where: str, row: Any, origin: Origin, columns: tuple[str, ...], tally: Tally
) -> str | Chat:
    if isinstance(row, str | None) or row == {}:
        return row or ""
    if not isinstance(row, Mapping):
        raise ValueError(f"{where} is not a JSON object")
    if not (present := [name for column in columns if (name := find(column, row))]):
        raise ValueError(f"{where} {lacks(origin.column, row)}")
    if not (prompt := origin.prompt and find(origin.prompt, row)) and origin.prompt:
        raise ValueError(f"{where} has no {origin.prompt!r}: correct data.prompt")
    name = next((name for name in present if row[name]), present[0])
    value = "" if row[name] is None else row[name]
    is_chat = isinstance(value, list) or (plain_name(name) in _CHAT_COLUMNS and bool(value))
    note_unused(row, (*present, prompt, _TOOLS), tally)
    if len(filled := [other for other in present if row[other]]) > 1:
        note_unused(filled, [name], tally)
    try:
        if prompt:
            turns = ("user", row[prompt]), ("assistant", value)
            return chat_of([{"role": role, "content": text} for role, text in turns])
        if is_chat:
            return chat_of(value, row.get(_TOOLS))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    if not isinstance(value, str):
        raise ValueError(f"{where}: {name!r} holds {type(value).__name__}, not text")
    return value


def _useless(content: str | Chat, origin: Origin) -> str | None:
    if isinstance(content, str):
        return None if _NOT_BLANK.match(content) else "empty"
    if not content.messages:
        return "empty"
    if origin.prompt and not content.messages[0]["content"].strip():
        return "an answer without a question"
    if len(content.messages) > MAX_MESSAGES or content.characters > MAX_CHAT_CHARACTERS:
        return f"a chat of over {MAX_MESSAGES} messages or {MAX_CHAT_CHARACTERS:,} characters"
    return None if content.answered or origin.loss == "all" else "a chat without an answer"
