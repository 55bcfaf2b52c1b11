"""Pieces are independent, so several cores can work on them. No result depends on how many do."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(8, _CORES or 1)
"""More would only wait for memory."""
WORTHWHILE = 1 << 18
"""Parameters a task. Below this, handing it over costs more than it saves."""
_pool = ThreadPoolExecutor(THREADS, "reduce")


def spread(work: Callable[[T], R], items: Sequence[T], size: int) -> list[R]:
    """`work` on each item, which has about `size` parameters. It must not call this in turn."""
    if size < WORTHWHILE or min(THREADS, len(items)) < 2:
        return list(map(work, items))
    tasks = [_pool.submit(work, item) for item in items]
    try:
        return [task.result() for task in tasks]
    finally:
        wait([task for task in tasks if not task.cancel()])  # Nothing runs on after a failure.
