"""Finds a run in a repo that may hold several, and a checkpoint among a run's tags."""

import re
from collections.abc import Iterable
from pathlib import Path

from node.old_formats.reading import read_run
from node.ports import Hub
from node.protocol.errors import ConfigError, Malformed, printable
from node.protocol.run import Run
from node.protocol.wire import MAX_DOCUMENT_BYTES
from node.publishing.archive import download_run
from node.store import history
from node.store.history import run_of_tag

BASE_TAG = "base-"
"""Begins the tag of a LoRA run's base model, which is no checkpoint."""
MAX_RUNS = 64
"""The most runs of one repo that are compared in search of the newest."""


def require_run(run: Run, wanted: str | None) -> None:
    """`wanted` is a run's id, or the start of it."""
    if not run.id.startswith((wanted or "").strip().lower()):
        raise Malformed(printable(f"the run spec is that of run {run.id}, not of {wanted}"))


async def find_run(
    hub: Hub, repo: str, wanted: str | None, scratch: Path, tagged: bool = False
) -> Run:
    """The run whose id begins as `wanted` does or, without that, the one that started last.

    Before its first checkpoint, a validator's repo has a run's spec only beside the rounds. With
    `tagged`, such a run is passed over.
    """
    tags = {short: name for name in await hub.tags(repo) if (short := run_of_tag(name))}
    described = [] if tagged else history.described_runs(await hub.files(repo))
    untagged = [short for short in described if short not in tags]

    async def read(short: str | None) -> Run:
        if not (short and short in untagged):
            return await download_run(hub, repo, None, tags.get(short or "", "main"), scratch)
        await hub.download(repo, "main", [history.spec_path(short)], scratch, MAX_DOCUMENT_BYTES)
        require_run(run := read_run((scratch / history.spec_path(short)).read_bytes()), short)
        return run

    known = [*tags, *untagged]
    if wanted:
        fitting = [short for short in known if short.startswith(wanted.strip().lower()[:12])]
        if len(fitting) > 1 or (known and not fitting):
            problem = "several runs that begin with" if fitting else "no checkpoint of run"
            raise ConfigError(printable(f"{repo} has {problem} {wanted}, but {', '.join(known)}"))
        require_run(run := await read(next(iter(fitting), None)), wanted)
        return run
    # Of runs with the same first block, the one that was pushed to last is taken.
    runs = [await read(None)] if tags or not untagged else []
    others = [short for short in known if short not in (run.id[:12] for run in runs)]
    runs += [await read(short) for short in others[:MAX_RUNS]]
    return max(runs, key=lambda run: run.spec.schedule.start_block or 0)


async def tags_of_run(hub: Hub, repo: str, wanted: str | None, scratch: Path) -> list[str]:
    """A repo's tags, without those of all its runs but the wanted or the newest one."""
    tags = [name for name in await hub.tags(repo) if not re.fullmatch(BASE_TAG + r"\w{12}", name)]
    if not wanted and len(set(map(run_of_tag, tags)) - {None}) < 2:
        return tags
    run = await find_run(hub, repo, wanted, scratch, tagged=True)
    return [name for name in tags if run_of_tag(name) in (None, run.id[:12])]


async def checkpoints_in(hub: Hub, repos: Iterable[str], run: Run) -> dict[tuple[int, int], str]:
    """For each (round, step) that has a checkpoint, a repo that holds it."""
    held: dict[tuple[int, int], str] = {}
    for repo in repos:
        for each in history.checkpoints(run.id, await hub.tags(repo)):
            held.setdefault(each, repo)
    return {(0, 0): run.spec.genesis.repo} | held


async def agreed_checkpoints(hub: Hub, repos: Iterable[str], run: Run) -> dict[int, str]:
    """By round, and without the miners' own."""
    held = await checkpoints_in(hub, repos, run)
    return {number: repo for (number, step), repo in held.items() if not step}
