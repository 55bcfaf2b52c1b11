"""Keeps the documents of one row from seeing each other, in the cheapest way that a model allows.

In every forward pass, transformers looks at the positions to see whether it needs a mask, and for
that the host waits for the device. The plainest architectures are therefore told to make none, and
are told where their documents begin. Flash attention then skips all that a mask would hide.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention.varlen import varlen_attn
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


class _Documents(NamedTuple):
    positions: torch.Tensor
    """Within each token's document."""
    edges: torch.Tensor | None
    """Where each document begins among the tokens of all rows, and where the last one ends. None
    if the device has no flash attention."""


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    documents: _Documents | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The tensors come by row, head and position. The result is by row, position and head."""
    rows, heads, length, width = query.shape
    suits_flash = value.dtype == torch.bfloat16 and width % 8 == 0 and width <= 128
    if documents and documents.edges is not None and suits_flash and not options.get("dropout"):
        query, key, value = (
            each.to(value.dtype).transpose(1, 2).flatten(0, 1) for each in (query, key, value)
        )
        extent = documents.edges, documents.edges, length, length
        found: Any = varlen_attn(
            query,
            key,
            value,
            *extent,
            scale=options["scaling"],
            window_size=(-1, 0),
            enable_gqa=True,
        )
        return found.view(rows, length, heads, width), None
    if documents:
        columns = torch.arange(length, device=query.device)
        own = columns >= (columns - documents.positions)[:, None, :, None]
        mask = own & (columns <= columns[:, None])
    return sdpa_attention_forward(module, query, key, value, mask, **options)[0], None


def has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


# transformers makes no mask for an attention function that is registered without a mask function.
AttentionInterface.register(_UNMASKED, _attend)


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
    def of(cls, batch: Batch, config: Any, alike: bool = False) -> "Inputs":
        """An architecture that positions do not part, such as a recurrent one, gets a row for each
        document. With `alike`, rows of one document get positions too, so one graph serves all."""
        ids, first = ids_of(batch[:, :-1]), starts_of(batch)
        if not (first[:, 1:].any() or (alike and config.model_type in PARTED_BY_POSITIONS)):
            return cls(ids, None, None)
        columns = np.arange(ids.shape[1])
        positions = columns - np.maximum.accumulate(columns * first, axis=1)
        if config.model_type in PARTED_BY_POSITIONS:
            return cls(ids, positions, None)
        apart = np.zeros((first.sum(), positions.max() + 1), np.int64)
        places = (first.cumsum() - 1) * apart.shape[1] + positions.ravel()
        apart.flat[places] = ids
        return cls(apart, None, places)

    def arguments(self, config: Any, device: torch.device) -> dict[str, Any]:
        found: dict[str, Any] = {"input_ids": upload(self.ids, device)}
        if self.positions is not None:
            found["position_ids"] = positions = upload(self.positions, device)
            if config._attn_implementation == _UNMASKED:
                edges = np.flatnonzero(np.append(self.positions, 0) == 0).astype(np.int32)
                found["documents"] = _Documents(
                    positions, upload(edges, device) if has_flash(device) else None
                )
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
    return tensor.to(device)
