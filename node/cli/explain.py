"""`muster explain`, which says why a UID got its status and pay in each round."""

import json
from contextlib import closing
from dataclasses import asdict, fields
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from node.cli.common import Commands, Options, add, at_least, run_async
from node.cli.source import add_demo, add_source, node_folder_of, open_run, use_demo
from node.protocol.errors import ConfigError

if TYPE_CHECKING:
    from node.protocol.explanation import Explanation
    from node.protocol.record import Record
    from node.protocol.run import Run
    from node.protocol.voids import VoidRound
    from node.protocol.wire import Signed


def add_commands(commands: Commands) -> None:
    parser = add(
        commands, "explain", explain, "say why a UID got its status and pay, round by round"
    )
    parser.add_argument("uid", type=at_least(0, int), metavar="UID")
    add_source(parser)
    add_demo(parser)
    parser.add_argument(
        "--last", type=at_least(1, int), default=10, metavar="N", help="rounds (default: 10)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print a list with one object per round"
    )


def explain(options: Options) -> None:
    from node.old_formats import format_2, reading
    from node.protocol import explanation
    from node.protocol.head import Head

    use_demo(options)
    run, signed, voids = _local(options)
    if not (signed or voids):
        run, signed = run_async(_published(options))
    children = {each.body.parent: each.body for each in signed}
    if run and signed and Head(run, signed[-1]).is_closing:
        signed = signed[:-1]
    signed = signed[-options.last :]
    records = [each.body for each in signed]
    since = records[0].parent_round if records else 0
    voids = [void for void in voids if void.round > since][-options.last :]
    if run and not run.is_current:
        voids = [format_2.EarlierVoid(**vars(void)) for void in voids]
    found = [
        reading.explain(r, e, children.get(r.digest))
        for r in signed
        for e in r.body.entries
        if e.finding.uid == options.uid
    ]
    if records and not found:
        raise ConfigError(
            f"UID {options.uid} is in no record of rounds {records[0].round} to {records[-1].round}"
        )
    if options.json:
        blank = dict.fromkeys(field.name for field in fields(explanation.Explanation))
        rows = [*map(asdict, found), *(blank | _as_row(void, options.uid) for void in voids)]
        print(json.dumps(sorted(rows, key=itemgetter("round")), indent=2))
    else:
        _print(found, _void_paragraphs(records, voids))


def _as_row(void: "VoidRound", uid: int) -> dict[str, Any]:
    """A void round under the keys of a verdict, so that every object of the list has the same."""
    words = {"status": "VOID", "reason": void.cause, "meaning": void.meaning, "remedy": void.remedy}
    return {"round": void.round, "uid": uid, "credit": 0} | words


def _void_paragraphs(records: "list[Record]", voids: "list[VoidRound]") -> dict[int, str]:
    """By round. The records show which rounds were void, but only a node that ran knows why."""
    paragraphs = {
        void.round: f"round {void.round}: void, as {void.meaning}.\n  To do: {void.remedy}"
        for void in voids
    }
    for record in records:
        first, last = record.parent_round + 1, record.round - 1
        if first <= last and last not in paragraphs:
            span = f"round {first}" if first == last else f"rounds {first} to {last}"
            paragraphs[last] = f"{span}: void. A node that ran then has the cause: use --config."
    return paragraphs


def _print(found: "list[Explanation]", paragraphs: dict[int, str]) -> None:
    verdicts, hotkey = {each.round: each for each in found}, None
    for number in sorted({*verdicts, *paragraphs}):
        if (each := verdicts.get(number)) and each.hotkey != hotkey:
            print(f"UID {each.uid} is hotkey {(hotkey := each.hotkey)}")
        print("\n" + ("\n  ".join(each.lines()) if each else paragraphs[number]))


def _local(options: Options) -> "tuple[Run | None, list[Signed[Record]], list[VoidRound]]":
    """The run in the node's folder, its newest records, and its void rounds.

    Here and from the Hub there is one record more than was asked for, as the last may be closing.
    """
    from node.config.sources import load_config
    from node.store.database import Database
    from node.store.folder import Folder

    if options.repo or not options.config:
        return None, [], []
    config, node = load_config(options.config), node_folder_of(options)
    file = (node.folder if node else Folder(config.folder)).database
    if not (file.exists() and (node or config.run.id.startswith(options.run or ""))):
        return None, [], []
    with closing(Database(file, read_only=True)) as database:
        records = database.decided(0, options.last + 1, newest=True)
        return node.run if node else None, records, database.voids()


async def _published(options: Options) -> "tuple[Run, list[Signed[Record]]]":
    async with open_run(options) as (published, _):
        numbers = published.rounds()[-options.last - 1 :]
        return published.run, [await published.record(number) for number in numbers]
