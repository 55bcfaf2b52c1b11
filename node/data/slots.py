"""Protocol 2's way through a data set on the Hub, in which a sequence needs only its own text.

A group's documents are laid end to end and cut into slots of about one sequence's characters. A
sequence is the first tokens from the start of a slot. So a validator that wants a few sequences
of a group tokenizes those, and not the whole group.
"""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import accumulate, count

import numpy as np
from cachetools import LRUCache

from node.data.corpus import Batch, Claimed, Sample, Stream, spread
from node.data.documents import Passage, passages_of
from node.data.groups import Source
from node.data.remote import DOWNLOADS, DRAWS, Place, RemoteCorpus
from node.data.tokens import Tokenizer, Tokens
from node.protocol.draws import permutation, sample
from node.protocol.errors import Malformed, Unavailable
from node.protocol.spec import DataSpec

SAMPLED_GROUPS = 16
"""The most groups that are downloaded for the sample of one update."""
ROWS_PER_DRAWN_GROUP = 4
"""Decoys come a few from each group, which shows how much the rows of one group are alike."""


class _Text:
    """One group's passages, end to end."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        self._starts = [0, *accumulate(len(passage.text) for passage in passages)]
        self.characters = self._starts[-1]

    def stretch(self, start: int, length: int) -> list[Passage]:
        """So many characters from `start`, going round to the first passage if need be."""
        index = bisect_right(self._starts, start) - 1
        offset, found = start - self._starts[index], []
        while length > 0:
            text, last = self._passages[index]
            part = text[offset : offset + length]
            found.append(Passage(part, last and offset + length >= len(text)))
            index, offset, length = (index + 1) % len(self._passages), 0, length - len(part)
        return found


_Visit = tuple[_Text, list[int]]
"""A group, and its slots in the order in which one stream takes them."""


class SlottedCorpus(RemoteCorpus):
    """The files, the held-out set and the choice of groups are protocol 1's."""

    def __init__(
        self, source: Source, spec: DataSpec, tokenizer: Tokenizer, cache_bytes: int
    ) -> None:
        super().__init__(source, spec, tokenizer, cache_bytes)
        self._cache.clear()
        self._texts: LRUCache[Place, _Text] = LRUCache(cache_bytes, lambda text: text.characters)
        self._slot_visits: LRUCache[tuple[Stream, int], Future[_Visit]] = LRUCache(4 * DOWNLOADS)
        self._visiting = threading.Lock()
        characters = sum(self._text(place).characters for place in self._reserved)
        self._slot = max(1, characters // sum(self._reserved.values()))

    @property
    def cached_bytes(self) -> int:
        return int(self._texts.currsize)

    def _text(self, place: Place) -> _Text:
        """A broken group counts as empty, or a miner could claim it and so stop the judging."""
        with self._lock:
            if text := self._texts.get(place):
                return text
        try:
            texts = self._groups.texts(*place) if self._count(place[0]) else ()
            text = _Text(list(passages_of(texts)))
        except Malformed as error:
            self._fault, text = f" ({error})", _Text([])
        if 0 < text.characters <= self._texts.maxsize:
            with self._lock:
                self._texts[place] = text
        return text

    def _open(self, stream: Stream, number: int) -> _Visit:
        for attempt in range(DRAWS):
            labels = *stream.labels, number, attempt
            if (place := self._place(*labels)) not in self._reserved:
                text = self._text(place)
                if (slots := text.characters // self._slot) >= self.group_sequences:
                    return text, permutation(slots, "slots", *labels)
        raise Unavailable(f"no group has the {self.group_sequences} sequences needed{self._fault}")

    def _opening(self, stream: Stream, number: int) -> Future[_Visit]:
        """Starts the download, unless it is under way or done."""
        with self._visiting:
            known = self._slot_visits.get((stream, number))
            if not known or (known.done() and known.exception()):
                known = self._pool.submit(self._open, stream, number)
                self._slot_visits[stream, number] = known
            return known

    def _sequence(self, text: _Text, slot: int) -> Tokens:
        """Takes more text until it gives enough tokens. Text that gives none is read as zeros."""
        wanted = self._length + 1
        for doublings in count():
            length = min((self._slot + self._slot // 4 + 8) << doublings, text.characters)
            stretch = text.stretch(slot * self._slot, length)
            tokens = np.concatenate(list(self._tokenizer.tokens(stretch)))
            # The last token may be half of one, as the stretch can end in the middle of a word.
            if len(tokens) > wanted or length == text.characters:
                break
        return np.resize(tokens, wanted)

    def _rows(self, visit: _Visit, offsets: Sequence[int]) -> Batch:
        text, slots = visit
        return np.array([self._sequence(text, slots[offset]) for offset in offsets], np.int64)

    def assigned(self, stream: Stream, counters: range) -> Batch:
        size, parts = self.group_sequences, []
        numbers = range(counters.start // size, (counters.stop - 1) // size + 1)
        for number in numbers:
            visit = self._opening(stream, number)
            for ahead in range(1, min(len(numbers), DOWNLOADS) + 1):
                self._opening(stream, number + ahead)
            first = number * size
            offsets = range(max(0, counters.start - first), min(size, counters.stop - first))
            parts.append(self._rows(visit.result(), offsets))
        return np.concatenate(parts)

    def sample(self, claimed: Claimed, size: int, seed: str) -> Sample:
        """From a few groups, spread evenly over the claim."""
        per_group = self.group_sequences
        drawn = list(spread(claimed, min(size, SAMPLED_GROUPS), seed))
        shares: dict[tuple[Stream, int, int], int] = {}
        for index, (stream, counter, total) in enumerate(drawn):
            number = counter // per_group
            key = stream, number, min(per_group, total - number * per_group)
            shares[key] = shares.get(key, 0) + len(range(index, size, len(drawn)))
        return self._gather(
            [
                (stream, number, sample(share, held, "sample", seed, *stream.labels, number))
                for (stream, number, held), share in shares.items()
            ]
        )

    def draw(self, size: int, purpose: str, seed: str) -> Sample:
        each, stream = min(ROWS_PER_DRAWN_GROUP, self.group_sequences), Stream(purpose, "", seed)
        starts = enumerate(range(0, size, each))
        return self._gather(
            [(stream, number, range(min(each, size - at))) for number, at in starts]
        )

    def _gather(self, wanted: Sequence[tuple[Stream, int, Sequence[int]]]) -> Sample:
        def rows(part: tuple[Stream, int, Sequence[int]]) -> Batch:
            return self._rows(self._open(part[0], part[1]), part[2])

        parts = list(self._pool.map(rows, wanted))
        return Sample(np.concatenate(parts), np.repeat(range(len(parts)), list(map(len, parts))))
