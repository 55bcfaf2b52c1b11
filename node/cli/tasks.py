"""`muster eval --tasks`, which scores checkpoints with lm-evaluation-harness."""

import argparse
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli.common import Options, at_least, hub_of, path, print_json, progress, run_async
from node.protocol.errors import ConfigError, Malformed, MusterError, Unavailable, printable

if TYPE_CHECKING:
    from node.hub.client import HubClient
    from node.results.task_scores import AllScores


def add_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument_group("scores on tasks, in place of the loss").add_argument
    option("--tasks", metavar="A,B", help="tasks of lm-evaluation-harness, such as arc_easy,piqa")
    option("--task-path", "--include-path", type=path, metavar="DIR", help="your own tasks' YAML")
    option("--limit", type=at_least(1, int), metavar="N", help="questions of each task (all)")
    option("--shots", type=at_least(0, int), metavar="N", help="examples in each prompt")
    option("--chat", action="store_true", help="ask through the model's chat template")
    option("--batch-size", type=at_least(1, int), default=8, metavar="N", help="(default: 8)")


async def chosen_tags(hub: "HubClient", repo: str, options: Options, scratch: Path) -> list[str]:
    """The tags that `--run` and `--every` pick."""
    from node.results.evaluate import every_nth
    from node.results.finding_runs import tags_of_run
    from node.store.history import run_of_tag

    if not (re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo) and (every := await hub.tags(repo))):
        raise ConfigError(f"{repo} is not a repo with tags")
    tags = await tags_of_run(hub, repo, options.run, scratch)
    if others := set(map(run_of_tag, every)) - {None, *map(run_of_tag, tags)}:
        progress(f"{repo} also holds {', '.join(sorted(map(str, others)))}: name one with --run")
    return every_nth(tags, options.every)


def evaluate(options: Options) -> None:
    from node.results.task_scores import ALL_SCORES, read_scores

    if not options.repos or options.plot:
        raise ConfigError("--tasks needs a repo, and cannot be plotted")
    options.out = options.out or Path("tasks.json")
    scores = read_scores(options.out) if options.out.exists() else {}
    with redirect_stdout(sys.stderr):  # The harness prints its progress.
        failures = _score(options, scores)
    if options.json:
        print_json(ALL_SCORES.dump_python(scores))
    for repo in () if options.json else options.repos:
        for tag, found in scores.get(repo, {}).items():
            for task, metrics in found.tasks.items():
                values = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
                print(printable(f"{repo} {tag} {task}: {values}"))
    if failures:
        raise MusterError(f"{failures} tags could not be scored; a new start tries only those")


def _score(options: Options, scores: "AllScores") -> int:
    from node.results.task_scores import Harness, Settings, write_scores
    from node.runs import starting_model
    from node.training.devices import pick_device

    names, failures = options.tasks.replace(",", " ").split(), 0
    harness = Harness(
        names, options.task_path, str(pick_device(options.device)), options.batch_size
    )
    settings = Settings(limit=options.limit, shots=options.shots, chat=options.chat)
    hub, beside = hub_of(options), options.out.parent if options.out.parent.is_dir() else None
    for repo in options.repos:
        with TemporaryDirectory() as scratch:
            tags = run_async(chosen_tags(hub, repo, options, Path(scratch)))
        for tag in tags:
            known = scores.get(repo, {}).get(tag)
            known = known if known and known.settings == settings else None
            if not (due := [name for name in names if not (known and name in known.asked)]):
                continue
            progress(f"Scoring {repo} {tag}")
            try:
                with TemporaryDirectory(dir=beside) as scratch:
                    model = starting_model.download(hub, repo, tag, Path(scratch))
                    found = harness.score(model, due, settings)
            except (Malformed, Unavailable) as error:
                failures += 1
                progress(f"{repo} {tag}: {error}")
                continue
            if known:
                found.asked, found.tasks = known.asked + due, known.tasks | found.tasks
            scores.setdefault(repo, {})[tag] = found
            write_scores(options.out, scores)
    return failures
