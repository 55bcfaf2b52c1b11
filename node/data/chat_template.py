"""A chat as the text that a model sees."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from node.data.cells import as_json
from node.data.chats import ASSISTANT, CALLS, USER, Chat, Message

TEMPLATE_FILE = "chat_template.jinja"
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if tools %}Tools:\n{{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>\n{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
"""For a tokenizer that has no template of its own."""
_FIXED_DATE = (
    "{% macro strftime_now(format) %}"
    "{{ format | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01')"
    " | replace('%b', 'Jan') | replace('%B', 'January') }}"
    "{% endmacro %}"
)
"""Some templates write today's date, which would give a node other tokens on every day."""


@dataclass(frozen=True)
class ChatTemplate:
    """Rendered by transformers, in Jinja's sandbox. A chat that it refuses is a ValueError."""

    source: str
    variables: dict[str, str]
    """Such as `eos_token`."""
    special_tokens: Sequence[str]

    @classmethod
    def of(cls, folder: Path, special_tokens: Sequence[str]) -> "ChatTemplate":
        config: dict[str, Any] = {}
        if (file := folder / "tokenizer_config.json").exists():
            config = json.loads(file.read_bytes())
        source = config.get("chat_template")
        if (file := folder / TEMPLATE_FILE).exists():
            source = file.read_text("utf-8")
        variables = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        return cls(source if isinstance(source, str) else PLAIN_TEMPLATE, variables, special_tokens)

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render(self, chat: Chat, messages: int | None = None, prompting: bool = False) -> str:
        """The first so many messages. `prompting` adds what opens the assistant's next turn."""
        shown = chat.messages[:messages]
        if any(CALLS in message for message in shown) and self._wants_arguments_as_json:
            shown = list(map(_with_arguments_as_json, shown))
        return self._render(chat._replace(messages=shown), prompting)

    def _render(self, chat: Chat, prompting: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            (text,), _ = render_jinja_template(
                [chat.messages],
                tools=chat.tools,
                chat_template=_FIXED_DATE + self.source,
                add_generation_prompt=prompting,
                **self.variables,
                **chat.options,
            )
        except Exception as error:  # noqa: BLE001  A template can raise anything.
            raise ValueError(f"the chat template refuses it: {error}") from None
        return str(text)

    @cached_property
    def _wants_arguments_as_json(self) -> bool:
        """Most templates take a call's arguments as an object. A few paste them in as they are."""
        call = {"id": "call00001", "type": "function"}
        calls = [call | {"function": {"name": "f", "arguments": {"key": "value"}}}]
        turns: list[Message] = [{"role": USER, "content": "Hello"}]
        turns.append({"role": ASSISTANT, "content": "", CALLS: calls})
        try:
            text = self._render(Chat(list(map(_with_arguments_as_json, turns))))
        except ValueError:
            return False
        try:
            return "{'key': 'value'}" in self._render(Chat(turns)) and '{"key": "value"}' in text
        except ValueError:
            return True


def _with_arguments_as_json(message: Message) -> Message:
    def converted(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": as_json(function["arguments"])}

    calls = [call | {"function": converted(call["function"])} for call in message.get(CALLS, ())]
    return message | {CALLS: calls} if calls else message
