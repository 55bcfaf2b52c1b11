"""Pushes to the Hub beside the rounds, so that the Hub can never hold one up."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from node.config.schema import HubConfig
from node.exchange.state import State
from node.failures.reporting import SETBACKS
from node.failures.retries import patiently
from node.observe.events import Emit, Published, Trouble
from node.ports import Hub
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.messages import Claim, steps_in
from node.protocol.record import Record
from node.protocol.run import Run, tag
from node.protocol.wire import Signed, Signer
from node.publishing.leftovers import leftovers
from node.publishing.round_files import write_round
from node.store import checkpoint, history
from node.store.database import Database
from node.store.files import write_bytes
from node.store.folder import Folder

PUBLISHED = "published"
"""The database's key for the newest round whose record is on the Hub."""
ROUNDS_PER_COMMIT = 16
PAUSES = (1.0, 120.0)
_HOLE = (
    "this repo lacks the aggregate of round {}, which neither this disk, a peer nor another repo "
    "had any more, so it cannot be audited from the start. A larger storage.max_gb outlasts a "
    "longer outage of the Hub."
)


@dataclass(frozen=True)
class _Checkpoint:
    head: Head
    state: State
    claim: Claim | None
    """A miner's own steps on top of the agreed state. None for the agreed state itself."""

    @property
    def tag(self) -> str:
        return tag(self.head.run.id, self.head.round, steps_in(self.claim or ()))


@dataclass(eq=False, kw_only=True)
class Publisher:
    """Takes what a round wants published and returns at once. `push_forever` does the pushing.

    Without a `hub.repo` in the config, it does nothing.
    """

    run: Run
    hub: Hub
    config: HubConfig
    signer: Signer
    folder: Folder
    database: Database
    emit: Emit
    with_history: bool
    """Whether every decided round's files are pushed too, as a validator's are."""
    fetch_aggregate: Callable[[Record], Awaitable[None]]
    """Gets back an aggregate that the disk budget has forced out before it could be pushed."""

    def __post_init__(self) -> None:
        self._repo = self.config.repo or ""
        self._waiting: _Checkpoint | None = None
        self._wake, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._link_free = asyncio.Event()
        self._link_free.set()

    def publish_round(self, head: Head, state: State) -> None:
        """Queue a decided round, and its state too if the run spec wants a checkpoint of it."""
        if head.record and self._repo:
            if head.is_checkpoint:
                self.publish_checkpoint(head, state)
            self._nudge()

    def publish_checkpoint(self, head: Head, state: State, claim: Claim | None = None) -> None:
        """Queue a checkpoint, in place of any older one that could not be pushed yet."""
        if self._repo:
            self._waiting = _Checkpoint(head, state, claim)
            self._nudge()

    def _nudge(self) -> None:
        self._idle.clear()
        self._wake.set()

    @contextmanager
    def held(self) -> Iterator[None]:
        """While this is open, no upload begins. One that has begun goes on."""
        self._link_free.clear()
        try:
            yield
        finally:
            self._link_free.set()

    async def drained(self) -> None:
        """Returns when all that was queued is on the Hub."""
        await self._idle.wait()

    async def push_forever(self) -> None:
        while await self._wake.wait():
            await patiently(self.emit, "pushing to the Hub", self._push, SETBACKS, PAUSES)

    async def _push(self) -> None:
        """One commit: the next few records, and the checkpoint once its record is among them."""
        self._wake.clear()
        waiting = self._waiting
        records = await asyncio.to_thread(self._unpublished) if self.with_history else []
        if not (records or waiting):
            if not self._wake.is_set():  # More may have been queued while the database was read.
                self._idle.set()
            return
        self._wake.set()  # After this commit, look for more.
        more_follow = len(records) == ROUNDS_PER_COMMIT
        if waiting and more_follow and records[-1].body.round < waiting.head.round:
            waiting = None
        tags = await self.hub.tags(self._repo) if waiting else []
        due = waiting if waiting and waiting.tag not in tags else None
        if records or due:
            await self._fetch_dropped_aggregates(records)
            with self.folder.scratch() as scratch:
                holes = await asyncio.to_thread(self._write, scratch, records, due)
                message = f"Checkpoint {due.tag}" if due else f"Round {records[-1].body.round}"
                if records and not await asyncio.to_thread(self.database.number, PUBLISHED):
                    write_bytes(scratch / history.spec_path(self.run.id), self.run.raw)
                files = checkpoint.files_in(scratch)
                follows_another_run = tags and not history.checkpoints(self.run.id, tags)
                old = await leftovers(self.hub, self._repo, files) if follows_another_run else []
                await self._link_free.wait()
                name = due.tag if due else None
                await self.hub.push(self._repo, files, message, name, old, self.run.is_private)
            if holes:
                self.emit(Trouble("publishing history", _HOLE.format(", ".join(map(str, holes)))))
        if records:
            await asyncio.to_thread(self.database.set_number, PUBLISHED, records[-1].body.round)
        if waiting is self._waiting:
            self._waiting = None
        if due:
            self.emit(Published(self._repo, due.tag))
            if keep := self.config.keep_checkpoints:
                await self._forget_all_but(keep)

    def _unpublished(self) -> list[Signed[Record]]:
        return self.database.decided(self.database.number(PUBLISHED), ROUNDS_PER_COMMIT)

    async def _fetch_dropped_aggregates(self, records: list[Signed[Record]]) -> None:
        for record in records:
            if await asyncio.to_thread(self.database.lacking, record.body.aggregate):
                await self.hub.tags(self._repo)  # While the Hub is down, it would be dropped again.
                with suppress(Unavailable, Malformed):
                    await self.fetch_aggregate(record.body)

    def _write(
        self, scratch: Path, records: list[Signed[Record]], due: _Checkpoint | None
    ) -> list[int]:
        """Returns the rounds whose aggregate is not here to be written."""
        if due:
            checkpoint.write_checkpoint(
                scratch, self.folder.genesis, due.head, due.state, self.signer, due.claim
            )
        return [
            record.body.round
            for record in records
            if not write_round(
                scratch, self.run, self.database, record, self.config.publish_updates
            )
        ]

    async def _forget_all_but(self, keep: int) -> None:
        """Records and the starting checkpoint stay, and so do the aggregates unless told otherwise.

        Even then, those since the newest deleted checkpoint stay, for nodes that are catching up.
        """
        hub, run_id = self.hub, self.run.id
        found = [
            at for at in history.checkpoints(run_id, await hub.tags(self._repo)) if at != (0, 0)
        ]
        if old := found[:-keep]:
            held, last = await hub.files(self._repo), old[-1][0]
            updates = history.files_of_updates(run_id, held)
            files = [name for number in updates if number <= last for name in updates[number]]
            if not self.config.keep_aggregates:
                rounds = history.rounds_with(run_id, history.AGGREGATE, held)
                files += [history.path(run_id, n, history.AGGREGATE) for n in rounds if n <= last]
            await hub.forget(self._repo, [tag(run_id, *at) for at in old], files)
