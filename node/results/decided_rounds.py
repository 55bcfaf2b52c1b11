"""Any decided round of a run, from a node's folder and from what validators have published.

A state without a checkpoint is made by replaying aggregates from the nearest one before it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from node.exchange.state import State
from node.exchange.vectors import DEFAULT_ALLOCATOR
from node.following.loss_curve import LossCurve
from node.protocol.errors import ConfigError, Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.run import Run
from node.publishing import archive
from node.results import replay
from node.results.finding_runs import agreed_checkpoints
from node.results.node_folder import NodeFolder
from node.results.published import Published, require_parent
from node.store import history


@dataclass(frozen=True)
class DecidedRounds:
    """At least one of `node` and `published` is given. The node's own copy is tried first."""

    run: Run
    node: NodeFolder | None
    published: Published | None
    scratch: Path

    async def newest(self) -> Head:
        own = self.node.head() if self.node else Head(self.run)
        return await self._head(max([own.round, *self._published_rounds()]))

    async def after(self, number: int) -> Head:
        """The run as this round left it. A void round leaves it as it was."""
        if number > (newest := await self.newest()).round:
            raise ConfigError(
                f"round {number} is not decided: the last round is {newest.shown_round}"
            )
        for later in range(number, newest.round + 1):
            if head := await self._held(later):
                return head if later == number else await self._last_before(head, number)
        raise self._lacks(number)

    async def _last_before(self, head: Head, number: int) -> Head:
        assert head.record
        if head.record.body.parent_round >= number:
            raise self._lacks(number)
        return await self._parent(head)

    async def best(self) -> Head:
        """The round with the lowest held-out loss on the run's newest data. It may be round 0."""
        curve = LossCurve(Head(self.run))
        async for head in self._since(Head(self.run), (await self.newest()).round):
            curve.add(head)
        return await self._head(curve.best.round)

    async def require_leads_to(self, earlier: Head, later: Head) -> None:
        last = earlier
        async for head in self._since(earlier, later.round):
            last = head
        if last.digest != later.digest:
            raise Malformed(f"the records since round {earlier.round} are not the decided ones")

    async def genesis(self) -> Path:
        """A folder with the run's starting checkpoint."""
        if self.node:
            return self.node.folder.genesis
        if not (folder := self.scratch / "genesis").exists():
            assert self.published
            repo = self.run.spec.genesis.repo
            await archive.download_genesis(self.published.hub, repo, self.run.id, folder)
        return folder

    async def state(self, wanted: Head, say: Callable[[str], None]) -> State:
        """Every step is checked against its record, so the result is that round's, bit for bit."""
        if self.node and self.node.head().state == wanted.state:
            with suppress(Unavailable):  # A node that has lost its state may lack the aggregates.
                if (state := self.node.last_state()[1]).digest == wanted.state:
                    return state
        parent, state = await self._start_for(wanted)
        if parent.round < wanted.round and self.published:
            say(f"Replaying the aggregates of rounds {parent.round + 1} to {wanted.shown_round}")
        async for head in self._since(parent, wanted.round):
            assert head.record
            parent, state = head, await self._apply(parent, state, head.record.body)
        return state

    async def _start_for(self, wanted: Head) -> tuple[Head, State]:
        if published := self.published:
            held = await agreed_checkpoints(published.hub, published.repos, self.run)
            if number := max((each for each in held if each <= wanted.round), default=0):
                head, folder = await self._head(number), self.scratch / "start"
                return head, await archive.download_state(
                    published.hub, held[number], head, folder, DEFAULT_ALLOCATOR
                )
        genesis = await self.genesis()
        _, state = await asyncio.to_thread(archive.read_genesis, genesis, self.run.id)
        return Head(self.run), state

    async def _apply(self, parent: Head, state: State, record: Record) -> State:
        if self.node:
            with self.node.database() as database, suppress(Unavailable):
                return replay.apply(parent, state, record, database.piece)
        if not self.published:
            raise Unavailable(f"the node no longer holds the aggregate of round {record.round}")
        return await replay.apply_published(self.published, parent, state, record)

    async def _since(self, parent: Head, last: int) -> AsyncIterator[Head]:
        """The unbroken line of records after `parent`, up to round `last`."""
        for number in range(parent.round + 1, last + 1):
            if (head := await self._held(number)) and head.record:
                if head.record.body.parent_round > parent.round:
                    raise self._lacks(head.record.body.parent_round)
                require_parent(head.record.body, parent.pointer)
                yield (parent := head)

    async def _parent(self, head: Head) -> Head:
        assert head.record
        parent = await self._head(head.record.body.parent_round)
        require_parent(head.record.body, parent.pointer)
        return parent

    async def _head(self, number: int) -> Head:
        if not (head := await self._held(number)):
            raise self._lacks(number)
        return head

    async def _held(self, number: int) -> Head | None:
        if not number:
            return Head(self.run)
        if self.node:
            with self.node.database() as database:
                for record in database.decided(number - 1, 1):
                    if record.body.round == number:
                        return Head(self.run, record)
        if self.published and self.published.has(number, history.RECORD):
            return Head(self.run, await self.published.record(number))
        return None

    def _published_rounds(self) -> list[int]:
        return self.published.rounds() if self.published else []

    def _lacks(self, number: int) -> Unavailable:
        return Unavailable(
            f"the record of round {number} is not here: name the --repo of a validator that has "
            "published the whole run"
        )
