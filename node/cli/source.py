"""How `explain` and `audit` find a published run."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli.common import Options, add_config, config_of, network, path, token_in_environment
from node.protocol.errors import ConfigError, Unavailable

if TYPE_CHECKING:
    from node.data.opening import DataAccess
    from node.runtime.ports import Chain
    from node.tools.published import Published

CHAIN_TIMEOUT = 30


def add_source(parser: argparse.ArgumentParser) -> None:
    add_config(parser, required=False)
    parser.add_argument("--repo", help="a validator's Hub repo, or with --network the run's own")
    parser.add_argument("--run", metavar="ID", help="the run's id (default: the repo's newest run)")
    parser.add_argument(
        "--network", type=network, help="finney, test, a ws:// node or a devnet's address"
    )
    parser.add_argument("--hub", metavar="URL", help="(default: huggingface.co, or the devnet)")


def add_data(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--data", type=path, help=f"the run's local data, {purpose}")
    parser.add_argument("--data-hub", metavar="URL", help="where its data.repo is (default: --hub)")


def data_of(options: Options) -> "DataAccess":
    from node.config.schema import hub_endpoint
    from node.daemon.equipment import data_access
    from node.data.opening import DataAccess
    from node.hub.client import HubClient
    from node.hub.datasets import DataSet

    if vars(options).get("config") and not (options.data or options.data_hub):
        return data_access(config_of(options), None)
    hub = HubClient(options.data_hub or hub_endpoint(options.network, options.hub), None)
    return DataAccess(options.data, partial(DataSet, hub))


@asynccontextmanager
async def open_run(options: Options) -> AsyncIterator[tuple["Published", "Chain | None"]]:
    from node.chain.connection import Connection
    from node.chain.subtensor import SubtensorChain
    from node.config.schema import hub_endpoint, secret
    from node.config.sources import load_config
    from node.hub.client import HubClient
    from node.protocol.run import tag
    from node.protocol.tally import ranked
    from node.publishing.archive import download_run
    from node.tools.published import Published

    token, own = token_in_environment(), None
    if options.config:
        config = load_config(options.config)
        options.network, options.hub = (
            options.network or config.network,
            options.hub or config.hub.endpoint,
        )
        if not options.repo:
            options.repo, options.run, own = config.run.repo, config.run.id, config.hub.repo
        token = secret(config.hub.token) if options.hub == config.hub.endpoint else None
    if not options.repo:
        raise ConfigError("name the run with --repo, or with a node's --config")
    hub = HubClient(hub_endpoint(options.network, options.hub), token, patient=True)
    pinned = options.run and tag(options.run, 0) in await hub.tags(options.repo)
    async with Connection([options.network or ""], CHAIN_TIMEOUT) as connection:
        with TemporaryDirectory() as scratch:
            revision = tag(options.run, 0) if pinned else "main"
            run = await download_run(hub, options.repo, options.run, revision, Path(scratch))
            chain = SubtensorChain(connection, run.spec.netuid, run.id) if options.network else None
            published = Published(hub, run, Path(scratch))
            await published.add([options.repo])
            if not published.rounds():
                repos = [own]
                with suppress(Unavailable):
                    if chain:
                        subnet = await chain.subnet(await chain.head())
                        validators = ranked(run, subnet, run.round_at(subnet.block).number)
                        repos += [n.commitment.repo for n in validators if n.commitment]
                for repo in filter(None, dict.fromkeys(repos)):
                    with suppress(Unavailable):
                        await published.add([repo])
            if not published.rounds():
                raise Unavailable(
                    f"no records of run {run.id[:12]} were found: name a validator's --repo"
                )
            yield published, chain
