"""Text to token ids."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Tokens = NDArray[np.uint32]
Tokenize = Callable[[str], Tokens]


def byte_tokens(text: str) -> Tokens:
    return np.frombuffer(text.encode(), np.uint8).astype(np.uint32)


def file_tokenizer(folder: Path) -> Tokenize:
    """The tokenizer of a checkpoint. tokenizer.json is data, and runs no code."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)


def byte_tokenizer() -> Tokenizer:
    """`byte_tokens` in the form that stock transformers loads."""
    # ByteLevel shows printable Latin-1 bytes as themselves, and the rest as code points from 256.
    plain = {*range(33, 127), *range(161, 173), *range(174, 256)}
    shifted = iter(range(256, 512))
    vocabulary = {chr(byte if byte in plain else next(shifted)): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
