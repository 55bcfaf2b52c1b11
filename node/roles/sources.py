"""Where a node that is behind gets records, aggregates and states: from peers, or from the Hub."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from node.protocol.commitment import Pointer
from node.protocol.errors import Malformed, Unavailable
from node.protocol.record import Head, Record
from node.protocol.wire import Signed, parse
from node.reduce.layout import Layout
from node.reduce.state import Index, State
from node.roles import archive
from node.roles.context import Node
from node.roles.fetcher import Fetcher, read_document
from node.roles.peers import Peers
from node.roles.tasks import each
from node.store import history

T = TypeVar("T")


class Sources:
    """Lives for one attempt to catch up."""

    def __init__(self, node: Node, peers: Peers) -> None:
        self._node = node
        self._fetcher = Fetcher(node, peers)
        self._validators = peers.other_validators()
        repos = (n.commitment.repo for n in peers.validators() if n.commitment)
        self._repos = list(dict.fromkeys(filter(None, (*repos, node.config.run.repo))))

    def _holders(self, record: Record) -> list[str]:
        return [*self._validators, *(entry.finding.hotkey for entry in record.accepted)]

    async def _from_hub(self, get: Callable[[str, Path], Awaitable[T]], tried: object = "") -> T:
        cause: object = "no repo is known"
        for repo in self._repos:
            try:
                with self._node.folder.scratch() as scratch:
                    return await get(repo, scratch)
            except (Unavailable, Malformed) as error:
                cause = error
        raise Unavailable(f"{tried}; {cause}" if tried else str(cause))

    async def record(self, pointer: Pointer, others: list[str]) -> Signed[Record]:
        node = self._node

        async def download(repo: str, scratch: Path) -> Signed[Record]:
            raw = await archive.fetch_part(
                node.hub, repo, node.run, pointer.round, history.RECORD, scratch, Path.read_bytes
            )
            return read_document(node, Record, raw, pointer.digest)

        try:
            record = await self._fetcher.document(Record, pointer.digest, self._validators + others)
        except Unavailable as error:
            record = await self._from_hub(download, error)
        body = record.body
        if (body.run, body.round) != (
            node.run.id,
            pointer.round,
        ) or body.parent_round >= body.round:
            raise Malformed(f"the record decided in round {pointer.round} is not about that round")
        node.database.add_document(record, body.round)
        return record

    async def aggregate(self, record: Record) -> None:
        node = self._node

        async def download(repo: str, scratch: Path) -> None:
            blobs = await archive.fetch_part(
                node.hub,
                repo,
                node.run,
                record.round,
                history.AGGREGATE,
                scratch,
                history.Bundle,
            )
            pieces = (blobs[name] for name in record.aggregate if name in blobs)
            await asyncio.to_thread(node.database.add_pieces, pieces, record.round, True)
            if not all(map(node.database.has_piece, record.aggregate)):
                raise Malformed(f"{repo} holds a wrong aggregate for round {record.round}")

        try:
            await self._fetcher.spool(record.aggregate, self._holders(record), record.round, True)
        except Unavailable as error:
            await self._from_hub(download, error)

    async def checkpoint(self, head: Head) -> State | None:
        with suppress(Unavailable):
            return await self._from_hub(
                lambda repo, scratch: archive.fetch_state(
                    self._node.hub, repo, head, scratch, self._node.folder.allocator
                )
            )
        return None

    async def checkpoint_rounds(self) -> set[int]:
        found = set()
        for repo in self._repos:
            with suppress(Unavailable):
                tags = history.checkpoints(self._node.run.id, await self._node.hub.tags(repo))
                found |= {round_number for round_number, step in tags if step == 0}
        return found

    async def live_state(self, record: Record) -> State:
        """From peers' memory. It only works while that record is their newest."""
        holders = self._holders(record)
        index = parse(Index, await self._fetcher.piece(record.state, holders))
        state = await asyncio.to_thread(
            State.unfilled, Layout(index.shapes), self._node.folder.allocator
        )

        async def chunk(number: int) -> None:
            state.fill(number, await self._fetcher.piece(index.chunks[number], holders))

        await each(range(len(index.chunks)), chunk)
        return state
