"""A data set on the node's own disk, as one file of tokens."""

from collections.abc import Sequence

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
from node.data.token_file import StoredTokens
from node.data.tokens import Tokens
from node.protocol.draws import draw, sample
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec

MIN_TRAINING_SEQUENCES = 64


class LocalCorpus:
    """The `Corpus` of a run whose nodes each hold a copy of the data."""

    remote = False

    def __init__(
        self,
        tokens: Tokens | StoredTokens,
        spec: DataSpec,
        source: str = "the data set",
        digest: str | None = None,
        least: int = MIN_TRAINING_SEQUENCES,
    ) -> None:
        """With the tokens' `digest` given, a file of them is not read whole to find it."""
        count = count_sequences(tokens, spec.sequence_length)
        if count < (needed := spec.held_out + least):
            raise ConfigError(
                f"{source} is too small: it has {count} sequences of {spec.sequence_length} "
                f"tokens, and the run needs {needed} ({spec.held_out} of them held out)"
            )
        self._tokens, self._length = tokens, spec.sequence_length
        self.digest = digest or digest_tokens(tokens[:])
        held_out = sample(spec.held_out, count, "held out", self.digest)
        self.held_out = cut(tokens, self._length, held_out)
        self._size = count - spec.held_out
        # For each held-out sequence, how many training sequences come before it.
        self._gaps = np.sort(held_out) - np.arange(spec.held_out)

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

    def sample(self, claimed: Claimed, size: int, seed: str) -> Sample:
        indices = [
            self._index(stream, counter) for stream, counter, _ in spread(claimed, size, seed)
        ]
        return Sample(self.batch(indices), np.arange(len(indices)))

    def draw(self, size: int, purpose: str, seed: str) -> Sample:
        return Sample(self.assigned(Stream(purpose, "", seed), range(size)), np.arange(size))
