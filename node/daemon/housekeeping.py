"""Keeping a node's folder current, and within its disk budget."""

import asyncio
from dataclasses import dataclass

from node.config.schema import StorageConfig
from node.exchange.exchange import exchange_for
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
    validates: bool
    publishes_updates: bool
    emit: Emit

    async def drop_void_rounds(self, now: int) -> None:
        """Drop what was stored for rounds that decided nothing, but for the most recent one."""
        await asyncio.to_thread(self.database.drop_void, self.follower.decided.round, now - 1)

    async def save_and_prune(self, now: int | None = None) -> None:
        """`now` is the round that is beginning, if that is known."""
        newest = self.follower.head.round
        with tolerating(self.emit, "saving the state"):
            await self.follower.save()
        with tolerating(self.emit, "pruning"):
            await asyncio.to_thread(self._prune, newest, now)

    def _prune(self, newest: int, now: int | None) -> None:
        published = self.database.number(PUBLISHED) if self.publishes_history else newest
        # Files are replaced by writing a second copy, which needs room too.
        room = int(self.config.max_gb * 1e9) - 2 * self.folder.size_without_database()
        room -= self._round_bytes(now) if now else 0
        saved = self.follower.saved.round
        self.database.prune(newest, self.config.keep_rounds, published, room, saved)
        if now and self.database.size() > room:
            self.database.drop_void(self.follower.decided.round, now)

    def _round_bytes(self, number: int) -> int:
        """The most that a round adds. A miner holds its own update, and its share of the others."""
        head, spec = self.follower.head, self.follower.run.spec_in(number)
        uids = len(head.record.body.entries) if head.record else 0
        taken_in = min(uids, spec.schedule.miners or uids)
        updates = taken_in * (1 + self.publishes_updates) if self.validates else 2
        exchange = exchange_for(self.follower.run, number)
        return updates * sum(exchange.sizes) + exchange.aggregate_bytes(taken_in or 1)
