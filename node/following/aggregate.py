"""A decided aggregate while its pieces come in."""

import asyncio

from node.protocol.record import Record
from node.protocol.wire import Signed
from node.store.database import Database


class Aggregate:
    """The all-reduce adds pieces to it, while the outer step and peers wait for them.

    The pieces are kept on disk, as a large model's would not fit in memory beside it.
    """

    def __init__(self, record: Signed[Record], database: Database) -> None:
        self.record, self.round, self.digests = record, record.body.round, record.body.aggregate
        self._database = database
        self._changed = asyncio.Condition()
        self.filling = True
        """False once the all-reduce is over, and no more pieces are to be expected from it."""

    def missing(self) -> list[int]:
        return [index for index in range(len(self.digests)) if not self._has(index)]

    def _has(self, index: int) -> bool:
        return self._database.has_piece(self.digests[index])

    def find(self, digest: str) -> bytes | None:
        return self._database.find_piece(digest)

    def read(self, digest: str) -> bytes:
        return self._database.piece(digest)

    async def add(self, piece: bytes) -> None:
        await asyncio.to_thread(self._database.add_pieces, [piece], self.round, True)
        await self._notify()

    async def stop_filling(self) -> None:
        self.filling = False
        await self._notify()

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def wait_for(self, index: int) -> bool:
        """True when this piece is here. False if the all-reduce ends without it."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._has(index) or not self.filling)
        return self._has(index)
