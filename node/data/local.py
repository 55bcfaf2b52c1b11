"""A data set on the node's own disk, as one file of tokens."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from node.data.corpus import Batch, Claimed, Sample, Stream, as_batch, digest_tokens, spread
from node.data.token_file import StoredTokens
from node.data.tokens import Tokens
from node.protocol.draws import draw

MIN_TRAINING_SEQUENCES = 64
_TOKENS_AT_ONCE = 1 << 20


class LocalCorpus:
    """The `Corpus` of a run whose nodes each hold a copy of the data."""

    remote = False

    def __init__(self, tokens: Tokens | StoredTokens, length: int, digest: str) -> None:
        """`tokens` are the number of held-out rows, those rows, and the ones to train on."""
        self._tokens, self._width, self.digest = tokens, length + 1, digest
        count = (len(tokens) - 1) // self._width
        self._held_out = min(count, int(tokens[:1].sum()))
        self._size = count - self._held_out
        self.held_out = self._rows(range(self._held_out))

    @classmethod
    def of_rows(cls, rows: Tokens | Batch, held_out: int) -> "LocalCorpus":
        """The first so many are held out."""
        tokens = np.append(held_out, rows).astype("<u4")
        return cls(tokens, rows.shape[1] - 1, digest_tokens(tokens))

    def save(self, path: Path) -> None:
        """Write the file of tokens, which holds all that a node needs of the source."""
        with path.open("wb") as file:
            for start in range(0, len(self._tokens), _TOKENS_AT_ONCE):
                file.write(self._tokens[start : start + _TOKENS_AT_ONCE].data)

    def __len__(self) -> int:
        """The number of training sequences."""
        return self._size

    def _rows(self, numbers: Sequence[int]) -> Batch:
        starts = [1 + number * self._width for number in numbers]
        rows = [self._tokens[start : start + self._width] for start in starts]
        return as_batch(np.array(rows).reshape(len(rows), self._width))

    def batch(self, indices: Sequence[int]) -> Batch:
        return self._rows([self._held_out + int(index) for index in indices])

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
