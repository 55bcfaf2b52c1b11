"""The summed loss of a model's head, taken a chunk of logits at a time.

Each chunk's gradients are taken as soon as its logits are there, so that no logit is kept or
computed twice. torch's own fused loss does so too, but it either adds the chunks up in bf16, or
keeps a whole gradient of the head for each call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear

Slopes = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def loss_and_slopes(
    logits: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed cross-entropy, and its gradient by the logits."""
    logs, places = logits.log_softmax(1, dtype=torch.float32), targets[:, None]
    own = logs.gather(1, places)
    return -own.sum(), logs.exp_().to(logits.dtype).scatter_(
        1, places, own.expm1().to(logits.dtype)
    )


def chunked_total(
    hidden: torch.Tensor,
    head: torch.nn.Linear,
    targets: torch.Tensor,
    rows: int,
    slopes: Slopes = loss_and_slopes,
) -> torch.Tensor:
    """`hidden` has a row for each target, and a chunk at most `rows` of them."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    with torch.autocast(kind, enabled=False):
        total: torch.Tensor = _Total.apply(  # type: ignore[no-untyped-call]
            hidden.to(dtype), head.weight, head.bias, targets, rows, slopes
        )
    return total


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        rows: int,
        slopes_of: Slopes,
    ) -> torch.Tensor:
        by_hidden, total = torch.empty_like(hidden), hidden.new_zeros((), dtype=torch.float32)
        by_weight, by_bias = (
            torch.zeros_like(each, dtype=torch.float32) if each is not None and wanted else None
            for each, wanted in zip((weight, bias), context.needs_input_grad[1:3], strict=True)
        )
        weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        count = len(targets)
        chunks = -(-count // rows)
        for number in range(chunks):
            part = slice(count * number // chunks, count * (number + 1) // chunks)
            loss, slopes = slopes_of(linear(hidden[part], weight, bias), targets[part])
            total += loss
            torch.mm(slopes, weight, out=by_hidden[part])
            if by_weight is not None:
                _add_product(by_weight, slopes.T, hidden[part])
            if by_bias is not None:
                by_bias += slopes.sum(0, dtype=torch.float32)
            del slopes
        context.gradients = by_hidden, by_weight, by_bias
        return total

    @staticmethod
    def backward(context: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = context.__dict__.pop("gradients")
        return *(each if each is None else each.mul_(factor) for each in gradients), *[None] * 3


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and torch.cuda.get_device_capability(total.device)[0] >= 8:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # Only a GPU with bf16 adds such a product to fp32 sums as it goes.
        for rows, some in zip(total.split(4096), left.split(4096), strict=True):
            rows += some @ right
