"""Getting the records, aggregates and states that a node lacks: from peers, or else the Hub."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from node.exchange.layout import Layout
from node.exchange.state import Index, State
from node.peers.calls import Peers
from node.peers.fetcher import Fetcher, read_document
from node.ports import Hub
from node.protocol.amendments import Rewind
from node.protocol.commitment import Pointer
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head, NamedState
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.wire import Signed, Verify, parse
from node.publishing import archive
from node.store import history
from node.store.database import Database
from node.store.folder import Folder

T = TypeVar("T")
MINERS_ASKED = 8
"""How many miners are asked for a record that no validator gives."""


@dataclass(eq=False, kw_only=True)
class Sources:
    """Lives for one attempt to apply records, during which a failed peer is not asked again."""

    run: Run
    peers: Peers
    hub: Hub
    run_repo: str
    """The repo that the operator named for the run. Validators' own repos are tried first."""
    folder: Folder
    database: Database
    verify: Verify

    def __post_init__(self) -> None:
        self._fetcher = Fetcher(self.run, self.peers, self.database, self.verify)

    async def record(self, pointer: Pointer) -> Signed[Record]:
        """A decided record, which is then kept for peers."""
        record = await self.find_record(pointer)
        await asyncio.to_thread(self.database.add_document, record, record.body.round)
        return record

    async def find_record(self, pointer: Pointer) -> Signed[Record]:
        async def download(repo: str, scratch: Path) -> Signed[Record]:
            raw = await archive.download_part(
                self.hub, repo, self.run, pointer.round, history.RECORD, scratch, Path.read_bytes
            )
            return read_document(self.run, self.verify, Record, raw, pointer.digest)

        neurons = (await self.peers.refresh()).neurons
        miners = [n.hotkey for n in neurons if n.commitment and not n.commitment.validator]
        holders = self._validators() + miners[:MINERS_ASKED]
        try:
            record = await self._fetcher.document(Record, pointer.digest, holders)
        except Unavailable as error:
            record = await self._from_hub(download, error)
        body = record.body
        about_that_round = (body.run, body.round) == (self.run.id, pointer.round)
        if not about_that_round or body.parent_round >= body.round:
            raise Malformed(f"the record decided in round {pointer.round} is not about that round")
        return record

    async def complete_aggregate(self, record: Record) -> None:
        """Put on disk whichever pieces of the record's aggregate are not there yet."""

        async def download(repo: str, scratch: Path) -> None:
            bundle = await archive.download_part(
                self.hub, repo, self.run, record.round, history.AGGREGATE, scratch, history.Bundle
            )
            pieces = (bundle[digest] for digest in record.aggregate if digest in bundle)
            await asyncio.to_thread(self.database.add_pieces, pieces, record.round, True)
            if await asyncio.to_thread(self.database.lacking, record.aggregate):
                raise Malformed(f"{repo} holds a wrong aggregate for round {record.round}")

        try:
            holders = self._holders(record)
            await self._fetcher.store_pieces(record.aggregate, holders, record.round, True)
        except Unavailable as error:
            await self._from_hub(download, error)

    async def checkpoint_rounds(self) -> set[int]:
        """The rounds whose agreed state some repo holds."""
        found = set()
        for repo in self._repos():
            with suppress(Unavailable):
                tags = history.checkpoints(self.run.id, await self.hub.tags(repo))
                found |= {round_number for round_number, step in tags if step == 0}
        return found

    async def checkpoint(self, head: Head) -> State | None:
        with suppress(Unavailable):
            return await self._published_state(head)
        return None

    async def rewound(self, rewind: Rewind) -> State:
        """The owner has put that round's checkpoint into the run's repo."""
        return await self._published_state(NamedState(self.run, rewind.round, rewind.state))

    async def _published_state(self, named: Head | NamedState) -> State:
        async def download(repo: str, scratch: Path) -> State:
            return await archive.download_state(
                self.hub, repo, named, scratch, self.folder.allocator
            )

        return await self._from_hub(download)

    async def live_state(self, record: Record) -> State:
        """A whole state from peers' memory. They hold it only while its record is their newest."""
        holders = self._holders(record)
        index = parse(Index, await self._fetcher.piece(record.state, holders))
        state = await asyncio.to_thread(State.unfilled, Layout(index.shapes), self.folder.allocator)

        places: dict[str, list[int]] = {}  # Chunks can be equal, as those of a zero momentum are.
        for number, digest in enumerate(index.chunks):
            places.setdefault(digest, []).append(number)

        async def fill(digest: str, chunk: bytes) -> None:
            for number in places[digest]:
                await asyncio.to_thread(state.fill, number, chunk)

        await self._fetcher.each_piece(places, holders, fill)
        return state

    def _holders(self, record: Record) -> list[str]:
        return self._validators() + [entry.finding.hotkey for entry in record.accepted]

    def _validators(self) -> list[str]:
        return [n.hotkey for n in self.peers.record_keepers() if n.hotkey != self.peers.hotkey]

    def _repos(self) -> list[str]:
        repos = (n.commitment.repo for n in self.peers.record_keepers() if n.commitment)
        return list(dict.fromkeys(filter(None, (*repos, self.run_repo))))

    async def _from_hub(
        self, download: Callable[[str, Path], Awaitable[T]], peers_error: object = ""
    ) -> T:
        cause: object = "no repo is known"
        for repo in self._repos():
            try:
                with self.folder.scratch() as scratch:
                    return await download(repo, scratch)
            except (Unavailable, Malformed) as error:
                cause = error
        raise Unavailable(f"{peers_error}; {cause}" if peers_error else str(cause))
