"""A run's sequences: the held-out ones, and those that blocks assign."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from node.data.text import documents, require_text
from node.data.tokens import Tokenize, Tokens, byte_tokens, file_tokenizer
from node.protocol.draws import draw, sample
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec, Run
from node.protocol.wire import digest

Batch = NDArray[np.int64]
"""Rows of `sequence_length + 1` tokens: each token but the first is a target."""

MIN_TRAINING_SEQUENCES = 64


class Corpus:
    def __init__(self, tokens: Tokens, spec: DataSpec, source: str = "the data set") -> None:
        count = max(0, len(tokens) - 1) // spec.sequence_length
        if count < (needed := spec.held_out + MIN_TRAINING_SEQUENCES):
            raise ConfigError(
                f"{source} is too small: it has {count} sequences of {spec.sequence_length} "
                f"tokens, and the run needs {needed} ({spec.held_out} of them held out)"
            )
        self._tokens = tokens
        self._length = spec.sequence_length
        self.digest = digest(tokens.astype("<u4", copy=False).view(np.uint8).data)
        held_out = sample(spec.held_out, count, "held out", self.digest)
        self._training = np.delete(np.arange(count), held_out)
        self.held_out = self._rows(np.array(held_out))

    @classmethod
    def read(cls, path: Path, spec: DataSpec, tokenize: Tokenize) -> "Corpus":
        require_text(path, spec.include)
        parts = [tokenize(text) for text in documents(path, spec.include)]
        return cls(np.concatenate(parts), spec, f"the data set {path}")

    @classmethod
    def for_run(cls, run: Run, path: Path, genesis: Path) -> "Corpus":
        """An operator's copy of the data, which must give the very tokens that the run pinned."""
        tokenize = byte_tokens if run.spec.genesis.byte_tokens else file_tokenizer(genesis)
        corpus = cls.read(path, run.spec.data, tokenize)
        if corpus.digest != run.spec.genesis.data:
            raise ConfigError(f"the data set {path} differs from the run's: get its owner's copy")
        return corpus

    def __len__(self) -> int:
        """The number of training sequences."""
        return len(self._training)

    def batch(self, indices: Sequence[int]) -> Batch:
        return self._rows(self._training[list(indices)])

    def assigned(self, run_id: str, hotkey: str, block_hash: str, counter: int) -> int:
        """The `counter`-th sequence that a block assigns to a hotkey."""
        return draw(len(self), "assign", run_id, hotkey, block_hash, counter)

    def _rows(self, sequences: NDArray[np.int64]) -> Batch:
        positions = sequences[:, None] * self._length + np.arange(self._length + 1)
        return np.asarray(self._tokens[positions], np.int64)
