"""Puts a miner or a validator together. Only this file knows all the parts.

Each part is given what it uses, and nothing more. The daemon brings real adapters, and the
simulator its own.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from node.concurrency import race, run_all
from node.config.schema import NodeConfig
from node.daemon.data_changes import DataChanges, OpenData
from node.daemon.housekeeping import Housekeeping
from node.daemon.round_loop import RoundLoop
from node.data.corpus import Corpus
from node.exchange.exchange import Encoder
from node.exchange.state import State
from node.failures.reporting import tolerating
from node.failures.retries import Attempt
from node.following.amending import Amending
from node.following.follower import Follower
from node.following.sources import Sources
from node.miner.all_reduce.all_reduce import AllReduce
from node.miner.delivery import Delivery
from node.miner.local_model import LocalModel, Trainer
from node.miner.round import Miner
from node.miner.submitting import Submitter
from node.miner.training import Training
from node.miner.training_loop import TrainingLoop
from node.observe.events import Emit, Equipped
from node.peers.announcer import Announcer
from node.peers.calls import Peers
from node.peers.fetcher import Fetcher
from node.peers.heartbeat import Heartbeats
from node.peers.service import Service
from node.ports import Chain, Hub, Transport
from node.proof.judge import Judge
from node.protocol.calls import Method
from node.protocol.commitment import Commitment
from node.protocol.reports import Report, TrialReport
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.protocol.wire import Signer, Verify
from node.publishing.publisher import Publisher
from node.store.database import Database
from node.store.deny import DenyList
from node.store.folder import Folder
from node.validator.amendments import PostedAmendments
from node.validator.deciding import Deciding
from node.validator.inbox import Inbox
from node.validator.probing import Probing
from node.validator.relay import Relay
from node.validator.round import Validator
from node.validator.sharing import UpdateSharing
from node.validator.weights import WeightSetter


@dataclass(frozen=True, kw_only=True)
class Adapters:
    """A node's ways to the outside."""

    chain: Chain
    background_chain: Chain
    """The same chain, for the parts that run beside the round and do not set its pace."""
    transport: Transport
    hub: Hub
    folder: Folder
    database: Database
    signer: Signer
    verify: Verify
    emit: Emit


@dataclass(frozen=True)
class Equipment:
    """The data and models that are loaded at the start. With a judge, a node is a validator."""

    genesis: State
    corpus: Corpus | None = None
    trainer: Trainer | None = None
    judge: Judge | None = None
    encoder: Encoder | None = None
    open_data: OpenData | None = None
    """For data that an amendment brings."""
    opened: RunSpec | None = None
    """The amended spec whose data `corpus` is, if that is not the run's first."""
    report: Equipped | None = None
    """What the models run on, for the log."""


@dataclass(frozen=True)
class Conduct:
    """The classes that a node is built from. An adversary replaces some of them."""

    model: type[LocalModel] = LocalModel
    training: type[Training] = Training
    submitter: type[Submitter] = Submitter
    delivery: type[Delivery] = Delivery
    all_reduce: type[AllReduce] = AllReduce
    miner: type[Miner] = Miner
    service: type[Service] = Service
    sharing: type[UpdateSharing] = UpdateSharing
    relay: type[Relay[Any]] = Relay


