"""Pushes to the Hub beside the main loop, so that the Hub can never hold up a round."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from node.observe.events import Published
from node.protocol.messages import Claim, Manifest, steps_in
from node.protocol.record import Head, Record
from node.protocol.run import tag
from node.protocol.wire import Signed
from node.reduce.state import State
from node.roles.context import Node
from node.store import checkpoint, history
from node.store.files import write_blobs, write_bytes

PUBLISHED = "published"
"""In the database: the newest round whose record is on the Hub."""
ROUNDS_PER_COMMIT = 16
MAX_PAUSE = 120.0


@dataclass(frozen=True)
class _Checkpoint:
    head: Head
    state: State
    claim: Claim | None


class Publisher:
    def __init__(self, node: Node, with_history: bool) -> None:
        self._node, self._with_history = node, with_history
        self._repo = node.config.hub.repo or ""
        self._checkpoint: _Checkpoint | None = None
        self._wake, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()

    def offer(self, head: Head, state: State, claim: Claim | None = None) -> None:
        """Queue a checkpoint, in place of any older one that could not be pushed yet."""
        if self._repo:
            self._checkpoint = _Checkpoint(head, state, claim)
            self._nudge()

    def decided(self, head: Head, state: State) -> None:
        if head.record and self._repo:
            if self._node.spec.is_checkpoint(head.round):
                self.offer(head, state)
            self._nudge()

    def _nudge(self) -> None:
        self._idle.clear()
        self._wake.set()

    async def drained(self) -> None:
        await self._idle.wait()

    async def run(self) -> None:
        pause = 1.0
        while await self._wake.wait():
            with self._node.tolerating("pushing to the Hub"):
                while await self._push():
                    pause = 1.0
                self._wake.clear()
                self._idle.set()
                continue
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE)

    async def _push(self) -> bool:
        """One commit: the next few records, and a checkpoint once its record is among them."""
        node, waiting = self._node, self._checkpoint
        after = node.database.number(PUBLISHED)
        records = node.database.decided(after, ROUNDS_PER_COMMIT) if self._with_history else []
        if not (records or waiting):
            return False
        if (
            waiting
            and len(records) == ROUNDS_PER_COMMIT
            and records[-1].body.round < waiting.head.round
        ):
            waiting = None
        name = (
            tag(node.run.id, waiting.head.round, steps_in(waiting.claim or ())) if waiting else None
        )
        due = waiting if name and name not in await node.hub.tags(self._repo) else None
        if records or due:
            with node.folder.scratch() as folder:
                await asyncio.to_thread(self._write, folder, records, due)
                message = f"Checkpoint {name}" if due else f"Round {records[-1].body.round}"
                await node.hub.push(
                    self._repo, checkpoint.files_in(folder), message, name if due else None
                )
        if records:
            node.database.set_number(PUBLISHED, records[-1].body.round)
        if waiting is self._checkpoint:
            self._checkpoint = None
        if due and name:
            node.emit(Published(self._repo, name))
            if keep := node.config.hub.keep_checkpoints:
                await self._forget(keep)
        return True

    def _write(self, folder: Path, records: list[Signed[Record]], due: _Checkpoint | None) -> None:
        node = self._node
        if due:
            checkpoint.write_checkpoint(
                folder, node.folder.genesis, due.head, due.state, node.signer, due.claim
            )
        for record in records:
            body, place = record.body, partial(history.path, node.run.id, record.body.round)
            write_bytes(folder / place(history.RECORD), record.raw)
            self._bundle(folder / place(history.AGGREGATE), body.aggregate, {})
            if node.config.hub.publish_updates:
                names = [e.finding.manifest or "" for e in body.entries if e.finding.examined]
                found = list(filter(None, (node.database.document(Manifest, n) for n in names)))
                pieces = [name for m in found for name in node.exchange.needed(m.body.pieces)]
                if len(found) == len(names):
                    manifests = {manifest.digest: manifest.raw for manifest in found}
                    self._bundle(folder / place(history.UPDATES), pieces, manifests)

    def _bundle(self, path: Path, pieces: Sequence[str], documents: dict[str, bytes]) -> None:
        """Not written unless all pieces are held, as for a round that this node jumped over."""
        database = self._node.database
        sizes = {n: size for n in pieces if (size := database.piece_size(n)) is not None}
        if sizes.keys() == set(pieces) and (sizes or documents):
            sizes |= {name: len(raw) for name, raw in documents.items()}
            write_blobs(path, sizes, lambda name: documents.get(name) or database.piece(name))

    async def _forget(self, keep: int) -> None:
        """Records, aggregates and the starting checkpoint stay, so the run can be replayed."""
        hub, run_id = self._node.hub, self._node.run.id
        found = [
            at for at in history.checkpoints(run_id, await hub.tags(self._repo)) if at != (0, 0)
        ]
        if old := found[:-keep]:
            rounds = history.rounds_with(run_id, history.UPDATES, await hub.files(self._repo))
            files = [history.path(run_id, r, history.UPDATES) for r in rounds if r <= old[-1][0]]
            await hub.forget(self._repo, [tag(run_id, *at) for at in old], files)
