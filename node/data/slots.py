"""A large data set on the Hub, read so that a sequence needs only its own text.

A group's documents are laid end to end and cut into slots of about one sequence's characters. A
sequence is the first tokens from the start of a slot. So a validator that wants a few sequences
of a group tokenizes those, and not the whole group.
"""

import io
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median_low

import numpy as np
from cachetools import LRUCache

from node.data.chats import Chat
from node.data.corpus import Batch, Claimed, Sample, Stream, as_batch, digest_tokens, spread
from node.data.documents import documents_in, wanted_columns
from node.data.formats import json_rows
from node.data.formats.columns import Row
from node.data.group_text import GroupText
from node.data.groups import DOWNLOADS, DRAWS, MAX_GROUP_BYTES, MAX_GROUP_SEQUENCES, Groups, Place
from node.data.holding_out import MOST_HELD_OUT_SHARE
from node.data.masks import target_share
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.data.units import key_of
from node.protocol.draws import draw, permutation, sample
from node.protocol.errors import ConfigError, Unavailable, printable
from node.protocol.spec import Origin
from node.protocol.wire import canonical, digest_of

SAMPLED_GROUPS = 16
"""The most groups that are downloaded for the sample of one update."""
GROUPS_AHEAD = 32
"""The most groups that a miner prepares for its next batch."""
ROWS_PER_DRAWN_GROUP = 4
"""Decoys come a few from each group, which shows how much the rows of one group are alike."""
HELD_OUT_GROUPS = 4
_GAUGES, _GAUGE_CHARACTERS = 16, 4096
"""The characters per token are measured on so many stretches of this size."""

_Visit = tuple[GroupText, list[int]]
"""A group, and its slots in the order in which one stream takes them."""


