"""The device's half of the probe: each sequence's whitened gradient, times directions."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from node.data.corpus import Batch
from node.exchange.layout import Vector
from node.exchange.vectors import Ranged
from node.training import shards
from node.training.backing_off import backing_off
from node.training.model import LanguageModel
from node.training.row_gradients import RowGradients
from node.training.whitening import inverse_root, unit_rows

P = ParamSpec("P")
T = TypeVar("T")


def _within_memory(
    method: Callable[Concatenate["GradientMeter", P], T],
) -> Callable[Concatenate["GradientMeter", P], T]:
    """If the device runs out of memory, try again with more kept in the host's."""

    def tried(meter: "GradientMeter", /, *arguments: P.args, **options: P.kwargs) -> T:
        def attempt() -> T:
            with torch.autograd.graph.save_on_cpu() if meter.uses_host else nullcontext():
                return method(meter, *arguments, **options)

        return backing_off("judging", attempt, meter.turn_to_host)

    return tried


class GradientMeter:
    """Works for any architecture, as it looks only at the gradients of parameters.

    A parameter with more than two dimensions, such as a layer's experts, is a stack of matrices.
    """

    def __init__(self, model: LanguageModel, bf16: bool = False) -> None:
        self.model, self._bf16 = model, bf16
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        self._rows = RowGradients(model, (), bf16)
        self._start: dict[str, torch.Tensor]
        self.uses_host = False
        """Whether the starting weights and the activations are kept in the host's memory."""
        self.release()

    def turn_to_host(self) -> bool:
        """False if that is done already. It is slower, and lasts until the node is restarted."""
        if self.uses_host:
            return False
        logging.getLogger(__name__).warning(
            "the GPU is full; judging goes on with the host's memory"
        )
        self.uses_host = True
        self._start = {name: values.cpu() for name, values in self._start.items()}
        return True

    def release(self) -> None:
        self._start = {}
        self._whiteners: dict[str, list[torch.Tensor]] = {}
        """For each matrix of the band, what its gradient is multiplied by on the left and right."""
        self._decoys: dict[str, torch.Tensor] = {}

    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        return self.model.measure(weights, batch)

    @_within_memory
    def load(self, weights: Ranged, halfway: Ranged) -> None:
        for name in self.model.parameters:
            values = self._upload(name, weights)
            self._start[name] = values.cpu() if self.uses_host else values
        self.model.set_weights(halfway)
        self.model.module.eval()

    def _upload(self, name: str, values: Ranged) -> torch.Tensor:
        tensor = torch.empty_like(self.model.parameters[name])
        shards.load(tensor, values, self.model.layout.ranges[name])
        return tensor

    @_within_memory
    def starting_losses(self, batch: Batch) -> Vector:
        return self._losses_at(self._start, batch)

    @_within_memory
    @torch.no_grad()
    def losses_along(self, step: Ranged, scales: Sequence[float], batch: Batch) -> list[Vector]:
        """The step is uploaded once. Each further scale moves the weights of the one before."""
        weights = {
            name: self._upload(name, step).mul_(-scales[0]).add_(self._starting(name))
            for name in self._start
        }
        found = [self._losses_at(weights, batch)]
        for last, scale in pairwise(scales):
            for name in self._start:
                weights[name].lerp_(self._starting(name), 1 - scale / last)
            found.append(self._losses_at(weights, batch))
        return found

    def _starting(self, name: str) -> torch.Tensor:
        return self._start[name].to(self.model.parameters[name].device)

    def _losses_at(self, weights: dict[str, torch.Tensor], batch: Batch) -> Vector:
        parameters = self.model.parameters
        halfway = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, values in weights.items():
                parameters[name].data = values.to(halfway[name].device)
            return self.model.losses(batch)
        finally:
            for name, values in halfway.items():
                parameters[name].data = values

    @_within_memory
    def study(self, band: Sequence[str], calibration: Batch, decoys: Batch) -> None:
        """The gradients' own second moments stand in for those of each matrix's two sides."""
        self._rows = RowGradients(self.model, band, self._bf16)
        moments: dict[str, list[torch.Tensor]] = {}
        for gradients in self._rows.of(calibration):
            for name, stack in zip(band, gradients, strict=True):
                stack = stack.nan_to_num(0, 0, 0).to(self._dtype)
                found = [(each @ each.mT).float().sum(0) for each in (stack, stack.mT)]
                moments[name] = list(map(torch.add, found, moments.get(name, [0.0, 0.0])))
        self._whiteners = {
            name: [inverse_root(side).to(self._dtype) for side in sides]
            for name, sides in moments.items()
        }
        row = 0
        for whitened in self._whitened_gradients(decoys):
            for name, values in zip(band, whitened, strict=True):
                if not row:
                    self._decoys[name] = values.new_empty(2 * len(decoys), values.shape[1])
                self._decoys[name][row : row + len(values)] = values
            row += len(whitened[0])

    def _whitened_gradients(self, batch: Batch) -> Iterator[list[torch.Tensor]]:
        """Each is scaled to length one, so that a few odd sequences cannot sway a mean score."""
        for gradients in self._rows.of(batch):
            yield [
                unit_rows(left @ stack.to(self._dtype) @ right).to(self._dtype)
                for stack, (left, right) in zip(gradients, self._whiteners.values(), strict=True)
            ]

    @_within_memory
    def scores(self, assigned: Batch, directions: Sequence[Ranged]) -> NDArray[np.float64]:
        columns = [
            unit_rows(torch.stack([self._upload(name, d) for d in directions])).to(self._dtype).T
            for name in self._decoys
        ]

        def score(stacks: Iterable[torch.Tensor]) -> torch.Tensor:
            products = (stack @ column for stack, column in zip(stacks, columns, strict=True))
            return torch.stack([each.to(self.model.device) for each in products], dim=1)

        found = [*map(score, self._whitened_gradients(assigned)), score(self._decoys.values())]
        return np.asarray(torch.cat(found).unflatten(0, (-1, 2)).double().cpu())
