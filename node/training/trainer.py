"""One optimizer step at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import nan
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from node.data.corpus import Batch
from node.data.masks import count_targets
from node.exchange.layout import Vector
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator, Ranged
from node.protocol.spec import TrainingSpec
from node.training import shards
from node.training.backing_off import backing_off
from node.training.compiling import without_compiling
from node.training.devices import free_memory, selected
from node.training.model import LanguageModel
from node.training.needs import activation_bytes, loss_bytes
from node.training.optimizers import Muon, make_optimizers, take_step
from node.training.rounding import rounded


def _read_later(value: torch.Tensor) -> Callable[[], float]:
    """Reading the value does not wait for the kernels that are queued after this call.

    So a GPU works through the optimizer's step while the host makes the next batch.
    """
    if not value.is_cuda:
        return value.item
    copy, copied = value.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(value.device))

    def read() -> float:
        copied.synchronize()
        return copy.item()

    return read


class Trainer:
    """A model and its optimizers.

    It takes steps on the batches it is given, and knows no rounds.
    """

    def __init__(
        self,
        model: LanguageModel,
        spec: TrainingSpec,
        micro_batch: int | None = None,
        bf16: bool = False,
        checkpointing: bool | None = None,
        allocator: Allocator = DEFAULT_ALLOCATOR,
    ) -> None:
        """Activation checkpointing is, unless set, turned on when one sequence does not fit."""
        self.model = model
        self.micro_batch = min(micro_batch or spec.batch_sizes[-1], spec.batch_sizes[-1])
        self._spec, self._bf16, self._allocator = spec, bf16, allocator
        self._may_checkpoint = checkpointing is not False
        self.checkpointing = False
        self.state_on_host = False
        """Whether the optimizers' state waits in the host's memory between their steps."""
        if checkpointing:
            self._checkpoint()
        self._optimizers = make_optimizers(
            model.parameters, spec, torch.bfloat16 if bf16 else torch.float32
        )

    def _checkpoint(self) -> bool:
        module = self.model.module
        if self.checkpointing or not (
            self._may_checkpoint and module.supports_gradient_checkpointing
        ):
            return False
        module.activation_checkpointing_enable({"use_reentrant": False})
        self.checkpointing = True
        return True

    def room(self, ranks: int = 1) -> int:
        """The bytes left for activations, once gradients and optimizer state have theirs."""
        model = self.model
        state = sum(
            (4 if isinstance(optimizer, Muon) else 8) * parameter.numel()
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        )
        copies = 2 * self._bf16 * sum(p.numel() for p in model.module.parameters())  # Autocast's.
        taken: int = (4 * model.layout.size + state + copies) // ranks
        loss = 0 if model.device.type == "cpu" else loss_bytes(self._config, self._bf16)
        return free_memory(model.device, ranks) - taken - loss

    @property
    def _config(self) -> dict[str, Any]:
        return dict(self.model.module.config.get_text_config().to_dict())

    def fit(self, length: int, room: int) -> None:
        """Lower the micro-batch by an estimate.

        Only a GPU lets a failed step be tried again, so a CPU gets the wider margin.
        """
        margin = 2 if self.model.device.type == "cpu" else 1.2

        def fitting() -> int:
            each = activation_bytes(self._config, length, self.checkpointing, self._bf16)
            return int(room / (margin * each))

        if fitting() < 1:
            self._checkpoint()
        self.micro_batch = max(1, min(self.micro_batch, fitting()))

    def weights(self) -> Vector:
        return self.model.weights(self._allocator)

    def set_weights(self, weights: Ranged | None) -> None:
        self.model.set_weights(weights)

    def shift_weights(self, change: Ranged | None) -> None:
        self.model.set_weights(change, adding=True)

    def step(self, batch: Batch, rate: float) -> float:
        """Returns the loss, or NaN without a change to the weights if a gradient is not finite.

        The host waits for the device only once, when all of the step's kernels are queued.
        """
        with self._stepping():
            loss = self._gradients(batch)
            return backing_off("the optimizer", lambda: self._descend(loss, rate))

    def try_pass(self, batch: Batch) -> None:
        """Takes the batch's gradients as a step would, waits for them, and drops them."""
        with self._stepping():
            self._gradients(batch).item()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        try:
            with selected(self.model.device):
                # Made here, so that running out of memory leaves no optimizer's state half made.
                self._all_buffers()
                yield
        finally:
            self._forget_gradients()

    def _descend(self, loss: torch.Tensor, rate: float) -> float:
        parameters = self.model.parameters.values()
        norm = get_total_norm([p.grad for p in parameters if p.grad is not None])
        finite = shards.whole(norm).isfinite().to(loss.device)
        read_loss = _read_later(torch.where(finite, loss, nan))
        clip_grads_with_norm_(parameters, self._spec.gradient_clip, norm)
        for optimizer in self._optimizers:
            take_step(optimizer, rate, finite, self.state_on_host)
        return read_loss()

    def _forget_gradients(self) -> None:
        for parameter in self.model.parameters.values():
            parameter.grad = None

    def _gradients(self, batch: Batch) -> torch.Tensor:
        if not self.model.module.training:
            self.model.module.train()

        def attempt() -> torch.Tensor:
            self._forget_gradients()
            return self._accumulate(self._parts(batch), 1 / count_targets(batch))

        return backing_off("one sequence", attempt, self._make_room)

    def _make_room(self) -> bool:
        if self.micro_batch == 1:
            return self._checkpoint() or self._move_state_to_host()
        self.micro_batch //= 2
        return True

    def _move_state_to_host(self) -> bool:
        if self.state_on_host or not self._has_own_gpu():
            return False
        logging.getLogger(__name__).warning(
            "the GPU is full; the optimizer's state moves to the host's memory"
        )
        self.state_on_host = True
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                state.update({key: values.cpu() for key, values in state.items()})
        return True

    def _has_own_gpu(self) -> bool:
        return bool(self.model.device.type == "cuda")

    def _rounded_layers(self) -> list[Any]:
        """With checkpointing, memory is too short to keep a bf16 copy of every weight."""
        return self.model.linear_layers() if self._bf16 and not self.checkpointing else []

    def _parts(self, batch: Batch) -> list[Batch]:
        return np.split(batch, range(self.micro_batch, len(batch), self.micro_batch))

    def _accumulate(self, parts: list[Batch], weight: float) -> torch.Tensor:
        """The sum of the tokens' losses times `weight`, whose gradients the parameters get."""
        device = self.model.device
        total = torch.zeros((), device=device)
        with rounded(self._rounded_layers()):
            for number, rows in enumerate(parts, 1):
                self._before_pass(last=number == len(parts))
                with (
                    without_compiling(self.model.is_compiled and len(rows) < self.micro_batch),
                    # Autocast's cache would keep every bf16 weight, even with checkpointing.
                    torch.autocast(device.type, torch.bfloat16, self._bf16, cache_enabled=False),
                ):
                    loss = self.model.total_loss(rows) * weight
                loss.backward()
                total += loss.detach().to(device)
        return total

    def _before_pass(self, last: bool) -> None:
        """For a sharded trainer, whose ranks exchange gradients only in a step's last pass."""

    def _buffers(self) -> Iterator[tuple[torch.Tensor, slice]]:
        """Every tensor of optimizer state, made if need be, with its place in one vector."""
        at = 0
        for optimizer in self._optimizers:
            muon = isinstance(optimizer, Muon)
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                state = optimizer.state[parameter]
                place = "cpu" if self.state_on_host else parameter.device
                for key in ("momentum",) if muon else ("step", "exp_avg", "exp_avg_sq"):
                    if key not in state:
                        model = torch.zeros(()) if key == "step" else parameter
                        state[key] = torch.zeros_like(model, device=place)
                    yield state[key], slice(at, at := at + state[key].numel())

    def _all_buffers(self) -> list[tuple[torch.Tensor, slice]]:
        return backing_off("the optimizer", lambda: list(self._buffers()), self._move_state_to_host)

    def optimizer_state(self) -> dict[str, NDArray[Any]]:
        buffers, leads = self._all_buffers(), self.model.leads
        values = self._allocator.blank(buffers[-1][1].stop * leads)
        for tensor, where in buffers:
            shards.store(tensor, values if leads else None, where)
        return {"buffers": values}

    def set_optimizer_state(self, tensors: Mapping[str, NDArray[Any] | None]) -> None:
        """With no tensors, the optimizers start afresh."""
        for optimizer in self._optimizers:
            optimizer.state.clear()
        for tensor, where in self._all_buffers() if tensors else ():
            shards.load(tensor, tensors["buffers"], where)
