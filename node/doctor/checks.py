"""The checks in order. One that rests on a failed one is unknown, not failed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import aiomqtt

from node.chain.connection import Connection
from node.chain.keys import Key
from node.chain.registration import registered
from node.chain.subtensor import SubtensorChain
from node.config.schema import NodeConfig, secret
from node.daemon import startup
from node.daemon.equipment import check_ranks, open_device, rank_count
from node.daemon.monitor import broker_of
from node.daemon.status import ask_daemon
from node.doctor import machine, reach, run_data, settings
from node.doctor.report import Diagnosis, Result, Unknown, passed
from node.exchange.vectors import Allocator
from node.hub.client import HubClient
from node.observe.secrecy import masked
from node.peers.identity import check_port
from node.protocol.commitment import Address
from node.protocol.errors import Malformed, MusterError, NeedsOperator, printable
from node.protocol.run import Run, must_migrate
from node.protocol.spec import RAO_PER_TAO
from node.protocol.subnet import Neuron, Subnet
from node.protocol.tally import eligible
from node.runs.live import read_live
from node.store import checkpoint
from node.store.folder import Folder
from node.training.needs import Needs

T = TypeVar("T")
PATIENCE = 20


def _given(value: T | None, check: str) -> T:
    if value is None:
        raise Unknown(f"it rests on the {check} check", f"Mend {check} first.")
    return value


class Doctor:
    """Makes the checks of `muster doctor`. Later ones use what earlier ones have found."""

    def __init__(self, config: NodeConfig, validator: bool, announce: bool, scratch: Path) -> None:
        self._config, self._validator, self._announce = config, validator, announce
        self._scratch, self._genesis = scratch, scratch / "genesis"
        self._allocator = Allocator(scratch / "vectors")
        timeout = min(config.hub.timeout, PATIENCE)
        self._hub = HubClient(config.hub.endpoint, secret(config.hub.token), timeout)
        self._endpoints = [config.network, *config.chain.fallbacks]
        patience = min(config.chain.timeout, PATIENCE)
        self._connection = Connection(self._endpoints, patience, config.chain_token)
        self._key: Key | None = None
        self._head: int | None = None
        self._run: Run | None = None
        self._needs: Needs | None = None
        self._subnet: Subnet | None = None
        self._me: Neuron | None = None

    async def examine(self) -> AsyncIterator[tuple[str, Diagnosis]]:
        config, validator = self._config, self._validator

        def local(check: Callable[[], Diagnosis]) -> Callable[[], Awaitable[Diagnosis]]:
            return lambda: asyncio.to_thread(check)

        def disk() -> Diagnosis:
            uids = len(self._subnet.neurons) if self._subnet else 256
            return machine.disk(config, validator, _given(self._needs, "run"), uids)

        def memory() -> Diagnosis:
            return machine.memory(config, validator, _given(self._needs, "run"))

        checks: dict[str, tuple[Callable[[], Awaitable[Diagnosis]], str]] = {
            "versions": (local(machine.versions), "Run scripts/install."),
            "descriptors": (local(machine.descriptors), "Check `ulimit -n`."),
            "wallet": (local(self._wallet), "Correct [wallet], or make a hotkey with btcli."),
            "chain": (self._chain, "Check network, or add chain.fallbacks."),
            "run": (self._fetch_run, "Check run.repo, run.id and hub.endpoint."),
            "registration": (self._registration, "Register once the other checks pass."),
            "subnet": (self._subnet_settings, "Check network."),
            "permit": (local(self._permit), ""),
            "port": (local(self._port), "Correct [p2p] and [http], or stop what holds the port."),
            "dial-back": (self._dial_back, "Check [p2p]."),
            "hub": (self._hub_access, "Set hub.token, or log in with `hf auth login`."),
            "data": (local(self._data), "Point data at the run's data."),
            "device": (local(self._device), "Set training.device."),
            "memory": (local(memory), "Set training.device."),
            "disk": (local(disk), "Check folder."),
            "mqtt": (self._mqtt, "Check [mqtt]. The node works without its broker."),
        }
        async with self._connection:
            for name, (check, remedy) in checks.items():
                try:
                    found = await check()
                except Unknown as error:
                    found = Diagnosis(Result.UNKNOWN, *error.args)
                except NeedsOperator as error:
                    found = Diagnosis(Result.FAIL, error.cause, error.remedy)
                except (MusterError, OSError, ImportError, aiomqtt.MqttError) as error:
                    found = Diagnosis(Result.FAIL, str(error) or "no answer in time", remedy)
                detail = printable(masked(found.detail, config.secrets), 600)
                yield name, Diagnosis(found.result, detail, found.remedy)

    def _wallet(self) -> Diagnosis:
        self._key = startup.load_key(self._config)
        return passed(f"hotkey {self._key.hotkey}")

    async def _chain(self) -> Diagnosis:
        failures = []
        for endpoint in self._endpoints:  # After a failure, the connection moves on to the next.
            try:
                self._head = await self._connection.head(fresh=True)
            except MusterError as error:
                failures.append(str(error))
            else:
                detail = "; ".join([*failures, f"{endpoint} is at finalized block {self._head}"])
                return (
                    Diagnosis(Result.WARN, detail, "Check network.") if failures else passed(detail)
                )
        raise MusterError("; ".join(failures))

    async def _fetch_run(self) -> Diagnosis:
        """As the daemon does: from the node's own copy, or else from the Hub, with the weights."""
        try:
            run, _ = await startup.read_own_genesis(self._config, self._allocator)
            self._genesis = Folder(self._config.folder).genesis
        except Malformed:
            run, _ = await startup.fetch_genesis(
                self._config, self._hub, self._genesis, self._allocator
            )
        if not run.is_current:
            raise must_migrate(run)
        self._run, spec, pinned = run, run.spec, run.spec.genesis
        config = checkpoint.read_config(self._genesis)
        self._needs = Needs(spec, config, pinned.parameters, pinned.frozen)
        detail = f"{spec.name} on subnet {spec.netuid}, {pinned.parameters:,} parameters"
        over = False
        if spec.owner and self._head is not None:  # Later checks go by the amended rules.
            live = await read_live(self._hub, self._view(), run, self._scratch)
            self._run, over = live.run, live.head.final
        if over:
            return Diagnosis(Result.WARN, f"{detail}; its last round is over", "Join another run.")
        return passed(detail)

    def _view(self) -> SubtensorChain:
        run = _given(self._run, "run")
        return SubtensorChain(self._connection, run.spec.netuid, run.id, self._key)

    async def _registration(self) -> Diagnosis:
        self._subnet = await self._view().subnet(_given(self._head, "chain"))
        netuid = _given(self._run, "run").spec.netuid
        self._me = registered(self._subnet, _given(self._key, "wallet").hotkey, netuid)
        return passed(f"UID {self._me.uid} on subnet {netuid}")

    async def _subnet_settings(self) -> Diagnosis:
        _given(self._head, "chain")
        run = _given(self._run, "run")
        return await settings.check(self._config, self._validator, run, self._view(), self._me)

    def _permit(self) -> Diagnosis:
        if not self._validator:
            return passed("a miner needs none")
        me, run = _given(self._me, "registration"), _given(self._run, "run")
        spec = run.spec_in(run.round_at(self._head or 0).number)
        detail = f"{'a' if me.permit else 'no'} permit, and a stake of {me.stake / RAO_PER_TAO:g}"
        if eligible(spec, me) and me.stake:
            return passed(detail)
        if spec.validators.allowed and me.hotkey not in spec.validators.allowed:
            return Diagnosis(Result.FAIL, "the run does not allow this hotkey to validate", "Mine.")
        remedy = (
            f"Stake enough for a permit and a vote, and at least {spec.validators.min_stake:g}."
        )
        return Diagnosis(Result.FAIL, detail, remedy)

    def _port(self) -> Diagnosis:
        config = self._config
        startup.check_address(config, self._validator)
        if (folder := Folder(config.folder)).in_use() and folder.http.exists():
            return passed("the running node holds its ports")
        check_port(config.p2p.host, config.p2p.port)
        check_port(config.http.host, config.http.port or 0)
        return passed("the ports to listen on are free")

    async def _dial_back(self) -> Diagnosis:
        config = self._config
        if not startup.announced(config, Address(config.p2p.host, 1)):
            if self._validator:
                raise Unknown("it rests on the port check", "Mend port first.")
            return passed("no address is announced; a miner earns over outbound connections")
        _given(self._me, "registration")
        run, key = _given(self._run, "run"), _given(self._key, "wallet")
        return await reach.check(config, self._validator, self._announce, run, key, self._view())

    async def _hub_access(self) -> Diagnosis:
        if not (repo := self._config.hub.repo):
            if self._validator:
                return Diagnosis(Result.WARN, "this validator publishes nothing", "Set hub.repo.")
            return passed("no repo is set, and a miner needs none")
        if (allowed := await self._hub.may_write(repo)) is None:
            raise Unknown(
                f"{repo} does not exist, and the login does not show its rights", "Create it."
            )
        if not allowed:
            raise MusterError(f"the token cannot write to {repo}")
        if self._run and self._run.is_private:
            await self._hub.refuse_public(repo)
        return passed(f"the token can write to {repo}")

    def _data(self) -> Diagnosis:
        config = self._config
        if not (self._validator or config.trains(False)):
            return passed("a node that does not train needs none")
        run = _given(self._run, "run")
        return run_data.check(config, run, self._head or 0, self._genesis, self._scratch)

    def _device(self) -> Diagnosis:
        config, validator, folder = self._config, self._validator, Folder(self._config.folder)
        check_ranks(config, validator)
        if not (validator or config.trains(False)):
            return passed("a node that does not train needs none")
        if folder.in_use() and folder.http.exists():  # A second model might crowd its own out.
            if not (status := ask_daemon(folder)).get("device"):
                raise Unknown("the running node has not named its device", "Ask again later.")
            return passed("the running node computes on {device} ({hardware})".format_map(status))

        from node.doctor import step

        if rank_count() > 1:
            return step.without_a_step(config, "the doctor does not shard a model")
        if not (self._run and self._needs):
            return step.without_a_step(config, "the run is not here")
        # A GPU that runs out of memory says so. The host's kernel would kill the doctor.
        on_cpu = open_device(config).type == "cpu"
        if on_cpu and machine.memory(config, validator, self._needs).result is not Result.PASS:
            return step.without_a_step(config, "memory is short")
        return step.with_a_step(config, validator, self._run, self._genesis, self._allocator)

    async def _mqtt(self) -> Diagnosis:
        if not (broker := broker_of(self._config)):
            return passed("not configured")
        async with broker.client(broker.context()):
            return passed(f"{broker.host} port {broker.port} takes the connection")
