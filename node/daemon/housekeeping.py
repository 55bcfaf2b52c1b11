"""Keeping a node's folder current, and within its disk budget."""

import asyncio
from dataclasses import dataclass

from node.config.schema import StorageConfig
from node.failures.reporting import tolerating
from node.following.follower import Follower
from node.observe.events import Emit
from node.publishing.publisher import PUBLISHED
from node.store.database import Database
from node.store.folder import Folder


@dataclass(eq=False, kw_only=True)
class Housekeeping:
    """Runs once a round, beside it."""

    follower: Follower
    folder: Folder
    database: Database
    config: StorageConfig
    publishes_history: bool
    """If so, an aggregate is kept until it is on the Hub."""
    emit: Emit

    async def drop_void_rounds(self, now: int) -> None:
        """Drop what was stored for rounds that decided nothing, but for the most recent one."""
        await asyncio.to_thread(self.database.drop_void, self.follower.decided.round, now - 1)

    async def save_and_prune(self) -> None:
        newest = self.follower.head.round
        with tolerating(self.emit, "saving the state"):
            await self.follower.save()
        with tolerating(self.emit, "pruning"):
            await asyncio.to_thread(self._prune, newest)

    def _prune(self, newest: int) -> None:
        published = self.database.number(PUBLISHED) if self.publishes_history else newest
        # Files are replaced by writing a second copy, which needs room too.
        room = int(self.config.max_gb * 1e9) - 2 * self.folder.size_without_database()
        saved = self.follower.saved.round
        self.database.prune(newest, self.config.keep_rounds, published, room, saved)
