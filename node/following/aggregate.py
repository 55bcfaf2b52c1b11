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
        self._here: set[int] = set()
        self._changed = asyncio.Condition()
        self.filling = True
        """False once the all-reduce is over, and no more pieces are to be expected from it."""

    async def missing(self) -> list[int]:
        """Look on the disk, where pieces may be left from before a restart."""
        lacking = set(await asyncio.to_thread(self._database.lacking, self.digests))
        self._here |= {index for index, digest in enumerate(self.digests) if digest not in lacking}
        await self._notify()
        return [index for index in range(len(self.digests)) if index not in self._here]

    def find(self, digest: str) -> bytes | None:
        return self._database.find_piece(digest)

    def read(self, digest: str) -> bytes:
        return self._database.piece(digest)

    async def add(self, index: int, piece: bytes) -> None:
        await asyncio.to_thread(self._database.add_pieces, [piece], self.round, True)
        self._here.add(index)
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
            await self._changed.wait_for(lambda: index in self._here or not self.filling)
        return index in self._here
