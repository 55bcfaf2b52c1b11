"""The arithmetic of a model's pass, counted as MFU counts it."""

from typing import Any

from node.training.model import layers_of


def forward_flops(module: Any, length: int) -> float:
    """For one token of a sequence of this length. A training step takes three times as many.

    Attention is counted as if it had no causal mask, and all of a layer's experts are counted.
    """
    embeddings, layers = module.get_input_embeddings().weight, layers_of(module)
    matrices = sum(p.numel() for layer in layers for p in layer.parameters() if p.ndim >= 2)
    head: int = embeddings.numel()
    return float(2 * (matrices + head) + 4 * len(layers) * embeddings.shape[1] * length)
