"""Lays a source's documents out as one file of tokens, which is then cut into sequences.

Texts go end to end. Chats follow them, packed so that no cut parts an answer from its question,
unless the chat is longer than a sequence. The gaps between them are filled with masked tokens.
"""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from node.data.masks import is_target, masked
from node.data.passages import Passage
from node.data.reading import read
from node.data.tally import Tally
from node.data.token_file import TokenFile
from node.data.tokens import Tokenizer, Tokens
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import Origin

OPEN_SEQUENCES = 32
"""How many partly filled sequences wait for a chat that fits. More leave fewer gaps."""


def write_tokens(
    path: Path, origin: Origin, length: int, tokenizer: Tokenizer, out: IO[bytes], tally: Tally
) -> TokenFile:
    with tempfile.TemporaryFile() as later:
        packer = _Packer(later, length, tokenizer.separator or 0)

        def texts() -> Iterator[Passage]:
            for part in read(path, origin, tally):
                if isinstance(part, Passage):
                    yield part
                    continue
                try:
                    tokens = tokenizer.chat(part.chat, origin.loss == "all")
                except ValueError as error:
                    raise ConfigError(printable(f"{part.where}: {error}", 600)) from None
                tally.chats += 1
                tally.split_chats += len(tokens) > length
                tally.tokens += len(tokens)
                tally.targets += packer.add(tokens)

        out.writelines(tokens.data for tokens in tokenizer.tokens(texts()))
        tally.tokens += (text_tokens := out.tell() // 4)
        tally.targets += text_tokens
        if tally.chats:
            packer.finish()
            # The texts' last sequence is left out if it is not full, as it is without chats.
            out.seek(4 * (text_tokens - text_tokens % length))
            out.truncate()
            later.seek(0)
            shutil.copyfileobj(later, out)
    return TokenFile.of(out)


class _Packer:
    """Puts each chat into the fullest of the open sequences that has room for it."""

    def __init__(self, out: IO[bytes], length: int, filler: int) -> None:
        self._out, self._length = out, length
        self._filler = masked(np.full(length, filler, "<u4"))
        self._open: list[Tokens] = []

    def add(self, chat: Tokens) -> int:
        """Returns how many of its tokens are learned."""
        targets = 0
        for start in range(0, len(chat), self._length):
            part = chat[start : start + self._length].copy()
            # What comes before a part is another chat, from which it cannot be predicted.
            part[:1] = masked(part[:1])
            if found := int(is_target(part).sum()):
                targets += found
                self._place(part)
        return targets

    def _place(self, part: Tokens) -> None:
        fitting = (i for i, held in enumerate(self._open) if len(held) + len(part) <= self._length)
        if (index := next(fitting, None)) is not None:
            part = np.concatenate([self._open.pop(index), part])
        self._open.append(part)
        self._open.sort(key=len, reverse=True)
        if len(self._open) > OPEN_SEQUENCES:
            self._write(self._open.pop(0))

    def _write(self, sequence: Tokens) -> None:
        self._out.write(sequence.tobytes() + self._filler[len(sequence) :].tobytes())

    def finish(self) -> None:
        for sequence in self._open:
            self._write(sequence)
        # A sequence's last target is the token after it.
        self._out.write(self._filler[:1].tobytes())
