"""The gradients of each row's two halves, for a few of a model's parameters."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch

from node.data.corpus import Batch
from node.training.model import LanguageModel

Stacks = list[torch.Tensor]
"""For each parameter, its gradients: of one row's two halves, then of the next row's, and so on."""


class RowGradients:
    """The backward pass goes no further down than the lowest of the named parameters.

    If they are all weights of plain linear layers, one pass serves both halves and several short
    rows: a gradient is put together from the layer's inputs and its outputs' gradients at those
    positions. Any other architecture takes one backward pass for each half of each row.
    """

    def __init__(self, model: LanguageModel, names: Sequence[str], bf16: bool) -> None:
        self._model, self._bf16 = model, bf16
        self._parameters = [model.parameters[name] for name in names]
        linear = {id(m.weight): m for m in model.module.modules() if type(m) is torch.nn.Linear}
        self._layers = [linear[id(p)] for p in self._parameters if id(p) in linear]
        self._shares_passes = len(self._layers) == len(self._parameters)

    def of(self, batch: Batch, pass_tokens: int = 512) -> Iterator[Stacks]:
        """For one stretch of rows after another."""
        rows = max(1, pass_tokens // (batch.shape[1] - 1))
        for start in range(0, len(batch), rows):
            part = batch[start : start + rows]
            if self._shares_passes and (found := self._in_one_pass(part)):
                yield found
            else:
                yield from (self._half_by_half(row[None]) for row in part)

    def _losses(self, batch: Batch) -> torch.Tensor:
        with torch.autocast(self._model.device.type, torch.bfloat16, enabled=self._bf16):
            return self._model.token_losses(batch)

    def _half_by_half(self, row: Batch) -> Stacks:
        losses = self._losses(row)
        halves = [
            torch.autograd.grad(
                (losses * half).sum(), self._parameters, retain_graph=True, materialize_grads=True
            )
            for half in _halves(losses)
        ]
        return [torch.stack(pair) for pair in zip(*halves, strict=True)]

    def _in_one_pass(self, batch: Batch) -> Stacks | None:
        """None unless each layer is called exactly once, with every token in its place."""
        calls: dict[torch.nn.Module, list[tuple[torch.Tensor, torch.Tensor]]] = {}

        def note(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
            calls.setdefault(layer, []).append((inputs[0].detach(), output))

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(note))
            losses = self._losses(batch)
        shapes = [[x.shape[:-1] for x, _ in calls.get(layer, [])] for layer in self._layers]
        if any(shape != [losses.shape] for shape in shapes):
            self._shares_passes = False
            return None
        inputs, outputs = zip(*(calls[layer][0] for layer in self._layers), strict=True)
        slopes = torch.autograd.grad(losses.sum(), outputs, materialize_grads=True)
        halves = _halves(losses).movedim(0, 1)[..., None]
        return [
            ((slope[:, None] * halves.to(slope.device)).mT @ x.to(slope.dtype)[:, None]).flatten(
                0, 1
            )
            for slope, x in zip(slopes, inputs, strict=True)
        ]


def _halves(losses: torch.Tensor) -> torch.Tensor:
    """Two masks: of the positions up to the middle of those that have a loss, and of the rest."""
    counts = (losses != 0).cumsum(dim=1)
    early = 2 * counts <= counts[:, -1:]
    return torch.stack([early, ~early])
