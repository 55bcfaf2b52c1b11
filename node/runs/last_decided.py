"""Finds where a run stopped: its last decided record, that record's state, and its ledger.

The chain's votes say which record that is. The node's own folder gives as much as it holds, and the
Hub the rest, so a node that stopped before the others loses the run no round.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from node.exchange.state import State
from node.exchange.vectors import DEFAULT_ALLOCATOR
from node.following.decisions import newest_decision
from node.ports import Chain
from node.protocol.commitment import Pointer
from node.protocol.errors import Unavailable
from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.wire import Signed
from node.publishing import archive
from node.results import replay
from node.results.ledger import Ledger
from node.results.node_folder import NodeFolder
from node.results.published import Published, read_record
from node.runs.opened_run import OpenedRun
from node.store import history


@dataclass(frozen=True)
class LastDecided:
    head: Head
    state: State
    ledger: Ledger
    genesis: Path
    """A folder with the run's starting checkpoint."""


async def last_decided(opened: OpenedRun, chain: Chain) -> LastDecided:
    config, run = opened.config, opened.run
    published = await opened.published(chain)
    if node := NodeFolder.find(config.folder, run.id):
        genesis = node.folder.genesis
    else:
        await archive.download_genesis(
            opened.hub, config.run.repo, run.id, genesis := opened.description
        )
    head, state = await asyncio.to_thread(_known_state, node, run, genesis)

    last = await _last_pointer(chain, published, head)
    repo, restart = await _newest_checkpoint(published, last.round)
    ledger = Ledger(run)
    async for record in _records(node, published, last):
        ledger.add(record)
        if record.body.round > head.round and record.body.round >= restart:
            if record.body.round == restart:
                folder = opened.scratch / "checkpoint"
                state = await archive.download_state(
                    opened.hub, repo, ledger.head, folder, DEFAULT_ALLOCATOR
                )
            else:
                state = await _apply(node, published, head, state, record.body)
            head = ledger.head
    if not last == head.pointer == ledger.head.pointer:
        raise Unavailable(
            f"round {last.round} was decided last, but its record is neither in this node's folder "
            "nor published: use the config of a validator that voted in that round"
        )
    return LastDecided(head, state, ledger, genesis)


def _known_state(node: NodeFolder | None, run: Run, genesis: Path) -> tuple[Head, State]:
    """A node that has lost its state may no longer hold the aggregates that led to it."""
    if node:
        with suppress(Unavailable):
            return node.last_state()
    return Head(run), archive.read_genesis(genesis, run.id)[1]


async def _last_pointer(chain: Chain, published: Published, known: Head) -> Pointer:
    """The newest published record tells of amendments that may have moved the later tallies."""
    newest = max(published.rounds(), default=0)
    run = Head(known.run, await published.record(newest)).run if newest > known.round else known.run
    now = run.round_at(await chain.head(fresh=True)).number
    decision = await newest_decision(chain, run, now - 1, known.round)
    if not decision.certain and newest > known.round:
        raise Unavailable(
            f"round {newest} is published, but the chain no longer shows its votes, and this node "
            f"stopped after round {known.round}: use the config of a validator that went on"
        )
    return max(known.pointer, decision.record or known.pointer)


async def _newest_checkpoint(published: Published, last_round: int) -> tuple[str, int]:
    """The repo and the round of the agreed state that leaves the fewest rounds to replay."""
    found = [("", 0)]
    for repo in published.repos:
        tags = history.checkpoints(published.run.id, await published.hub.tags(repo))
        found += [(repo, number) for number, step in tags if not step and number <= last_round]
    return max(found, key=lambda place: place[1])


async def _records(
    node: NodeFolder | None, published: Published, last: Pointer
) -> AsyncIterator[Signed[Record]]:
    """Oldest first. A validator that stopped before the tally holds what it voted for."""
    for number in range(1, last.round + 1):
        held = None
        if node:
            with node.database() as database:
                held = next(
                    (r for r in database.decided(number - 1, 1) if r.body.round == number), None
                )
                if (
                    not held
                    and number == last.round
                    and (raw := database.raw_document(last.digest))
                ):
                    held = read_record(raw, node.run, number)
        if held or published.has(number, history.RECORD):
            yield held or await published.record(number)


async def _apply(
    node: NodeFolder | None, published: Published, parent: Head, state: State, record: Record
) -> State:
    if node:
        with node.database() as database, suppress(Unavailable):
            return replay.apply(parent, state, record, database.piece)
    return await replay.apply_published(published, parent, state, record)
