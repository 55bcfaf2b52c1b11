"""The gradient of each row's own loss, for a few of a model's parameters."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch

from node.data.corpus import Batch
from node.training.model import LanguageModel

TOKENS_PER_PASS = 1024


class RowGradients:
    """The backward pass goes no further down than the lowest of the named parameters.

    If they are all weights of plain linear layers, several short rows share a pass, and a row's
    gradient is put together from the layer's inputs and its outputs' gradients. Any other
    architecture takes one pass for each row.
    """

    def __init__(self, model: LanguageModel, names: Sequence[str], bf16: bool) -> None:
        self._model, self._bf16 = model, bf16
        self._parameters = [model.parameters[name] for name in names]
        linear = {id(m.weight): m for m in model.module.modules() if type(m) is torch.nn.Linear}
        self._layers = [linear[id(p)] for p in self._parameters if id(p) in linear]
        self._shares_passes = len(self._layers) == len(self._parameters)

    def of(self, batch: Batch) -> Iterator[list[torch.Tensor]]:
        """For one stretch of rows after another, each parameter's gradients, stacked by row."""
        rows = max(1, TOKENS_PER_PASS // (batch.shape[1] - 1))
        for start in range(0, len(batch), rows):
            part = batch[start : start + rows]
            if self._shares_passes and len(part) > 1 and (found := self._in_one_pass(part)):
                yield found
            else:
                for row in range(len(part)):
                    loss = self._loss(part[row : row + 1])
                    gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
                    yield [gradient[None] for gradient in gradients]

    def _loss(self, batch: Batch) -> torch.Tensor:
        with torch.autocast(self._model.device.type, torch.bfloat16, enabled=self._bf16):
            return self._model.token_losses(batch).mean(dim=1).sum()

    def _in_one_pass(self, batch: Batch) -> list[torch.Tensor] | None:
        """None unless each layer is called exactly once, with every token in its place."""
        calls: dict[torch.nn.Module, list[tuple[torch.Tensor, torch.Tensor]]] = {}

        def note(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
            calls.setdefault(layer, []).append((inputs[0].detach(), output))

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(note))
            loss = self._loss(batch)
        shapes = [[x.shape[:-1] for x, _ in calls.get(layer, [])] for layer in self._layers]
        if any(shape != [batch[:, 1:].shape] for shape in shapes):
            self._shares_passes = False
            return None
        inputs, outputs = zip(*(calls[layer][0] for layer in self._layers), strict=True)
        slopes = torch.autograd.grad(loss, outputs, materialize_grads=True)
        return [slope.mT @ x.to(slope.dtype) for slope, x in zip(slopes, inputs, strict=True)]
