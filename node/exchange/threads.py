"""Pieces are independent, so several cores can work on them. No result depends on how many do."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(8, _CORES or 1)
"""Further threads would only wait for memory."""
WORTHWHILE = 1 << 18
"""The fewest parameters for which handing a task to a thread saves more than it costs."""
_pool = ThreadPoolExecutor(THREADS, "reduce")


def spread(work: Callable[[T], R], items: Sequence[T], size: int) -> list[R]:
    """Run `work` on each item, of about `size` parameters. `work` must not call `spread`."""
    if size < WORTHWHILE or min(THREADS, len(items)) < 2:
        return list(map(work, items))
    tasks = [_pool.submit(work, item) for item in items]
    try:
        return [task.result() for task in tasks]
    finally:
        wait([task for task in tasks if not task.cancel()])  # Nothing runs on after a failure.
