"""Text to token ids."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers

from node.data.chat_template import ChatTemplate
from node.data.chats import ASSISTANT, Chat
from node.data.masks import is_target, masked
from node.data.passages import Passage
from node.protocol.run import Run

Tokens = NDArray[np.uint32]
_CHARACTERS_AT_ONCE = 1 << 19
_PASSAGES_AT_ONCE = 1024


class Tokenizer:
    """Turns passages of text, and chats, into token ids."""

    def __init__(self, folder: Path | None, separator: int | None = None) -> None:
        """The tokenizer in a checkpoint's folder or, with no folder, bytes as tokens.

        It is built from tokenizer.json, which is data and runs no code.
        """
        self._bytes = folder is None
        self._inner = (
            tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            if folder
            else byte_tokenizer()
        )
        self._inner.no_truncation()
        self._inner.no_padding()
        self.separator = None if self._bytes else separator
        """The token after each document."""
        added = self._inner.get_added_tokens_decoder().values()
        self.template = ChatTemplate.of(folder, [each.content for each in added if each.special])

    @classmethod
    def of_run(cls, run: Run, genesis: Path) -> "Tokenizer":
        """From a folder that holds the files of any of the run's checkpoints."""
        pinned = run.spec.genesis
        return cls(None if pinned.byte_tokens else genesis, pinned.separator)

    def encode(self, texts: list[str]) -> list[Tokens]:
        if self._bytes:
            return [np.frombuffer(_utf8(text), np.uint8).astype("<u4") for text in texts]
        valid = [_utf8(text).decode() for text in texts]
        found = self._inner.encode_batch_fast(valid, add_special_tokens=False)
        return [np.array(each.ids, "<u4") for each in found]

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._inner.decode(list(tokens), skip_special_tokens=False))

    def tokens(self, passages: Iterable[Passage]) -> Iterator[Tokens]:
        for some in _batches(passages):
            for passage, tokens in zip(some, self.encode([p.text for p in some]), strict=True):
                yield tokens
                if passage.last and self.separator is not None:
                    yield np.array([self.separator], "<u4")

    def turn_end(self) -> int | None:
        """The special token with which the template ends the assistant's turn, if there is one."""
        turns = [{"role": role, "content": "Hello"} for role in ("user", ASSISTANT)]
        try:
            tokens = self.chat(Chat(turns), whole=False)
        except ValueError:
            return None
        last = tokens[is_target(tokens)][-1:].tolist()
        return int(last[0]) if self.decode(last) in self.template.special_tokens else None

    def chat(self, chat: Chat, whole: bool) -> Tokens:
        """All but the assistant's turns are masked, unless the `whole` chat is to be learned.

        The first token is always masked, as nothing before it belongs to this chat.
        """
        text = self.template.render(chat)
        found = self._inner.encode(_utf8(text).decode(), add_special_tokens=False)
        tokens, targets = np.array(found.ids, "<u4"), np.full(len(found), whole)
        if not whole:
            starts, ends = np.array(found.offsets).reshape(-1, 2).T
            for start, end in self.template.answers(chat, text):
                targets |= (ends > start) & (starts < end)
        targets[:1] = False
        return np.where(targets, tokens, masked(tokens))


def _utf8(text: str) -> bytes:
    """JSON can spell half a surrogate pair, which no tokenizer takes. It becomes a "?"."""
    return text.encode(errors="replace")


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    held: list[Passage] = []
    size = 0
    for passage in passages:
        held.append(passage)
        size += len(passage.text)
        if size >= _CHARACTERS_AT_ONCE or len(held) >= _PASSAGES_AT_ONCE:
            yield held
            held, size = [], 0
    if held:
        yield held


def byte_tokenizer() -> tokenizers.Tokenizer:
    """Bytes as tokens, in the form that stock transformers loads.

    UTF-8 never has the byte 255, so that id is the token that ends a text.
    """
    # ByteLevel shows printable Latin-1 bytes as themselves, and the rest as code points from 256.
    plain = {*range(33, 127), *range(161, 173), *range(174, 256)}
    shifted = iter(range(256, 512))
    vocabulary = {chr(byte if byte in plain else next(shifted)): byte for byte in range(255)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary | {"<|endoftext|>": 255}, []))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
