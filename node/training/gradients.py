"""The device's half of the probe: each sequence's whitened gradient, times directions.

The model holds the round's starting weights. Other weights stand in for them while a pass lasts.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from node.data.corpus import Batch
from node.exchange.layout import Vector
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator, Ranged
from node.training import shards
from node.training.backing_off import backing_off
from node.training.devices import selected
from node.training.model import LanguageModel
from node.training.needs import MANY_DECOY_VALUES
from node.training.row_gradients import RowGradients
from node.training.whitening import inverse_root, unit_rows

_BYTE = torch.float8_e4m3fn
_SCORED_VALUES = 1 << 26
"""The decoys' gradients are unpacked about so many values at a time."""
P = ParamSpec("P")
T = TypeVar("T")


def _within_memory(
    method: Callable[Concatenate["GradientMeter", P], T],
) -> Callable[Concatenate["GradientMeter", P], T]:
    """If the device runs out of memory, try again with less on it."""

    def tried(meter: "GradientMeter", /, *arguments: P.args, **options: P.kwargs) -> T:
        def attempt() -> T:
            with torch.autograd.graph.save_on_cpu() if meter.saves_on_host else nullcontext():
                return method(meter, *arguments, **options)

        with selected(meter.model.device):
            return backing_off("judging", attempt, meter.make_room)

    return tried


