"""The owner's steps on a launched run's devnet. Each can be repeated after an interruption."""

import asyncio
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from node.chain.connection import Connection
from node.config.files import load_recipe, read_toml
from node.config.schema import NodeConfig, secret
from node.config.template import render
from node.data.opening import own_place
from node.devnet import server
from node.devnet.invites import Terms
from node.devnet.tokens import Tokens
from node.launching.home import NODE_REPO, RUN_REPO, WALLET, Home, Notes
from node.protocol.adoption import next_amendment
from node.protocol.errors import ConfigError
from node.protocol.wire import seal
from node.publishing import notices, shared_data
from node.rehearsal.swarm import STAKE
from node.runs import data_sharing, invite_client
from node.runs.invite import Invite
from node.runs.opened_run import OpenedRun
from node.runs.owner_data import read_data
from node.store.files import write_bytes

INVITE_SECONDS = 30 * 86_400


async def register(address: str, tokens: Tokens, hotkey: str) -> None:
    async with Connection([address], token=tokens.host) as connection:
        await server.register(connection, tokens, hotkey, STAKE)
        await connection.wait_for_writes()


def settings(home: Home, address: str, host: str, run_id: str) -> dict[str, object]:
    """The validator takes the run's tokens from the devnet, as the partners do."""
    return {
        "network": address,
        "folder": home.node.path.name,
        "data": str(home.node.shared_data.relative_to(home.path)),
        "run.repo": RUN_REPO,
        "run.id": run_id,
        "wallet.path": home.wallets.name,
        "wallet.name": WALLET,
        "hub.repo": NODE_REPO,
        "hub.token": Tokens.in_folder(home.devnet).host,
        "p2p.host": host,
        "p2p.announce": host,
        "training.enabled": True,
    }


def write_config(file: Path, values: dict[str, object]) -> None:
    write_bytes(file, render("validator", values).encode(), mode=0o600)


def move_config(home: Home, address: str, host: str) -> None:
    """Follow a devnet that listens elsewhere now, and keep the owner's other settings."""
    if (values := read_toml(home.config, "config file")).get("network") != address:
        p2p = values.get("p2p", {}) | {"host": host, "announce": host}
        moved = values | {"network": address, "p2p": p2p}
        write_bytes(home.config, tomli_w.dumps(moved).encode(), mode=0o600)


async def share_data(home: Home, config: NodeConfig) -> None:
    """From here on, the run needs the owner's files only if it is amended."""
    with TemporaryDirectory() as scratch:
        opened = await OpenedRun.open(config, Path(scratch))
        data = await asyncio.to_thread(read_data, load_recipe(home.spec), opened.tokenizer(), None)
        for source, pinned in zip(data.sources, opened.run.spec.data.mix, strict=True):
            if own_place(source.spec) != own_place(pinned):
                raise ConfigError(f"{source.path} changed while it was read: launch again")
            files = data_sharing.saved(source.spec, source.corpus, opened.scratch)
            await shared_data.push(opened.hub, opened.run, files)


async def invite(
    home: Home, notes: Notes, config: NodeConfig, count: int, say: Callable[[str], None]
) -> None:
    """Invites that an earlier call made are kept, and shown again."""
    while len(notes.secrets) < count:
        terms = Terms(stake=0, seconds=INVITE_SECONDS)
        notes.secrets.append(
            await invite_client.make(config.network, secret(config.hub.token), terms)
        )
        home.keep(notes)
    made = Invite.to_run_of(config, None, "miner")
    for number, each in enumerate(notes.secrets, 1):
        word = made.model_copy(update={"secret": each}).encode()
        write_bytes(home.invite(number), f"{word}\n".encode(), mode=0o600)
        say(f"Partner {number} runs this. The invite is also in {home.invite(number)}.")
        say(f"  muster join {word} --start")
    if notes.secrets:
        say("Send each invite privately: it lets one hotkey train, and read the data.")
        if ip_address(notes.host).is_loopback:
            say("Only this machine can use them. For another, give --host ADDRESS.")


async def end_run(config: NodeConfig) -> None:
    """Post the amendment that ends the run, unless one is posted already."""
    with TemporaryDirectory() as scratch:
        opened = await OpenedRun.open(config, Path(scratch))
        if not (run := await opened.with_posted_amendments()).stages[-1].spec.ended:
            signed = seal(next_amendment(run, {"ended": True}, 0), opened.owners_key())
            await notices.post(opened.hub, run, signed.body.number, signed.raw, opened.scratch)
