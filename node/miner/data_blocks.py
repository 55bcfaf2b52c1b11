"""Which block's hash seeds the data of a miner's next step."""

import asyncio
from contextlib import suppress

from node.ports import Chain
from node.protocol.errors import Unavailable
from node.protocol.messages import MAX_STRETCHES, Claim


class DataBlocks:
    """Keeps the newest blocks' hashes at hand, so that no step has to wait for the chain."""

    def __init__(self, chain: Chain, oldest: int) -> None:
        """`oldest` is the first block that the miner may claim."""
        self._chain, self._oldest = chain, oldest
        self.hashes: dict[int, str] = {}
        self.newest, self._seen_at = -1, 0.0

    async def read(self, claim: Claim = (), oldest: bool = False) -> None:
        """The newest two blocks, the one that the claim is on, and with `oldest` that one too."""
        head = await self._chain.head()
        blocks = {head, max(head - 1, min(head, self._oldest)), *(s.block for s in claim[-1:])}
        blocks |= {min(head, self._oldest)} if oldest else set()
        self.hashes |= {block: await self._chain.block_hash(block) for block in sorted(blocks)}
        if head != self.newest:
            self.newest, self._seen_at = head, asyncio.get_running_loop().time()

    def seconds_until(self, block: int, block_seconds: float) -> float:
        waited = asyncio.get_running_loop().time() - self._seen_at
        return (block - self.newest) * block_seconds - min(waited, block_seconds)

    async def follow(self) -> None:
        """Read each new block, until cancelled."""
        awaited = self.newest
        while True:
            awaited = max(awaited, self.newest) + 1
            await self._chain.wait(awaited)
            with suppress(Unavailable):
                await self.read()

    def choose(self, claim: Claim, stay: bool, lag: int) -> int | None:
        """The block for the step that follows `claim`, or None if it has no room for another.

        That is the block `lag` before the newest, unless the miner should `stay` on the one that
        it has begun. It also stays once its claim is half full, to keep room for the blocks that
        it must move to after a commitment.
        """
        current = claim[-1].block if claim and claim[-1].block >= self._oldest else None
        if current is not None and (stay or len(claim) >= MAX_STRETCHES // 2):
            return current
        fresh = max(self._oldest, current or 0, self.newest - lag)
        return fresh if fresh in self.hashes and len(claim) < MAX_STRETCHES else current
