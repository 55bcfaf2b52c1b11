"""`muster devnet`, which serves a local chain and Hub, and the commands that act on one."""

import json
import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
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
    progress,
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
    option(
        "--min-block-time",
        type=at_least(0.0, float),
        default=0,
        metavar="SECONDS",
        help="with --on-demand, the least time between blocks (default: 0)",
    )
    option(
        "--rate-limit",
        type=seconds,
        metavar="N",
        help="chain requests a second from one address (default: any number)",
    )
    _add_settings(parser)
    inner = parser.add_subparsers(title="commands", metavar="[COMMAND]")

    registering = add(inner, "register", register, "register a hotkey on a running devnet")
    option = registering.add_argument
    _add_folder(registering)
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

    swapping = add(inner, "swap", swap, "move a UID to a new hotkey, on a running devnet")
    _add_folder(swapping)
    swapping.add_argument("old", metavar="OLD", help="the SS58 address that has the UID")
    swapping.add_argument("new", metavar="NEW", help="the one to move it to")

    ending = add(inner, "withdraw", withdraw, "end someone's access to a running devnet")
    _add_folder(ending)
    ending.add_argument("name", metavar="NAME", help="a hotkey's SS58 address, or a Hub namespace")
    ending.add_argument("--undo", action="store_true", help="give the access back")

    cheat = add(
        inner, "adversary", lambda o: daemons.serve(o, False, o.kind), "run a dishonest miner"
    )
    cheat.add_argument("kind", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    add_config(cheat)


def _add_folder(parser: ArgumentParser) -> None:
    purpose = f"the devnet's data (default: {DEFAULT_FOLDER})"
    parser.add_argument("--dir", type=path, default=SUPPRESS, help=purpose)


def _add_settings(parser: ArgumentParser) -> None:
    option = parser.add_argument_group("the subnet's settings, which stay once given").add_argument
    for name, metavar, purpose in (
        ("tempo", "BLOCKS", "the length of an epoch (default: 360)"),
        ("finality-lag", "BLOCKS", "(default: 2)"),
        ("immunity", "BLOCKS", "how long a newcomer is safe from eviction (default: 5000)"),
        ("activity-cutoff", "BLOCKS", "how long weights count (default: 5000 per 360 of tempo)"),
        ("max-uids", "N", "(default: 256)"),
        ("least-weights", "N", "how many UIDs a validator must name (default: 1)"),
    ):
        option(f"--{name}", type=at_least(0, int), metavar=metavar, help=purpose)
    option("--owner", metavar="COLDKEY", help="the SS58 address of the subnet's owner")
    option("--commit-reveal", action=BooleanOptionalAction, help="of weights (default: on)")
    option("--burn-commitments", action=BooleanOptionalAction, help="and so refuse free ones")


def _changed_settings(options: Options) -> dict[str, object]:
    from pydantic import ValidationError

    from node.devnet.settings import Settings

    given = {k: v for k, v in vars(options).items() if k in Settings.model_fields and v is not None}
    if options.owner:
        given["owner"] = address(options.owner)
    try:
        Settings.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ConfigError(f"--{str(fault['loc'][0]).replace('_', '-')}: {fault['msg']}") from None
    return given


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
        options.host,
        port,
        options.netuid,
        pace,
        options.max_hold,
        options.seed,
        options.rate_limit,
        _changed_settings(options),
        options.min_block_time,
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
    from node.devnet.tokens import NAMESPACE, Tokens

    if options.namespace and not re.fullmatch(NAMESPACE, options.namespace):
        raise ConfigError("--namespace takes up to 41 letters, digits, dots, dashes or underscores")
    if bool(options.address) == bool(options.wallet_name):
        raise ConfigError("give either a hotkey's address or --wallet")
    where, tokens = server.address_of(options.dir), Tokens.in_folder(options.dir)
    wallets = options.wallet_path or path("~/.bittensor/wallets")
    wallet = wallets, options.wallet_name, options.wallet_hotkey or "default"
    hotkey = address(options.address) if options.address else Key.load_or_create(*wallet).hotkey
    coldkey = options.coldkey and address(options.coldkey)

    async def run() -> int:
        async with Connection([where], token=tokens.host) as chain:
            uid = await server.register(
                chain, tokens, hotkey, options.stake, coldkey, options.replace
            )
            await chain.wait_for_writes()
            if note := options.stake and await server.awaited_permit(chain, uid):
                progress(note)
            return uid

    uid = run_async(run())
    namespace = options.namespace or f"uid-{uid}"
    result = {"uid": uid, "hotkey": hotkey, "network": where, "hub_namespace": namespace}
    print(json.dumps(result | {"hub_token": tokens.for_namespace(namespace, hotkey)}, indent=2))


def swap(options: Options) -> None:
    from node.chain.connection import Connection
    from node.devnet import server
    from node.devnet.tokens import Tokens

    old, new, where = address(options.old), address(options.new), server.address_of(options.dir)
    tokens = Tokens.in_folder(options.dir)

    async def run() -> int:
        async with Connection([where], token=tokens.host) as chain:
            uid = await server.swap(chain, tokens, old, new)
            await chain.wait_for_writes()
            return uid

    print(json.dumps({"uid": run_async(run()), "hotkey": new}, indent=2))


def withdraw(options: Options) -> None:
    from node.chain.keys import is_address
    from node.devnet import server
    from node.devnet.access import Change
    from node.devnet.tokens import NAMESPACE, Tokens
    from node.runs.invite_client import change_access

    if not (is_address(name := options.name) or re.fullmatch(NAMESPACE, name)):
        raise ConfigError("that is neither a hotkey's SS58 address nor a Hub namespace")
    where, tokens = server.address_of(options.dir), Tokens.in_folder(options.dir)
    change = Change(restore=(name,)) if options.undo else Change(withdraw=(name,))
    policy = run_async(change_access(where, tokens.host, change))
    print(json.dumps({"withdrawn": policy.withdrawn}, indent=2))
