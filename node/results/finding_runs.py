"""Finds a run in a repo that may hold several, and a checkpoint among a run's tags."""

import re
from collections.abc import Iterable
from pathlib import Path

from node.ports import Hub
from node.protocol.errors import ConfigError, Malformed, printable
from node.protocol.run import Run, tag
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


async def find_run(hub: Hub, repo: str, wanted: str | None, scratch: Path) -> Run:
    """The run whose id begins as `wanted` does or, without that, the one that started last."""
    tags = {short: name for name in await hub.tags(repo) if (short := run_of_tag(name))}
    if wanted:
        start = wanted.strip().lower()
        fitting = [name for short, name in tags.items() if short.startswith(start[:12])]
        if len(fitting) > 1 or (tags and not fitting):
            problem = "several runs that begin with" if fitting else "no checkpoint of run"
            raise ConfigError(printable(f"{repo} has {problem} {wanted}, but {', '.join(tags)}"))
        run = await download_run(hub, repo, None, next(iter(fitting), "main"), scratch)
        require_run(run, wanted)
        return run
    # Of runs with the same first block, the one that was pushed to last is taken.
    runs = [await download_run(hub, repo, None, "main", scratch)]
    for name in [name for short, name in tags.items() if short != runs[0].id[:12]][:MAX_RUNS]:
        runs.append(await download_run(hub, repo, None, name, scratch))
    return max(runs, key=lambda run: run.spec.schedule.start_block or 0)


async def tags_of_run(hub: Hub, repo: str, wanted: str | None, scratch: Path) -> list[str]:
    """A repo's tags, without those of all its runs but the wanted or the newest one."""
    tags = [name for name in await hub.tags(repo) if not re.fullmatch(BASE_TAG + r"\w{12}", name)]
    if not wanted and len(set(map(run_of_tag, tags)) - {None}) < 2:
        return tags
    run = await find_run(hub, repo, wanted, scratch)
    return [name for name in tags if run_of_tag(name) in (None, run.id[:12])]


async def find_checkpoint(
    hub: Hub, repos: Iterable[str], run: Run, at: tuple[int, int] | None
) -> tuple[str, tuple[int, int]]:
    """A repo that holds the checkpoint at (round, step). Without one, the newest agreed state."""
    held: dict[tuple[int, int], str] = {}
    for repo in repos:
        for each in history.checkpoints(run.id, await hub.tags(repo)):
            held.setdefault(each, repo)
    held.setdefault((0, 0), run.spec.genesis.repo)
    agreed = sorted(each for each in held if each[1] == 0)
    if at is None and agreed[-1] == (0, 0):
        raise ConfigError(
            f"no trained checkpoint of run {run.id[:12]} was found: name a validator's --repo, "
            f"or take the starting model with --tag {tag(run.id, 0)}"
        )
    if (at := at or agreed[-1]) not in held:
        rounds = ", ".join(str(number) for number, _ in agreed[-12:])
        raise ConfigError(f"{tag(run.id, *at)} is not published; the last rounds are {rounds}")
    return held[at], at
