"""A trainer over the ranks of a team, with FSDP2."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from node.data.corpus import Batch
from node.data.masks import count_targets, masked
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.failures.machine import OutOfMemory
from node.protocol.errors import MusterError
from node.protocol.spec import LoraSpec
from node.training.backing_off import backing_off
from node.training.collectives import Collectives
from node.training.compiling import without_compiling
from node.training.losses import Scorer
from node.training.model import LanguageModel, layers_of, load_module
from node.training.team import Order, Team
from node.training.trainer import Trainer


def load_sharded(folder: Path, team: Team, lora: LoraSpec | None, bf16: bool) -> LanguageModel:
    """Shard a model a layer at a time, so that no device ever holds all of it."""
    scorer = Scorer(module := load_module(folder, lora))
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
    for unit in (*layers_of(module), scorer):
        fully_shard(unit, mesh=team.shards, mp_policy=policy)
    return LanguageModel(module, scorer, team.leads)


class ShardedTrainer(Trainer):
    """Each method is collective. On rank 0, it first orders the other ranks to call it too.

    If there is room, each rank keeps the whole model and its gradients through a step. A machine's
    ranks then gather the weights and reduce the gradients once a step, and not in every
    micro-batch. Machines always add up their gradients once a step.
    """

    def __init__(self, team: Team, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._team, model = team, self.model
        self._collectives = Collectives(model.scorer)
        parameters = sum(parameter.numel() for parameter in model.module.parameters())
        whole = (2 if self._bf16 else 4) * parameters + 4 * model.layout.size
        self._kept_bytes = 0
        if whole < self.room() // 2:
            self._kept_bytes = whole
            self._root.set_reshard_after_forward(False)

    @property
    def _root(self) -> FSDPModule:
        assert isinstance(self.model.scorer, FSDPModule)
        return self.model.scorer

    def room(self, ranks: int = 1) -> int:
        return self._team.least(super().room(self._team.per_machine)) - self._kept_bytes

    def _before_pass(self, last: bool) -> None:
        if self._kept_bytes:
            self._root.set_requires_gradient_sync(last)
            self._root.set_reshard_after_backward(last)

    def _has_own_gpu(self) -> bool:
        return False

    def _rounded_layers(self) -> list[Any]:
        """FSDP gathers the weights in bf16 by itself."""
        return []

    def try_pass(self, batch: Batch) -> None:
        """Every rank calls this by itself, and takes the whole batch."""
        try:
            super().try_pass(np.repeat(batch, self._team.size, axis=0))
        except Exception:
            self._root.reset_iter_state()
            raise

    def obey(self) -> Order:
        """Carry out rank 0's orders. Returns the first that is not for this trainer."""
        while True:
            order, (value, rows, columns) = self._team.next_order()
            match order:
                case Order.STEP:
                    with suppress(OutOfMemory):  # Rank 0 reports it, and tries again later.
                        self.step(np.zeros((int(rows), int(columns)), np.int64), value)
                case Order.WEIGHTS:
                    self.weights()
                case Order.SET_WEIGHTS:
                    self.set_weights(None)
                case Order.SHIFT_WEIGHTS:
                    self.shift_weights(None)
                case Order.OPTIMIZER_STATE:
                    self.optimizer_state()
                case Order.SET_OPTIMIZER_STATE:
                    self.set_optimizer_state({"buffers": None} if value else {})
                case Order.LIMIT_WAITS:
                    self._team.limit_waits(value)
                case _:
                    return order

    def step(self, batch: Batch, rate: float) -> float:
        self._team.order(Order.STEP, rate, *batch.shape)
        dist.broadcast(torch.from_numpy(batch), 0)
        return super().step(batch, rate)

    def _all_buffers(self) -> list[tuple[torch.Tensor, slice]]:
        return list(self._buffers())

    def _descend(self, loss: torch.Tensor, rate: float) -> float:
        try:
            return super()._descend(loss, rate)
        except torch.OutOfMemoryError:
            raise MusterError("out of memory in the optimizer: use more GPUs") from None

    def _gradients(self, batch: Batch) -> torch.Tensor:
        """All ranks must make as many passes, so a short share is padded with masked rows."""
        team = self._team
        rows = np.arange(-(-len(batch) // team.size)) * team.size + team.rank
        share, padding = batch[rows % len(batch)], rows >= len(batch)
        share[padding] = masked(share[padding])
        self.model.module.train()
        # FSDP takes the mean of a machine's gradients.
        weight = team.per_machine / count_targets(batch)
        loss = backing_off("one sequence", lambda: self._in_step(share, weight), self._make_room)
        if team.size > team.per_machine:
            for parameter in self.model.parameters.values():
                if isinstance(parameter.grad, DTensor):
                    dist.all_reduce(parameter.grad.to_local(), group=team.replicas)
        dist.all_reduce(loss)
        return loss / team.per_machine

    def _in_step(self, share: Batch, weight: float) -> torch.Tensor:
        """This rank's passes. If any rank runs out of memory, all raise OutOfMemory."""
        parts, loss = self._parts(share), None
        self._forget_gradients()
        self._collectives.begin()
        with suppress(torch.OutOfMemoryError):
            loss = self._accumulate(parts, weight)
        if loss is None:
            self._make_up_for(len(parts))
        if not self._team.least(loss is not None) or loss is None:
            raise OutOfMemory("one sequence")
        return loss

    def _make_up_for(self, passes: int) -> None:
        """The other ranks wait in collectives. As many passes over a few tokens let them finish."""
        self._root.reset_iter_state()
        self._forget_gradients()
        self._collectives.begin_again()
        with without_compiling(self.model.is_compiled):
            self._accumulate([np.zeros((1, 3), np.int64)] * passes, 0)

    def weights(self) -> Vector:
        self._team.order(Order.WEIGHTS)
        return super().weights()

    def set_weights(self, weights: Ranged | None) -> None:
        self._team.order(Order.SET_WEIGHTS)
        super().set_weights(weights)

    def shift_weights(self, change: Ranged | None) -> None:
        self._team.order(Order.SHIFT_WEIGHTS)
        super().shift_weights(change)

    def optimizer_state(self) -> dict[str, NDArray[Any]]:
        self._team.order(Order.OPTIMIZER_STATE)
        return super().optimizer_state()

    def set_optimizer_state(self, tensors: Mapping[str, NDArray[Any] | None]) -> None:
        self._team.order(Order.SET_OPTIMIZER_STATE, bool(tensors))
        super().set_optimizer_state(tensors)
        for tensor, _ in self._buffers() if tensors else ():
            if not tensor.ndim:  # A step count, which is not sharded.
                dist.broadcast(tensor, 0)
