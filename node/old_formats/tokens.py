"""The file of tokens that releases 1 and 2 made of a source, from what today's readers find in it.

Texts stood end to end without their blank lines, and chats were packed after them. The file was
cut into sequences, of which some were drawn to be held out.
"""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from typing import IO

import numpy as np

from node.data.corpus import as_batch
from node.data.local import LocalCorpus
from node.data.masks import FIRST, is_target, masked
from node.data.passages import PASSAGE_CHARACTERS, Passage
from node.data.reading import PlacedChat
from node.data.token_file import TokenFile
from node.data.tokens import Tokenizer, Tokens
from node.protocol.draws import sample
from node.protocol.spec import RunSpec, SourceSpec

_OPEN_SEQUENCES = 32


def tokens_of(
    parts: Iterable[Passage | PlacedChat], spec: RunSpec, source: SourceSpec, tokenizer: Tokenizer
) -> TokenFile:
    """A chat that today's code cannot write is a ValueError."""
    length, separator = spec.data.sequence_length, spec.genesis.separator
    tokenizer = copy(tokenizer)
    tokenizer.separator = None
    if spec.genesis.byte_tokens:  # They had no token for the end of a text.
        tokenizer.template = replace(tokenizer.template, variables={})
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as later:
        chats = _Chats(later, length, separator or 0)

        def texts() -> Iterator[Passage]:
            for part in parts:
                if isinstance(part, Passage):
                    yield part
                else:
                    chats.add(tokenizer.chat(part.chat, source.loss == "all"))

        for text, last in _without_blank_lines(texts()):
            out.writelines(tokens.data for tokens in tokenizer.encode([text]))
            out.write(np.array([separator] * (last and separator is not None), "<u4").data)
        if chats.finish():
            out.truncate(out.seek(out.tell() - out.tell() % (4 * length)))
            later.seek(0)
            shutil.copyfileobj(later, out)
        return TokenFile.of(out)


def held_out_of(file: TokenFile, spec: RunSpec, source: SourceSpec) -> LocalCorpus:
    """A corpus with only the sequences that were held out."""
    length, wanted = spec.data.sequence_length, spec.data.held_out
    count = (len(file.tokens) - 1) // length
    if spec.data.sources:
        wanted = source.held_out or min(wanted, max(1, count // 10))
    starts = (number * length for number in sample(wanted, count, "held out", file.digest))
    rows = [file.tokens[start : start + length + 1] for start in starts]
    return LocalCorpus.of_rows(as_batch(np.array(rows)), wanted)


def _without_blank_lines(passages: Iterable[Passage]) -> Iterator[tuple[str, bool]]:
    """The stretches that were tokenized at once, and whether each ends its document."""
    held, size, unended = list[str](), 0, ""
    for passage in passages:
        *lines, unended = (unended + passage.text + "\n" * passage.last).split("\n")
        for line in filter(str.strip, (each.lstrip("\ufeff") for each in lines)):
            if size >= PASSAGE_CHARACTERS:
                yield from _shortened("\n".join(held) + "\n", False)
                held, size = [], 0
            held.append(line)
            size += len(line)
        if passage.last:
            yield from _shortened("\n".join(held) + "\n", True)
            held, size = [], 0


def _shortened(text: str, last: bool) -> Iterator[tuple[str, bool]]:
    while len(text) > 2 * PASSAGE_CHARACTERS:
        end = space if (space := text.rfind(" ", 1, PASSAGE_CHARACTERS)) > 0 else PASSAGE_CHARACTERS
        yield text[:end], False
        text = text[end:]
    yield text, last


class _Chats:
    """Each went into the fullest of the open sequences that had room for it."""

    def __init__(self, out: IO[bytes], length: int, filler: int) -> None:
        self._out, self._length, self._open = out, length, list[Tokens]()
        self._filler = masked(np.full(length, filler, "<u4"))

    def add(self, chat: Tokens) -> None:
        chat[:1] |= FIRST  # Documents were not told apart.
        for part in np.split(chat, range(self._length, len(chat), self._length)):
            part[:1] = masked(part[:1])
            if is_target(part).any():
                self._place(part)

    def _place(self, part: Tokens) -> None:
        fitting = (i for i, held in enumerate(self._open) if len(held) + len(part) <= self._length)
        if (index := next(fitting, None)) is not None:
            part = np.concatenate([self._open.pop(index), part])
        self._open = sorted([*self._open, part], key=len, reverse=True)
        if len(self._open) > _OPEN_SEQUENCES:
            self._write(self._open.pop(0))

    def _write(self, sequence: Tokens) -> None:
        self._out.write(sequence.tobytes() + self._filler[len(sequence) :].tobytes())

    def finish(self) -> bool:
        """Returns whether there were any."""
        for sequence in self._open:
            self._write(sequence)
        self._out.write(self._filler[:1].tobytes())
        return bool(self._open)
