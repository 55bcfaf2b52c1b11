"""A run's sequences: the held-out ones, and those that blocks assign."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from node.data.tokens import Tokens
from node.protocol.draws import draw
from node.protocol.wire import digest_of

Batch = NDArray[np.int64]
"""Rows of `sequence_length + 1` tokens. Each but the first is a target, unless it is masked."""


@dataclass(frozen=True)
class Stream:
    """The endless list of sequences that one block assigns to one hotkey."""

    run: str
    hotkey: str
    block_hash: str

    @property
    def labels(self) -> tuple[str, str, str]:
        return self.run, self.hotkey, self.block_hash


Claimed = Sequence[tuple[Stream, int]]
"""How many sequences of each stream an update claims."""


Clusters = NDArray[np.int64]
"""A number for each row. Rows with the same number came from one download, and may be alike."""


class Sample(NamedTuple):
    batch: Batch
    clusters: Clusters


class Corpus(Protocol):
    """A run's data, local or on the Hub. Miners train on it, and validators probe with it."""

    digest: str
    held_out: Batch
    remote: bool
    """Whether a stream's first sequences take a download, so that it is best to stay with one."""

    def assigned(self, stream: Stream, counters: range) -> Batch: ...

    def sample(self, claimed: Claimed, size: int, seed: str) -> Sample:
        """Up to `size` of the claimed sequences, from all over the claim."""

    def draw(self, size: int, purpose: str, seed: str) -> Sample:
        """Sequences that are drawn just as assigned ones are, but for nobody."""


def spread(claimed: Claimed, size: int, seed: str) -> Iterator[tuple[Stream, int, int]]:
    """One draw from each of `size` even parts of a claim: stream, counter and count."""
    total = sum(count for _, count in claimed)
    size = min(size, total)
    for stratum in range(size):
        low, high = stratum * total // size, (stratum + 1) * total // size
        counter = low + draw(high - low, "sample", seed, claimed[0][0].hotkey, stratum)
        for stream, count in claimed:
            if counter < count:
                yield stream, counter, count
                break
            counter -= count


def as_batch(tokens: Tokens) -> Batch:
    """By way of 32 signed bits, so that a masked token comes out negative."""
    return tokens.astype(np.int32).astype(np.int64)


def digest_tokens(tokens: Tokens | Batch) -> str:
    return digest_of(tokens.astype("<u4", copy=False).ravel().view(np.uint8).data)
