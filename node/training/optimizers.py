"""Muon for the layers' matrices, AdamW for the rest."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from node.protocol.spec import TrainingSpec
from node.reduce.layout import layer_of


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized, and scaled to the size of an AdamW step.

    torch.optim.Muon always orthogonalizes in bf16, which is very slow on a CPU without it.
    """

    MOMENTUM = 0.9

    def __init__(
        self, parameters: Iterable[torch.Tensor], weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if not (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
                momentum = state["momentum"].mul_(self.MOMENTUM).add_(gradient)
                direction = orthogonalize(
                    gradient.add(momentum, alpha=self.MOMENTUM).to(self._dtype)
                )
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(direction, alpha=-group["lr"] * 0.2 * max(parameter.shape) ** 0.5)


def orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps, which bring the singular values close to one."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445
        )
    return x.T if tall else x


def make_optimizers(
    parameters: Mapping[str, torch.nn.Parameter], spec: TrainingSpec, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    matrices = {
        name: parameter
        for name, parameter in parameters.items()
        if spec.optimizer == "muon" and parameter.ndim == 2 and layer_of(name) is not None
    }
    rest = [parameter for name, parameter in parameters.items() if name not in matrices]
    groups = [
        {"params": [p for p in rest if p.ndim >= 2], "weight_decay": spec.weight_decay},
        {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    return [adamw, Muon(matrices.values(), spec.weight_decay, dtype)] if matrices else [adamw]
