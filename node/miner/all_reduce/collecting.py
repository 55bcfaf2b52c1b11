"""Collecting the pieces of an aggregate that other miners have reduced."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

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
DAWDLING, SLOW_ANSWERS = 4, WAITING_ASKS + 1
"""An owner is passed over after so many answers that took so many times as long as the others'.
Its first ones may all be slow, if it has seen the tally late."""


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
        self._seconds: dict[str, list[float]] = {hotkey: [] for hotkey in self.owners.hotkeys}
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
                        began = (clock := asyncio.get_running_loop().time)()
                        piece = await self._ask(hotkey, index)
                    if turn == 1:
                        self._note_answer(hotkey, clock() - began)
                    return piece
                except (Unavailable, Malformed, TimeoutError):
                    self.fetcher.failed.add(hotkey)
        return None

    def _note_answer(self, hotkey: str, seconds: float) -> None:
        """An owner that answers just in time, piece after piece, would hold up all other miners."""
        self._seconds[hotkey].append(seconds)
        others = [median(each) for key, each in self._seconds.items() if each and key != hotkey]
        limit = max(self.peers.config.timeout / 10, DAWDLING * median(others or [0]))
        if sum(each > limit for each in self._seconds[hotkey]) >= SLOW_ANSWERS:
            self.fetcher.failed.add(hotkey)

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
