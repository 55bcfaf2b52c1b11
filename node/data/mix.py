"""Several sources as one corpus.

A stream takes its sequences from the sources in turn, as evenly as their weights allow. So every
batch has the run's mix, and a miner cannot pick a block whose data leans towards one source.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from math import floor
from typing import NamedTuple

import numpy as np

from node.data.corpus import Batch, Claimed, Corpus, Sample, Stream
from node.protocol.draws import draw, sample
from node.protocol.wire import canonical, digest_of

_WEIGHT_UNIT = 1 << 40


class Ingredient(NamedTuple):
    name: str
    weight: float
    corpus: Corpus


class MixedCorpus:
    """The `Corpus` of a run with `data.sources`. A source without weight is only measured."""

    def __init__(self, sources: Sequence[Ingredient]) -> None:
        self.sources = sources
        self._trained = [source for source in sources if source.weight]
        total = sum(Fraction(source.weight) for source in sources)
        self._weights = [
            max(1, floor(Fraction(source.weight) / total * _WEIGHT_UNIT))
            for source in self._trained
        ]
        self.remote = any(source.corpus.remote for source in self._trained)
        self.held_out = np.concatenate([source.corpus.held_out for source in sources])
        self.digest = digest_of(canonical([source.corpus.digest for source in sources]))

    def _counter(self, stream: Stream) -> Callable[[int], list[int]]:
        """A function that says how many of a stream's first so many sequences each source gives.

        Each source takes its share of what the ones before it leave. Where in that rhythm the
        stream begins is drawn, so each place in a stream falls to a source with exactly its odds.
        """
        steps = []
        for index, weight in enumerate(self._weights):
            rest = sum(self._weights[index:])
            steps.append((weight, rest, draw(rest, "mix", *stream.labels, index)))

        def count(sequences: int) -> list[int]:
            counts = []
            for weight, rest, phase in steps:
                counts.append((sequences * weight + phase) // rest)
                sequences -= counts[-1]
            return counts

        return count

    def picks(self, stream: Stream, counters: Sequence[int]) -> list[int]:
        """For each place in a stream, its source's number among those that have a weight."""
        count = self._counter(stream)
        return [int(np.argmax(np.subtract(count(at + 1), count(at)))) for at in counters]

    def assigned(self, stream: Stream, counters: range) -> Batch:
        count = self._counter(stream)
        spans = zip(self._trained, count(counters.start), count(counters.stop), strict=True)
        parts = [s.corpus.assigned(stream, range(a, b)) for s, a, b in spans if a < b]
        return np.concatenate(parts)[_interleaving(self.picks(stream, counters))]

    def sample(self, claimed: Claimed, size: int, seed: str) -> Sample:
        """Each source gives as many rows as a plain random sample of the claim would take of it."""
        total, picks, start = sum(count for _, count in claimed), [], 0
        places = sample(size, total, "mixed sample", seed, claimed[0][0].hotkey)
        for stream, count in claimed:
            picks += self.picks(stream, [p - start for p in places if start <= p < start + count])
            start += count
        counts = [self._counter(stream)(count) for stream, count in claimed]
        parts = []
        for index, source in enumerate(self._trained):
            if share := picks.count(index):
                own = [(c[0], n[index]) for c, n in zip(claimed, counts, strict=True) if n[index]]
                parts.append(source.corpus.sample(own, share, seed))
        return _joined(parts)

    def draw(self, size: int, purpose: str, seed: str) -> Sample:
        """The sources come in random order, so that any first rows are a fair sample too."""
        picks = [self.picks(Stream(purpose, str(row), seed), [0])[0] for row in range(size)]
        parts = [
            source.corpus.draw(share, purpose, seed)
            for index, source in enumerate(self._trained)
            if (share := picks.count(index))
        ]
        order = _interleaving(picks)
        batch, clusters = _joined(parts)
        return Sample(batch[order], clusters[order])


def _interleaving(picks: Sequence[int]) -> list[int]:
    """Where each row stands once the rows are sorted by their source."""
    return list(map(int, np.argsort(np.argsort(picks, kind="stable"))))


def _joined(parts: Sequence[Sample]) -> Sample:
    """Rows of different sources never share a cluster."""
    clusters = [part.clusters * len(parts) + index for index, part in enumerate(parts)]
    return Sample(np.concatenate([part.batch for part in parts]), np.concatenate(clusters))
