"""What an owner does to rewind a run: it makes an earlier round's state, and publishes that."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from node.ports import Hub
from node.protocol.errors import ConfigError
from node.protocol.head import Head
from node.protocol.run import Run, tag
from node.protocol.wire import Signer
from node.results.decided_rounds import DecidedRounds
from node.store import checkpoint


@dataclass(frozen=True)
class Earlier:
    """The round that a run is to go back to."""

    rounds: DecidedRounds
    head: Head

    @classmethod
    async def find(cls, rounds: DecidedRounds, newest: Head, number: int | None) -> "Earlier":
        """Without a number, it is the best round.

        Any validator can publish a record, so only one that leads to `newest` is believed.
        """
        head = await (rounds.best() if number is None else rounds.after(number))
        if head.round > newest.round or head.state == newest.state:
            raise ConfigError(f"round {head.round} has the newest model: there is nothing to undo")
        await rounds.require_leads_to(head, newest)
        return cls(rounds, head)

    async def publish(self, hub: Hub, run: Run, owner: Signer, say: Callable[[str], None]) -> None:
        """Put the checkpoint into the run's repo, where nodes and audits will look for it.

        `run` comes with its amendments, which tell whether that repo may be public.
        """
        repo, name = run.spec.genesis.repo, tag(run.id, self.head.round)
        if name in await hub.tags(repo):
            return
        state, genesis = await self.rounds.state(self.head, say), await self.rounds.genesis()
        folder = self.rounds.scratch / "rewind"
        await asyncio.to_thread(
            checkpoint.write_checkpoint, folder, genesis, self.head, state, owner, None
        )
        say(f"Pushing {name} to {repo}")
        files = checkpoint.files_in(folder)
        await hub.push(repo, files, f"Checkpoint {name}", name, (), run.is_private)
