"""Simulated nodes, and the promises that are checked whenever one of them does something."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from node.chain.keys import Key, verify
from node.concurrency import race
from node.config.schema import NodeConfig
from node.daemon.assembly import Adapters, Conduct, Equipment, Participant
from node.daemon.startup import open_database
from node.data.corpus import Corpus
from node.observe.events import Event, Recorded
from node.proof.judge import Judge
from node.protocol.commitment import Address, Commitment
from node.protocol.errors import ConfigError
from node.protocol.run import tag
from node.protocol.schedule import Round
from node.protocol.sizing import Course
from node.protocol.spec import RunSpec
from node.protocol.wire import digest_of
from node.rehearsal.adversaries import ADVERSARIES
from node.rehearsal.reference import amended
from node.store.checkpoint import files_in
from node.store.folder import Folder
from tests.sim import toy
from tests.sim.adapters import Repos, SharedChain, SimChain, SimHub
from tests.sim.devices import Pauses, TimedMeter, TimedTrainer
from tests.sim.liars import FALSE_JUDGES, LIARS
from tests.sim.network import TIMEOUT, Link, SimTransport
from tests.sim.promises import Promises
from tests.sim.time import VirtualLoop

E = TypeVar("E", bound=Event)
T = TypeVar("T")
VALIDATOR, MINER, IDLE = "validator", "miner", "idle"


@dataclass(eq=False)
class Actor:
    """A simulated hotkey with a disk and a link.

    Its kind is VALIDATOR, MINER, IDLE, or a key of `LIARS` or `ADVERSARIES`.
    """

    name: str
    kind: str
    stake: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    link: Link = field(default_factory=Link)
    training_seconds: float = 0.0
    """What training on one sequence takes on its device."""
    pauses: Pauses = field(default_factory=Pauses)
    sequence_seconds: float = 0.0
    """What one sequence's pass through the model takes this node when it judges."""
    corpora: int = toy.CORPORA
    """How many of the toy's data sets this node has."""
    events: list[Event] = field(default_factory=list)
    peer_keys_lost: int = 0
    is_stopping: bool = False
    task: asyncio.Task[None] | None = None
    participant: Participant | None = None
    adapters: Adapters | None = None

    def __post_init__(self) -> None:
        self.key = Key.from_phrase(self.name)
        self.validates = self.kind == VALIDATOR or self.kind in LIARS
        self.honest = self.kind in (VALIDATOR, MINER, IDLE)
        self.stake = self.stake or 1000 * self.validates

    def open_data(self, spec: RunSpec) -> Corpus:
        for corpus in map(toy.corpus, range(self.corpora)):
            if corpus.digest == spec.genesis.data:
                return corpus
        raise ConfigError("no such file")

    def seen(self, kind: type[E], **fields: object) -> list[E]:
        events = (event for event in self.events if isinstance(event, kind))
        return [e for e in events if all(getattr(e, key) == value for key, value in fields.items())]


def cast(*kinds: str) -> list[Actor]:
    return [Actor(f"{kind}-{uid}", kind) for uid, kind in enumerate(kinds)]


