"""Compiling for batches of any size, so that a miner's pacing never waits for the compiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

T = TypeVar("T")


def for_any_rows(function: Callable[..., T]) -> Callable[..., T]:
    """The function, compiled for tensors whose first dimension may vary."""
    compiled = torch.compile(function)

    def call(*arguments: Any, **options: Any) -> T:
        for each in tree_leaves((arguments, options)):
            if isinstance(each, torch.Tensor) and each.ndim:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return compiled(*arguments, **options)

    return call


def without_compiling(strictly: bool) -> AbstractContextManager[object]:
    """If `strictly`, what no compiled code serves runs as it is, in place of being compiled.

    torch wants other code for a single row, and wherever its choice of kernels would change.
    """
    return torch.compiler.set_stance("eager_on_recompile") if strictly else nullcontext()
