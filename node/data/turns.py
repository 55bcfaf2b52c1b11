"""Finds the assistant's turns in the text that a template makes of a chat.

Many templates write a turn differently once others follow, such as without its reasoning. So the
text of a chat's first messages need not be the start of the whole chat's text. Instead, a mark is
put at the end of each message, and its place in the text shows where that message went. A turn
begins after what the template writes between the mark before it and the assistant's first word.
A mark that is missing shows that the template has dropped a part of the chat, which is refused.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from node.data.chat_template import ChatTemplate
from node.data.chats import ASSISTANT, CALLS, REASONING, SYSTEM, Chat, Message

_MARK = "Mk7Qz{}Zq7Km"
"""Only letters and digits, which no template escapes or trims."""
_MARKS = re.compile(_MARK.format(r"(\w+?)"))
_CLOSING_TAG = re.compile(r"(</\w+>)?\Z")


class Turn(NamedTuple):
    message: Message
    start: int
    end: int
    """After the special token that closes it, if it has one."""
    closed: bool


class Turns:
    """A part of the chat that the template leaves out, or hides, is a ValueError."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template, self._chat = template, chat
        self.text = template.render(chat)
        self._marked = chat._replace(
            messages=[_marked(message, index) for index, message in enumerate(chat.messages)]
        )
        self._marked_text = template.render(self._marked)
        text, self._places = _without_marks(self._marked_text)
        if text != self.text:
            raise ValueError("the chat template changes its messages too much to find the answers")
        if part := next(self._left_out(), None):
            raise ValueError(
                f"the chat template cannot write {part}: choose a model whose template can, or "
                "leave that out of the data"
            )

    def _left_out(self) -> Iterator[str]:
        """The parts of the chat that the template does not write."""
        chat, render = self._chat, self._template.render
        for index, message in enumerate(chat.messages):
            calls, text = message.get(CALLS, ()), message["content"].strip()
            named = f"message {index + 1}, whose role is {message['role']}"
            if any(f"{index}c{number}" not in self._places for number in range(len(calls))):
                yield f"the tool calls of message {index + 1}"
            elif calls:
                said = text.rpartition("</think>")[2].strip()
                if said and said not in render(chat, index + 1):
                    yield f"the text beside the tool calls of message {index + 1}"
            elif text and message["role"] == SYSTEM:
                probe = list(chat.messages)
                probe[index] = message | {"content": text + _MARK.format("s")}
                if _MARK.format("s") not in render(chat._replace(messages=probe)):
                    yield named
            elif text and str(index) not in self._places:
                yield named
        if chat.tools and render(chat._replace(tools=None)) == self.text:
            yield "its list of tools"
        # Earlier reasoning may be dropped, so the last that there is is tried as the last turn.
        thinking = [number for number, each in enumerate(chat.messages, 1) if _reasoning(each)]
        for number in thinking[-1:]:
            if _reasoning(chat.messages[number - 1]) not in render(chat, number):
                yield f"the reasoning of message {number}"

    def __iter__(self) -> Iterator[Turn]:
        for index, message in enumerate(self._chat.messages):
            if message["role"] == ASSISTANT and self._mark_of(index) in self._places:
                end, closed = self._end(index)
                yield Turn(message, self._start(index, end), end, closed)

    def _mark_of(self, index: int) -> str:
        calls = self._chat.messages[index].get(CALLS)
        return f"{index}c{len(calls) - 1}" if calls else str(index)

    def _following(self, mark: str, marked_text: str) -> str:
        text, places = _without_marks(marked_text)
        return text[places[mark] :] if mark in places else text

    def _start(self, index: int, end: int) -> int:
        if (before := self._mark_of(index - 1) if index else "") not in self._places:
            # A greeting follows no message, so only its own text shows where it begins.
            text, at = self._chat.messages[index]["content"].strip(), self._places.get(str(index))
            return at - len(text) if at and self.text.endswith(text, 0, at) else end
        prompt = self._template.render(self._marked, index, prompting=True)
        at, opening = self._places[before], self._following(before, prompt)
        shared = self._shared(opening, at)
        if shared != opening:
            # The prompt goes on, as with "<think>". What else happens to match is the turn's own.
            ends = [stop for _, stop in self._special_tokens(shared)]
            shared = shared[: max([0, *ends, *(gap.end() for gap in re.finditer(r"\s", shared))])]
        return at + len(shared)

    def _end(self, index: int) -> tuple[int, bool]:
        """By what the template writes after the turn's mark when the turn is the chat's last."""
        mark, last = self._mark_of(index), index + 1 == len(self._chat.messages)
        through = self._marked_text if last else self._template.render(self._marked, index + 1)
        at, closing = self._places[mark], self._following(mark, through)
        shared, stops = self._shared(closing, at), self._special_tokens(closing)
        if CALLS not in self._chat.messages[index]:
            # After the first comes the next header, unless the end of the text follows at once.
            eos = self._template.variables.get("eos_token")
            doubled = stops and eos and shared.startswith(eos, stops[0][1])
            stops = stops[: 2 if doubled else 1]
        elif stops and closing[stops[-1][1] :].strip():
            stops = []  # They are parts of the call, which goes on.
        end = 0
        for start, stop in stops:
            found = self._template.special_pattern.match(self.text, at + start)
            # The last turn may have another stop token than the others, but in the same place.
            replaced = start <= len(shared) and not (end and closing[end:start].isspace())
            if found and (stop <= len(shared) or replaced):
                end = found.end() - at
        return (at + end, True) if end else (at + len(shared), False)

    def _shared(self, part: str, at: int) -> str:
        return commonprefix([part, self.text[at : at + len(part)]])  # noqa: RUF071  No paths.

    def _special_tokens(self, text: str) -> list[tuple[int, int]]:
        return [found.span() for found in self._template.special_pattern.finditer(text)]


def _reasoning(message: Message) -> str:
    """From its own field, or from the start of the assistant's text."""
    thought, closed, _ = message["content"].rpartition("</think>")
    inline = thought.rpartition("<think>")[2] if closed and message["role"] == ASSISTANT else ""
    return str(message.get(REASONING) or inline).strip()


def _marked(message: Message, index: int) -> Message:
    """A call's name is marked in place of the text, as templates write calls last."""
    if calls := message.get(CALLS):
        names = (
            call["function"]["name"] + _MARK.format(f"{index}c{n}") for n, call in enumerate(calls)
        )
        pairs = zip(calls, names, strict=True)
        return message | {CALLS: [c | {"function": c["function"] | {"name": n}} for c, n in pairs]}
    text = message["content"].rstrip()
    if message["role"] == SYSTEM or (message["role"] == ASSISTANT and not text):
        return message  # Templates move a system prompt about, and read switches from it.
    # Some templates take a user's message for a tool's result by the tag that closes it.
    tag = _CLOSING_TAG.search(text) if message["role"] != ASSISTANT else None
    at = tag.start() if tag else len(text)
    return message | {"content": text[:at] + _MARK.format(index) + message["content"][at:]}


def _without_marks(marked_text: str) -> tuple[str, dict[str, int]]:
    """The text, and where in it each mark first stood."""
    parts, places, at = _MARKS.split(marked_text), dict[str, int](), 0
    for text, mark in zip(parts[::2], parts[1::2], strict=False):
        places.setdefault(mark, at := at + len(text))
    return "".join(parts[::2]), places
