"""`muster devnet`, which serves a local chain and Hub, and its `register` and `adversary`."""

import json
from argparse import SUPPRESS
from contextlib import suppress

from node.cli import daemons
from node.cli.common import (
    Commands,
    Options,
    add,
    add_config,
    add_wallet,
    address,
    at_least,
    path,
    run_async,
)
from node.cli.demo import KINDS
from node.protocol.errors import ConfigError

DEFAULT_FOLDER = "muster-devnet"


def add_commands(commands: Commands) -> None:
    parser = add(commands, "devnet", serve, "run a local chain and Hub")
    option, seconds = parser.add_argument, at_least(0.01, float)
    option("--dir", type=path, default=DEFAULT_FOLDER, help="its data (default: %(default)s)")
    option("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    option("--port", type=at_least(0, int), help="0 picks a free one (default: the last, or 9955)")
    option("--netuid", type=at_least(0, int), default=1, help="of a new chain (default: 1)")
    option("--seed", help="makes a new chain's block hashes repeatable, and so predictable")
    pace = parser.add_mutually_exclusive_group()
    pace.add_argument(
        "--block-time", type=seconds, default=1.0, metavar="SECONDS", help="(default: 1)"
    )
    pace.add_argument(
        "--on-demand", action="store_true", help="make a block when all clients wait for one"
    )
    option(
        "--max-hold",
        type=seconds,
        default=300,
        metavar="SECONDS",
        help="how long one may take (default: 300)",
    )
    inner = parser.add_subparsers(title="commands", metavar="[COMMAND]")

    registering = add(inner, "register", register, "register a hotkey on a running devnet")
    option = registering.add_argument
    option(
        "--dir", type=path, default=SUPPRESS, help=f"the devnet's data (default: {DEFAULT_FOLDER})"
    )
    option(
        "address",
        nargs="?",
        help="a hotkey's SS58 address; or --wallet, which is made if need be",
    )
    add_wallet(registering)
    option("--coldkey", help="its SS58 address (default: the hotkey's)")
    option(
        "--stake", type=at_least(0.0, float), default=0, help="any stake brings a validator permit"
    )
    option("--replace", type=at_least(0, int), metavar="UID", help="take over this UID")
    option("--namespace", help="the Hub namespace to give a token for (default: uid-UID)")

    cheat = add(
        inner, "adversary", lambda o: daemons.serve(o, False, o.kind), "run a dishonest miner"
    )
    cheat.add_argument("kind", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    add_config(cheat)


def serve(options: Options) -> None:
    from node.devnet import server

    port = options.port
    if port is None:
        port = 9955
        with suppress(ConfigError, ValueError):
            port = int(server.address_of(options.dir).rpartition(":")[2])
    if port >= 2**16:
        raise ConfigError(f"{port} is not a port")
    pace = None if options.on_demand else options.block_time
    settings = server.Options(
        options.host, port, options.netuid, pace, options.max_hold, options.seed
    )

    async def run() -> None:
        async with server.running(options.dir, settings) as (where, blocks):
            print(f"The chain and the Hub are at {where}", flush=True)
            await blocks

    with suppress(KeyboardInterrupt):
        run_async(run())


def register(options: Options) -> None:
    from node.chain.connection import Connection
    from node.chain.keys import Key
    from node.devnet import server
    from node.devnet.tokens import Tokens

    if bool(options.address) == bool(options.wallet_name):
        raise ConfigError("give either a hotkey's address or --wallet")
    where, tokens = server.address_of(options.dir), Tokens.in_folder(options.dir)
    wallets = options.wallet_path or path("~/.bittensor/wallets")
    wallet = wallets, options.wallet_name, options.wallet_hotkey or "default"
    hotkey = address(options.address) if options.address else Key.load_or_create(*wallet).hotkey
    coldkey = options.coldkey and address(options.coldkey)

    async def run() -> int:
        async with Connection([where]) as chain:
            uid = await server.register(
                chain, tokens, hotkey, options.stake, coldkey, options.replace
            )
            await chain.wait(await chain.head(fresh=True) + 1)
            return uid

    uid = run_async(run())
    namespace = options.namespace or f"uid-{uid}"
    result = {"uid": uid, "hotkey": hotkey, "network": where, "hub_namespace": namespace}
    print(json.dumps(result | {"hub_token": tokens.for_namespace(namespace)}, indent=2))
