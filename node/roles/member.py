"""A node's life in a run: its parts put together, and the loop over rounds."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from node.data.corpus import Corpus
from node.observe.events import Phase, Synced
from node.proof.examiner import Examiner
from node.protocol.calls import Method
from node.protocol.commitment import Commitment
from node.protocol.schedule import Round
from node.reduce.exchange import Encoder
from node.reduce.state import State
from node.roles.allreduce import AllReduce
from node.roles.announcer import Announcer
from node.roles.context import Node
from node.roles.contributor import Contributor
from node.roles.follower import Follower
from node.roles.miner import Miner
from node.roles.peers import Peers
from node.roles.publisher import PUBLISHED, Publisher
from node.roles.service import Service
from node.roles.tasks import beside, together
from node.roles.validator import Validator
from node.roles.weights import WeightSetter
from node.roles.worker import Learner, Worker

MAX_PAUSE = 30.0


@dataclass(frozen=True)
class Conduct:
    """The parts that an adversary replaces."""

    worker: type[Worker] = Worker
    contributor: type[Contributor] = Contributor
    allreduce: Callable[[Node, Peers], AllReduce] = AllReduce


@dataclass(frozen=True)
class Equipment:
    """A node with a learner trains, and one with an examiner validates."""

    genesis: State
    corpus: Corpus | None = None
    learner: Learner | None = None
    examiner: Examiner | None = None
    encoder: Encoder | None = None


class Member:
    def __init__(self, node: Node, equipment: Equipment, conduct: Conduct) -> None:
        self._node, self._validates = node, equipment.examiner is not None
        self.peers = peers = Peers(node)
        allreduce = conduct.allreduce(node, peers)
        self.follower = follower = Follower(
            node, peers, equipment.genesis, None if self._validates else allreduce
        )
        self.service = Service(node, peers, lambda: follower.state)
        self._announcer = announcer = Announcer(node)
        self._publisher = publisher = Publisher(node, with_history=self._validates)
        self.contributor = None
        if equipment.learner and equipment.corpus:
            worker = conduct.worker(
                node.signer, equipment.learner, equipment.corpus, follower.head, follower.state
            )
            worker.encoder = equipment.encoder
            own = None if self._validates else publisher  # A validator's repo holds agreed states.
            self.contributor = conduct.contributor(node, peers, follower, announcer, worker, own)
        self._role: Miner | Validator
        self._weights = None
        if equipment.examiner:
            self._role = Validator(
                node, peers, follower, announcer, equipment.examiner, self.contributor
            )
            self.service.handlers |= self._role.inbox.handlers
            self._weights = WeightSetter(node, follower)
            follower.listeners.append(publisher.decided)
            publisher.decided(follower.head, follower.state)
        else:
            self._role = Miner(node, peers, follower, allreduce, self.contributor)
            self.service.handlers[Method.REDUCED] = allreduce.serve

    async def run(self, identity: Commitment) -> None:
        """Returns when the run's last round is decided and published."""
        self._announcer.identity = identity
        try:
            await beside(self._publisher.run(), self._live())
        finally:
            if self.contributor:
                await self.contributor.close()

    async def _live(self) -> None:
        node = self._node
        await together(self._follow(), *([self._weights.run()] if self._weights else []))
        await self._publisher.drained()
        # Peers may still be fetching the last aggregate.
        with node.tolerating("waiting for peers to finish"):
            after = node.spec.schedule.round(self.follower.head.round + 1)
            await node.chain.wait((after.opens + after.commit) // 2)

    async def _follow(self) -> None:
        pause = 0.0
        while True:
            await asyncio.sleep(pause)
            pause = min(MAX_PAUSE, max(2 * pause, self._node.config.chain.timeout / 100))
            with self._node.tolerating("following the run"):
                if self.follower.head.final:
                    return await self.follower.save()
                await self._round()
                pause = 0.0
            if pause:
                self._node.emit(Synced(False))
                await self._keep_house()  # The disk may be full.

    async def _round(self) -> None:
        """Safe to enter at any block, and again after any failure."""
        node, follower = self._node, self.follower
        block = await node.chain.head(fresh=True)
        now = node.spec.schedule.round_at(block)
        with node.phase(now.number, Phase.SYNCING):
            await follower.read_tallies(block)
            node.database.drop_void(follower.decided.round, now.number - 1)
            await self._announcer.announce(follower.decided)
            await self._sync(now)
        node.emit(Synced(follower.in_sync))
        if follower.head.final:
            return
        playing = await node.chain.head() < now.tally and follower.decided.round < node.spec.rounds
        await together(self._keep_house(), *([self._role.play(now)] if playing else []))
        await node.chain.wait(now.tally)

    async def _sync(self, now: Round) -> None:
        """Catching up is never cut short, since it may take longer than a round."""
        node = self._node
        await self.peers.refresh()
        for pause in (0, 1, 2, 4, 8, 16):
            head = await node.chain.head()
            if pause and head + pause >= now.commit:
                return
            await node.chain.wait(head + pause)
            with node.tolerating("catching up"):
                return await self.follower.catch_up()

    async def _keep_house(self) -> None:
        node, head, storage = self._node, self.follower.head, self._node.config.storage
        with node.tolerating("saving the state"):
            await self.follower.save()
        with node.tolerating("pruning"):
            publishes = self._validates and node.config.hub.repo
            published = node.database.number(PUBLISHED) if publishes else head.round
            # Files are replaced by writing a second copy, which needs room too.
            room = int(storage.max_gb * 1e9) - 2 * node.folder.size_without_database()
            await asyncio.to_thread(
                node.database.prune, head.round, storage.keep_rounds, published, room
            )