class World:
    """One simulated run: a chain, a Hub, a network, and actors that a script starts and crashes."""

    def __init__(
        self, folder: Path, seed: int, actors: Sequence[Actor], lag: int = 1, **spec: Any
    ) -> None:
        self.root, self.actors, self.random = folder, list(actors), Random(seed)
        self.chain = SharedChain(seed, lag)
        validators = [actor.key.hotkey for actor in actors if actor.validates]
        self.run, self.genesis = toy.create(folder / "genesis", toy.corpus(), validators, **spec)
        self.chain.run_id = self.run.id
        self.chain.ledger.change(max_uids=len(actors))
        files = {name: path.read_bytes() for name, path in files_in(folder / "genesis").items()}
        self.repos: Repos = {toy.REPO: {"main": files, tag(self.run.id, 0): files}}
        self.promises = Promises(self.run, lambda: self.chain.final)
        self.watchers: list[Callable[[Actor, Event], None]] = []
        self._network: dict[str, SimTransport] = {}
        for actor in actors:
            self.register(actor)
        for _ in range(lag + 1):
            self.chain.seal()

    def register(self, actor: Actor, replace: int | None = None) -> None:
        self.chain.ledger.register(actor.key.hotkey, actor.key.hotkey, actor.stake * 10**9, replace)
        self.promises.enrol(actor.key.hotkey, actor.honest, actor.stake)

    def folder(self, actor: Actor) -> Folder:
        return Folder(self.root / actor.name)

    def round(self, number: int) -> Round:
        return self.run.round(number)

    def play(
        self, script: Coroutine[Any, Any, T], block_time: Callable[[], float] = lambda: 1.0
    ) -> T:
        """Run a script. A broken promise, or any crash of a node's own, ends it with that error."""

        async def blocks() -> T:
            while True:
                self.chain.block_seconds = block_time()
                await asyncio.sleep(self.chain.block_seconds)
                self.chain.seal()
                for actor in self.actors:
                    if actor.task and actor.task.done() and not actor.task.cancelled():
                        actor.task.result()
                self.promises.require()

        async def main() -> T:
            try:
                result = await race(blocks(), script)
                self.promises.require()
                return result
            finally:
                for actor in self.actors:
                    await self.crash(actor)

        with asyncio.Runner(loop_factory=VirtualLoop) as runner, closing(self.chain.ledger):
            return runner.run(main())

    def start(self, *actors: Actor) -> None:
        for actor in actors or self.actors:
            if not actor.task or actor.task.done():
                actor.task = asyncio.ensure_future(self._live(actor))

    async def crash(self, actor: Actor) -> None:
        if task := actor.task:
            actor.task = None
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def stop(self, actor: Actor) -> None:
        """As SIGTERM does."""
        actor.is_stopping = True
        await self.crash(actor)
        actor.is_stopping = False

    async def finished(self, by_round: int) -> None:
        """Wait until every honest node that runs has seen the run to its end.

        The closing round, which only judges and pays, comes on top of `by_round`.
        """
        while late := [a.name for a in self.actors if a.honest and a.task and not a.task.done()]:
            if self.chain.final > self.round(by_round + 1).tally:
                self.promises.broken(f"no progress: {', '.join(late)} did not finish")
            await self.chain.reached(self.chain.final + 5)

    def _config(self, actor: Actor) -> NodeConfig:
        config = {
            "network": "local",
            "folder": self.folder(actor).path,
            "run": {"repo": toy.REPO, "id": self.run.id},
            "hub": {"repo": f"{actor.name}/model"} if actor.validates else {},
            "p2p": {"timeout": TIMEOUT},
            "training": {"enabled": not actor.validates and actor.kind != IDLE},
        }
        return NodeConfig.model_validate(amended(config, actor.config))

    async def _live(self, actor: Actor) -> None:
        def emit(event: Event) -> None:
            actor.events.append(event)
            if isinstance(event, Recorded) and event.record.course.length > self.run.course.length:
                self.run.take_over(self.run.on(event.record.course))
            self.promises.observe(actor.key.hotkey, event)
            for watcher in list(self.watchers):
                watcher(actor, event)

        run = self.run.on(Course())  # A node must learn of the amendments for itself.
        config, folder, link = self._config(actor), self.folder(actor), actor.link
        folder.path.mkdir(exist_ok=True)
        folder.genesis = self.root / "genesis"
        peer = digest_of(f"{actor.name} {actor.peer_keys_lost}".encode())
        transport = SimTransport(self._network, peer, link, self.random)
        chain, hub = SimChain(self.chain, link, actor.key.hotkey), SimHub(self.repos, link)
        meter = TimedMeter(actor.sequence_seconds)
        judge = FALSE_JUDGES.get(actor.kind, Judge)(toy.corpus(), meter, verify)
        device = TimedTrainer(lambda: actor.training_seconds, actor.pauses)
        trainer = device if config.training.enabled else None
        equipment = Equipment(
            self.genesis,
            toy.corpus(),
            trainer,
            judge if actor.validates else None,
            None,
            actor.open_data,
        )
        address = Address(IPv4Address("127.0.0.1"), 1) if config.p2p.inbound else None
        with closing(open_database(folder, emit)) as database, closing(transport):
            actor.adapters = Adapters(
                chain=chain,
                background_chain=chain.in_background(),
                transport=transport,
                hub=hub,
                folder=folder,
                database=database,
                signer=actor.key,
                verify=verify,
                emit=emit,
            )
            conduct = (ADVERSARIES | LIARS).get(actor.kind, Conduct())
            actor.participant = node = Participant(run, config, actor.adapters, equipment, conduct)
            transport.admit, transport.handle = node.peers.admits, node.service.handle
            self._network[peer] = transport
            try:
                await node.take_part(
                    Commitment(run.id[:16], peer, actor.validates, address, config.hub.repo or "")
                )
            finally:
                if actor.is_stopping:
                    await node.put_steps_aside()
