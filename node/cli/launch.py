"""`muster launch`, which takes an owner from a model and some files to a trained model."""

import argparse
import os
from ipaddress import IPv4Address, IPv6Address, ip_address

from node.cli.common import Commands, Options, add, at_least, path, progress, run_async
from node.cli.source import LAUNCHED


def add_commands(commands: Commands) -> None:
    parser = add(commands, "launch", launch, "train a model on your files, alone or with partners")
    option = parser.add_argument
    option(
        "--model",
        type=os.path.expanduser,
        metavar="NAME_OR_FOLDER",
        help="a model on huggingface.co or in a folder; a config.json starts from scratch",
    )
    option(
        "--data",
        type=path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="tables of questions and answers, chats or texts: files or folders",
    )
    option("--dir", type=path, default=LAUNCHED, metavar="D", help="(default: %(default)s)")
    option("--rounds", type=at_least(1, int), metavar="N", help="(default: by the data's size)")
    option("--partners", type=_partners, metavar="N", help="how many invites to print")
    option("--host", type=_host, metavar="ADDRESS", help="this machine's, as partners reach it")
    option("--spec", type=path, metavar="FILE", help="any keys of a run spec, which then hold")
    option(
        "--wait",
        type=at_least(0.0, float),
        default=120,
        metavar="SECONDS",
        help="for partners at the start, and for one who drops out (default: %(default)s)",
    )


def _partners(text: str) -> int:
    if not (text.isdecimal() and int(text) < 256):
        raise argparse.ArgumentTypeError("must be a number from 0 to 255")
    return int(text)


def _host(text: str) -> IPv4Address | IPv6Address:
    try:
        host = ip_address("127.0.0.1" if text == "localhost" else text.strip())
    except ValueError:
        raise argparse.ArgumentTypeError("must be an IP address, with no name or port") from None
    if host.is_unspecified:
        raise argparse.ArgumentTypeError("must be the one address at which partners reach you")
    return host


def launch(options: Options) -> None:
    from node.launching.home import Order
    from node.launching.launch import Launch

    order = Order(
        options.dir,
        options.model,
        tuple(options.data),
        options.rounds,
        options.partners,
        options.host,
        options.spec,
        options.wait,
    )
    try:
        Launch(order, _say).carry_out(run_async)
    except KeyboardInterrupt:
        progress("Stopped. The same command resumes the run.")
        raise


def _say(line: str) -> None:
    """The run goes on if the reader of its output has gone."""
    try:
        print(line, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
