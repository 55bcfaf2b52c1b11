"""How `explain`, `audit`, `ledger` and `export` find a published run."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli.common import (
    Options,
    add_config,
    chain_token_in_environment,
    config_of,
    data_hub_of,
    network,
    path,
    token_in_environment,
)
from node.protocol.errors import ConfigError, Unavailable

if TYPE_CHECKING:
    from node.chain.connection import Connection
    from node.data.opening import DataAccess
    from node.hub.client import HubClient
    from node.ports import Chain
    from node.results.node_folder import NodeFolder
    from node.results.published import Published

CHAIN_TIMEOUT = 30
DEMO, LAUNCHED = Path("muster-demo"), Path("muster-run")


def add_source(parser: argparse.ArgumentParser) -> None:
    add_config(parser, required=False)
    parser.add_argument("--repo", help="a validator's Hub repo, or with --network the run's own")
    parser.add_argument(
        "--run",
        metavar="ID",
        help="an id, or its start (default: the newest run)",
    )
    parser.add_argument(
        "--network", type=network, help="finney, test, a ws:// node or a devnet's address"
    )
    parser.add_argument("--hub", metavar="URL", help="(default: huggingface.co, or the devnet)")


def add_demo(parser: argparse.ArgumentParser) -> None:
    purpose = f"a launched run's folder, or a demo's (default: the newer of {LAUNCHED} and {DEMO})"
    parser.add_argument("--dir", type=path, metavar="D", help=purpose)


def use_demo(options: Options) -> None:
    """Take the config of the validator in `--dir`."""
    if not (options.dir or options.config or options.repo):
        found = (each for each in (LAUNCHED, DEMO) if each.is_dir())
        options.dir = max(found, key=os.path.getmtime, default=None)
    if options.dir:
        launched = options.dir / "validator.toml"
        options.config = launched if launched.exists() else options.dir / "nodes/0/config.toml"


def node_folder_of(options: Options) -> "NodeFolder | None":
    """The run as the folder of the node with this `--config` holds it, unless `--repo` is named."""
    from node.config.sources import load_config
    from node.results.node_folder import NodeFolder

    if options.repo or not options.config:
        return None
    config = load_config(options.config)
    return NodeFolder.find(config.folder, options.run or config.run.id)


def is_current(node: "NodeFolder") -> bool:
    """Whether the run cannot have gone on without this node."""
    from node.daemon.status import ask_daemon

    with suppress(Unavailable):
        return node.head().final or bool(ask_daemon(node.folder)["in_sync"])
    return False


def unsure(last_round: int, error: Unavailable) -> str:
    return (
        f"the node stopped after round {last_round} or is behind, and the Hub cannot tell whether "
        f"the run went on: {error}"
    )


def add_data(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--data", type=path, help=f"the run's local data, {purpose}")
    parser.add_argument("--data-hub", metavar="URL", help="where its data.repo is (default: --hub)")


def data_of(options: Options) -> "DataAccess":
    from node.daemon.equipment import data_access
    from node.data.opening import DataAccess
    from node.hub.datasets import DataSet

    if vars(options).get("config") and not (options.data or options.data_hub):
        return data_access(config_of(options), None)
    return DataAccess(options.data, partial(DataSet, data_hub_of(options, hub_for(options))))


def hub_for(options: Options) -> "HubClient":
    """A node's config fills in the network and the Hub, and lends its token to its own Hub."""
    from node.config.schema import hub_endpoint, secret
    from node.config.sources import load_config
    from node.hub.client import HubClient

    token = token_in_environment(options.network, options.hub)
    if vars(options).get("config"):
        config = load_config(options.config)
        options.network = options.network or config.network
        # A devnet is its own Hub, so one that has moved to --network has taken its Hub along.
        moved = config.hub.endpoint == config.network != options.network
        options.hub = options.hub or (None if moved else config.hub.endpoint)
        token = secret(config.hub.token) if options.hub == config.hub.endpoint else None
    return HubClient(hub_endpoint(options.network, options.hub), token, patient=True)


def connection_for(options: Options) -> "Connection":
    """A node's config lends its token to its own network."""
    from node.chain.connection import Connection
    from node.config.sources import load_config

    token = chain_token_in_environment(options.network, options.hub)
    if options.config and options.network:
        config = load_config(options.config)
        is_its_own = config.network.rstrip("/") == options.network.rstrip("/")
        token = config.chain_token if is_its_own else None
    return Connection([options.network or ""], CHAIN_TIMEOUT, token)


@asynccontextmanager
async def with_own_devnet(options: Options) -> AsyncIterator[None]:
    """Serve a stopped devnet for as long as it is read, if it is in `--dir` or by the config."""
    from node.config.sources import load_config
    from node.devnet import server
    from node.store.folder import Folder

    folder = None
    if options.config and not (options.network or options.hub):
        home = vars(options).get("dir") or options.config.parent
        folder = server.folder_in(home, load_config(options.config).network)
    if not folder or Folder(folder).in_use():
        yield
        return
    async with server.running(folder, server.Options(in_passing=True)) as (options.network, _):
        yield


@asynccontextmanager
async def open_run(
    options: Options, needs_records: bool = True
) -> AsyncIterator[tuple["Published", "Chain | None"]]:
    from node.chain.subtensor import SubtensorChain
    from node.config.sources import load_config
    from node.protocol.subnet import ANY_RUN
    from node.results.finding_runs import find_run
    from node.results.published import Published, validators_repos

    own = None
    if options.config and not options.repo:
        config = load_config(options.config)
        options.repo, own = config.run.repo, config.hub.repo
        options.run = options.run or config.run.id
    if not options.repo:
        raise ConfigError("name the run with --repo, or with a node's --config")
    async with with_own_devnet(options), AsyncExitStack() as stack:
        hub, scratch = hub_for(options), Path(stack.enter_context(TemporaryDirectory()))
        connection = await stack.enter_async_context(connection_for(options))
        run = await find_run(hub, options.repo, options.run, scratch)
        chain = SubtensorChain(connection, run.spec.netuid, run.id) if options.network else None
        published = Published(hub, run, scratch)
        await published.add([options.repo])
        if not published.rounds():
            repos = [own]
            with suppress(Unavailable):
                if chain:
                    repos += await validators_repos(chain, run)
                    # The validators may have moved on to a later run, with the same repos.
                    anywhere = SubtensorChain(connection, run.spec.netuid, ANY_RUN)
                    repos += await validators_repos(anywhere, run)
            await published.add_those_that_answer(repos)
        if needs_records and not (published.rounds() or run.spec.genesis.carried):
            raise Unavailable(
                f"no records of run {run.id[:12]} were found: name a validator's --repo"
            )
        yield published, chain
