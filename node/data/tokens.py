"""Text to token ids."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers

from node.data.documents import Passage

Tokens = NDArray[np.uint32]
_PASSAGES_AT_ONCE = 8


@dataclass(frozen=True)
class Tokenizer:
    """Turns passages of text into token ids."""

    encode: Callable[[list[str]], list[Tokens]]
    separator: int | None = None
    """The token after each document."""

    @classmethod
    def of(cls, folder: Path | None, separator: int | None = None) -> "Tokenizer":
        """The tokenizer in a checkpoint's folder or, with no folder, bytes as tokens.

        Only tokenizer.json is read, which is data and runs no code.
        """
        if folder is None:
            return cls(
                lambda texts: [np.frombuffer(t.encode(), np.uint8).astype("<u4") for t in texts]
            )
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()

        def encode(texts: list[str]) -> list[Tokens]:
            found = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(each.ids, "<u4") for each in found]

        return cls(encode, separator)

    def tokens(self, passages: Iterable[Passage]) -> Iterator[Tokens]:
        queue = iter(passages)
        while some := list(islice(queue, _PASSAGES_AT_ONCE)):
            for passage, tokens in zip(some, self.encode([p.text for p in some]), strict=True):
                yield tokens
                if passage.last and self.separator is not None:
                    yield np.array([self.separator], "<u4")


def byte_tokenizer() -> tokenizers.Tokenizer:
    """Bytes as tokens, in the form that stock transformers loads."""
    # ByteLevel shows printable Latin-1 bytes as themselves, and the rest as code points from 256.
    plain = {*range(33, 127), *range(161, 173), *range(174, 256)}
    shifted = iter(range(256, 512))
    vocabulary = {chr(byte if byte in plain else next(shifted)): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
