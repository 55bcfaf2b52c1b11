"""Compiling for batches of any size, so that a miner's pacing never waits for the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
OPTIONS: dict[str, Any] = {}


def for_any_rows(function: Callable[..., T]) -> Callable[..., T]:
    """The function, compiled for tensors whose first dimension may have any size above one.

    torch gives a size of one its own code.
    """
    compiled = torch.compile(function, options=OPTIONS)

    def call(*arguments: Any, **options: Any) -> T:
        for each in tree_leaves((arguments, options)):
            if isinstance(each, torch.Tensor) and each.ndim:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return compiled(*arguments, **options)

    return call
