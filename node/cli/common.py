"""What the commands share."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Coroutine
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from node.observe.secrecy import admit_token, masked
from node.protocol.errors import ConfigError, MusterError, printable

if TYPE_CHECKING:
    from node.config.schema import NodeConfig
    from node.hub.client import HubClient

T = TypeVar("T")
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Options = argparse.Namespace


def add(
    commands: Commands, name: str, command: Callable[[Options], None], summary: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=summary, description=summary[0].upper() + summary[1:] + "."
    )
    parser.set_defaults(command=command)
    return parser


def add_config(parser: argparse.ArgumentParser, required: bool = True) -> None:
    default = os.environ.get("MUSTER_CONFIG")
    parser.add_argument(
        "--config",
        type=path,
        default=default,
        required=required and not default,
        metavar="FILE",
        help="a node's config (default: $MUSTER_CONFIG)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def progress(line: str, limit: int = 300) -> None:
    indent = " " * (len(line) - len(line.lstrip(" ")))
    print(indent + printable(masked(line), limit), file=sys.stderr, flush=True)


def confirm(options: Options, question: str) -> None:
    """Raises unless the user answers yes, or has given `--yes`."""
    if not options.yes:
        print(
            f"{question} [y/N] ",
            end="",
            file=sys.stderr if vars(options).get("json") else None,
            flush=True,
        )
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise MusterError("nothing was published: answer yes, or give --yes")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    """Add btcli's options, under both their present and their earlier names."""
    option = parser.add_argument
    option("--network", "-n", help="finney, test, a ws:// node or a devnet's address")
    add_wallet(parser)


def add_wallet(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--wallet", "--wallet-name", "-w", dest="wallet_name", metavar="NAME")
    option("--wallet-hotkey", "--hotkey", "-H", metavar="NAME", help="the hotkey in that wallet")
    option("--wallet-path", type=path, metavar="PATH", help="(default: ~/.bittensor/wallets)")


def overrides(options: Options) -> dict[str, object]:
    flags = vars(options)
    found = {
        "network": flags.get("network"),
        "wallet.name": flags.get("wallet_name"),
        "wallet.hotkey": flags.get("wallet_hotkey"),
        "wallet.path": flags.get("wallet_path") and flags["wallet_path"].resolve(),
    }
    return {key: value for key, value in found.items() if value}


def config_of(options: Options) -> "NodeConfig":
    from node.config.sources import load_config

    return load_config(options.config, overrides(options))


def hub_of(options: Options) -> "HubClient":
    from node.config.schema import hub_endpoint
    from node.hub.client import HubClient

    where = options.network, options.hub
    return HubClient(hub_endpoint(*where), token_in_environment(*where), patient=True)


def data_hub_of(options: Options, hub: "HubClient") -> "HubClient":
    """Where the run's data sets are. The token of `hub` goes to no other Hub."""
    from node.hub.client import HubClient

    elsewhere = options.data_hub and options.data_hub.rstrip("/") != hub.api.endpoint
    return HubClient(options.data_hub, None) if elsewhere else hub


def token_in_environment(network: str | None, hub: str | None) -> str | None:
    """The Hub token of a command that reads no config."""
    from node.config.schema import hub_token

    return hub_token(network, hub, _variable("MUSTER_HUB__TOKEN"))


def chain_token_in_environment(network: str | None, hub: str | None) -> str | None:
    from node.config.schema import is_own_hub

    of_its_hub = token_in_environment(network, hub) if is_own_hub(network, hub) else None
    return _variable("MUSTER_CHAIN__TOKEN") or of_its_hub


def _variable(name: str) -> str | None:
    return admit_token(os.environ.get(name), name)


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def as_seen_from(config: Path, data: Path) -> Path:
    """Relative if it lies beside the config, so that both can be moved or mounted elsewhere."""
    place, home = data.parent.resolve() / data.name, config.parent.resolve()
    return place.relative_to(home) if place.is_relative_to(home) else place


def at_least(least: T, kind: Callable[[str], T]) -> Callable[[str], T]:
    def number(text: str) -> T:
        value: Any = kind(text)
        if not (isfinite(value) and least <= value < 2**31):
            raise argparse.ArgumentTypeError(f"must be at least {least}, and under 2^31")
        return kind(text)

    return number


def network(text: str) -> str:
    from node.config.schema import check_network

    try:
        return check_network(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text.lower()):
        raise argparse.ArgumentTypeError("must be auto, cpu, cuda or cuda:N")
    return text.lower()


def address(text: str) -> str:
    from node.chain.keys import is_address

    if not is_address(text):
        raise ConfigError(f"{text} is not an SS58 address")
    return text


def run_async(work: Coroutine[Any, Any, T], cancel_on_signal: bool = True) -> T:
    """Like asyncio.run, but SIGTERM also cleans up, and threads at work are not waited for."""
    import asyncio
    import signal

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(work)

    def cancel() -> None:
        if not task.cancelling():  # A second Ctrl-C must not cut the cleaning up short.
            task.cancel()

    endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    for number in endings if cancel_on_signal else ():
        if signal.getsignal(number) is not signal.SIG_IGN or number is not signal.SIGHUP:
            loop.add_signal_handler(number, cancel)
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for number in endings:
            loop.remove_signal_handler(number)
