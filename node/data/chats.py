"""Chats, from OpenAI's and ShareGPT's lists of messages. A bad one is a ValueError."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from node.data.cells import as_json, as_list, clean, is_empty, unpacked
from node.data.tools import calls_of, tools_of

MAX_MESSAGES = 512
MAX_CHAT_CHARACTERS = 1 << 20
SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
CALLS, REASONING = "tool_calls", "reasoning_content"
_CALLING = ("function_call", "tool_call")
"""ShareGPT's roles for a message whose text is the assistant's call, in JSON."""
_ROLES = {
    name: role
    for role, names in {
        SYSTEM: (SYSTEM, "developer"),
        USER: (USER, "human"),
        ASSISTANT: (ASSISTANT, "gpt", "chatgpt", "model", "bot", *_CALLING),
        TOOL: (TOOL, "function", "ipython", "observation", "tool_response", "function_response"),
    }.items()
    for name in names
}
_KEYS = {
    "from": "role",
    "value": "content",
    "function_call": CALLS,
    "reasoning": REASONING,
    "thinking": REASONING,
    "train": "weight",
    "training": "weight",
    "loss": "weight",
}
"""Other names under which data sets keep a message's fields."""

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    """Each has a `role` and a `content`, and any other keys that a template may look for."""
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}
    """The row's own variables for the template, such as `enable_thinking`."""

    @property
    def characters(self) -> int:
        values = (value for message in self.messages for value in message.values())
        return sum(len(str(value)) for value in (*values, self.tools or ""))

    @property
    def answered(self) -> bool:
        return any(map(is_learned, self.messages))


def is_learned(message: Message) -> bool:
    """Whether it is the assistant's, says something, and is not ruled out by a weight of 0."""
    speaks = message["content"].strip() or CALLS in message
    return bool(message["role"] == ASSISTANT and speaks and message.get("weight", 1))


def chat_of(messages: Any, tools: Any = None) -> Chat:
    """Either may be JSON inside a string, as in a table's cell."""
    found: list[Message] = []
    for number, given in enumerate(as_list(messages, "messages"), 1):
        try:
            message, only_calls = _message(given)
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
        if (
            only_calls and not message["content"] and found and found[-1]["role"] == ASSISTANT
        ):  # The same turn goes on.
            found[-1][CALLS] = found[-1].get(CALLS, []) + message.get(CALLS, [])
        else:
            found.append(message)
    return Chat(found, tools_of(tools))


def _message(given: Any) -> tuple[Message, bool]:
    """Also returns whether its role is one that only makes calls."""
    if not isinstance(given := unpacked(given), Mapping):
        raise ValueError("is not an object with a role and a content")
    others = given.keys() - {*_KEYS, "role", "name", "weight", "tool_call_id", REASONING}
    if others and not {"content", "value", "refusal", CALLS, "function_call"} & given.keys():
        raise ValueError(f"has no 'content', but {', '.join(map(str, given))}")
    fields = {str(_KEYS.get(key, key)): v for key, v in given.items() if not is_empty(v)}
    if (name := str(fields.get("role")).strip().lower()) not in _ROLES:
        raise ValueError(
            f"has the role {fields.get('role')!r}, and not system, user, assistant or tool"
        )
    if fields.get("weight", 1) not in (0, 1):
        raise ValueError(f"has the weight {fields['weight']!r}, and not 0 or 1")
    if "audio" in fields:
        raise ValueError("has audio, and only text can be learned")
    role, content = _ROLES[name], fields.pop("content", None)
    if role == TOOL and given.get("content") in ([], {}):  # A result, though an empty one.
        content = as_json(given["content"])
    written = fields.pop(CALLS, None)
    if name in _CALLING:
        thought, closed, call = _text(content, TOOL).rpartition("</think>")
        written, content = written or call, thought + closed
    text = _text(content, role) + _text(fields.pop("refusal", None))
    message: Message = {"role": role, "content": text}
    if calls := calls_of(written):
        message[CALLS] = calls
    if REASONING in fields:
        message[REASONING] = _text(fields[REASONING])
    return fields | message, name in _CALLING


def _text(content: Any, role: str = "") -> str:
    if content is None or isinstance(content, str):
        return clean(content or "")
    listed = content if isinstance(content, list) else [content]
    if role == TOOL and not all(map(_is_typed_text, listed)):  # A tool may return any JSON.
        return as_json(content)
    parts = list(map(_part, listed))
    if None not in parts:
        return clean("".join(filter(None, parts)))
    # A table gives a number as text, so JSON's numbers are text too.
    if isinstance(content, int | float):
        return as_json(content)
    raise ValueError("has content that is not text")


def _is_typed_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.keys() == {"type", "text"} and part["type"] == "text"


def _part(part: Any) -> str | None:
    """None for a picture, a file or a sound."""
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if kind in ("text", "input_text", "output_text", "refusal"):
        part = part.get("refusal" if kind == "refusal" else "text")
    return part if isinstance(part, str) else None
