"""Documents as clean text: no byte order marks, no blank lines, and one kind of line ending."""

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PASSAGE_CHARACTERS = 1 << 18


class Passage(NamedTuple):
    """A part of one document. A long document comes in several, to bound the memory."""

    text: str
    last: bool


def passages(lines: Iterable[str]) -> Iterator[Passage]:
    """One document's lines, in passages of whole lines."""
    held: list[str] = []
    size = 0
    for line in lines:
        if (line := line.lstrip("\ufeff").removesuffix("\n")).strip():
            if size >= PASSAGE_CHARACTERS:
                yield Passage("\n".join(held) + "\n", False)
                held, size = [], 0
            held.append(line)
            size += len(line)
    if held:
        yield Passage("\n".join(held) + "\n", True)


def passages_of(texts: Iterable[str]) -> Iterator[Passage]:
    for text in texts:
        yield from passages(io.StringIO(text, newline=None))


def shortened(found: Iterable[Passage]) -> Iterator[Passage]:
    """Cuts very long lines, before a space if possible. A tokenizer takes 100 bytes a character."""
    for text, last in found:
        start = 0
        while len(text) - start > 2 * PASSAGE_CHARACTERS:
            limit = start + PASSAGE_CHARACTERS
            end = space if (space := text.rfind(" ", start + 1, limit)) > 0 else limit
            yield Passage(text[start:end], False)
            start = end
        yield Passage(text[start:], last)