class Participant:
    """A whole node. The transport hands calls to `service`, and `take_part` runs the rest."""

    def __init__(
        self, run: Run, config: NodeConfig, io: Adapters, equipment: Equipment, conduct: Conduct
    ) -> None:
        self._run, self._config, self._io = run, config, io
        hotkey, validates = io.signer.hotkey, equipment.judge is not None
        deny = DenyList(io.folder.deny)
        self.peers: Peers = Peers(
            run, hotkey, io.chain, io.transport, config.p2p, deny, lambda: self.follower.head
        )
        self.follower = Follower(
            run=run,
            hotkey=hotkey,
            chain=io.chain,
            amending=Amending(
                run=run,
                chain=io.chain,
                new_sources=self._new_sources,
                verify=io.verify,
                emit=io.emit,
            ),
            folder=io.folder,
            database=io.database,
            transport=io.transport,
            emit=io.emit,
            genesis=equipment.genesis,
            verify=io.verify,
        )
        self.service = conduct.service(
            self.peers, io.database, lambda: self.follower.state, config.secrets
        )
        self.announcer = Announcer(run, io.chain, hotkey)
        self._heartbeats = Heartbeats(run.id, io.signer, self.peers)
        self._publisher = Publisher(
            run=run,
            hub=io.hub,
            config=config.hub,
            signer=io.signer,
            folder=io.folder,
            database=io.database,
            emit=io.emit,
            with_history=validates,
            fetch_aggregate=lambda record: self._new_sources().complete_aggregate(record),
        )
        self._submitter = conduct.submitter(
            run=run,
            chain=io.chain,
            announcer=self.announcer,
            follower=self.follower,
            folder=io.folder,
            database=io.database,
            publisher=None if validates else self._publisher,
            emit=io.emit,
        )
        self.training = self._training(equipment, conduct)
        judge = equipment.judge
        self.role = self._validator(judge, conduct) if judge else self._miner(conduct)
        self._data = self._data_changes(equipment)

    async def take_part(
        self, identity: Commitment, while_playing: AbstractContextManager[None] | None = None
    ) -> None:
        """Returns when the run's last round is decided and published.

        `while_playing` is entered for as long as rounds are played.
        """

        async def play() -> None:
            with while_playing or nullcontext():
                await self._loop().play_to_the_end(identity)

        try:
            await race(self._publisher.push_forever(), self._live(play))
        finally:
            if self.training:
                await self.training.close()
                await self._submitter.saved()
            if self._data:
                await self._data.close()

    async def put_steps_aside(self) -> None:
        """For a node that is told to stop, once `take_part` has been cancelled."""
        if self.training:
            await self._submitter.put_aside(self.training.model)

    async def _live(self, play: Attempt) -> None:
        chain, emit, role = self._io.chain, self._io.emit, self.role
        await run_all(
            play(), *([role.weights.keep_setting()] if isinstance(role, Validator) else [])
        )
        await self._publisher.drained()
        # Peers may still be fetching the last aggregate.
        with tolerating(emit, "waiting for peers to finish"):
            await chain.wait(self._run.round(self.follower.head.round + 1).mid_training)

    def _loop(self) -> RoundLoop:
        run, config, io = self._run, self._config, self._io
        housekeeping = Housekeeping(
            follower=self.follower,
            folder=io.folder,
            database=io.database,
            config=config.storage,
            publishes_history=self._publisher.with_history and bool(config.hub.repo),
            validates=isinstance(self.role, Validator),
            publishes_updates=config.hub.publish_updates,
            emit=io.emit,
        )
        return RoundLoop(
            run=run,
            chain=io.chain,
            role=self.role,
            follower=self.follower,
            peers=self.peers,
            announcer=self.announcer,
            housekeeping=housekeeping,
            data=self._data,
            new_sources=self._new_sources,
            first_pause=config.chain.timeout / 100,
            emit=io.emit,
        )

    def _new_sources(self) -> Sources:
        return Sources(
            run=self._run,
            peers=self.peers,
            hub=self._io.hub,
            run_repo=self._config.run.repo,
            folder=self._io.folder,
            database=self._io.database,
            verify=self._io.verify,
        )

    def _data_changes(self, equipment: Equipment) -> DataChanges | None:
        if not (self._run.spec.owner and equipment.corpus and equipment.open_data):
            return None
        parts = equipment.judge, self.training.model if self.training else None
        return DataChanges(
            run=self._run,
            spec=equipment.opened or self._run.spec,
            open_data=equipment.open_data,
            users=[part.use for part in parts if part],
            emit=self._io.emit,
        )

    def _training(self, equipment: Equipment, conduct: Conduct) -> Training | None:
        if not (equipment.trainer and equipment.corpus):
            return None
        run, io, head, state = self._run, self._io, self.follower.head, self.follower.state
        model = conduct.model(
            io.signer, equipment.trainer, equipment.corpus, head, state, equipment.encoder
        )
        self._submitter.restore(model, io.verify)
        loop = TrainingLoop(
            run=run,
            chain=io.background_chain,
            model=model,
            paused=io.folder.paused.exists,
            emit=io.emit,
        )
        return conduct.training(run=run, chain=io.chain, model=model, loop=loop, emit=io.emit)

    def _miner(self, conduct: Conduct) -> Miner:
        run, io, peers = self._run, self._io, self.peers
        all_reduce = conduct.all_reduce(
            run=run,
            chain=io.chain,
            peers=peers,
            follower=self.follower,
            database=io.database,
            signer=io.signer,
            verify=io.verify,
            emit=io.emit,
        )
        self.service.handlers[Method.REDUCED] = all_reduce.serve
        delivery = conduct.delivery(
            run=run,
            chain=io.chain,
            peers=peers,
            database=io.database,
            verify=io.verify,
            emit=io.emit,
        )
        return conduct.miner(
            run=run,
            chain=io.chain,
            peers=peers,
            follower=self.follower,
            training=self.training,
            submitter=self._submitter,
            delivery=delivery,
            heartbeats=self._heartbeats,
            all_reduce=all_reduce,
            emit=io.emit,
        )

    def _validator(self, judge: Judge, conduct: Conduct) -> Validator:
        run, io, follower = self._run, self._io, self.follower
        new_fetcher = partial(Fetcher, run, self.peers, io.database, io.verify)
        inbox = Inbox(
            run=run,
            chain=io.chain,
            follower=follower,
            database=io.database,
            signer=io.signer,
            verify=io.verify,
        )
        new_relay = partial(
            conduct.relay,
            chain=io.chain,
            background_chain=io.background_chain,
            peers=self.peers,
            signer=io.signer,
            verify=io.verify,
        )
        reports = new_relay(kind=Report, method=Method.REPORTS)
        trials = new_relay(kind=TrialReport, method=Method.TRIALS)
        sharing = conduct.sharing(
            chain=io.chain,
            background_chain=io.background_chain,
            peers=self.peers,
            inbox=inbox,
            new_fetcher=new_fetcher,
        )
        self.service.handlers |= inbox.handlers
        self.service.handlers |= {
            Method.HOLDINGS: sharing.serve,
            Method.REPORTS: reports.serve,
            Method.TRIALS: trials.serve,
        }
        weights = WeightSetter(
            run=run,
            chain=io.background_chain,
            hotkey=io.signer.hotkey,
            follower=follower,
            outage_pause=self._config.chain.timeout / 10,
            emit=io.emit,
        )
        probing = Probing(
            follower=follower,
            judge=judge,
            peers=self.peers,
            database=io.database,
            new_fetcher=new_fetcher,
            new_sources=self._new_sources,
            emit=io.emit,
        )
        deciding = Deciding(
            chain=io.chain,
            follower=follower,
            judge=judge,
            inbox=inbox,
            trials=trials,
            new_fetcher=new_fetcher,
            database=io.database,
            signer=io.signer,
            verify=io.verify,
            emit=io.emit,
        )
        # A restart may have come before the newest round was pushed.
        self._publisher.publish_round(follower.head, follower.state)
        return Validator(
            run=run,
            chain=io.chain,
            background_chain=io.background_chain,
            peers=self.peers,
            follower=follower,
            training=self.training,
            submitter=self._submitter,
            heartbeats=self._heartbeats,
            inbox=inbox,
            sharing=sharing,
            posted_amendments=PostedAmendments(
                hub=io.hub, folder=io.folder, verify=io.verify, emit=io.emit
            ),
            probing=probing,
            reports=reports,
            deciding=deciding,
            announcer=self.announcer,
            publisher=self._publisher,
            weights=weights,
            emit=io.emit,
        )
