"""Muon for the layers' matrices, AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import torch

from node.exchange.layout import layer_of
from node.protocol.spec import TrainingSpec
from node.training.shards import like, sharers, whole

STACK_VALUES = 1 << 24
ADAMW_BETAS = 0.9, 0.99
"""A miner's batch is a small part of the swarm's, so its second moments need a long memory."""


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized, and scaled to the size of an AdamW step.

    torch.optim.Muon always orthogonalizes in bf16, which is very slow on a CPU without it.
    """

    MOMENTUM = 0.9

    def __init__(
        self, parameters: Iterable[torch.Tensor], weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype, self._stack_values = dtype, STACK_VALUES
        self.found_inf = torch.zeros(())
        """If this is 1, a step changes nothing. torch's fused optimizers have the same switch."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            rate, alike = group["lr"], defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    alike[tuple(sorted(parameter.shape))].append(parameter)
            for (short, long), parameters in alike.items():
                count = max(1, self._stack_values // (short * long)) * sharers(parameters[0])[1]
                for start in range(0, len(parameters), count):
                    self._step(parameters[start : start + count], rate, group["weight_decay"])

    def _step(self, parameters: list[torch.Tensor], rate: float, weight_decay: float) -> None:
        """Matrices of one shape are orthogonalized as a stack, which takes far fewer calls."""
        live = self.found_inf.to(parameters[0].device) == 0
        kept = torch.where(live, self.MOMENTUM, 1.0)
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["momentum"] = torch.zeros_like(parameter)
            gradient: Any = parameter.grad
            gradient.nan_to_num_(0, 0, 0)
            gradient.add_(state["momentum"].mul_(kept).add_(gradient), alpha=self.MOMENTUM)
        try:
            return self._move(parameters, rate, weight_decay, live)
        except torch.OutOfMemoryError:
            if len(parameters) == 1 or torch.distributed.is_initialized():  # Ranks go in step.
                raise
        self._stack_values = 0
        for parameter in parameters:
            self._move([parameter], rate, weight_decay, live)

    def _move(
        self, parameters: list[torch.Tensor], rate: float, weight_decay: float, live: torch.Tensor
    ) -> None:
        """Along each `grad`, which now looks ahead. It takes memory before it changes anything.

        Ranks that share the matrices each orthogonalize a few, and hand out the results.
        """
        shrunk, (rank, ranks) = (
            torch.where(live, 1 - rate * weight_decay, 1.0),
            sharers(parameters[0]),
        )
        ahead = (whole(p.grad.to(self._dtype)) for p in parameters if p.grad is not None)
        wide = [m.T if m.shape[0] > m.shape[1] else m for m in islice(ahead, rank, None, ranks)]
        directions = iter(orthogonalize(torch.stack(wide)).mul_(live) if wide else ())
        for number, parameter in enumerate(parameters):
            if (owner := number % ranks) == rank:
                direction = next(directions)
                direction = direction if direction.shape == parameter.shape else direction.T
            else:
                direction = torch.empty(parameter.shape, dtype=self._dtype, device=live.device)
            scale = -rate * 0.2 * max(parameter.shape) ** 0.5
            parameter.mul_(shrunk).add_(like(direction, parameter, owner), alpha=scale)


def orthogonalize(wide: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps, which bring each matrix's singular values close to one."""
    x: torch.Tensor = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def take_step(optimizer: Any, rate: float, finite: torch.Tensor, from_host: bool = False) -> None:
    """Unless the gradients' norm is `finite`, nothing changes. The device decides that by itself.

    The gradients must have been clipped by that norm, which leaves only zeros and NaN if it is not.
    """
    optimizer.found_inf = (~finite).float()
    for group in optimizer.param_groups:
        group["lr"] = rate
    if from_host:
        _step_from_host(optimizer)
    else:
        optimizer.step()


def _step_from_host(optimizer: Any) -> None:
    """The state is in the host's memory, and visits the device a parameter at a time."""
    groups = optimizer.param_groups
    try:
        for group in groups:
            for parameter in group["params"]:
                kept = optimizer.state[parameter]
                moved = {key: values.to(parameter.device) for key, values in kept.items()}
                optimizer.param_groups = [group | {"params": [parameter]}]
                optimizer.state[parameter] = moved
                try:
                    optimizer.step()
                finally:
                    optimizer.state[parameter] = kept
                for key in kept:
                    kept[key].copy_(moved.pop(key))
    finally:
        optimizer.param_groups = groups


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
    adamw = torch.optim.AdamW(groups, betas=ADAMW_BETAS, fused=True)
    return [adamw, Muon(matrices.values(), spec.weight_decay, dtype)] if matrices else [adamw]
