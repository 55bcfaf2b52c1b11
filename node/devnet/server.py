"""A devnet: the chain and the Hub, on one port."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from aiohttp import web

from node.chain.connection import Connection
from node.chain.devnet import DevnetLink
from node.chain.keys import verify
from node.chain.registration import newest_subnet
from node.chain.subtensor import SubtensorChain
from node.devnet import bodies
from node.devnet.access import Access, Handler
from node.devnet.chain_server import ChainServer
from node.devnet.chain_state import ChainState
from node.devnet.clock import Clock, Gate
from node.devnet.hub_server import HubServer, bad_requests
from node.devnet.invites import InviteServer
from node.devnet.repos import Repos
from node.devnet.tokens import Tokens
from node.observe.listening import listen
from node.protocol.errors import ConfigError
from node.protocol.spec import RAO_PER_TAO
from node.store.files import write_bytes
from node.store.folder import Folder

ADDRESS = "address"
"""The file in a devnet's folder that says where it listens, or last did."""


@dataclass(frozen=True)
class Options:
    """How a devnet listens and makes blocks. With no `block_time`, it makes them on demand."""

    host: str = "127.0.0.1"
    port: int = 0
    netuid: int = 1
    block_time: float | None = None
    max_hold: float = 300
    seed: str | None = None
    rate_limit: float | None = None
    """Requests a second from one address, to the chain."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the chain's `Settings`."""
    min_block_time: float = 0
    """Keeps the empty rounds of a paused or waiting run from racing by on demand."""
    gate: Gate | None = None
    in_passing: bool = False
    """Whether it serves only the command that started it, and so leaves its address file alone."""


@asynccontextmanager
async def running(folder: Path, options: Options) -> AsyncIterator[tuple[str, asyncio.Task[None]]]:
    """Yields the devnet's address, and the task that makes its blocks."""
    seed = options.seed or secrets.token_hex(16)
    with (
        Folder(folder).locked(),
        closing(
            ChainState(folder / "chain.sqlite", options.netuid, seed, verify, **options.settings)
        ) as chain_state,
        closing(Repos(folder / "hub")) as repos,
    ):
        access = Access(folder / "withdrawn.json", Tokens.in_folder(folder), chain_state)
        clock = Clock(
            chain_state, options.block_time, options.max_hold, options.min_block_time, options.gate
        )
        chain = ChainServer(chain_state, clock, access, options.rate_limit)
        app = web.Application(middlewares=[_drop_stalled_readers, bad_requests, access.guard])
        app.add_routes([web.get("/chain", chain.connect), *HubServer(repos, access).routes()])
        app.add_routes(InviteServer(folder / "invites", chain_state, access).routes())
        app.add_routes(access.routes())
        app.on_shutdown.append(chain.close)
        patience = bodies.PATIENCE_SECONDS
        runner = web.AppRunner(
            app,
            access_log=None,
            shutdown_timeout=1,
            keepalive_timeout=patience,  # This also bounds the wait for a request's headers.
            lingering_time=patience / 3,
        )
        await runner.setup()
        blocks = asyncio.create_task(clock.run())
        try:
            address = await listen(runner, options.host, options.port)
            access.listens_on(host for host, *_ in runner.addresses)
            if not options.in_passing:
                write_bytes(folder / ADDRESS, f"{address}\n".encode())
                Folder(folder).write_pid()
            yield address, blocks
        finally:
            blocks.cancel()
            await runner.cleanup()


@web.middleware
async def _drop_stalled_readers(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Have the kernel end a connection whose client no longer takes what is sent to it."""
    if connection := request.get_extra_info("socket"):
        patience = round(bodies.PATIENCE_SECONDS * 1000)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
    return await handler(request)


def address_of(folder: Path) -> str:
    if not (folder / ADDRESS).exists():
        raise ConfigError(
            f"no devnet has run in {folder}: start one with `muster devnet --dir {folder}`"
        )
    return (folder / ADDRESS).read_text().strip()


def folder_in(home: Path, network: str) -> Path | None:
    """The folder of the devnet at this address, if it lies in `home` under a usual name."""
    for folder in (home / "devnet", home / "muster-devnet"):
        with suppress(ConfigError, OSError):
            if address_of(folder) == network.rstrip("/"):
                return folder
    return None


async def register(
    connection: Connection,
    tokens: Tokens,
    hotkey: str,
    stake: float = 0,
    coldkey: str | None = None,
    replace: int | None = None,
) -> int:
    """Returns the UID. The chain shows it after `connection.wait_for_writes`."""
    details = tokens.host, hotkey, coldkey or hotkey, round(stake * RAO_PER_TAO), replace
    return int(await _ask(connection, "register", *details))


async def awaited_permit(connection: Connection, uid: int) -> str | None:
    """What to tell the host, if a UID that was just given stake has no permit yet."""
    chain = SubtensorChain(connection, int(await _ask(connection, "netuid")), "")
    if (await newest_subnet(chain)).neurons[uid].permit:
        return None
    return f"The permit comes at the next epoch, in block {(await chain.settings()).next_epoch}."


async def swap(connection: Connection, tokens: Tokens, old: str, new: str) -> int:
    """Move a UID to a new hotkey, as its coldkey could on the chain. Returns the UID."""
    return int(await _ask(connection, "swap", tokens.host, old, new))


async def _ask(connection: Connection, method: str, *params: Any) -> Any:
    return await connection.call(lambda link: cast(DevnetLink, link).socket.ask(method, *params))
