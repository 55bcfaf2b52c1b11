"""One optimizer step at a time."""

from collections.abc import Mapping
from math import nan
from typing import Any

import torch
from numpy.typing import NDArray

from node.data.corpus import Batch
from node.protocol.errors import MusterError
from node.protocol.spec import TrainingSpec
from node.reduce.layout import Vector
from node.training.model import LanguageModel
from node.training.optimizers import make_optimizers


class Trainer:
    def __init__(
        self,
        model: LanguageModel,
        spec: TrainingSpec,
        micro_batch: int | None = None,
        bf16: bool = False,
    ) -> None:
        self.model = model
        self.micro_batch = min(micro_batch or spec.batch_size, spec.batch_size)
        self._spec = spec
        self._bf16 = bf16
        self._optimizers = make_optimizers(
            model.parameters, spec, torch.bfloat16 if bf16 else torch.float32
        )

    def weights(self) -> Vector:
        return self.model.weights()

    def set_weights(self, weights: Vector) -> None:
        self.model.set_weights(weights)

    def step(self, batch: Batch, rate: float) -> float:
        """Returns the loss, or NaN without a change to the weights if a gradient is not finite."""
        loss = self._gradients(batch)
        parameters = self.model.parameters.values()
        if not torch.nn.utils.clip_grad_norm_(parameters, self._spec.gradient_clip).isfinite():
            return nan
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        return loss

    def _gradients(self, batch: Batch) -> float:
        while True:
            self.model.module.train().zero_grad()
            try:
                return self._accumulate(batch)
            except torch.OutOfMemoryError:
                if self.micro_batch == 1:
                    raise MusterError("the device has too little memory for one sequence") from None
                self.micro_batch //= 2

    def _accumulate(self, batch: Batch) -> float:
        total = torch.zeros((), device=self.model.device)
        for start in range(0, len(batch), self.micro_batch):
            rows = batch[start : start + self.micro_batch]
            with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._bf16):
                loss = self.model.token_losses(rows).mean() * (len(rows) / len(batch))
            loss.backward()
            total += loss.detach()
        return float(total)

    def optimizer_state(self) -> dict[str, NDArray[Any]]:
        return {
            f"{number}/{index}/{key}": value.cpu().numpy()
            for number, optimizer in enumerate(self._optimizers)
            for index, values in optimizer.state_dict()["state"].items()
            for key, value in values.items()
        }

    def set_optimizer_state(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        states: list[dict[int, dict[str, torch.Tensor]]] = [{} for _ in self._optimizers]
        for name, values in tensors.items():
            number, index, key = name.split("/")
            states[int(number)].setdefault(int(index), {})[key] = torch.tensor(values)
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
