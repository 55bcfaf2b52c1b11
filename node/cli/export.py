"""`muster export`, which writes any decided round of a run as a plain model."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, at_least, path, print_json, progress, run_async
from node.cli.source import (
    add_demo,
    add_source,
    hub_for,
    is_current,
    node_folder_of,
    open_run,
    unsure,
    use_demo,
)
from node.protocol.errors import ConfigError, Unavailable
from node.protocol.units import MICRO

if TYPE_CHECKING:
    from node.protocol.head import Head
    from node.results.decided_rounds import DecidedRounds
    from node.results.node_folder import NodeFolder

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_MODEL = "model"


def add_commands(commands: Commands) -> None:
    parser = add(commands, "export", export, "write a run's weights as a plain model")
    option = parser.add_argument
    option(
        "folder",
        nargs="?",
        type=path,
        metavar="FOLDER",
        help="a downloaded checkpoint, or a node's folder",
    )
    option("--out", type=path, required=True, metavar="DIR", help="a new or an empty folder")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--tag", "--revision", help="(default: the newest agreed state)")
    which("--round", type=at_least(0, int), metavar="N", help="any round that is decided")
    which("--best", action="store_true", help="the round with the lowest held-out loss")
    option(
        "--dtype",
        type=lambda name: DTYPES.get(name.lower(), name.lower()),
        choices=list(DTYPES.values()),
        default="float32",
        help="(default: %(default)s, as it was trained)",
    )
    option("--json", action="store_true", help="print the result as JSON")
    add_source(parser)
    add_demo(parser)


def export(options: Options) -> None:
    from node.results.export import require_room
    from node.store.scratch import scratch_beside

    if options.folder and not options.folder.is_dir():
        raise ConfigError(f"{options.folder} is not a folder; for a Hub repo, use --repo")
    require_room(out := options.out.resolve())
    out.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(out) as scratch:
        head = run_async(_export(options, scratch))
        (scratch / _MODEL).replace(out)
    number, loss = head.shown_round, head.loss / MICRO
    if options.best and not head.record:
        progress("Note: no round has lowered the held-out loss, so this is the starting model.")
    if options.json:
        facts = {"run": head.run.id, "round": number, "loss": loss, "dtype": options.dtype}
        print_json(facts | {"folder": str(out)})
    else:
        print(f"Wrote round {number} of run {head.run.id[:12]} to {out}, as {options.dtype}.")
        print(f"That round's held-out loss is {loss:.4f}.")


async def _export(options: Options, scratch: Path) -> "Head":
    from node.results.node_folder import NodeFolder
    from node.store.history import position_of, run_of_tag

    options.step = 0
    if options.tag:
        options.round, options.step = position_of(options.tag)
        options.run = run_of_tag(options.tag)
    if options.folder:
        return await _from_folder(options, NodeFolder.find(options.folder, options.run), scratch)
    use_demo(options)
    node = None if options.step else node_folder_of(options)
    if node and _may_suffice(node, options):
        with suppress(Unavailable):  # It keeps only the last few aggregates.
            return await _from_folder(options, node, scratch)
    try:
        return await _from_hub(options, node, scratch)
    except Unavailable as error:
        if not (node and node.head().record) or options.round is not None:
            raise
        if is_current(node):
            raise
        progress(f"Note: {unsure(node.head().round, error)}", 1000)
    return await _from_folder(options, node, scratch)


def _may_suffice(node: "NodeFolder", options: Options) -> bool:
    head = node.head()
    if options.round is not None:
        return bool(options.round <= head.round)
    return bool(head.record or head.carried) and (head.is_trained or is_current(node))


async def _from_folder(options: Options, node: "NodeFolder | None", scratch: Path) -> "Head":
    from node.results import export
    from node.results.decided_rounds import DecidedRounds

    out, is_chosen = scratch / _MODEL, options.best or options.round is not None
    if options.step or (is_chosen and not node):
        raise ConfigError("that folder holds one state: leave out --tag, --round and --best")
    if not node:
        return await export.export(
            hub_for(options), options.folder, scratch / "genesis", out, options.dtype
        )
    if not is_chosen:
        return export.from_node(node, scratch / "checkpoint", out, options.dtype)
    rounds = DecidedRounds(node.run, node, None, scratch)
    return await _replayed(rounds, await _chosen(rounds, options), options)


async def _from_hub(options: Options, node: "NodeFolder | None", scratch: Path) -> "Head":
    """A checkpoint is taken as it is. Any other round is replayed."""
    from node.protocol.run import tag
    from node.results import export
    from node.results.decided_rounds import DecidedRounds
    from node.results.finding_runs import checkpoints_in

    async with open_run(options, needs_records=False) as (published, _):
        hub, run = published.hub, published.run
        held = await checkpoints_in(hub, published.repos, run)
        at = options.round, options.step
        if options.round is None and not options.best:
            newest = max(each for each in held if not each[1])
            at = newest if newest[0] > (node.head().round if node else 0) else at
        if at in held:
            progress(f"Downloading {tag(run.id, *at)} from {held[at]}")
            await export.download(hub, held[at], run, at, folder := scratch / "checkpoint")
            out = scratch / _MODEL
            return await export.export(hub, folder, scratch / "genesis", out, options.dtype)
        if options.step:
            raise ConfigError(f"{tag(run.id, *at)} is not published: name its miner's --repo")
        rounds = DecidedRounds(run, node, published, scratch)
        if not ((await rounds.newest()).record or run.spec.genesis.carried):
            raise ConfigError(
                f"no decided round of run {run.id[:12]} was found: name a validator's --repo, "
                "or take the starting model with --round 0"
            )
        return await _replayed(rounds, await _chosen(rounds, options), options)


async def _chosen(rounds: "DecidedRounds", options: Options) -> "Head":
    if options.round is None:
        return await (rounds.best() if options.best else rounds.newest())
    return await rounds.after(options.round)


async def _replayed(rounds: "DecidedRounds", head: "Head", options: Options) -> "Head":
    from node.results import export
    from node.store import checkpoint

    state, genesis = await rounds.state(head, progress), await rounds.genesis()
    checkpoint.write_state(folder := rounds.scratch / "checkpoint", genesis, head, state)
    del state  # The export loads the model, and a large one does not fit twice.
    export.from_checkpoint(head, folder, genesis, rounds.scratch / _MODEL, options.dtype)
    if head.round < (options.round or 0):
        progress(f"Note: round {options.round} was void, and kept the weights of the one before.")
    return head
