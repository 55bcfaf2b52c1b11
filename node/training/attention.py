"""Keeps the documents of one row from seeing each other, in the cheapest way that a model allows.

In every forward pass, transformers looks at the positions to see whether it needs a mask, and for
that the host waits for the device. The plainest architectures are therefore told to make none, and
are given one only where a row holds several documents.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from node.data.corpus import Batch
from node.data.masks import ids_of, is_first

_UNMASKED = "muster_causal"
PLAINLY_CAUSAL = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
"""Unless they have a sliding window."""
PARTED_BY_POSITIONS = (
    *PLAINLY_CAUSAL,
    *("gemma", "gemma2", "gemma3_text", "gpt_neox", "granite", "olmo2", "phi3", "smollm3"),
    *("mixtral", "olmoe", "qwen2_moe", "qwen3_moe"),
)
"""Their own masks begin a new document wherever the positions begin again."""

# transformers makes no mask for an attention function that is registered without a mask function.
AttentionInterface.register(_UNMASKED, sdpa_attention_forward)


def choose_attention(module: Any) -> None:
    config = module.config
    if config._attn_implementation != "sdpa":
        return
    if getattr(config, "attn_logit_softcapping", None):  # torch's fused kernel would ignore it.
        module.set_attn_implementation("eager")
    elif config.model_type in PLAINLY_CAUSAL and not getattr(config, "sliding_window", None):
        module.set_attn_implementation(_UNMASKED)


class Inputs(NamedTuple):
    """A batch, as one forward pass of a model is to be given it. It is worked out on the host."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64] | None
    """Within each token's document. None if every row of `ids` holds only one."""
    places: NDArray[np.int64] | None
    """Where in `ids`, flattened, each of the batch's positions stands, if they were moved."""

    @classmethod
    def of(cls, batch: Batch, config: Any) -> "Inputs":
        """Any other architecture, such as a recurrent one, gets a row for each document."""
        ids, first = ids_of(batch[:, :-1]), starts_of(batch)
        if not first[:, 1:].any():
            return cls(ids, None, None)
        columns = np.arange(ids.shape[1])
        positions = columns - np.maximum.accumulate(columns * first, axis=1)
        if config.model_type in PARTED_BY_POSITIONS:
            return cls(ids, positions, None)
        apart = np.zeros((first.sum(), positions.max() + 1), np.int64)
        places = (first.cumsum() - 1) * apart.shape[1] + positions.ravel()
        apart.flat[places] = ids
        return cls(apart, None, places)

    def arguments(self, config: Any, device: torch.device) -> dict[str, torch.Tensor]:
        found = {"input_ids": upload(self.ids, device)}
        if self.positions is not None:
            found["position_ids"] = positions = upload(self.positions, device)
            if config._attn_implementation == _UNMASKED:
                columns = torch.arange(positions.shape[1], device=device)
                own = columns >= (columns - positions)[:, None, :, None]
                found["attention_mask"] = own & (columns <= columns[:, None])
        return found

    def gathered(self, values: torch.Tensor) -> torch.Tensor:
        """From a row for each token of `ids`, to one for each of the batch's positions."""
        return values if self.places is None else values[upload(self.places, values.device)]


def starts_of(batch: Batch) -> NDArray[np.bool_]:
    """For each position that the model reads, whether a document begins there."""
    first = is_first(batch[:, :-1])
    first[:, 0] = True
    return first


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":  # Pinned, the copy waits for no kernel that is queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor
