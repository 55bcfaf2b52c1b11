"""A devnet and its nodes on one machine, each in a process of its own.

The devnet is a local stand-in for the chain and the Hub. By default its chain is on demand: it
makes a block only when every connected client waits for one. A swarm is such a client, so it sets
the pace of the run.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from node.chain.connection import Connection
from node.chain.keys import Key
from node.chain.subtensor import SubtensorChain
from node.devnet import server
from node.devnet.tokens import Tokens
from node.hub.client import HubClient
from node.protocol.errors import Unavailable
from node.protocol.record import Record
from node.protocol.run import Run, tag
from node.protocol.spec import Recipe
from node.publishing import archive
from node.rehearsal import reference
from node.rehearsal.processes import (
    ONE_THREAD,
    Children,
    Process,
    failure_of,
    last_line,
    read_events,
)
from node.store.database import KEPT_RECORDS, Database
from node.store.files import write_bytes
from node.store.folder import Folder

VALIDATOR, MINER, IDLE, ABSENT = "validator", "miner", "idle", "absent"
GENESIS_REPO = "owner/genesis"
STAKE = 1000
_POLL = 0.05


@dataclass
class Seat:
    """One UID of a swarm: how its daemon is to be run, and what has been seen of it."""

    kind: str
    """VALIDATOR, MINER, IDLE (a miner that does not train), ABSENT (no daemon) or an adversary."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the config that the swarm writes for the daemon."""
    environment: Mapping[str, str] = field(default_factory=dict)
    prefix: Sequence[str] = ()
    """A command to run the daemon under."""
    process: Process | None = None
    events: list[dict[str, Any]] = field(default_factory=list)
    read: int = 0
    """How many bytes of the daemon's log have been parsed into `events`."""


