"""How `explain`, `audit`, `ledger` and `export` find a published run."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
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
DEMO = Path("muster-demo")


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
    parser.add_argument(
        "--dir", type=path, metavar="D", help=f"a demo's folder (default: {DEMO}, if it exists)"
    )


def use_demo(options: Options) -> None:
    if options.dir or (not (options.config or options.repo) and DEMO.is_dir()):
        options.config = (options.dir or DEMO) / "nodes" / "0" / "config.toml"


def node_folder_of(options: Options) -> "NodeFolder | None":
    """The run as the folder of the node with this `--config` holds it, unless `--repo` is named."""
    from node.config.sources import load_config
    from node.results.node_folder import NodeFolder

    if options.repo or not options.config:
        return None
    config = load_config(options.config)
    return NodeFolder.find(config.folder, options.run or config.run.id)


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
async def open_run(
    options: Options, needs_records: bool = True
) -> AsyncIterator[tuple["Published", "Chain | None"]]:
    from node.chain.subtensor import SubtensorChain
    from node.config.sources import load_config
    from node.results.finding_runs import find_run
    from node.results.published import Published, validators_repos

    hub, own = hub_for(options), None
    if options.config and not options.repo:
        config = load_config(options.config)
        options.repo, own = config.run.repo, config.hub.repo
        options.run = options.run or config.run.id
    if not options.repo:
        raise ConfigError("name the run with --repo, or with a node's --config")
    async with connection_for(options) as connection:
        with TemporaryDirectory() as scratch:
            run = await find_run(hub, options.repo, options.run, Path(scratch))
            chain = SubtensorChain(connection, run.spec.netuid, run.id) if options.network else None
            published = Published(hub, run, Path(scratch))
            await published.add([options.repo])
            if not published.rounds():
                repos = [own]
                with suppress(Unavailable):
                    if chain:
                        repos += await validators_repos(chain, run)
                        # The validators may have moved on to a newer run, with the same repos.
                        newest = await find_run(hub, options.repo, None, Path(scratch))
                        if newest.id != run.id:
                            later = SubtensorChain(connection, newest.spec.netuid, newest.id)
                            repos += await validators_repos(later, newest)
                await published.add_those_that_answer(repos)
            if needs_records and not (published.rounds() or run.spec.genesis.carried):
                raise Unavailable(
                    f"no records of run {run.id[:12]} were found: name a validator's --repo"
                )
            yield published, chain
