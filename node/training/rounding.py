"""Rounds a model's matrices to bf16 once a step, where autocast would do so in every pass.

The arithmetic is autocast's. But each pass moves less than half as many bytes for its weights and
their gradients, which at a small micro-batch is a large part of its time.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def rounded(layers: Iterable[Any]) -> Iterator[None]:
    """These layers have bf16 copies as weights, whose gradients go to the originals, in fp32."""
    originals = {layer: layer.weight for layer in layers}
    try:
        for layer, weight in originals.items():
            layer.weight = torch.nn.Parameter(weight.detach().bfloat16(), weight.requires_grad)
            if weight.requires_grad:
                layer.weight.register_post_accumulate_grad_hook(partial(_hand_over, weight))
        yield
    finally:
        for layer, weight in originals.items():
            layer.weight = weight


def _hand_over(original: torch.Tensor, copy: Any) -> None:
    original.grad = copy.grad.float() if original.grad is None else original.grad.add_(copy.grad)
    copy.grad = None
