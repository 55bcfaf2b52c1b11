"""Several devices as one miner, with FSDP2. Rank 0 is the node, and tells the others what to do."""

import os
from collections.abc import Mapping
from datetime import timedelta
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from node.data.corpus import Batch
from node.data.masks import count_targets, masked
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.failures.machine import OutOfMemory
from node.protocol.errors import MusterError
from node.protocol.spec import LoraSpec
from node.training.losses import Scorer
from node.training.model import LanguageModel, layers_of, load_module
from node.training.trainer import Trainer

_IDLE = timedelta(days=365)
"""How long the other ranks wait for rank 0 to join, or for an order. It outlasts any outage."""


def patience_for(round_seconds: float) -> timedelta:
    """How long a rank at work waits for the others. A restart then still fits into the round."""
    return timedelta(seconds=min(max(round_seconds / 4, 60), 600))


class _Order(IntEnum):
    STEP = 0
    WEIGHTS = 1
    SET_WEIGHTS = 2
    OPTIMIZER_STATE = 3
    SET_OPTIMIZER_STATE = 4
    LEAVE = 5


def join(cuda: bool) -> torch.device:
    """Returns this rank's device, once all ranks have joined."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    # Orders go over gloo even between GPUs: waiting in NCCL keeps a device busy.
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=_IDLE)
    dist.all_reduce(torch.zeros(1))
    return device


def load_sharded(
    folder: Path, device: torch.device, lora: LoraSpec | None, bf16: bool
) -> LanguageModel:
    """Shard a model a layer at a time, so that no device ever holds all of it."""
    scorer = Scorer(module := load_module(folder, lora))
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*layers_of(module), scorer):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return LanguageModel(module, scorer, leads=dist.get_rank() == 0)


class ShardedTrainer(Trainer):
    """A `Trainer` over several devices.

    Each method is collective. On rank 0, it first orders the other ranks to call it too.

    If there is room, each rank keeps the whole model and its gradients through a step. The ranks
    then gather the weights and reduce the gradients once a step, and not in every micro-batch.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        model = self.model
        parameters = sum(parameter.numel() for parameter in model.module.parameters())
        whole = (2 if self._bf16 else 4) * parameters + 4 * model.layout.size
        self._kept_bytes = 0
        self._orders = dist.group.WORLD
        if whole < self.room() // 2:
            self._kept_bytes = whole
            self._root.set_reshard_after_forward(False)

    def limit_waits(self, patience: timedelta) -> None:
        """From now on a rank that hangs makes the others fail, and so ends the miner.

        Orders get a group of their own, as only the wait for the next one may take any time.
        """
        self._orders = dist.new_group(
            timeout=patience if self.model.leads else _IDLE, backend="gloo"
        )
        sharded: Any = next(iter(self.model.parameters.values()))
        groups: list[Any] = [dist.group.WORLD, sharded.device_mesh.get_group()]
        for group in groups:
            group.set_timeout(patience)

    @property
    def _root(self) -> FSDPModule:
        assert isinstance(self.model.scorer, FSDPModule)
        return self.model.scorer

    def room(self, ranks: int = 1) -> int:
        room = torch.tensor(super().room(dist.get_world_size()))
        dist.all_reduce(room, dist.ReduceOp.MIN)
        return int(room) - self._kept_bytes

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
            super().try_pass(np.repeat(batch, dist.get_world_size(), axis=0))
        except Exception:
            self._root.reset_iter_state()
            raise

    def _order(self, order: _Order, *values: float) -> None:
        if self.model.device.type == "cuda":  # Calls come from a pool of threads.
            torch.cuda.set_device(self.model.device)
        if self.model.leads:
            message = torch.tensor([order, *values, 0, 0, 0][:4], dtype=torch.float64)
            dist.broadcast(message, 0, self._orders)

    def obey(self) -> None:
        """Carry out rank 0's orders, until it dismisses this rank or exits."""
        while True:
            try:
                dist.broadcast(message := torch.zeros(4, dtype=torch.float64), 0, self._orders)
            except RuntimeError:
                return
            order, value, rows, columns = message.tolist()
            match order:
                case _Order.STEP:
                    self.step(np.zeros((int(rows), int(columns)), np.int64), value)
                case _Order.WEIGHTS:
                    self.weights()
                case _Order.SET_WEIGHTS:
                    self.set_weights(None)
                case _Order.OPTIMIZER_STATE:
                    self.optimizer_state()
                case _Order.SET_OPTIMIZER_STATE:
                    self.set_optimizer_state({"buffers": None} if value else {})
                case _Order.LEAVE:
                    return

    def dismiss(self) -> None:
        self._order(_Order.LEAVE)

    def step(self, batch: Batch, rate: float) -> float:
        self._order(_Order.STEP, rate, *batch.shape)
        dist.broadcast(torch.from_numpy(batch), 0)
        try:
            return super().step(batch, rate)
        except (torch.OutOfMemoryError, OutOfMemory):
            # The other ranks are mid-step and cannot start again, so the whole miner must.
            raise MusterError("out of memory: set a lower training.micro_batch") from None

    def _gradients(self, batch: Batch) -> torch.Tensor:
        """All ranks must make as many passes, so a short share is padded with masked rows."""
        ranks = dist.get_world_size()
        rows = np.arange(-(-len(batch) // ranks)) * ranks + dist.get_rank()
        share, padding = batch[rows % len(batch)], rows >= len(batch)
        share[padding] = masked(share[padding])
        self.model.module.train()
        # FSDP takes the mean of the ranks' gradients.
        loss = self._accumulate(share, ranks / count_targets(batch))
        dist.all_reduce(loss)
        return loss / ranks

    def weights(self) -> Vector:
        self._order(_Order.WEIGHTS)
        return super().weights()

    def set_weights(self, weights: Ranged | None) -> None:
        self._order(_Order.SET_WEIGHTS)
        super().set_weights(weights)

    def optimizer_state(self) -> dict[str, NDArray[Any]]:
        self._order(_Order.OPTIMIZER_STATE)
        return super().optimizer_state()

    def set_optimizer_state(self, tensors: Mapping[str, NDArray[Any] | None]) -> None:
        self._order(_Order.SET_OPTIMIZER_STATE, bool(tensors))
        super().set_optimizer_state(tensors)
        for tensor, _ in self._buffers() if tensors else ():
            if not tensor.ndim:  # A step count, which is not sharded.
                dist.broadcast(tensor, 0)
