"""FSDP's collectives, counted, so that a rank can take a step's passes again from their start."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)


class Collectives:
    """Their order depends only on the number of passes, and not on what is in those."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._count = self._done = 0
        for unit in root.modules():
            if isinstance(unit, FSDPModule):
                unit.set_custom_all_gather(_Gather(self))
                unit.set_custom_reduce_scatter(_Scatter(self))

    def begin(self) -> None:
        self._count = self._done = 0

    def begin_again(self) -> None:
        """Those since `begin` will be left out, as the other ranks are past them."""
        self._count, self._done = 0, self._count

    def is_due(self, output: torch.Tensor) -> bool:
        self._count += 1
        if self._count <= self._done:
            output.zero_()
        return self._count > self._done


class _Gather(DefaultAllGather):
    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def __call__(self, output_tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        is_due = self._collectives.is_due(output_tensor)
        return super().__call__(output_tensor, *arguments, **options) if is_due else None


class _Scatter(DefaultReduceScatter):
    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def __call__(self, output_tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        is_due = self._collectives.is_due(output_tensor)
        return super().__call__(output_tensor, *arguments, **options) if is_due else None
