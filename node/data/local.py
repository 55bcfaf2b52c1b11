"""A data set on the node's own disk, as one file of tokens."""

import mmap
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from node.data.corpus import (
    Batch,
    Claimed,
    Sample,
    Stream,
    count_sequences,
    cut,
    digest_tokens,
    spread,
)
from node.data.documents import data_files, documents, require_text
from node.data.tokens import Tokenizer, Tokens
from node.protocol.draws import draw, sample
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec
from node.protocol.wire import canonical, digest_of

MIN_TRAINING_SEQUENCES = 64


class LocalCorpus:
    """The `Corpus` of a run whose nodes each hold a copy of the data."""

    remote = False

    def __init__(self, tokens: Tokens, spec: DataSpec, source: str = "the data set") -> None:
        count = count_sequences(tokens, spec.sequence_length)
        if count < (needed := spec.held_out + MIN_TRAINING_SEQUENCES):
            raise ConfigError(
                f"{source} is too small: it has {count} sequences of {spec.sequence_length} "
                f"tokens, and the run needs {needed} ({spec.held_out} of them held out)"
            )
        self._tokens, self._length = tokens, spec.sequence_length
        self.digest = digest_tokens(tokens)
        held_out = sample(spec.held_out, count, "held out", self.digest)
        self.held_out = cut(tokens, self._length, held_out)
        self._size = count - spec.held_out
        # For each held-out sequence, how many training sequences come before it.
        self._gaps = np.sort(held_out) - np.arange(spec.held_out)

    @classmethod
    def read(cls, path: Path, spec: DataSpec, tokenizer: Tokenizer) -> "LocalCorpus":
        with tempfile.TemporaryFile() as file:
            _tokenize(path, spec, tokenizer, file)
            return cls(_mapped(file), spec, f"the data set {path}")

    @classmethod
    def cached(
        cls, path: Path, spec: DataSpec, tokenizer: Tokenizer, cache: Path, expected: str
    ) -> "LocalCorpus":
        """The tokens are kept while the files stay as they are, and have the expected digest."""
        stats = [
            (str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in data_files(path, spec.include)
        ]
        kept = cache / digest_of(canonical(stats))
        if kept.exists():
            with kept.open("rb") as file:
                if digest_tokens(tokens := _mapped(file)) == expected:
                    return cls(tokens, spec)
        cache.mkdir(parents=True, exist_ok=True)
        for old in cache.iterdir():
            old.unlink()
        with kept.open("w+b") as file:
            _tokenize(path, spec, tokenizer, file)
            return cls(_mapped(file), spec, f"the data set {path}")

    def __len__(self) -> int:
        """The number of training sequences."""
        return self._size

    def batch(self, indices: Sequence[int]) -> Batch:
        sequences = np.array(indices) + np.searchsorted(self._gaps, indices, "right")
        return cut(self._tokens, self._length, sequences)

    def _index(self, stream: Stream, counter: int) -> int:
        return draw(self._size, "assign", *stream.labels, counter)

    def assigned(self, stream: Stream, counters: range) -> Batch:
        return self.batch([self._index(stream, counter) for counter in counters])

    def evidence(self, claimed: Claimed, samples: int, seed: str) -> tuple[Batch, Batch]:
        drawn = spread(claimed, min(samples, self._size // 2), seed)
        assigned = [self._index(stream, counter) for stream, counter, _ in drawn]
        decoys = sample(samples, self._size, "decoy", seed, claimed[0][0].hotkey, without=assigned)
        return self.batch(assigned), self.batch(decoys)

    def sample(self, claimed: Claimed, size: int, seed: str) -> Sample:
        indices = [
            self._index(stream, counter) for stream, counter, _ in spread(claimed, size, seed)
        ]
        return Sample(self.batch(indices), np.arange(len(indices)))

    def draw(self, size: int, purpose: str, seed: str) -> Sample:
        return Sample(self.assigned(Stream(purpose, "", seed), range(size)), np.arange(size))


def _tokenize(path: Path, spec: DataSpec, tokenizer: Tokenizer, file: IO[bytes]) -> None:
    require_text(path, spec.include, spec.column)
    file.writelines(t.data for t in tokenizer.tokens(documents(path, spec.include, spec.column)))
    file.flush()


def _mapped(file: IO[bytes]) -> Tokens:
    if not (count := file.seek(0, 2) // 4):
        return np.zeros(0, np.uint32)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint32, count)
