"""Downloading what a run has published on the Hub.

No repo is trusted: callers check what comes back against the run's id or a decided record.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from node.exchange.state import State
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator
from node.ports import Hub
from node.protocol.errors import Malformed, Outdated
from node.protocol.head import Head, NamedState
from node.protocol.run import Run, tag
from node.protocol.wire import MAX_DOCUMENT_BYTES
from node.store import checkpoint, history

T = TypeVar("T")
SMALL_FILE_BYTES = 256 << 20


def _tensor_bytes(run: Run) -> int:
    return 4 * run.spec.genesis.parameters + SMALL_FILE_BYTES


async def download_run(hub: Hub, repo: str, run_id: str | None, revision: str, folder: Path) -> Run:
    await hub.download(repo, revision, [checkpoint.RUN], folder, MAX_DOCUMENT_BYTES)
    return checkpoint.read_run(folder, run_id)


async def download_description(hub: Hub, repo: str, run_id: str, folder: Path) -> Run:
    """The starting checkpoint without its weights."""
    run = await download_run(hub, repo, run_id, tag(run_id, 0), folder)
    names = [checkpoint.CONFIG, *run.spec.genesis.files]
    await hub.download(repo, tag(run_id, 0), names, folder, SMALL_FILE_BYTES)
    checkpoint.check_pinned(folder, run)
    return run


async def download_genesis(hub: Hub, repo: str, run_id: str, folder: Path) -> None:
    run = await download_description(hub, repo, run_id, folder)
    pinned = run.spec.genesis
    names = [*pinned.weights, *(f"{checkpoint.BASE}/{name}" for name in pinned.base)]
    names += [checkpoint.MOMENTUM] if pinned.carried else []
    await hub.download(repo, tag(run_id, 0), names, folder, _tensor_bytes(run) + 4 * pinned.frozen)


def read_genesis(
    folder: Path, run_id: str, allocator: Allocator = DEFAULT_ALLOCATOR
) -> tuple[Run, State]:
    run = checkpoint.read_run(folder, run_id)
    checkpoint.check_pinned(folder, run)
    checkpoint.check_base(folder, run)
    return run, checkpoint.read_state(folder, Head(run), allocator)


async def download_checkpoint(
    hub: Hub, repo: str, run: Run, at: tuple[int, int], folder: Path
) -> None:
    """All files of the checkpoint at (round, step)."""
    names = [checkpoint.CONFIG, *run.spec.genesis.weights, checkpoint.CARD, checkpoint.RUN]
    names += [checkpoint.CONTENTS, *run.spec.genesis.files]
    names += [checkpoint.RECORD] * (at[0] > 0) + [checkpoint.MOMENTUM] * (at[1] == 0)
    await hub.download(repo, tag(run.id, *at), names, folder, _tensor_bytes(run))


async def download_state(
    hub: Hub, repo: str, head: Head | NamedState, folder: Path, allocator: Allocator
) -> State:
    pinned = head.run.spec.genesis
    names = [*pinned.weights] + [checkpoint.MOMENTUM] * bool(head.round or pinned.carried)
    await hub.download(repo, tag(head.run.id, head.round), names, folder, _tensor_bytes(head.run))
    return await asyncio.to_thread(checkpoint.read_state, folder, head, allocator)


def most_update_bytes(run: Run, round_number: int) -> int:
    return _tensor_bytes(run) * run.spec_in(round_number).scoring.max_updates


async def download_part(
    hub: Hub,
    repo: str,
    run: Run,
    round_number: int,
    part: str,
    folder: Path,
    read: Callable[[Path], T],
) -> T:
    """One of a round's files, read and then removed."""
    limits = {history.RECORD: MAX_DOCUMENT_BYTES, history.AGGREGATE: _tensor_bytes(run)}
    name = history.path(run.id, round_number, part)
    await hub.download(
        repo, "main", [name], folder, limits.get(part, most_update_bytes(run, round_number))
    )
    try:
        return await asyncio.to_thread(read, folder / name)
    except Outdated:
        raise
    except Malformed:
        raise Malformed(f"{name} in {repo} is not readable") from None
    finally:
        (folder / name).unlink(missing_ok=True)
