"""`muster ledger`, which says who earned what, and `muster export`, which writes a plain model."""

import sys
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, at_least, path, print_json, progress, run_async
from node.cli.source import add_demo, add_source, hub_for, node_folder_of, open_run, use_demo
from node.protocol.errors import ConfigError, Unavailable

if TYPE_CHECKING:
    from node.protocol.head import Head
    from node.protocol.run import Run
    from node.results.ledger import Ledger
    from node.results.node_folder import NodeFolder

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_NOT_ASKED = "the Hub cannot tell whether the run went on"


def add_commands(commands: Commands) -> None:
    totals = add(commands, "ledger", ledger, "total each hotkey's tokens, credit and share")
    formats = totals.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the result as JSON")
    formats.add_argument("--csv", action="store_true", help="print the result as CSV")

    exporting = add(commands, "export", export, "write a run's weights as a plain model")
    option = exporting.add_argument
    option(
        "folder",
        nargs="?",
        type=path,
        metavar="FOLDER",
        help="a downloaded checkpoint, or a node's folder",
    )
    option("--out", type=path, required=True, metavar="DIR", help="a new or an empty folder")
    which = exporting.add_mutually_exclusive_group()
    which.add_argument("--tag", "--revision", help="(default: the newest agreed state)")
    which.add_argument("--round", type=at_least(0, int), metavar="N", help="that round's")
    option(
        "--dtype",
        type=lambda name: DTYPES.get(name.lower(), name.lower()),
        choices=list(DTYPES.values()),
        default="float32",
        help="(default: %(default)s, as it was trained)",
    )
    option("--json", action="store_true", help="print the result as JSON")
    for parser in (totals, exporting):
        add_source(parser)
        add_demo(parser)


def ledger(options: Options) -> None:
    use_demo(options)
    found = node.ledger() if (node := node_folder_of(options)) else None
    if not (found and (found.head.round or found.head.carried)):
        found = run_async(_published(options))
    elif not (found.head.final or (node and node.folder.in_use())):
        found = _newer_if_published(options, found)
    if options.json:
        print_json(found.as_json())
    elif options.csv:
        found.write_csv(sys.stdout)
    else:
        print("\n".join(found.table()))


def _newer_if_published(options: Options, stopped: "Ledger") -> "Ledger":
    """A run may have gone on without a node that is stopped."""
    try:
        return run_async(_published(options, stopped))
    except Unavailable as error:
        unsure = f"the node stopped after round {stopped.head.round}, and {_NOT_ASKED}: {error}"
        if options.csv:  # The other forms name their last round, and CSV has no place for it.
            raise Unavailable(f"{unsure}. Leave out --csv for the totals so far") from None
        progress(f"Note: {unsure}", 1000)
        return stopped


async def _published(options: Options, known: "Ledger | None" = None) -> "Ledger":
    from node.results.ledger import Ledger

    async with open_run(options) as (published, _):
        found = known or Ledger(published.run)
        for number in published.rounds():
            if number > found.head.round:
                found.add(await published.record(number))
        return found


def export(options: Options) -> None:
    from node.results.export import require_room

    if options.folder and not options.folder.is_dir():
        raise ConfigError(f"{options.folder} is not a folder; for a Hub repo, use --repo")
    if options.folder and (options.tag or options.round is not None):
        raise ConfigError("a folder holds one state: leave out --tag and --round")
    require_room(out := options.out.resolve())
    out.parent.mkdir(parents=True, exist_ok=True)
    # Beside the result, so that it appears whole or not at all, and on a disk with room for it.
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        head = run_async(_export(options, Path(scratch)))
        (Path(scratch) / "model").replace(out)
    number = head.shown_round
    if options.json:
        facts = {"run": head.run.id, "round": number, "dtype": options.dtype}
        print_json(facts | {"folder": str(out)})
    else:
        print(f"Wrote round {number} of run {head.run.id[:12]} to {out}, as {options.dtype}.")


async def _export(options: Options, scratch: Path) -> "Head":
    from node.protocol.run import tag
    from node.results import export
    from node.results.node_folder import NodeFolder
    from node.store.history import position_of, run_of_tag

    at = None if options.round is None else (options.round, 0)
    if options.tag:
        at, options.run = position_of(options.tag), run_of_tag(options.tag)
    out = scratch / "model"
    if folder := options.folder:
        if node := NodeFolder.find(folder, options.run):
            return export.from_node(node, scratch / "checkpoint", out, options.dtype)
    else:
        use_demo(options)
        if (node := node_folder_of(options)) and await _is_wanted(node, at, options):
            return export.from_node(node, scratch / "checkpoint", out, options.dtype)
        run, repo, at = await _find_checkpoint(options, at)
        progress(f"Downloading {tag(run.id, *at)} from {repo}")
        await export.download(hub_for(options), repo, run, at, folder := scratch / "checkpoint")
    return await export.export(hub_for(options), folder, scratch / "genesis", out, options.dtype)


async def _find_checkpoint(
    options: Options, at: tuple[int, int] | None
) -> "tuple[Run, str, tuple[int, int]]":
    from node.results.finding_runs import find_checkpoint

    async with open_run(copy(options), needs_records=False) as (published, _):
        run = published.run
        return run, *await find_checkpoint(published.hub, published.repos, run, at)


async def _is_wanted(node: "NodeFolder", at: tuple[int, int] | None, options: Options) -> bool:
    """Whether the node's own state is the one that was asked for, or else the newest to be had."""
    head = node.head()
    if at or not (head.record or head.carried):
        return bool(head.record) and at == (head.shown_round, 0)
    if head.is_trained or node.folder.in_use():
        return True
    try:
        return (await _find_checkpoint(options, None))[2] <= (head.round, 0)
    except ConfigError:  # No checkpoint is published yet.
        return True
    except Unavailable as error:
        progress(
            f"Note: the node stopped after round {head.round}, and {_NOT_ASKED}: {error}", 1000
        )
        return True
