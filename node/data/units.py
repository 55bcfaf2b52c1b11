"""A source as units: stretches of tokens, each of which is held out whole or not at all.

A unit is a chat, a short text, or one sequence's worth of a long text. Copies of a unit have the
same key, whatever their case and spacing.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, NamedTuple

import numpy as np
from blake3 import blake3

from node.data.cells import as_json
from node.data.chats import CALLS, Chat
from node.data.passages import Passage
from node.data.reading import PlacedChat
from node.data.tally import Tally
from node.data.tokens import Tokenizer, Tokens
from node.protocol.errors import ConfigError, printable

WHOLE_TEXT_SEQUENCES = 4
"""A text of up to so many sequences is one unit."""
_BOOK_START = 100_000
"""A text of several passages is known by so many of its first characters."""
_HEADER = struct.Struct("<QQ??I")


class Unit(NamedTuple):
    key: int
    document: int
    """The key of all that it is a part of."""
    first: bool
    tokens: Tokens
    is_chat: bool = False
    reserved: bool = False
    """Whether the data's publisher has held it out."""

    def write(self, out: IO[bytes]) -> None:
        out.write(_HEADER.pack(self.key, self.document, self.first, self.is_chat, len(self.tokens)))
        out.write(self.tokens.tobytes())


def stored_units(file: IO[bytes]) -> Iterator[Unit]:
    """From the start of a file that `Unit.write` has filled."""
    file.seek(0)
    while header := file.read(_HEADER.size):
        key, document, first, is_chat, count = _HEADER.unpack(header)
        yield Unit(key, document, first, np.frombuffer(file.read(4 * count), "<u4"), is_chat)


def key_of(content: str | Chat) -> int:
    if isinstance(content, Chat):
        # Calls get new ids when a chat is recorded again.
        calls = ([call["function"] for call in each.get(CALLS, ())] for each in content.messages)
        texts = (each["content"].split() for each in content.messages)
        content = as_json(list(zip(texts, calls, strict=True)))
    return _hash(" ".join(content.split()).casefold())


def _hash(text: str) -> int:
    """It has 63 bits, which any reader of a run spec can hold."""
    return int.from_bytes(blake3(text.encode(errors="replace")).digest(8)) >> 1


def units_of(
    parts: Iterable[Passage | PlacedChat],
    tokenizer: Tokenizer,
    length: int,
    whole: bool,
    tally: Tally,
) -> Iterator[Unit]:
    """`whole` says that all of a chat is learned, and not only the assistant's turns."""
    for are_texts, run in groupby(parts, lambda part: isinstance(part, Passage)):
        if are_texts:
            texts = (part for part in run if isinstance(part, Passage))
            yield from _text_units(tokenizer.tokens(texts), length)
        else:
            chats = (part for part in run if isinstance(part, PlacedChat))
            yield from _chat_units(chats, tokenizer, length, whole, tally)


def _text_units(found: Iterable[tuple[Passage, Tokens]], length: int) -> Iterator[Unit]:
    """Each unit of a long text begins with the last token of the one before, to predict from it."""
    document, number, rest = 0, 0, np.zeros(0, "<u4")
    for passage, tokens in found:
        if passage.first:
            known = passage.text if passage.last else " ".join(passage.text.split())[:_BOOK_START]
            document, number, rest = key_of(known), 0, rest[:0]
        if passage.reserved:
            yield Unit(document, document, passage.first, tokens, reserved=True)
            continue
        if passage.first and passage.last and len(tokens) <= WHOLE_TEXT_SEQUENCES * length:
            yield Unit(document, document, True, tokens)
            continue
        rest = np.concatenate([rest, tokens])
        while len(rest) > (1 if passage.last else length):
            yield Unit(_hash(f"{document} {number}"), document, not number, rest[: length + 1])
            number, rest = number + 1, rest[length:]


def _chat_units(
    chats: Iterable[PlacedChat], tokenizer: Tokenizer, length: int, whole: bool, tally: Tally
) -> Iterator[Unit]:
    for where, chat, reserved in chats:
        key = key_of(chat)
        if reserved:  # Only its key is needed.
            yield Unit(key, key, True, np.zeros(0, "<u4"), reserved=True)
            continue
        try:
            tokens = tokenizer.chat(chat, whole)
        except ValueError as error:
            raise ConfigError(printable(f"{where}: {error}", 600)) from None
        tally.split_chats += len(tokens) > length + 1
        yield Unit(key, key, True, tokens, is_chat=True)
