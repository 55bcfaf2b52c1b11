"""An owner's work: fetch its pieces of every accepted update, and reduce them."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import for_each
from node.exchange.exchange import Exchange, Part
from node.following.aggregate import Aggregate
from node.peers.fetcher import Fetcher
from node.protocol.errors import Malformed, Unavailable
from node.protocol.messages import Manifest
from node.protocol.record import Finding
from node.protocol.wire import digest_of
from node.store.database import Database

_PIECES_AT_ONCE = 2
"""Each holds that piece of every update in memory."""
_MINERS_AT_ONCE = 32


async def fetch_ahead(
    fetcher: Fetcher,
    database: Database,
    round_number: int,
    updates: Mapping[str, str],
    indices: Sequence[int],
) -> None:
    """Store these pieces of each hotkey's update, as far as its miner gives them.

    The validators are not asked, since nobody knows yet whether an update will be accepted.
    """

    async def fetch(hotkey: str) -> None:
        with suppress(Unavailable):
            manifest = await fetcher.document(Manifest, updates[hotkey], [hotkey])
            await asyncio.to_thread(database.add_document, manifest, round_number)
            digests = manifest.body.pieces
            wanted = [digests[index] for index in indices if index < len(digests)]
            await fetcher.store_pieces(wanted, [hotkey], round_number)

    await for_each(updates if indices else (), fetch, _MINERS_AT_ONCE)


@dataclass(eq=False)
class Reducer:
    """Lives for one all-reduce. It asks each update's miner first, and then the validators."""

    aggregate: Aggregate
    exchange: Exchange
    fetcher: Fetcher
    database: Database
    validators: Sequence[str]

    def __post_init__(self) -> None:
        self._manifests: dict[str, Manifest] = {}

    async def reduce(self, indices: Sequence[int]) -> None:
        """Add these pieces to the aggregate."""
        if indices:
            accepted = self.aggregate.record.body.accepted
            await for_each([entry.finding for entry in accepted], self._fetch_manifest)
            await for_each(indices, self._reduce_piece, _PIECES_AT_ONCE)

    async def _fetch_manifest(self, finding: Finding) -> None:
        if finding.manifest:
            holders = [finding.hotkey, *self.validators]
            manifest = await self.fetcher.document(Manifest, finding.manifest, holders)
            self._manifests[finding.hotkey] = manifest.body

    async def _reduce_piece(self, index: int) -> None:
        digests = {hotkey: manifest.pieces[index] for hotkey, manifest in self._manifests.items()}

        def held() -> dict[str, bytes]:
            return {key: self.database.find_piece(name) or b"" for key, name in digests.items()}

        async def fetch(hotkey: str) -> None:
            pieces[hotkey] = await self.fetcher.piece(digests[hotkey], [hotkey, *self.validators])

        pieces = await asyncio.to_thread(held)
        await for_each([hotkey for hotkey, data in pieces.items() if not data], fetch)
        parts = [
            Part(entry.verdict.factor, entry.verdict.share, pieces[entry.finding.hotkey])
            for entry in self.aggregate.record.body.accepted
        ]
        reduced = await asyncio.to_thread(self.exchange.reduce, index, parts)
        if digest_of(reduced) != self.aggregate.digests[index]:
            raise Malformed(f"piece {index} does not come out as the record says")
        await self.aggregate.add(index, reduced)
