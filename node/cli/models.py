"""`muster eval`, which measures checkpoints' losses, and `muster inspect`, which sums up files."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli import tasks
from node.cli.common import (
    Commands,
    Options,
    add,
    add_json,
    at_least,
    device,
    hub_of,
    network,
    path,
    print_json,
    progress,
    run_async,
)
from node.cli.source import add_data, data_of
from node.protocol.errors import Malformed, MusterError, Unavailable, printable

if TYPE_CHECKING:
    from node.results.loss_curves import Results

_REPO = r"\w[\w.-]*/\w[\w.-]*"


def add_commands(commands: Commands) -> None:
    evaluating = add(commands, "eval", evaluate, "measure the held-out loss of repos' tags")
    option, positive = evaluating.add_argument, at_least(1, int)
    option("repos", nargs="*", metavar="REPO", help="none: only show or plot the --out file")
    option("--every", type=positive, default=1, metavar="N", help="every Nth tag, and the last")
    option("--out", type=path, help="added to (default: results.json, or tasks.json)")
    option("--run", metavar="ID", help="of a repo with several runs (default: the newest)")
    option("--plot", type=path, nargs="?", const="results.png", metavar="IMAGE", help="draw it")
    add_data(evaluating, "or any text for a repo that is no muster run")
    option("--sequence-length", type=at_least(8, int), default=512, help="for such a repo (512)")
    option("--sequences", type=positive, default=64, help="for such a repo (64)")
    option("--device", type=device, default="auto", help="cpu, cuda or cuda:N")
    tasks.add_options(evaluating)

    inspecting = add(commands, "inspect", inspect, "summarize a checkpoint or a run's file")
    inspecting.add_argument("source", metavar="PATH_OR_REPO")
    inspecting.add_argument("--revision", default="main", help="a repo's tag (default: main)")
    for parser in (evaluating, inspecting):
        parser.add_argument("--hub", metavar="URL", help="(default: huggingface.co, or the devnet)")
        parser.add_argument("--network", type=network, help="a devnet, which is its own Hub")
        add_json(parser)


def inspect(options: Options) -> None:
    from node.results import inspection
    from node.store import checkpoint

    async def download(folder: Path) -> None:
        hub, wanted = hub_of(options), (*inspection.KNOWN_FILES, checkpoint.RUN)
        names = [n for n in await hub.files(options.source, options.revision) if n in wanted]
        await hub.download(options.source, options.revision, names, folder, inspection.MAX_BYTES)

    source = path(options.source)
    local = source.name in inspection.KNOWN_FILES or source.suffix == ".json" or source.exists()
    if local or not re.fullmatch(_REPO, options.source):
        summary = inspection.inspect(source)
    else:
        with TemporaryDirectory() as folder:
            run_async(download(Path(folder)))
            summary = inspection.inspect(Path(folder))
    print_json(summary) if options.json else print("\n".join(inspection.lines(summary)))


def evaluate(options: Options) -> None:
    from node.results.loss_curves import curves_of, plot, read_results

    if options.tasks:
        return tasks.evaluate(options)
    options.out = options.out or Path("results.json")
    if len(options.repos) == 1 and (file := path(options.repos[0])).is_file():
        options.repos, options.out = [], file
    elif options.plot and options.plot.suffix == ".json":  # As in --plot results.json.
        options.out, options.plot = options.plot, options.plot.with_suffix(".png")
    results = read_results(options.out) if options.out.exists() or not options.repos else {}
    failures = run_async(_measure(options, results)) if options.repos else 0
    if options.plot:
        plot(results, options.plot)
        progress(f"Wrote {options.plot}")
    if options.json:
        print_json(results)
    for repo, points in () if options.json else curves_of(results).items():
        (first, start), (last, end) = points[0], points[-1]
        print(printable(f"{repo}: {len(points)} tags, {start:.4f} at {first}, {end:.4f} at {last}"))
    if failures:
        raise MusterError(f"{failures} tags could not be measured; a new start tries only those")


async def _measure(options: Options, results: "Results") -> int:
    from node.protocol.spec import DataSpec
    from node.results.evaluate import Evaluator
    from node.results.loss_curves import write_results
    from node.store.scratch import scratch_beside

    hub, failures = hub_of(options), 0
    plain = DataSpec(sequence_length=options.sequence_length, held_out=options.sequences)
    with (
        scratch_beside(options.out)
        if options.out.parent.is_dir()
        else TemporaryDirectory() as scratch
    ):
        evaluator = Evaluator(hub, data_of(options), plain, options.device, Path(scratch), progress)
        for repo in options.repos:
            tags = await tasks.chosen_tags(hub, repo, options, Path(scratch))
            due = [tag for tag in tags if not results.get(repo, {}).get(tag)]
            for number, tag in enumerate(due, 1):
                try:
                    results.setdefault(repo, {})[tag] = [loss := await evaluator.loss(repo, tag)]
                except (Malformed, Unavailable) as error:
                    failures += 1
                    progress(f"{repo} {tag}: {error}")
                else:
                    write_results(options.out, results)
                    progress(f"{repo} {tag}: {loss:.4f} ({number} of {len(due)})")
    return failures
