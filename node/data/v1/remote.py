"""A data set on the Hub, of which a node downloads only the groups that it is assigned.

A stream takes `group_sequences` sequences from one group, and then moves to the next. They come
from one half of the group, shuffled anew each time. The other half gives the decoys.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import median_low
from typing import Any

import numpy as np
from cachetools import LRUCache

from node.data.corpus import Batch, Claimed, Stream, count_sequences, cut, digest_tokens, spread
from node.data.footers import Footers
from node.data.groups import (
    DOWNLOADS,
    DRAWS,
    MAX_GROUP_BYTES,
    MAX_GROUP_SEQUENCES,
    File,
    Groups,
    Place,
    Source,
)
from node.data.passages import passages_of
from node.data.tally import Tally
from node.data.tokens import Tokenizer, Tokens
from node.data.v1 import rows
from node.protocol.draws import permutation, sample
from node.protocol.errors import ConfigError, Malformed, Unavailable, printable
from node.protocol.spec import DataSpec
from node.protocol.wire import canonical, digest_of

HELD_OUT_GROUPS = 4
PROBED_GROUPS = 8


class TextGroups(Groups):
    """Groups of which one column of text is read."""

    def __init__(
        self, source: Source, files: list[File], column: str, footers: Footers | None = None
    ) -> None:
        super().__init__(source, files, footers)
        self._column = column

    def table(self, file: File) -> Any:
        return rows.with_column(super().table(file), self._column)

    def texts(self, file: File, group: int) -> Iterator[str]:
        """A fault in the file raises Malformed, and a failed download raises Unavailable."""
        size = 0
        try:
            if file.is_parquet:
                found = rows.parquet_texts(self.table(file), group, self._column)
            else:
                found = rows.json_texts(self.lines(file, group), self._column)
            for text in found:
                if (size := size + len(text)) > MAX_GROUP_BYTES:
                    raise ValueError("it holds too much text")
                yield text
        except ValueError as error:
            raise Malformed(printable(f"{file.name}, group {group}: {error}")) from None


@dataclass(frozen=True)
class _Visit:
    """A group as one stream uses it: its tokens, and its sequences split into two halves."""

    tokens: Tokens
    assigned: list[int]
    decoys: list[int]


def _matches(name: str, spec: DataSpec) -> bool:
    """As for a folder, a pattern may begin at any depth."""
    known = name.lower().endswith((rows.PARQUET, *rows.JSON_LINES))
    return known and any(fnmatchcase(f"/{name}", f"*/{pattern}") for pattern in spec.include)


class RemoteCorpus:
    """The `Corpus` of a run whose data stays on the Hub. It downloads and caches groups."""

    remote = True

    def __init__(
        self,
        source: Source,
        spec: DataSpec,
        tokenizer: Tokenizer,
        cache_bytes: int,
        footers: Footers | None = None,
    ) -> None:
        self._files = sorted(f for f in source.files() if f.size and _matches(f.name, spec))
        if not self._files:
            raise ConfigError(f"{spec.repo} has no .parquet or .jsonl file that fits data.include")
        self._groups = TextGroups(source, self._files, spec.column, footers)
        self._tokenizer = tokenizer
        self._length = spec.sequence_length
        self._cache: LRUCache[Place, Tokens] = LRUCache(cache_bytes, lambda tokens: tokens.nbytes)
        self._visits: LRUCache[tuple[Stream, int], Future[_Visit]] = LRUCache(2 * PROBED_GROUPS)
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(DOWNLOADS)

        listing = self._groups.listing
        self._reserved, self.held_out = self._hold_out(spec, listing)
        # The held-out tokens show that the Hub's bytes, and the tokenizer, are as at genesis.
        self.digest = digest_of(canonical([listing, digest_tokens(self.held_out)]))
        usual = median_low(self._reserved.values())
        self.group_sequences = spec.group_sequences or min(max(1, usual // 3), MAX_GROUP_SEQUENCES)

    def _tokens(self, place: Place) -> Tokens:
        """A broken group counts as empty, or a miner could claim it and so stop the judging."""
        with self._lock:
            if (tokens := self._cache.get(place)) is not None:
                return tokens
        try:
            texts = self._groups.texts(*place) if self._groups.count(place[0]) else ()
            parts = list(self._tokenizer.tokens(passages_of(texts)))
        except Malformed as error:
            self._groups.fault, parts = f" ({error})", []
        if not parts:
            return np.zeros(0, np.uint32)
        if (tokens := np.concatenate(parts)).nbytes <= self._cache.maxsize:
            with self._lock:
                self._cache[place] = tokens
        return tokens

    @property
    def cached_bytes(self) -> int:
        return int(self._cache.currsize)

    def _hold_out(self, spec: DataSpec, listing: str) -> tuple[dict[Place, int], Batch]:
        """Hold out whole groups, so that no held-out document is partly trained on.

        At most a third of the groups are taken.
        """
        few = len(self._files) < 3 * HELD_OUT_GROUPS
        groups = sum(map(self._groups.count, self._files)) if few else len(self._files)
        share = -(-spec.held_out // max(1, min(HELD_OUT_GROUPS, groups // 3)))
        reserved: dict[Place, int] = {}
        parts: list[Batch] = []
        for attempt in range(DRAWS):
            place = self._groups.place("held out", listing, attempt)
            if place not in reserved and len(tokens := self._tokens(place)) > self._length:
                if 3 * (len(reserved) + 1) > groups:
                    break
                reserved[place] = count = count_sequences(tokens, self._length)
                parts.append(cut(tokens, self._length, sample(share, count, listing, attempt)))
                if sum(map(len, parts)) >= spec.held_out:
                    return reserved, np.concatenate(parts)[: spec.held_out]
        raise ConfigError(
            f"{spec.repo} has too few groups to hold out {spec.held_out} sequences"
            f"{self._groups.fault}: lower data.held_out, or download it and use data.path"
        )

    def estimate(self) -> Tally:
        """Scale what the held-out groups hold to the whole data set, by the files' sizes."""
        scale = self._groups.scale(self._reserved)
        tally = Tally([file.name for file in self._files], estimated=True, fault=self._groups.fault)
        texts = (text for place in self._reserved for text in self._groups.texts(*place))
        tally.documents = round(sum(map(bool, texts)) * scale)
        tally.sequences = round(sum(self._reserved.values()) * scale)
        tally.tokens = tally.targets = tally.sequences * self._length
        return tally

    def _load(self, stream: Stream, number: int) -> _Visit:
        for attempt in range(DRAWS):
            labels = *stream.labels, number, attempt
            if (place := self._groups.place(*labels)) not in self._reserved:
                count = count_sequences(tokens := self._tokens(place), self._length)
                if count >= 2 * self.group_sequences:
                    order = permutation(count, "rows", *labels)
                    return _Visit(tokens, order[: count // 2], order[count // 2 :])
        raise Unavailable(
            f"no group has the {2 * self.group_sequences} sequences needed{self._groups.fault}"
        )

    def _visit(self, stream: Stream, number: int) -> Future[_Visit]:
        """Starts the download, unless it is under way or done."""
        known = self._visits.get((stream, number))
        if not known or (known.done() and known.exception()):
            self._visits[stream, number] = known = self._pool.submit(self._load, stream, number)
        return known

    def assigned(self, stream: Stream, counters: range) -> Batch:
        size, parts = self.group_sequences, []
        numbers = range(counters.start // size, (counters.stop - 1) // size + 1)
        for number in numbers:
            visit = self._visit(stream, number)
            for ahead in range(1, min(len(numbers), DOWNLOADS) + 1):
                self._visit(stream, number + ahead)
            first = number * size
            offsets = slice(max(0, counters.start - first), min(size, counters.stop - first))
            parts.append(cut(visit.result().tokens, self._length, visit.result().assigned[offsets]))
        return np.concatenate(parts)

    def evidence(self, claimed: Claimed, samples: int, seed: str) -> tuple[Batch, Batch]:
        """Sample a few of the claimed groups, and take as many decoys as samples from each."""
        size, drawn = self.group_sequences, list(spread(claimed, PROBED_GROUPS, seed))
        wanted: dict[tuple[Stream, int, int], int] = {}
        for index, (stream, counter, count) in enumerate(drawn):
            key = stream, counter // size, count
            wanted[key] = wanted.get(key, 0) + len(range(index, samples, len(drawn)))
        visits = [self._visit(stream, number) for stream, number, _ in wanted]
        assigned, decoys = [], []
        for ((stream, number, count), share), future in zip(wanted.items(), visits, strict=True):
            visit, labels = future.result(), (seed, *stream.labels, number)
            offsets = sample(share, min(size, count - number * size), "sample", *labels)
            others = sample(len(offsets), len(visit.decoys), "decoy", *labels)
            assigned.append(cut(visit.tokens, self._length, [visit.assigned[i] for i in offsets]))
            decoys.append(cut(visit.tokens, self._length, [visit.decoys[i] for i in others]))
        return np.concatenate(assigned), np.concatenate(decoys)
