"""Fetching particular updates from other validators."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import run_all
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
    updates: HeldUpdates,
    fetcher: Fetcher,
    hotkey: str,
    holders: Sequence[str],
    backwards: bool = False,
) -> None:
    """Add as much of an update to the held updates as these holders give."""
    with suppress(Unavailable):
        if hotkey not in updates.manifests:
            await updates.add_manifest(
                await fetcher.document(Manifest, updates.committed[hotkey], holders)
            )
        if hotkey in updates.manifests:
            lacking = updates.lacking(hotkey, backwards)
            await fetcher.each_piece(
                lacking, holders, updates.add_piece, updates.largest_piece, PIECES_AT_ONCE
            )
    updates.complete(hotkey)


@dataclass(eq=False, kw_only=True)
class UpdateFetching:
    """Fetches the missing updates of a proposal, within half of a voting slot."""

    run: Run
    chain: Chain
    new_fetcher: Callable[[], Fetcher]

    async def deadline(self, now: Round) -> int:
        """For fetching that starts now."""
        slot = self.run.spec_in(now.number).schedule.slot_blocks
        return await self.chain.head(fresh=True) + max(2, slot // 2)

    async def gather(
        self, now: Round, updates: HeldUpdates, wanted: Collection[str], holders: Sequence[str]
    ) -> None:
        """Fetch these hotkeys' updates from the holders."""
        deadline = await self.deadline(now)
        fetcher = self.new_fetcher()
        # All at once, so that an update that stalls cannot use up the time of those behind them.
        lacking = [key for key in updates.committed if key in wanted and key not in updates.held]
        with suppress(Unavailable):
            await self.chain.before(
                deadline,
                run_all(*(fetch_update(updates, fetcher, key, holders) for key in lacking)),
            )
