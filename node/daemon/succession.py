"""How a node moves to another run: a successor, if it has opted in, or its own run's migration."""

import asyncio
from dataclasses import dataclass

from node.chain.connection import Connection
from node.chain.keys import verify
from node.chain.registration import newest_subnet
from node.chain.subtensor import SubtensorChain
from node.config.schema import NodeConfig
from node.failures.reporting import tolerating, trouble_of
from node.observe.events import Emit, Lingering, Moved
from node.ports import Hub
from node.protocol.errors import Malformed
from node.protocol.run import Run, must_migrate
from node.protocol.tally import active, vote_of
from node.publishing import notices
from node.store import moves
from node.store.folder import Folder
from node.store.moves import Move

PAUSES = 1.0, 60.0
"""The first and the longest number of seconds between two looks at the owner's repo."""
_TASK = "looking for the run's successor"


@dataclass(frozen=True)
class Succession:
    """Looks out for the successor of one run."""

    run: Run
    hub: Hub
    folder: Folder
    emit: Emit

    async def named(self) -> Move:
        """For a node whose run has ended: waits until the owner names the next."""
        self.emit(Lingering())
        return await self._await_notice(notices.SUCCESSOR)

    async def migrated(self) -> Move:
        """For a run of an earlier protocol: waits until its owner has migrated it."""
        if not (move := await self._look(notices.MIGRATION)):
            self.emit(trouble_of("joining the run", must_migrate(self.run)))
        return move or await self._await_notice(notices.MIGRATION)

    async def _await_notice(self, name: str) -> Move:
        pause = PAUSES[0]
        while not (move := await self._look(name)):
            await asyncio.sleep(pause)
            pause = min(1.1 * pause, PAUSES[1])
        return move

    async def overtaken(self, connection: Connection) -> Move:
        """Returns if the validators have left this run, and vote in its successor.

        A node that was down at the run's end finds nobody left who could tell it of that end.
        """
        netuid = self.run.spec.netuid
        while True:
            with tolerating(self.emit, _TASK):
                subnet = await newest_subnet(SubtensorChain(connection, netuid, self.run.id))
                now = self.run.round_at(subnet.block)
                lately = now.number - self.run.spec_in(now.number).validators.active_rounds
                votes = map(vote_of, active(self.run, subnet, now.number))
                deserted = not any(vote and vote.round >= lately for vote in votes)
                if deserted and (move := await self._look(notices.SUCCESSOR)):
                    there = await newest_subnet(SubtensorChain(connection, netuid, move.id))
                    if any(neuron.permit and vote_of(neuron) for neuron in there.neurons):
                        return move
                await connection.reached(now.tally)
                continue
            await asyncio.sleep(PAUSES[1])

    async def _look(self, name: str) -> Move | None:
        with tolerating(self.emit, _TASK), self.folder.scratch() as scratch:
            if named := await notices.posted_successor(self.hub, self.run, verify, scratch, name):
                visited = {self.run.id, *(m.left for m in moves.read_moves(self.folder.path))}
                if named.id in visited:
                    raise Malformed(f"the successor, {named.id[:12]}, is a run that came before")
                return Move(left=self.run.id, repo=named.repo, id=named.id)
        return None


def commit_to(move: Move, config: NodeConfig, emit: Emit) -> NodeConfig:
    """Note the move, after which the node starts in the new run even if it crashes."""
    moves.add_move(config.folder, move)
    emit(Moved(move.id, move.repo))
    run = config.run.model_copy(update={"repo": move.repo, "id": move.id})
    return config.model_copy(update={"run": run})
