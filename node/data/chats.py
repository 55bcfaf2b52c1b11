"""Chats, from the shapes in which data sets hold them. Anything wrong with one is a ValueError."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_MESSAGES = 512
MAX_CHAT_CHARACTERS = 1 << 20
ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "function", "ipython")
_OTHER_NAMES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    """Each has a `role` and a `content`, and any other keys that a template may look for."""
    tools: list[Any] | None = None

    @property
    def characters(self) -> int:
        return sum(len(str(value)) for message in self.messages for value in message.values())

    @property
    def answered(self) -> bool:
        return any(
            message["role"] == ASSISTANT and (message["content"].strip() or "tool_calls" in message)
            for message in self.messages
        )


def chat_of(messages: Any, tools: Any = None) -> Chat:
    """Either may be JSON inside a string, as in a table's cell."""
    messages, tools = _unpacked(messages, "messages"), _unpacked(tools or [], "tools")
    return Chat([_message(each, number) for number, each in enumerate(messages, 1)], tools or None)


def _unpacked(value: Any, what: str) -> list[Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise ValueError(f"its {what} are not a JSON list")
    return value


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, Mapping):
        raise ValueError(f"item {number} of its list is not a message, with a role and a content")
    # ShareGPT has other names for the two keys. Parquet fills the keys that a message lacks.
    names = {"from": "role", "value": "content"}
    fields = {str(names.get(key, key)): value for key, value in given.items()}
    if not {"content", "tool_calls"} & fields.keys():
        raise ValueError(f"message {number} has no 'content', but {', '.join(fields)}")
    role = str(fields.get("role")).strip().lower()
    if (role := _OTHER_NAMES.get(role, role)) not in _ROLES:
        raise ValueError(
            f"message {number} has the role {fields.get('role')!r}, "
            "and not system, user, assistant or tool"
        )
    present = {key: value for key, value in fields.items() if value not in (None, [])}
    return present | {"role": role, "content": _content(fields.get("content"), number)}


def _content(content: Any, number: int) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text", part) if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str | None) for text in texts):
        raise ValueError(f"the content of message {number} is not text")
    return "".join(filter(None, texts)).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
