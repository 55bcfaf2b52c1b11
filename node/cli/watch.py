"""`muster watch`, which shows any run from its signed records."""

import argparse
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from functools import partial
from ipaddress import ip_address
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from node.cli.common import (
    Commands,
    Options,
    add,
    add_json,
    at_least,
    path,
    print_json,
    progress,
    run_async,
)
from node.cli.source import (
    add_demo,
    add_source,
    connection_for,
    hub_for,
    node_folder_of,
    open_run,
    use_demo,
    with_own_devnet,
)
from node.protocol.errors import ConfigError, Unavailable

if TYPE_CHECKING:
    from node.chain.connection import Connection
    from node.ports import Hub
    from node.results.watching import Watcher

USUAL_PORT = 9960


def add_commands(commands: Commands) -> None:
    parser = add(commands, "watch", watch, "show a run's progress, verdicts and pay on a page")
    add_source(parser)
    add_demo(parser)
    add_json(parser)
    option = parser.add_argument
    option("--out", type=path, metavar="FOLDER", help="write the page as static files")
    option("--follow", action="store_true", help="keep the files of --out current")
    option("--host", type=ip_address, default="127.0.0.1", help="(default: %(default)s)")
    option("--port", type=_port, help=f"(default: {USUAL_PORT}, or a free one)")
    option(
        "--speed",
        type=at_least(0.0, float),
        metavar="TOKENS_PER_SECOND",
        help="estimate what a miner of this speed would earn",
    )
    option("--tensorboard", type=path, metavar="FOLDER", help="also log each round there")
    option("--wandb", metavar="[ENTITY/]PROJECT", help="also log each round to Weights & Biases")


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError("must be a number from 0 to 65535")
    return int(text)


def watch(options: Options) -> None:
    from node.observe.trackers import PROJECT_PATTERN

    use_demo(options)
    if not (options.config or options.repo):
        raise ConfigError("name the run with --repo, with --dir, or with a node's --config")
    if options.follow and (options.json or not options.out):
        raise ConfigError("--follow goes with --out, and not with --json")
    if options.wandb and not re.fullmatch(PROJECT_PATTERN, options.wandb):
        raise ConfigError("--wandb takes a project's name, or ENTITY/PROJECT")
    run_async(_watch(options))


@asynccontextmanager
async def _connected(options: Options) -> "AsyncIterator[tuple[Connection, Hub]]":
    async with with_own_devnet(own := copy(options)):
        hub = hub_for(own)
        if not own.network:
            raise Unavailable("give --network")
        async with connection_for(own) as connection:
            yield connection, hub


def _watcher_for(options: Options) -> "Watcher":
    from node.results.watching import Watcher

    hub = hub_for(addressed := copy(options))
    # Only the first look may serve a stopped devnet, whose lock would keep its run from resuming.
    ways = chain([options], repeat(addressed))

    def open_published(run_id: str | None) -> Any:
        (own := copy(next(ways))).run = run_id or options.run
        return open_run(own, needs_records=False)

    return Watcher(
        node=node_folder_of(options),
        open_published=open_published,
        connected=partial(_connected, options),
        on_devnet=not hub.is_public and (addressed.network or "http").startswith("http"),
    )


async def _watch(options: Options) -> None:
    from node.observe.http import serving_site
    from node.observe.trackers import Destinations
    from node.results.showing import Showing, require_own_folder

    if options.out:
        require_own_folder(options.out)
    watcher = _watcher_for(options)
    async with Destinations("watch", options.tensorboard, options.wandb).opened() as trackers:
        await watcher.open()
        showing = Showing(watcher, trackers, options.out, options.speed, progress)
        if options.follow:
            await showing.keep_current(until_final=True)
        elif options.json or options.out:
            await showing.once()
        else:
            ports = [USUAL_PORT, 0] if options.port is None else [options.port]
            async with serving_site(showing.site, str(options.host), ports, "--port") as address:
                print(f"The page is at {address}. Ctrl-C ends it.", flush=True)
                await showing.keep_current(until_final=False)
    if options.json:
        print_json(showing.as_json())
    else:
        print(f"Wrote the page up to round {watcher.head.shown_round} to {options.out}/index.html.")
