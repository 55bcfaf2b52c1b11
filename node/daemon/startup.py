"""What a daemon does before its first round. Outages are waited out; mistakes are refused."""

import asyncio
import ctypes
import resource
import shutil
import socket
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from node.chain.keys import Key
from node.config.schema import NodeConfig, secret
from node.config.template import P2P_PORTS
from node.daemon.equipment import check_ranks
from node.data.reading import characters_in
from node.exchange.state import State
from node.exchange.vectors import Allocator
from node.failures.retries import at_start
from node.observe.events import Emit, Trouble
from node.peers.identity import check_port, new_identity, public_key
from node.ports import Hub
from node.protocol.commitment import Address
from node.protocol.errors import ConfigError, Malformed, NeedsOperator, Outdated, Refused
from node.protocol.run import Run
from node.protocol.wire import digest_of
from node.publishing import archive
from node.store import checkpoint
from node.store.database import Database
from node.store.files import write_bytes
from node.store.folder import Folder
from node.store.moves import read_moves

PORT = "port"
DESCRIPTORS = 8192
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def check_settings(config: NodeConfig, validator: bool) -> None:
    """Refuse every mistake that can be found without a network."""
    check_ranks(config, validator)
    if validator or config.trains(validator):
        check_data(config)
    check_own_port(config)
    check_address(config, validator)


def check_data(config: NodeConfig) -> None:
    """Refuse a data path that is missing or empty.

    The rest can be checked only against the run spec.
    """
    data = config.data
    if data and not (data.is_dir() or (data.is_file() and data.stat().st_size)):
        characters_in(data)  # It names the cause.


def check_address(config: NodeConfig, validator: bool) -> None:
    if validator and not announced(config, Address(config.p2p.host, 1)):
        raise ConfigError(
            "miners must reach a validator: set p2p.announce to its public IP address"
        )


def load_key(config: NodeConfig) -> Key:
    return Key.load(config.wallet.keyfile, secret(config.wallet.password))


def raise_descriptor_limit() -> int:
    """Allow more open files, since a validator holds a stream or two for every peer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(DESCRIPTORS, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return max(soft, wanted)


def keep_freed_memory() -> None:
    """Stop glibc from freeing each step's temporaries, which it would only fault in again."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_MMAP_THRESHOLD, 32 << 20)
        tune(_M_TRIM_THRESHOLD, 64 << 20)


def return_freed_memory() -> None:
    """Give the system back what glibc holds on to.

    It keeps a heap for each thread, and judging falls to another thread from round to round. So a
    node that computes on the CPU would otherwise grow by one round's activations for each thread.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def announced(config: NodeConfig, listening: Address) -> Address | None:
    p2p = config.p2p
    ip = p2p.announce or listening.ip
    if not p2p.inbound or ip.is_unspecified or not (ip.is_global or p2p.allow_private):
        return None
    return Address(ip, p2p.announce_port or listening.port)


def listen_address(config: NodeConfig, database: Database) -> Address:
    """With no port set, keep the last one if it is free: a new one costs a chain write.

    An announced address needs a port that its operator can open in a firewall beforehand.
    """
    p2p = config.p2p
    if p2p.port:
        return Address(p2p.host, p2p.port)
    is_reached = p2p.inbound and p2p.announce and not p2p.announce.is_loopback
    for port in filter(None, (database.number(PORT), *(P2P_PORTS if is_reached else ()))):
        with suppress(ConfigError, OSError):
            check_port(p2p.host, port)
            _claim(port)
            return Address(p2p.host, port)
    return Address(p2p.host, 0)


@cache
def _claim(port: int) -> socket.socket:
    """Raises OSError if another node has chosen this port, even if it does not listen yet."""
    with ExitStack() as stack:
        claim = stack.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(f"\0muster-p2p-{port}")  # The name is free again when this process ends.
        stack.pop_all()
        return claim


def check_own_port(config: NodeConfig) -> None:
    try:
        check_port(config.p2p.host, config.p2p.port)
    except ConfigError as error:
        raise ConfigError(f"{error}; change p2p.host or p2p.port") from None


def peer_key(folder: Folder) -> str:
    """A lost key is simply replaced. Standing belongs to the hotkey, not to this key."""
    if folder.identity.exists() and (key := public_key(folder.identity.read_bytes())):
        return key
    write_bytes(folder.identity, new_identity(), mode=0o600)
    return peer_key(folder)


def open_database(folder: Folder, emit: Emit) -> Database:
    try:
        return Database(folder.database)
    except Outdated as error:
        raise ConfigError(str(error)) from None
    except Malformed as error:
        emit(Trouble("opening the database", f"{error}; it is set aside, and a new one is made"))
    folder.database.replace(folder.database.with_suffix(".damaged"))
    for suffix in ("-wal", "-shm"):
        folder.database.with_name(folder.database.name + suffix).unlink(missing_ok=True)
    return Database(folder.database)


async def load_genesis(
    config: NodeConfig, folder: Folder, hub: Hub, emit: Emit
) -> tuple[Run, State]:
    """The run and its starting state. They are downloaded once, so a restart needs no Hub."""
    if left := _run_that_was_left(folder, config.run.id):
        folder.put_away(left.id)
    if folder.genesis.exists():
        try:
            return await read_own_genesis(config, folder.allocator)
        except Malformed as error:
            emit(Trouble("loading the run", f"{error}; it will be fetched again"))
            shutil.rmtree(folder.genesis)

    async def download() -> tuple[Run, State]:
        with folder.scratch() as scratch:
            found = await fetch_genesis(config, hub, scratch / "genesis", folder.allocator)
            (scratch / "genesis").replace(folder.genesis)
            return found

    return await at_start(emit, "fetching the run", download)


async def read_own_genesis(config: NodeConfig, allocator: Allocator) -> tuple[Run, State]:
    """Raises Malformed if the folder's copy is missing or damaged."""
    folder, run_id = Folder(config.folder), config.run.id
    try:
        return await asyncio.to_thread(archive.read_genesis, folder.genesis, run_id, allocator)
    except Malformed:
        if not _run_that_was_left(folder, run_id):
            _refuse_another_run(folder, run_id)
        raise


async def fetch_genesis(
    config: NodeConfig, hub: Hub, place: Path, allocator: Allocator
) -> tuple[Run, State]:
    """Download the starting checkpoint, and check all of it against the run's id."""
    run_id = config.run.id
    try:
        await archive.download_genesis(hub, config.run.repo, run_id, place)
        return await asyncio.to_thread(archive.read_genesis, place, run_id, allocator)
    except NeedsOperator:
        raise
    except (Refused, Malformed) as error:
        raise ConfigError(f"cannot get run {run_id[:12]}; check [run]: {error}") from None


def _run_that_was_left(folder: Folder, run_id: str) -> Run | None:
    """The folder's run, if the node has moved on from it or can no longer play it."""
    try:
        held = checkpoint.read_run(folder.genesis)
    except Malformed:
        return None
    moved = any(move.left == held.id for move in read_moves(folder.path))
    return held if held.id != run_id and (moved or not held.is_current) else None


def _refuse_another_run(folder: Folder, run_id: str) -> None:
    """An intact genesis of another run means a wrong folder, whose state must not be lost."""
    try:
        other = digest_of(checkpoint.read_part(folder.genesis, checkpoint.RUN))
        archive.read_genesis(folder.genesis, other)
    except Malformed:
        return
    raise ConfigError(f"the folder {folder.path} belongs to run {other[:12]}, not {run_id[:12]}")
