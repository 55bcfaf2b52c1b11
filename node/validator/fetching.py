"""Fetching particular updates: those that a record judges, or in protocol 1 all missing ones."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import cancel_all, run_all
from node.peers.fetcher import Fetcher
from node.ports import Chain
from node.protocol.errors import Unavailable
from node.protocol.messages import Manifest
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.validator.held_updates import HeldUpdates

PIECES_AT_ONCE = 24
"""Enough to fill a fast link to a distant validator, and within its limit on streams."""


async def fetch_update(
    stock: HeldUpdates,
    fetcher: Fetcher,
    hotkey: str,
    holders: Sequence[str],
    backwards: bool = False,
) -> None:
    """Add as much of an update to the stock as these holders give."""
    with suppress(Unavailable):
        if hotkey not in stock.manifests:
            await stock.add_manifest(
                await fetcher.document(Manifest, stock.committed[hotkey], holders)
            )
        if hotkey in stock.manifests:
            lacking = stock.lacking(hotkey, backwards)
            await fetcher.each_piece(
                lacking, holders, stock.add_piece, stock.largest_piece, PIECES_AT_ONCE
            )
    stock.complete(hotkey)


@dataclass(eq=False, kw_only=True)
class UpdateFetching:
    """Fills a stock with what it lacks, within half of a voting slot."""

    run: Run
    chain: Chain
    new_fetcher: Callable[[], Fetcher]

    async def deadline(self, now: Round) -> int:
        """For fetching that starts now."""
        slot = self.run.rules(now.number).spec.schedule.slot_blocks
        return await self.chain.head(fresh=True) + max(2, slot // 2)

    async def gather(
        self, now: Round, stock: HeldUpdates, wanted: Collection[str], holders: Sequence[str]
    ) -> None:
        """Fetch these hotkeys' updates from the holders. Protocol 1 also asks their miners."""
        deadline = await self.deadline(now)
        shared, halfway = self.new_fetcher(), (await self.chain.head() + deadline) // 2

        async def pull(hotkey: str) -> None:
            if self.run.rules(now.number).shares:
                return await fetch_update(stock, shared, hotkey, holders)
            fetching = asyncio.ensure_future(
                fetch_update(stock, shared, hotkey, [*holders, hotkey])
            )
            try:
                with suppress(Unavailable):
                    await self.chain.before(halfway, asyncio.wait([fetching]))
                # A holder may be slow on purpose, and one failed call must not cost a miner its
                # round. So the miner is also asked directly, starting from the last piece.
                if hotkey not in stock.held:
                    await fetch_update(stock, self.new_fetcher(), hotkey, [hotkey], backwards=True)
                if fetching.done() or hotkey not in stock.held:
                    await fetching
            finally:
                await cancel_all([fetching])

        # All at once, so that miners that stall cannot use up the time of those behind them.
        lacking = [key for key in stock.committed if key in wanted and key not in stock.held]
        with suppress(Unavailable):
            await self.chain.before(deadline, run_all(*map(pull, lacking)))