class SlottedCorpus:
    """The `Corpus` of a source that stays on the Hub. It downloads and caches groups."""

    remote = True

    def __init__(
        self,
        groups: Groups,
        origin: Origin,
        length: int,
        held_out: int,
        tokenizer: Tokenizer,
        cache_bytes: int,
    ) -> None:
        self._groups, self._origin = groups, origin
        self._length, self._tokenizer = length, tokenizer
        self._texts: LRUCache[Place, GroupText] = LRUCache(cache_bytes, lambda t: t.characters)
        self._shares: LRUCache[tuple[Stream, int], Future[Batch]] = LRUCache(GROUPS_AHEAD + 2)
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(DOWNLOADS)
        self._slot = 0
        self._reserved: dict[Place, int] = {}
        """The groups that are held out, with the number of slots in each."""
        self.held_out_keys: set[int] = set()
        self._openings: set[str] = set()
        self.held_out = self._hold_out(held_out)
        documents = [each for place in self._reserved for each in self._text(place).documents]
        self.held_out_keys, self._openings = (
            set(map(key_of, documents)),
            set(map(_opening, documents)),
        )
        self._texts.clear()  # Other groups are read again, without their copies of those documents.
        # The held-out tokens show that the Hub's bytes, and the tokenizer, are as at genesis.
        self.digest = digest_of(canonical([groups.listing, digest_tokens(self.held_out)]))
        usual = max(1, median_low(self._reserved.values()) // 3)
        self.group_sequences = origin.group_sequences or min(usual, MAX_GROUP_SEQUENCES)

    @property
    def cached_bytes(self) -> int:
        return int(self._texts.currsize)

    def _rows(self, place: Place, tally: Tally) -> Iterator[Row]:
        file, group = place
        if not file.is_parquet:
            return json_rows.rows(io.StringIO("\n".join(self._groups.lines(file, group))))
        table = self._groups.table(file)
        columns = wanted_columns(table.names, self._origin, tally)
        return table.rows(group, columns)

    def _download(self, place: Place, tally: Tally) -> GroupText:
        """A broken group counts as empty, or a miner could claim it and so stop the judging."""
        documents: list[str | Chat] = []
        try:
            rows, size = self._rows(place, tally) if self._groups.count(place[0]) else (), 0
            for _, content, reserved in documents_in(rows, self._origin, tally):
                size += len(content) if isinstance(content, str) else content.characters
                if size > MAX_GROUP_BYTES:
                    raise ValueError("it holds too much text")
                if not (reserved or (place not in self._reserved and self._is_held_out(content))):
                    documents.append(content)
        except ValueError as error:
            self._groups.fault = f" ({printable(f'{place[0].name}, group {place[1]}: {error}')})"
            documents = []
        return GroupText(documents, self._tokenizer, self._origin.loss == "all")

    def _is_held_out(self, content: str | Chat) -> bool:
        """Its opening is tried first, which is quicker than its key."""
        return _opening(content) in self._openings and key_of(content) in self.held_out_keys

    def _text(self, place: Place) -> GroupText:
        with self._lock:
            if text := self._texts.get(place):
                return text
        if 0 < (text := self._download(place, Tally())).characters <= self._texts.maxsize:
            with self._lock:
                self._texts[place] = text
        return text

    def _gauge(self, text: GroupText) -> int:
        """The characters of a slot, or 0 if this group gives no tokens."""
        size, tokens, characters = min(_GAUGE_CHARACTERS, text.characters), 0, 0
        for number in range(_GAUGES):
            start = draw(text.characters, "gauge", number)
            found, covered = text.stretch(start, size, self._length)
            tokens, characters = tokens + len(found), characters + covered
        return max(1, self._length * characters // tokens) if tokens else 0

    def _hold_out(self, wanted: int) -> Batch:
        """Hold out whole groups, so that no held-out document is partly trained on.

        At most a tenth of the groups are taken, or else one.
        """
        files, listing = self._groups.files, self._groups.listing
        count, enough = len(files), MOST_HELD_OUT_SHARE * HELD_OUT_GROUPS
        for file in files:  # Each count costs a download, and only a small total matters.
            count += self._groups.count(file) - 1 if count < enough else 0
        most = max(count // MOST_HELD_OUT_SHARE, int(count > 2))
        share, parts = -(-wanted // max(1, min(HELD_OUT_GROUPS, most))), []
        for attempt in range(DRAWS):
            place = self._groups.place("held out", listing, attempt)
            if place in self._reserved or not (text := self._text(place)).characters:
                continue
            if len(self._reserved) >= most:
                break
            self._slot = self._slot or self._gauge(text)
            if self._slot and (slots := text.characters // self._slot):
                self._reserved[place] = slots
                chosen = sample(share, slots, listing, attempt)
                parts.append(self._sequences((text, chosen), range(len(chosen))))
                if sum(map(len, parts)) >= wanted:
                    break
        if not parts:
            raise ConfigError(
                f"{self._origin.repo} has too few usable groups to hold one out"
                f"{self._groups.fault}: download it, and use data.path"
            )
        return np.concatenate(parts)[:wanted]

    def estimate(self, tally: Tally) -> None:
        """Scale what the held-out groups hold to the whole data set, by the files' sizes."""
        texts = [self._download(place, tally) for place in self._reserved]
        scale = self._groups.scale(self._reserved)
        documents = [document for text in texts for document in text.documents]
        for chat in (each for each in documents[:256] if isinstance(each, Chat)):
            try:
                self._tokenizer.chat(chat, self._origin.loss == "all")
            except ValueError as error:
                raise ConfigError(printable(f"a chat of {self._origin.repo}: {error}")) from None
        tally.documents = round(len(documents) * scale)
        tally.chats = round(sum(isinstance(each, Chat) for each in documents) * scale)
        tally.sequences = round(sum(self._reserved.values()) * scale)
        tally.tokens = tally.sequences * self._length
        tally.targets = round(tally.tokens * target_share(self.held_out))
        for reason, count in tally.skipped_rows.items():
            tally.skipped_rows[reason] = round(count * scale)
        tally.estimated, tally.fault = True, self._groups.fault

    def _open(self, stream: Stream, number: int) -> _Visit:
        for attempt in range(DRAWS):
            labels = *stream.labels, number, attempt
            if (place := self._groups.place(*labels)) not in self._reserved:
                text = self._text(place)
                if (slots := text.characters // self._slot) >= self.group_sequences:
                    return text, permutation(slots, "slots", *labels)
        raise Unavailable(
            f"no group has the {self.group_sequences} sequences needed{self._groups.fault}"
        )

    def _share(self, stream: Stream, number: int) -> Batch:
        return self._sequences(self._open(stream, number), range(self.group_sequences))

    def _preparing(self, stream: Stream, number: int) -> Future[Batch]:
        """Starts to download and tokenize a stream's share of a group, unless that has begun."""
        with self._lock:
            known = self._shares.get(key := (stream, number))
            if not known or (known.done() and known.exception()):
                known = self._shares[key] = self._pool.submit(self._share, stream, number)
            return known

    def _sequences(self, visit: _Visit, offsets: Sequence[int]) -> Batch:
        text, slots = visit
        starts = (slots[offset] * self._slot for offset in offsets)
        return as_batch(np.array([text.sequence(at, self._slot, self._length) for at in starts]))

    def assigned(self, stream: Stream, counters: range) -> Batch:
        """The next batch is made while this one is trained on, so that the device need not wait."""
        size = self.group_sequences
        numbers = range(counters.start // size, (counters.stop - 1) // size + 1)
        shares = [self._preparing(stream, number) for number in numbers]
        for number in range(numbers.stop, numbers.stop + min(len(numbers), GROUPS_AHEAD)):
            self._preparing(stream, number)
        rows = np.concatenate([share.result() for share in shares])
        return rows[counters.start % size :][: len(counters)]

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
            return self._sequences(self._open(part[0], part[1]), part[2])

        parts = list(self._pool.map(rows, wanted))
        return Sample(np.concatenate(parts), np.repeat(range(len(parts)), list(map(len, parts))))


def _opening(content: str | Chat) -> str:
    text = content if isinstance(content, str) else content.messages[-1]["content"]
    return " ".join(text.split(maxsplit=3)[:3]).casefold()
