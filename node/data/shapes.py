"""Which of a row's columns hold its document, and the chat that they make."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from node.data.cells import as_list, is_empty, unpacked
from node.data.chats import ASSISTANT, SYSTEM, USER, Chat, chat_of
from node.data.formats.columns import find, lacks, plain_name
from node.protocol.spec import Origin

TEXT = "text"
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PAIRS = {"output": "instruction", "completion": "prompt"}
"""The answer's and the question's column in Alpaca, and in OpenAI's older files."""
_OF_ANY_CHAT = (SYSTEM, "system_prompt", "tools", "functions", "chat_template_kwargs", "kto_tag")
_OF_AN_INSTRUCTION = ("input", "context", "history")
_MEDIA = ("images", "videos", "audios")


class Shape(NamedTuple):
    """Names as the file spells them."""

    content: str
    prompt: str | None
    details: dict[str, str]
    """By their usual names, the other columns that belong to a chat."""

    @property
    def columns(self) -> list[str]:
        return [*filter(None, [self.content, self.prompt]), *self.details.values()]


def content_columns(origin: Origin) -> tuple[str, ...]:
    """Where a row's document may stand, best first. Chats are found without a setting."""
    if origin.prompt or origin.column not in (None, TEXT):
        return (origin.column or TEXT,)
    chats = (*CHAT_COLUMNS, *_PAIRS)
    return (TEXT, *chats) if origin.column else (*chats, TEXT)


def shapes_of(names: Collection[str], origin: Origin) -> list[Shape]:
    """The ways to read rows with these columns, best first. Having none is a ValueError."""
    found = []
    for column in content_columns(origin):
        asks = origin.prompt or (_PAIRS.get(column) if column != origin.column else None)
        if not (content := find(column, names)):
            continue
        if (prompt := asks and find(asks, names)) or not asks:
            usual = _OF_ANY_CHAT + _MEDIA * (column != TEXT)
            usual += _OF_AN_INSTRUCTION * (plain_name(asks or "") == _PAIRS["output"])
            usual += ("label",) * (plain_name(asks or "") == _PAIRS["completion"])
            details = {each: find(each, names) for each in usual}
            others = {key: n for key, n in details.items() if n and n not in (content, prompt)}
            found.append(Shape(content, prompt, others))
        elif origin.prompt:
            raise ValueError(f"has no {origin.prompt!r}: correct data.prompt")
    if not found:
        raise ValueError(lacks(origin.column or TEXT, names))
    return found


def is_chat(shape: Shape, value: Any) -> bool:
    listed = plain_name(shape.content) in CHAT_COLUMNS and not is_empty(value)
    if plain_name(shape.content) == "conversation":  # It may as well hold a transcript in prose.
        listed = isinstance(unpacked(value), list)
    return bool(shape.prompt) or isinstance(value, list) or listed


def chat_in(row: Mapping[str, Any], shape: Shape) -> Chat:
    details = {key: row[name] for key, name in shape.details.items() if not is_empty(row[name])}
    if media := [key for key in _MEDIA if key in details and details[key] != "[]"]:
        raise ValueError(f"it has {media[0]}, and only text can be learned")
    if not isinstance(options := unpacked(details.get("chat_template_kwargs", {})), Mapping):
        raise ValueError("its chat_template_kwargs are not a JSON object")
    given = row[shape.content]
    if shape.prompt:
        given = _exchange(row[shape.prompt], given, details)
    chat = chat_of(given, details.get("tools") or details.get("functions"))
    messages = _with_system(chat.messages, details.get(SYSTEM) or details.get("system_prompt"))
    # Data for KTO has examples of what not to say.
    tag, label = (str(details.get(key)).lower() for key in ("kto_tag", "label"))
    if tag in ("false", "0") or label == "false":
        messages = [message | {"weight": 0} for message in messages]
    return Chat(messages, chat.tools, options)


def _exchange(question: Any, answer: Any, details: Mapping[str, Any]) -> list[Any]:
    """The messages of a row that has a question and an answer in columns of their own."""
    earlier = as_list(details.get("history"), "history's turns")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise ValueError("its history is not a list of [question, answer] pairs")
    asked, answered = _messages(question, USER), _messages(answer, ASSISTANT)
    if extra := [details[key] for key in ("input", "context") if key in details]:
        parts = (each["content"] for each in chat_of([*asked, *map(_asking, extra)]).messages)
        asked = [_asking("\n".join(filter(str.strip, parts)))]
    before = [m for q, a in earlier for m in (_asking(q), {"role": ASSISTANT, "content": a})]
    return [*before, *(message | {"weight": 0} for message in asked), *answered]


def _asking(content: Any) -> dict[str, Any]:
    return {"role": USER, "content": content}


def _messages(cell: Any, role: str) -> list[Any]:
    """Either column may hold whole messages in place of a text."""
    listed = unpacked(cell) if str(cell).startswith("[") else None
    if isinstance(listed, list) and listed and all(_is_message(each) for each in listed):
        return listed
    return [{"role": role, "content": cell}]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "content" in value


def _with_system(messages: list[dict[str, Any]], system: Any) -> list[dict[str, Any]]:
    """The row's system prompt comes first, and shares a message with the list's own."""
    (first,) = chat_of([{"role": SYSTEM, "content": system}]).messages
    if not (messages and first["content"].strip()):
        return messages
    if messages[0]["role"] != SYSTEM:
        return [first, *messages]
    texts = dict.fromkeys(filter(str.strip, (first["content"], messages[0]["content"])))
    return [messages[0] | {"content": "\n\n".join(texts)}, *messages[1:]]
