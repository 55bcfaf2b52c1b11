"""A chat as the text that a model sees, and where in that text the assistant speaks."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

from node.data.chats import ASSISTANT, Chat

TEMPLATE_FILE = "chat_template.jinja"
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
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
    def of(cls, folder: Path | None, special_tokens: Sequence[str]) -> "ChatTemplate":
        config: dict[str, Any] = {}
        if folder and (file := folder / "tokenizer_config.json").exists():
            config = json.loads(file.read_bytes())
        source = config.get("chat_template")
        if folder and (file := folder / TEMPLATE_FILE).exists():
            source = file.read_text("utf-8")
        variables = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        return cls(source if isinstance(source, str) else PLAIN_TEMPLATE, variables, special_tokens)

    def render(self, chat: Chat, messages: int | None = None, prompting: bool = False) -> str:
        """The first so many messages. `prompting` adds what opens the assistant's next turn."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            (text,), _ = render_jinja_template(
                [chat.messages[:messages]],
                tools=chat.tools,
                chat_template=_FIXED_DATE + self.source,
                add_generation_prompt=prompting,
                **self.variables,
            )
        except Exception as error:  # noqa: BLE001  A template can raise anything.
            raise ValueError(f"the chat template refuses it: {error}") from None
        return str(text)

    def answers(self, chat: Chat, text: str) -> Iterator[tuple[int, int]]:
        """The span of each of the assistant's turns in `text`, with the token that ends it."""
        for index, message in enumerate(chat.messages):
            if message["role"] != ASSISTANT:
                continue
            content = message["content"].strip()
            if index:
                prompt = self.render(chat, index, prompting=True)
                start = len(commonprefix([prompt, text]))  # noqa: RUF071  These are no paths.
            else:
                start = text.find(content)
            through = text if index + 1 == len(chat.messages) else self.render(chat, index + 1)
            if start >= 0 and text.startswith(through):
                stops = through.rstrip().endswith(tuple(self.special_tokens))
                yield start, len(through.rstrip() if stops else through)
            else:
                yield self._rewritten_answer(text, start, content)

    def _rewritten_answer(self, text: str, start: int, content: str) -> tuple[int, int]:
        """Some templates write a turn differently once others follow, such as without its
        reasoning. The turn then ends at the first special token after its last line."""
        last_line = content.rpartition("\n")[2]
        if start >= 0 and (found := text.find(last_line, start)) >= 0:
            after = found + len(last_line)
            stops = [(text.find(token, after), len(token)) for token in self.special_tokens]
            if ends := [at + size for at, size in stops if at >= 0]:
                return start, min(ends)
        raise ValueError(
            'the assistant\'s turns cannot be found in what the template writes: set loss = "all"'
        )
