"""`muster ledger`, which says who earned what, and `muster export`, which writes a plain model."""

import sys
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, at_least, path, print_json, progress, run_async
from node.cli.source import add_demo, add_source, hub_for, open_run, use_demo
from node.protocol.errors import ConfigError, Unavailable

if TYPE_CHECKING:
    from node.protocol.record import Head
    from node.results.ledger import Ledger

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_RECORDS_AT_ONCE = 16


def add_commands(commands: Commands) -> None:
    totals = add(commands, "ledger", ledger, "total each hotkey's tokens, credit and share")
    formats = totals.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the result as JSON")
    formats.add_argument("--csv", action="store_true", help="print the result as CSV")

    exporting = add(commands, "export", export, "write a checkpoint as a plain model")
    option = exporting.add_argument
    option("folder", nargs="?", type=path, metavar="FOLDER", help="a downloaded checkpoint")
    option("--out", type=path, required=True, metavar="DIR", help="a new or an empty folder")
    which = exporting.add_mutually_exclusive_group()
    which.add_argument("--tag", "--revision", help="(default: the newest agreed checkpoint)")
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
    found = _local(options) if options.config and not options.repo else None
    found = found or run_async(_published(options))
    if options.json:
        print_json(found.as_json())
    elif options.csv:
        found.write_csv(sys.stdout)
    else:
        print("\n".join(found.table()))


def _local(options: Options) -> "Ledger | None":
    """None unless the node's folder holds every record since the start."""
    from node.config.sources import load_config
    from node.protocol.run import Run
    from node.results.ledger import Ledger
    from node.store import checkpoint
    from node.store.database import Database
    from node.store.folder import Folder

    folder = Folder(load_config(options.config).folder)
    if not (folder.database.exists() and (folder.genesis / checkpoint.RUN).exists()):
        return None
    run = Run.read(checkpoint.read_part(folder.genesis, checkpoint.RUN))
    if not run.id.startswith(options.run or ""):
        return None
    found = Ledger(run)
    with closing(Database(folder.database, read_only=True)) as database, suppress(Unavailable):
        while records := database.decided(found.head.round, _RECORDS_AT_ONCE):
            for record in records:
                found.add(record)
        return found if found.head.round else None
    return None


async def _published(options: Options) -> "Ledger":
    from node.results.ledger import Ledger

    async with open_run(options) as (published, _):
        found = Ledger(published.run)
        for number in published.rounds():
            found.add(await published.record(number))
        return found


def export(options: Options) -> None:
    from node.results.export import require_room

    if options.folder and not options.folder.is_dir():
        raise ConfigError(f"{options.folder} is not a folder; for a Hub repo, use --repo")
    if options.folder and (options.tag or options.round is not None):
        raise ConfigError("a folder holds one checkpoint: leave out --tag and --round")
    require_room(out := options.out.resolve())
    out.parent.mkdir(parents=True, exist_ok=True)
    # Beside the result, so that it appears whole or not at all, and on a disk with room for it.
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        head = run_async(_export(options, Path(scratch)))
        (Path(scratch) / "model").replace(out)
    if options.json:
        facts = {"run": head.run.id, "round": head.round, "dtype": options.dtype}
        print_json(facts | {"folder": str(out)})
    else:
        print(f"Wrote round {head.round} of run {head.run.id[:12]} to {out}, as {options.dtype}.")


async def _export(options: Options, scratch: Path) -> "Head":
    from node.protocol.run import tag
    from node.results import export
    from node.results.finding_runs import find_checkpoint
    from node.store.history import position_of, run_of_tag

    if not (folder := options.folder):
        use_demo(options)
        at = None if options.round is None else (options.round, 0)
        if options.tag:
            at, options.run = position_of(options.tag), run_of_tag(options.tag)
        async with open_run(options, needs_records=False) as (published, _):
            hub, run, folder = published.hub, published.run, scratch / "checkpoint"
            repo, at = await find_checkpoint(hub, published.repos, run, at)
        progress(f"Downloading {tag(run.id, *at)} from {repo}")
        await export.download(hub, repo, run, at, folder)
    out = scratch / "model"
    return await export.export(hub_for(options), folder, scratch / "genesis", out, options.dtype)
