"""How a node that has opted in moves from its run to the successor that the owner has named."""

import asyncio
from dataclasses import dataclass

from node.chain.connection import Connection
from node.chain.keys import verify
from node.chain.registration import newest_subnet
from node.chain.subtensor import SubtensorChain
from node.config.schema import NodeConfig
from node.failures.reporting import tolerating
from node.observe.events import Emit, Lingering, Moved
from node.ports import Hub
from node.protocol.errors import Malformed
from node.protocol.run import Run
from node.protocol.tally import active, vote_of
from node.protocol.wire import digest_of
from node.publishing import notices
from node.store import checkpoint, moves
from node.store.files import write_bytes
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
        pause = PAUSES[0]
        while not (move := await self._look()):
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
                deserted = not any(map(vote_of, active(self.run, subnet, now.number)))
                if deserted and (move := await self._look()):
                    there = await newest_subnet(SubtensorChain(connection, netuid, move.id))
                    if any(neuron.permit and vote_of(neuron) for neuron in there.neurons):
                        return move
                await connection.reached(now.tally)
                continue
            await asyncio.sleep(PAUSES[1])

    async def _look(self) -> Move | None:
        with tolerating(self.emit, _TASK), self.folder.scratch() as scratch:
            if named := await notices.posted_successor(self.hub, self.run, verify, scratch):
                visited = {self.run.id, *(m.left for m in moves.read_moves(self.folder.path))}
                if named.id in visited:
                    raise Malformed(f"the successor, {named.id[:12]}, is a run that came before")
                return Move(left=self.run.id, repo=named.repo, id=named.id)
        return None


def commit_to(move: Move, config: NodeConfig, emit: Emit) -> NodeConfig:
    """Note the move, after which the node starts in the new run even if it crashes."""
    made = (*moves.read_moves(config.folder), move)
    write_bytes(config.folder / moves.NAME, moves.encoded(made))
    emit(Moved(move.id, move.repo))
    run = config.run.model_copy(update={"repo": move.repo, "id": move.id})
    return config.model_copy(update={"run": run})


def put_away_earlier_run(folder: Folder, run_id: str) -> None:
    """Move the files of a run that the node has left into a subfolder. Nothing is deleted."""
    left = {move.left for move in moves.read_moves(folder.path)} - {run_id}
    held = folder.genesis / checkpoint.RUN
    if held.exists() and (earlier := digest_of(held.read_bytes())) in left:
        (shelf := folder.earlier_runs / earlier[:12]).mkdir(parents=True, exist_ok=True)
        files = (*folder.path.glob(f"{folder.database.stem}.*"), *folder.path.glob("*.safetensors"))
        for file in (*files, folder.genesis):  # The last one marks the work as done.
            file.replace(shelf / file.name)