class GradientMeter:
    """Works for any architecture, as it looks only at the gradients of parameters.

    A parameter with more than two dimensions, such as a layer's experts, is a stack of matrices.
    """

    def __init__(
        self, model: LanguageModel, bf16: bool = False, allocator: Allocator = DEFAULT_ALLOCATOR
    ) -> None:
        self.model, self._bf16, self._allocator = model, bf16, allocator
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        self.pass_tokens = 512 if model.device.type == "cpu" else 4096
        """Rows share a pass up to this many tokens, or else a GPU would wait for its host."""
        self.uses_host = False
        """Whether the half-way weights and the decoys' gradients wait in the host's memory."""
        self.saves_on_host = False
        """Whether the activations do too, which is many times slower."""
        self._halfway: dict[str, torch.Tensor]
        self._decoys: dict[str, torch.Tensor]
        self.release()

    def make_room(self) -> bool:
        """False if nothing is left to give up. What is given up stays so until a restart."""
        if self.pass_tokens > 1024:
            self.pass_tokens //= 2
            return True
        if self.saves_on_host:
            return False
        logging.getLogger(__name__).warning(
            "the GPU is full; judging goes on with more in the host's memory"
        )
        self.pass_tokens, self.saves_on_host, self.uses_host = 512, self.uses_host, True
        for kept in (self._halfway, self._decoys):
            kept.update({name: values.cpu() for name, values in kept.items()})
        return True

    def release(self) -> None:
        self._halfway, self._decoys = {}, {}
        self._whiteners: dict[str, list[torch.Tensor]] = {}
        """For each matrix of the band, what its gradient is multiplied by on the left and right."""

    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        return self.model.measure(weights, batch)

    @_within_memory
    def load(self, weights: Ranged, halfway: Ranged) -> None:
        self.model.set_weights(weights)
        self.model.module.eval()
        # Autocast would round these weights in every pass, so they take only half the room.
        rounded = {layer.weight for layer in self.model.linear_layers() if self._bf16}
        for name, values in self._upload_all(halfway):
            values = values.bfloat16() if self.model.parameters[name] in rounded else values
            self._halfway[name] = values.cpu() if self.uses_host else values

    def _upload_all(self, values: Ranged) -> Iterator[tuple[str, torch.Tensor]]:
        """On a CPU the copy is one vector, which can go into a file if memory is short."""
        layout = self.model.layout
        if self.model.device.type != "cpu":
            yield from ((name, self._upload(name, values)) for name in self.model.parameters)
            return
        for name, view in layout.views(self._allocator.blank(layout.size)).items():
            shards.load(tensor := torch.from_numpy(view), values, layout.ranges[name])
            yield name, tensor

    def _upload(self, name: str, values: Ranged) -> torch.Tensor:
        tensor = torch.empty_like(self.model.parameters[name], dtype=torch.float32)
        shards.load(tensor, values, self.model.layout.ranges[name])
        return tensor

    @contextmanager
    def _at(self, weights: Mapping[str, torch.Tensor], band: Collection[str]) -> Iterator[None]:
        """The model has these weights, and keeps only what the band's gradients need."""
        parameters = self.model.parameters
        own = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = weights.get(name, own[name]).to(parameter.device)
                parameter.requires_grad_(name in band)
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.requires_grad_().data = own[name]

    @_within_memory
    def starting_losses(self, batch: Batch) -> Vector:
        return self.model.losses(batch)

    @_within_memory
    @torch.no_grad()
    def losses_along(self, step: Ranged, scales: Sequence[float], batch: Batch) -> list[Vector]:
        """The step is uploaded once. Each further scale moves the weights of the one before."""
        start = self.model.parameters
        weights = {n: each.mul_(-scales[0]).add_(start[n]) for n, each in self._upload_all(step)}
        found = [self._losses_at(weights, batch)]
        for last, scale in pairwise(scales):
            for name, values in weights.items():
                values.lerp_(start[name], 1 - scale / last)
            found.append(self._losses_at(weights, batch))
        return found

    def _losses_at(self, weights: Mapping[str, torch.Tensor], batch: Batch) -> Vector:
        with self._at(weights, ()):
            return self.model.losses(batch)

    @_within_memory
    def study(self, band: Sequence[str], calibration: Batch, decoys: Batch) -> None:
        self._whiteners, self._decoys, rows = {}, {}, 2 * len(decoys)
        sizes = {name: self.model.parameters[name].numel() for name in band}
        self._kept_as = _BYTE if rows * sum(sizes.values()) > MANY_DECOY_VALUES else self._dtype
        with self._at(self._halfway, band):
            self._whiteners = {
                name: [inverse_root(side).to(self._dtype) for side in sides]
                for name, sides in self._moments(band, calibration).items()
            }
            for name, size in sizes.items():
                place = "cpu" if self.uses_host else self.model.parameters[name].device
                self._decoys[name] = torch.empty(rows, size, dtype=self._kept_as, device=place)
            row = 0
            for whitened in self._whitened_gradients(decoys):
                for name, values in zip(band, whitened, strict=True):
                    self._decoys[name][row : row + len(values)] = values
                row += len(whitened[0])

    def _gradients(self, band: Sequence[str], batch: Batch) -> Iterator[list[torch.Tensor]]:
        return RowGradients(self.model, band, self._bf16).of(batch, self.pass_tokens)

    def _moments(self, band: Sequence[str], batch: Batch) -> dict[str, list[torch.Tensor]]:
        """The gradients' own second moments stand in for those of each matrix's two sides."""
        moments: dict[str, list[torch.Tensor]] = {}
        for gradients in self._gradients(band, batch):
            for name, stack in zip(band, gradients, strict=True):
                stack = stack.nan_to_num(0, 0, 0).to(self._dtype)
                found = [(e @ e.mT).sum(0, dtype=torch.float32) for e in (stack, stack.mT)]
                moments[name] = list(map(torch.add, found, moments.get(name, [0.0, 0.0])))
        return moments

    def _whitened_gradients(self, batch: Batch) -> Iterator[list[torch.Tensor]]:
        """Each is scaled to length one, so that a few odd sequences cannot sway a mean score.

        The assigned rows' are rounded just as the decoys' are, so that this favours neither.
        """
        for gradients in self._gradients(list(self._whiteners), batch):
            yield [
                self._packed(unit_rows(left @ stack.to(self._dtype) @ right))
                for stack, (left, right) in zip(gradients, self._whiteners.values(), strict=True)
            ]

    def _packed(self, rows: torch.Tensor) -> torch.Tensor:
        """A byte holds a value to within a few percent, and such errors cancel in a long sum."""
        if self._kept_as == _BYTE:
            largest = torch.finfo(_BYTE).max
            rows.mul_(self._scale(rows)).clamp_(-largest, largest)
        return rows.to(self._kept_as)

    def _scale(self, rows: torch.Tensor) -> float:
        """Brings the values of rows of length one into the middle of a byte's range."""
        return float(rows.shape[1] ** 0.5) if self._kept_as == _BYTE else 1.0

    @_within_memory
    def scores(self, assigned: Batch, directions: Sequence[Ranged]) -> NDArray[np.float64]:
        units = [
            torch.cat([unit_rows(self._upload(name, d)[None]).to(self._dtype) for d in directions])
            for name in self._decoys
        ]

        def products(stack: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
            parts = stack.split(max(1, _SCORED_VALUES // stack.shape[1]))
            found = torch.cat([part.to(unit.device).to(unit.dtype) @ unit.T for part in parts])
            return found.to(self.model.device).float() / self._scale(stack)

        def score(stacks: Iterable[torch.Tensor]) -> torch.Tensor:
            return torch.stack([products(*pair) for pair in zip(stacks, units, strict=True)], 1)

        with self._at(self._halfway, self._decoys):
            found = [*map(score, self._whitened_gradients(assigned)), score(self._decoys.values())]
        return np.asarray(torch.cat(found).unflatten(0, (-1, 2)).double().cpu())
