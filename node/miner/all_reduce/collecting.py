"""Collecting the pieces of an aggregate that other miners have reduced."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from node.following.aggregate import Aggregate
from node.miner.all_reduce.owners import Owners
from node.peers.calls import Peers
from node.peers.fetcher import Fetcher
from node.protocol.accusations import convict
from node.protocol.calls import Method
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.messages import MAX_ACCUSATIONS
from node.protocol.wire import Verify, digest_of

MAX_ASKS = 4
"""How often an owner may answer that it is still busy with one piece."""
WAITING_ASKS = 3
"""Pieces requested from one owner at once. Such a call waits until the piece is ready, so this
stays under the limit on calls to one peer, which our own reducing also uses."""


@dataclass(eq=False)
class Collector:
    """Lives for one all-reduce. It asks a piece's owner, then its stand-in, then the validators."""

    aggregate: Aggregate
    owners: Owners
    peers: Peers
    fetcher: Fetcher
    validators: Sequence[str]
    verify: Verify

    def __post_init__(self) -> None:
        self._asking = {hotkey: asyncio.Semaphore(WAITING_ASKS) for hotkey in self.owners.hotkeys}
        self.from_miners = self.from_validators = 0
        self.accusations: dict[str, str] = {}
        """By hotkey, the signed word of each miner that has served a wrong piece."""

    async def collect(self, index: int) -> None:
        """Add this piece to the aggregate."""
        if (piece := await self._from_owners(index)) is not None:
            self.from_miners += 1
        else:
            piece = await self.fetcher.piece(self.aggregate.digests[index], self.validators)
            self.from_validators += 1
        await self.aggregate.add(index, piece)

    async def _from_owners(self, index: int) -> bytes | None:
        for turn, hotkey in enumerate(self.owners.of(index), 1):
            if hotkey == self.peers.hotkey:
                break
            if hotkey not in self.fetcher.failed:
                # A stand-in gets twice the time, as it first waits for the owner itself.
                patience = turn * self.peers.config.timeout
                try:
                    async with self._asking[hotkey], asyncio.timeout(patience):
                        return await self._ask(hotkey, index)
                except (Unavailable, Malformed, TimeoutError):
                    self.fetcher.failed.add(hotkey)
        return None

    async def _ask(self, hotkey: str, index: int) -> bytes:
        record = self.aggregate.record
        for _ in range(MAX_ASKS):
            if hotkey in self.fetcher.failed:
                break
            reply, piece = await self.peers.call(hotkey, Method.REDUCED, record.digest, index)
            if reply.busy:
                continue
            if digest_of(piece) == self.aggregate.digests[index]:
                return piece
            if reply.document and len(self.accusations) < MAX_ACCUSATIONS:
                signer = convict(Head(self.peers.run, record), reply.document, self.verify)
                self.accusations[signer] = reply.document
            raise Malformed("it served a wrong piece")
        raise Unavailable("it took too long")
