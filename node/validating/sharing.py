"""Getting the updates that miners have delivered to other validators."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from node.peers.fetcher import Fetcher
from node.protocol.errors import Unavailable
from node.protocol.messages import Manifest
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.reduce.exchange import exchange_for
from node.runtime.ports import Chain
from node.runtime.tasks import end, together
from node.store.database import Database
from node.validating.inbox import Inbox


@dataclass(eq=False, kw_only=True)
class Sharing:
    """Fills the inbox with what it lacks, within half of a voting slot."""

    run: Run
    chain: Chain
    inbox: Inbox
    database: Database
    new_fetcher: Callable[[], Fetcher]

    async def deadline(self, now: Round) -> int:
        """For fetching that starts now."""
        slot = self.run.rules(now.number).spec.schedule.slot_blocks
        return await self.chain.head(fresh=True) + max(2, slot // 2)

    async def gather(self, now: Round, wanted: Mapping[str, str], holders: Sequence[str]) -> None:
        """Fetch these hotkeys' updates, from the holders or else from their miners."""
        deadline = await self.deadline(now)
        shared, halfway = self.new_fetcher(), (await self.chain.head() + deadline) // 2
        needed = exchange_for(self.run, now.number).needed

        def held(hotkey: str) -> bool:
            return self.inbox.held(now, hotkey, wanted[hotkey]) is not None

        async def fetch(hotkey: str, asked: list[str], fetcher: Fetcher, direction: int) -> None:
            with suppress(Unavailable):
                manifest = await fetcher.document(Manifest, wanted[hotkey], asked)
                self.database.add_document(manifest, now.number)
                digests = needed(manifest.body.pieces)[::direction]
                await fetcher.store_pieces(digests, asked, now.number)

        async def pull(hotkey: str) -> None:
            from_holders = asyncio.ensure_future(fetch(hotkey, [*holders, hotkey], shared, 1))
            try:
                with suppress(Unavailable):
                    await self.chain.before(halfway, asyncio.wait([from_holders]))
                # A holder may be slow on purpose, and one failed call must not cost a miner its
                # round. So the miner is also asked directly, starting from the last piece.
                if not held(hotkey):
                    await fetch(hotkey, [hotkey], self.new_fetcher(), -1)
                if from_holders.done() or not held(hotkey):
                    await from_holders
            finally:
                await end([from_holders])

        # All at once, so that miners that stall cannot use up the time of those behind them.
        pulls = (pull(hotkey) for hotkey in wanted if not held(hotkey))
        with suppress(Unavailable):
            await self.chain.before(deadline, together(*pulls))
