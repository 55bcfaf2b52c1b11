"""Texts and chats as token ids, framed as the model will be prompted."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers

from node.data.chat_template import PLAIN_TEMPLATE, ChatTemplate
from node.data.chats import Chat, is_learned
from node.data.masks import as_document, masked
from node.data.passages import Passage
from node.data.turns import Turns
from node.protocol.spec import Genesis

Tokens = NDArray[np.uint32]
END_OF_TEXT, END_BYTE = "<|endoftext|>", 0xFF
"""Where bytes are the tokens, a byte that UTF-8 never has ends each document."""
_CHARACTERS_AT_ONCE = 1 << 19
_PASSAGES_AT_ONCE = 1024
_WORD = "a"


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
        self.separator: int | None = END_BYTE if self._bytes else separator
        """The token after each document."""
        added = self._inner.get_added_tokens_decoder().values()
        special = [each.content for each in added if each.special]
        self.template = (
            ChatTemplate.of(folder, special)
            if folder
            else ChatTemplate(PLAIN_TEMPLATE, {"eos_token": END_OF_TEXT}, special)
        )
        framed = self._inner.encode(_WORD)
        own = [index for index, part in enumerate(framed.sequence_ids) if part is not None] or [0]
        self._opening, self._closing = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]
        if self.separator is not None and self.separator not in self._closing:
            self._closing.append(self.separator)

    @classmethod
    def of_run(cls, pinned: Genesis, folder: Path) -> "Tokenizer":
        """From a folder that holds the files of any of the run's checkpoints."""
        return cls(None if pinned.byte_tokens else folder, pinned.separator)

    def encode(self, texts: list[str]) -> list[Tokens]:
        """Without any token before or after them."""
        if self._bytes:
            raw = (_utf8(text).replace(END_OF_TEXT.encode(), bytes([END_BYTE])) for text in texts)
            return [np.frombuffer(each, np.uint8).astype("<u4") for each in raw]
        valid = [_utf8(text).decode() for text in texts]
        found = self._inner.encode_batch_fast(valid, add_special_tokens=False)
        return [np.array(each.ids, "<u4") for each in found]

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._inner.decode(list(tokens), skip_special_tokens=False))

    def tokens(self, passages: Iterable[Passage]) -> Iterator[tuple[Passage, Tokens]]:
        """A document begins as the tokenizer begins a prompt, and ends with the separator."""
        (word,) = self.encode([_WORD])
        for some in _batches(passages):
            # Some tokenizers put a space before a text. After a word, they know that it goes on.
            goes_on = [not each.first and each.text.startswith(" ") for each in some]
            texts = [_WORD * on + each.text for each, on in zip(some, goes_on, strict=True)]
            for passage, on, tokens in zip(some, goes_on, self.encode(texts), strict=True):
                yield passage, self._framed(passage, tokens[len(word) * on :])

    def _framed(self, passage: Passage, tokens: Tokens) -> Tokens:
        """A text that is written with these tokens already does not get them twice."""
        opening, closing = self._opening * passage.first, self._closing * passage.last
        if tokens[: len(opening)].tolist() == opening:
            opening = []
        if tokens[len(tokens) - len(closing) :].tolist() == closing:
            closing = []
        tokens = np.concatenate([np.array(opening, "<u4"), tokens, np.array(closing, "<u4")])
        return as_document(tokens) if passage.first else tokens

    def chat(self, chat: Chat, whole: bool) -> Tokens:
        """All but the assistant's turns are masked, unless the `whole` chat is to be learned."""
        turns = Turns(self.template, chat)
        found = self._inner.encode(_utf8(turns.text).decode(), add_special_tokens=False)
        tokens, targets = np.array(found.ids, "<u4"), np.full(len(found), whole)
        starts, ends = np.array(found.offsets).reshape(-1, 2).T
        stops = True
        for message, start, end, closed in turns:
            first, last = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end)
            targets[first:last] = is_learned(message)
            stops = closed or not (is_learned(message) and message is chat.messages[-1])
        tokens = np.where(targets, tokens, masked(tokens))
        if not stops and self.separator is not None:  # The model must learn to stop somehow.
            tokens = np.append(tokens, np.uint32(self.separator))
        return as_document(tokens)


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
    vocabulary = {chr(byte if byte in plain else next(shifted)): byte for byte in range(256)}
    vocabulary[END_OF_TEXT] = vocabulary.pop(chr(END_BYTE))
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