class Swarm:
    """Sets up a run, starts its daemons and reads their progress from their folders.

    The demo, the benchmarks and the end-to-end tests use it inside `async with swarm.running(...)`.
    With `fork`, the genesis and the daemons are forked from one process that has imported the heavy
    libraries, which saves seconds of CPU time for each. A seat with an environment or a prefix of
    its own still gets a new Python, since a fork could honour neither.
    """

    run: Run
    chain: SubtensorChain
    connection: Connection
    hub: HubClient
    address: str

    def __init__(
        self, folder: Path, seats: Sequence[Seat], seed: int, *, fork: bool = False
    ) -> None:
        self.folder, self.seats, self.seed = folder.resolve(), list(seats), seed
        self.keys = [Key.from_phrase(f"muster demo {seed} {uid}") for uid in range(len(seats))]
        self.owner = Key.from_phrase(f"muster demo {seed} owner")
        """For a recipe that names it as `owner`."""
        self.children = Children()
        self._fork = fork

    def uids(self, *kinds: str) -> list[int]:
        return [uid for uid, seat in enumerate(self.seats) if seat.kind in kinds]

    @property
    def daemons(self) -> list[int]:
        return [uid for uid, seat in enumerate(self.seats) if seat.kind != ABSENT]

    def home(self, uid: int) -> Path:
        return self.folder / "nodes" / str(uid)

    def page(self, uid: int) -> str:
        return str(self.events(uid, "started")[-1]["page"])

    def repo(self, uid: int) -> str:
        return f"uid-{uid}/model"

    def recipe(self, data: Path, rounds: int, /, **changes: Any) -> Recipe:
        validators = [self.keys[uid].hotkey for uid in self.uids(VALIDATOR)]
        return reference.recipe(data.resolve(), validators, rounds, self.seed, **changes)

    @asynccontextmanager
    async def running(self, recipe: Recipe, *devnet_options: object) -> AsyncIterator["Swarm"]:
        """Start the devnet, register every seat, make the run and write the nodes' configs."""
        try:
            await self.start_devnet("--port", 0, *(devnet_options or ["--on-demand"]))
            tokens = Tokens.in_folder(self.folder / "devnet")
            async with Connection([self.address], token=tokens.host) as self.connection:
                for key, seat in zip(self.keys, self.seats, strict=True):
                    await server.register(
                        self.connection, tokens, key.hotkey, STAKE * (seat.kind == VALIDATOR)
                    )
                await self.connection.wait_for_writes()
                self.hub = HubClient(self.address, tokens.host)
                if self._fork:
                    await self.children.start_fork_server()
                await self._genesis(recipe, tokens)
                self.chain = SubtensorChain(self.connection, recipe.netuid, self.run.id)
                for uid in self.daemons:
                    self._configure(uid, recipe.data.path, tokens)
                if recipe.owner:
                    self._configure_owner(recipe.data.path, tokens)
                yield self
        finally:
            await self.children.stop()

    async def start_devnet(self, *options: object) -> None:
        """Start `muster devnet` with these options, and wait until it listens."""
        home = self.folder / "devnet"
        arguments = [
            "devnet",
            "--dir",
            home,
            "--netuid",
            reference.NETUID,
            "--seed",
            self.seed,
            *options,
        ]
        self.devnet = child = self.children.start(arguments, home / "output.txt")
        pid = Folder(home).pid
        while not (pid.exists() and int(pid.read_text()) == child.pid):
            _require_running(child, "the devnet", home / "output.txt")
            await asyncio.sleep(_POLL)
        self.address = server.address_of(home)

    async def _genesis(self, recipe: Recipe, tokens: Tokens) -> None:
        """Make the run with `muster genesis`, and download it as a node would."""
        spec, output = self.folder / "run.toml", self.folder / "genesis.txt"
        fields = recipe.model_dump(mode="json", exclude_none=True, exclude_unset=True)
        spec.write_text(tomli_w.dumps({"owner": False} | fields), "utf-8")
        arguments = ["genesis", spec, "--repo", GENESIS_REPO, "--network", self.address, "--json"]
        launch = self.children.fork if self._fork else self.children.start
        child = launch(arguments, output, {"MUSTER_HUB__TOKEN": tokens.host})
        while child.poll() is None:
            await asyncio.sleep(_POLL)
        if child.returncode:
            _require_running(child, "genesis", output)
        run_id = json.loads(last_line(output))["run"]
        self.run = await archive.download_run(
            self.hub, GENESIS_REPO, run_id, tag(run_id, 0), self.folder / "genesis"
        )

    def _configure(self, uid: int, data: str | None, tokens: Tokens) -> None:
        seat, home = self.seats[uid], self.home(uid)
        self.keys[uid].save(home / "wallets", "demo", "default")
        config: dict[str, Any] = {
            "network": self.address,
            **({"data": data} if data else {}),
            "run": {"repo": GENESIS_REPO, "id": self.run.id},
            "wallet": {"path": "wallets", "name": "demo"},
            "hub": {"repo": self.repo(uid), "token": tokens.for_namespace(f"uid-{uid}")},
            "http": {"port": 0},
            "training": {"device": "cpu", "precision": "fp32", "threads": 1},
        }
        if seat.kind == VALIDATOR:
            config["hub"]["publish_updates"] = True
        if seat.kind == IDLE:
            config["training"]["enabled"] = False
        config = reference.amended(config, seat.config)
        config["hub"] = {key: value for key, value in config["hub"].items() if value}
        (home / "config.toml").write_text(tomli_w.dumps(config), "utf-8")

    def _configure_owner(self, data: str | None, tokens: Tokens) -> None:
        """Write owner.toml, for `muster amend` and the owner's other commands."""
        self.owner.save(self.folder / "owner" / "wallets", "demo", "default")
        config = {
            "network": self.address,
            "folder": "owner",
            **({"data": data} if data else {}),
            "run": {"repo": GENESIS_REPO, "id": self.run.id},
            "wallet": {"path": "owner/wallets", "name": "demo"},
            "hub": {"token": tokens.host},
        }
        write_bytes(self.folder / "owner.toml", tomli_w.dumps(config).encode(), mode=0o600)

    def command(self, uid: int) -> list[object]:
        """The arguments of `muster` that run this UID's daemon."""
        kind = self.seats[uid].kind
        words = {VALIDATOR: ["validator"], MINER: ["miner"], IDLE: ["miner"]}
        return [
            *words.get(kind, ["devnet", "adversary", kind]),
            "--config",
            self.home(uid) / "config.toml",
        ]

    def start(self, uid: int) -> None:
        """Start this UID's daemon, without waiting for it to come up."""
        seat, command, output = self.seats[uid], self.command(uid), self.home(uid) / "output.txt"
        if self._fork and not (seat.environment or seat.prefix):
            seat.process = self.children.fork(command, output)
        else:
            environment = {**ONE_THREAD, **seat.environment}
            seat.process = self.children.start(command, output, environment, seat.prefix)

    async def start_all(self, uids: Sequence[int] | None = None, strict: bool = True) -> None:
        """Start these daemons, or all, and wait until each has logged that it started.

        An on-demand chain stands still meanwhile, as this process asks for no block. A daemon that
        exits is an error, except that without `strict` one killed by a signal is passed over.
        """
        before = {
            uid: len(self.events(uid, "started"))
            for uid in (self.daemons if uids is None else uids)
        }
        for uid in before:
            self.start(uid)
        for uid, count in before.items():
            process = self.seats[uid].process
            while process and len(self.events(uid, "started")) == count:
                if (process.poll() or 0) < 0 and not strict:
                    break
                _require_running(process, f"UID {uid}", self.home(uid) / "output.txt")
                await asyncio.sleep(_POLL)

    def alive(self, uid: int) -> bool:
        """Whether this UID's daemon runs, be it the swarm's or one that was started by hand."""
        process = self.seats[uid].process
        return bool(process and process.poll() is None) or Folder(self.home(uid)).in_use()

    def events(self, uid: int, name: str) -> list[dict[str, Any]]:
        """The events of this name that the node has written to its log so far."""
        seat = self.seats[uid]
        new, seat.read = read_events(Folder(self.home(uid)).log, seat.read)
        seat.events += new
        return [event for event in seat.events if event["event"] == name]

    async def play(self, number: int) -> None:
        """Let the chain run to a round's tally, and wait until every live node has seen it."""
        await self.chain.wait(self.run.round(number).tally)
        await self.until(lambda: all(self._has_seen(uid, number) for uid in self.daemons))
        if records := self.records(number - 1):
            self.run.take_over(self.run.on(records[-1].course))

    def _has_seen(self, uid: int, number: int) -> bool:
        events = (event for name in ("applied", "void") for event in self.events(uid, name))
        return any(event["round"] >= number for event in events) or not self.alive(uid)

    async def finish(self) -> None:
        """Stop setting the pace, and wait until every daemon has exited at the end of the run."""
        await self.connection.close()  # An on-demand chain now waits for the nodes alone.
        await self.until(lambda: not any(map(self.alive, self.daemons)))

    def states(self) -> dict[int, dict[int, str]]:
        """The digest of the state that each node computed, by round and then by UID."""
        found: dict[int, dict[int, str]] = {}
        for uid in self.daemons:
            for event in self.events(uid, "applied"):
                found.setdefault(event["round"], {})[uid] = event["state"]
        return found

    def records(self, after: int = 0) -> list[Record]:
        """The decided records of the rounds after `after`, from the honest nodes' databases."""
        found: dict[int, Record] = {}
        for uid in self.uids(VALIDATOR, MINER, IDLE):
            if (path := Folder(self.home(uid)).database).exists():
                with suppress(Unavailable, OSError), closing(Database(path, True)) as database:
                    found |= {r.body.round: r.body for r in database.decided(after, KEPT_RECORDS)}
        return [found[number] for number in sorted(found)]

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds. An on-demand chain makes no block meanwhile."""
        while not condition():
            await asyncio.sleep(_POLL)


def _require_running(child: Process, name: str, output: Path) -> None:
    if (status := child.poll()) is not None:
        raise failure_of(status, name, output)
