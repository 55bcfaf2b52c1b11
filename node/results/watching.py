"""Follows a run by its signed records, from a node's folder or from the Hub, without a wallet."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from node.chain.connection import Connection
from node.chain.keys import verify
from node.chain.subtensor import SubtensorChain
from node.concurrency import PARALLEL, for_each
from node.observe.chronicle import Chronicle
from node.observe.secrecy import masked
from node.ports import Chain, Hub
from node.protocol.adoption import check_adoption
from node.protocol.errors import ConfigError, Unavailable, printable
from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.wire import Signed
from node.results.audit_run import compare_votes
from node.results.node_folder import NodeFolder
from node.results.published import Published, read_record, require_parent
from node.store import history

CHAIN_REFRESH_SECONDS = 600
LOOKS_PER_ROUND = 10
PAUSE_SECONDS = 2.0, 120.0
OpenPublished = Callable[[str | None], AbstractAsyncContextManager[tuple[Published, Chain | None]]]
"""Is given the run's id, once that is known."""


@dataclass(kw_only=True)
class Watcher:
    """Checks each record's signature, its parent and its amendments. It judges nothing again."""

    node: NodeFolder | None
    open_published: OpenPublished
    connected: Callable[[], AbstractAsyncContextManager[tuple[Connection, Hub]]]
    on_devnet: bool
    chronicle: Chronicle = field(default_factory=Chronicle)
    notes: dict[str, str] = field(default_factory=dict)
    """By subject, what could not be read or checked at the last look."""
    decided: bool = False
    """Whether the chain's votes decided the newest record, and with it all that it follows."""
    _chain_read: tuple[str, float] = ("", 0.0)

    @property
    def head(self) -> Head:
        assert self.chronicle.head
        return self.chronicle.head

    async def open(self) -> None:
        """Finds the run."""
        if self.node:
            return self.chronicle.add(Head(self.node.run))
        async with self.open_published(None) as (published, _):
            self.chronicle.add(Head(published.run))

    async def look(self) -> None:
        """Takes in what is new. Raises Malformed at a record that does not hold."""
        if node := self.node:
            has_all = await self._read_folder(node, skip_gaps=False)
            self.notes.pop("Hub", None)
            if not (has_all and (self.head.final or node.folder.in_use())):
                with self._noting("Hub", "The Hub cannot tell whether there are more rounds"):
                    await self._read_hub()
                await self._read_folder(node, skip_gaps=True)
            if self.head.digest != self._chain_read[0]:
                self.chronicle.note_times(await asyncio.to_thread(_times_in_log, node))
        else:
            await self._read_hub()
            with self._noting("Hub", "No record was found"):
                if not self.head.record:
                    raise Unavailable(
                        "if the run has begun, give --network or a validator's --repo"
                    )
        digest, when = self._chain_read
        if digest != self.head.digest or time.monotonic() - when > CHAIN_REFRESH_SECONDS:
            with self._noting("chain", "The votes and the emission were not read"):
                await self._read_chain()
            self._chain_read = self.head.digest, time.monotonic()

    @property
    def pause_seconds(self) -> float:
        """Between looks. The Hub and public chain nodes limit how often they may be asked."""
        least, most = PAUSE_SECONDS
        if self.on_devnet or (self.node and self.node.folder.in_use()):
            return least
        per_block, _ = self.chronicle.pace.of_blocks(each.span for each in self.chronicle.chapters)
        blocks = self.head.run.stages[-1].spec.schedule.round_blocks
        return min(most, max(least, blocks * per_block / LOOKS_PER_ROUND))

    @contextmanager
    def _noting(self, subject: str, consequence: str) -> Iterator[None]:
        try:
            yield
            self.notes.pop(subject, None)
        except (Unavailable, ConfigError) as error:  # Such as a token that is no longer good.
            self.notes[subject] = printable(masked(f"{consequence}: {error}"), 500)

    def _add(self, record: Signed[Record]) -> None:
        if record.body.parent_round <= self.head.round:
            require_parent(record.body, self.head.pointer)
            check_adoption(self.head, record.body, verify)
        self.chronicle.add(Head(self.head.run, record))
        self.decided = False

    async def _read_folder(self, node: NodeFolder, skip_gaps: bool) -> bool:
        """Returns False if it stopped at a gap: a node keeps only its newest records."""

        def next_records() -> list[Signed[Record]]:
            with node.database() as database:
                stored = database.decided(self.head.round, PARALLEL)
            return [read_record(each.raw, self.head.run) for each in stored]

        while records := await asyncio.to_thread(next_records):
            for record in records:
                if record.body.parent_round > self.head.round and not skip_gaps:
                    return False
                self._add(record)
        return True

    async def _read_hub(self) -> None:
        async with self.open_published(self.head.run.id) as (published, _):
            numbers = [number for number in published.rounds() if number > self.head.round]
            for start in range(0, len(numbers), PARALLEL):
                records = await _download(published, numbers[start : start + PARALLEL])
                for number, raw in sorted(records.items()):
                    self._add(await asyncio.to_thread(read_record, raw, self.head.run, number))

    async def _read_chain(self) -> None:
        head, said = self.head, list[str]()
        # A client that stays connected would hold an on-demand devnet's blocks up.
        async with self.connected() as (connection, hub):
            chain = SubtensorChain(connection, head.run.spec.netuid, head.run.id)
            self.chronicle.note_chain(await chain.emissions(), await chain.block_seconds())
            if head.record and not self.decided:
                await compare_votes(chain, hub, head, said.append)
                self.decided = not said[-1].startswith("not checked")


async def _download(published: Published, numbers: list[int]) -> dict[int, bytes]:
    records: dict[int, bytes] = {}

    async def download(number: int) -> None:
        # A download clears its folder's cache when it ends, so each has a folder to itself.
        (own := copy(published)).scratch = published.scratch / str(numbers.index(number))
        records[number] = await own.part(number, history.RECORD, Path.read_bytes)

    await for_each(numbers, download)
    return records


def _times_in_log(node: NodeFolder) -> dict[int, float]:
    """Round -> when the node applied it."""
    times, log = {}, node.folder.log
    for file in filter(Path.is_file, (log.with_name(f"{log.name}.1"), log)):
        for line in file.read_bytes().splitlines():
            if b'"event": "applied"' in line:
                with suppress(ValueError, KeyError, TypeError):
                    event = json.loads(line)
                    times[int(event["round"])] = datetime.fromisoformat(event["time"]).timestamp()
    return times
