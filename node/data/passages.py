"""Texts in parts that are short enough to tokenize, which takes 100 bytes a character."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PASSAGE_CHARACTERS = 1 << 18
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    first: bool = True
    last: bool = True
    reserved: bool = False
    """Whether the data's publisher has held the document out."""


def passages(pieces: Iterable[str], reserved: bool = False) -> Iterator[Passage]:
    """One document, given in any pieces. A blank one has no passages.

    It is cut before a space between two words if possible, since no token spans such a place.
    """
    held: list[str] = []
    size, first = 0, True
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) > 2 * PASSAGE_CHARACTERS:
            text, start = "".join(held), 0
            while len(text) - start > 2 * PASSAGE_CHARACTERS:
                least = start + PASSAGE_CHARACTERS
                gap = _BETWEEN_WORDS.search(text, least, least + PASSAGE_CHARACTERS)
                yield Passage(
                    text[start : (start := gap.start() if gap else least)], first, False, reserved
                )
                first = False
            held, size = [text[start:]], len(text) - start
    if (text := "".join(held)).strip() or not first:
        yield Passage(text, first, True, reserved)
