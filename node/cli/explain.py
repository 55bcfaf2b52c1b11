"""`muster explain`, which says why a UID got its status and pay in each round."""

import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, at_least, path, run_async
from node.cli.source import add_source, open_run
from node.protocol.errors import ConfigError

if TYPE_CHECKING:
    from node.protocol.record import Record

DEMO = Path("muster-demo")


def add_commands(commands: Commands) -> None:
    parser = add(
        commands, "explain", explain, "say why a UID got its status and pay, round by round"
    )
    parser.add_argument("uid", type=at_least(0, int), metavar="UID")
    add_source(parser)
    parser.add_argument(
        "--dir", type=path, metavar="D", help=f"a demo's folder (default: {DEMO}, if it exists)"
    )
    parser.add_argument(
        "--last", type=at_least(1, int), default=10, metavar="N", help="rounds (default: 10)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print a list with one object per round"
    )


def explain(options: Options) -> None:
    from node.protocol import explanation

    if options.dir or (not (options.config or options.repo) and DEMO.is_dir()):
        options.config = (options.dir or DEMO) / "nodes" / "0" / "config.toml"
    local = _local(options) if options.config and not options.repo else []
    records = local or run_async(_published(options))
    found = [
        explanation.explain(r, e)
        for r in records
        for e in r.entries
        if e.finding.uid == options.uid
    ]
    if not found:
        raise ConfigError(
            f"UID {options.uid} is in no record of rounds {records[0].round} to {records[-1].round}"
        )
    if options.json:
        print(json.dumps([asdict(each) for each in found], indent=2))
        return
    hotkey = None
    for each in found:
        if each.hotkey != hotkey:
            print(f"UID {each.uid} is hotkey {(hotkey := each.hotkey)}")
        print("\n" + "\n  ".join(each.lines()))


def _local(options: Options) -> "list[Record]":
    from node.config.sources import load_config
    from node.store.database import Database
    from node.store.folder import Folder

    if not (file := Folder(load_config(options.config).folder).database).exists():
        return []
    with closing(Database(file, read_only=True)) as database:
        return [record.body for record in database.decided(0, options.last, newest=True)]


async def _published(options: Options) -> "list[Record]":
    async with open_run(options) as (published, _):
        return [(await published.record(n)).body for n in published.rounds()[-options.last :]]
