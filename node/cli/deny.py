"""`muster deny`, which edits the list of keys that a node refuses to talk to."""

import json
from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, add_config, address
from node.protocol.errors import ConfigError

if TYPE_CHECKING:
    from node.store.deny import DenyList


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("deny", help="refuse direct connections with a hotkey or coldkey")
    inner = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command, summary in (
        ("add", _add, "deny a key"),
        ("remove", _remove, "allow a key again"),
    ):
        change = add(inner, name, command, summary + ", without a restart")
        change.add_argument("key", metavar="KEY", help="the SS58 address of a hotkey or coldkey")
        add_config(change)
    listing = add(inner, "list", _list, "show the denied keys")
    listing.add_argument("--json", action="store_true")
    add_config(listing)


def _open(options: Options) -> "DenyList":
    from node.config.sources import load_config
    from node.store.deny import DenyList
    from node.store.folder import Folder

    return DenyList(Folder(load_config(options.config).folder).deny)


def _add(options: Options) -> None:
    _open(options).add(address(options.key))
    print(f"{options.key} is denied.")


def _remove(options: Options) -> None:
    denied = _open(options).keys()
    if options.key not in denied:
        raise ConfigError(f"{options.key} is not on the deny list")
    _open(options).remove(options.key)
    print(f"{options.key} is allowed again.")


def _list(options: Options) -> None:
    keys = sorted(_open(options).keys())
    print(json.dumps(keys) if options.json else "\n".join(keys) or "No key is denied.")
