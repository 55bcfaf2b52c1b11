"""Causal attention without a mask.

In every forward pass, transformers looks at the positions to see whether it needs a mask, and for
that the host waits for the device. muster's sequences are never padded or packed, so a model that
attends to all earlier tokens needs none.
"""

from typing import Any

from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_UNMASKED = "muster_causal"
PLAINLY_CAUSAL = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
"""Unless they have a sliding window. Any other architecture keeps its own masks."""

# transformers makes no mask for an attention function that is registered without a mask function.
AttentionInterface.register(_UNMASKED, sdpa_attention_forward)


def skip_masks(module: Any) -> None:
    config = module.config
    plain = config.model_type in PLAINLY_CAUSAL and not getattr(config, "sliding_window", None)
    if plain and config._attn_implementation == "sdpa":
        module.set_attn_implementation(_UNMASKED)
