"""What happens when a GPU runs out of memory: the work is tried again in a smaller form."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from node.failures.machine import OutOfMemory

T = TypeVar("T")


def backing_off(
    name: str, work: Callable[[], T], make_room: Callable[[], bool] = lambda: False
) -> T:
    """Try `work` until it fits. Raises OutOfMemory once `make_room` has nothing more to give up."""
    while True:
        try:
            return work()
        except (torch.OutOfMemoryError, OutOfMemory):
            pass  # The error's traceback holds the failed attempt's tensors until this block ends.
        gc.collect()
        torch.cuda.empty_cache()
        if not make_room():
            raise OutOfMemory(name)
