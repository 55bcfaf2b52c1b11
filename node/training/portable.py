"""Settings and tensors under names that transformers 4.57 reads, as well as version 5."""

from math import prod
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

Parts = list[tuple[str, tuple[int, ...]]]
"""The names and shapes of tensors that, one after another, hold the values of a larger one."""
_OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def with_old_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Version 4 ignores the new names of these settings, and would silently use its defaults."""
    config = {
        key: with_old_keys(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
    }
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    if (model_type := config.get("model_type", "")) in transformers.CONFIG_MAPPING:
        aliases = transformers.CONFIG_MAPPING[model_type].attribute_map.items()
        config |= {old: config[new] for old, new in aliases if "expert" in old and new in config}
    if model_type == "granitemoehybrid" and (kinds := config.get("layer_types")):
        config["layer_types"] = [_OLD_LAYER_TYPES.get(kind, kind) for kind in kinds]
    rope = dict(config.get("rope_parameters") or {})
    if "full_attention" in rope:  # Each kind of layer has its own settings.
        if local := rope.get("sliding_attention"):
            config["rope_local_base_freq"] = local["rope_theta"]
        rope = dict(rope["full_attention"] or {})
    if "rope_theta" in rope:
        config |= _old_rope_keys(rope, model_type)
    return config


def _old_rope_keys(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    old: dict[str, Any] = {
        key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope
    }
    if model_type.startswith("gpt_neox"):
        old["rotary_emb_base"] = old["rope_theta"]
        old["rotary_pct"] = old.get("partial_rotary_factor", 1.0)
    if (kind := rope.get("rope_type", "default")) == "default":
        return old
    if model_type in ("phi3", "phi4_multimodal"):  # Version 4 refuses any other key for these.
        return old | {
            "rope_scaling": {"type": kind} | {k: rope[k] for k in ("short_factor", "long_factor")}
        }
    return old | {"rope_scaling": rope}


def stock_parts(module: Any) -> dict[str, Parts]:
    """What public checkpoints hold in place of each tensor that version 5 fuses or renames.

    Version 4 has a matrix for each expert of a mixture, and would leave them random if it were
    given the fused tensor. If the parts are not plain stretches of the tensors, there are none.
    """
    module._weight_conversions = None  # It would restore the loaded names, even version 5's.
    tensors = module.state_dict()
    stock = revert_weight_conversion(module, {name: t.to("meta") for name, t in tensors.items()})
    found = {name: _parts(module, name, t) for name, t in tensors.items() if name not in stock}
    named = {part for parts in found.values() for part, _ in parts}
    return found if all(found.values()) and named == stock.keys() - tensors.keys() else {}


def split(module: Any, parts: dict[str, Parts]) -> dict[str, torch.Tensor]:
    """The model's tensors, with these as their parts. Unlike transformers, it copies nothing."""
    tensors: dict[str, torch.Tensor] = module.state_dict()
    for name, each in parts.items():
        values = tensors.pop(name).flatten().split([prod(shape) for _, shape in each])
        for (part, shape), some in zip(each, values, strict=True):
            # Through DLPack, a view no longer looks like a shared tensor, which saving would copy.
            tensors[part] = torch.utils.dlpack.from_dlpack(some.view(shape))
    return tensors


def _parts(module: Any, name: str, tensor: torch.Tensor) -> Parts:
    """Converts a tensor whose values are their own positions, to see where each of them goes."""
    if tensor.dtype != torch.float32:
        return []
    positions = torch.arange(tensor.numel(), dtype=torch.int32)
    try:
        parts = revert_weight_conversion(module, {name: positions.view(tensor.shape)})
    except Exception:  # noqa: BLE001  Its conversion needs other tensors too.
        return []
    order = sorted(parts, key=lambda part: int(parts[part].flatten()[0]))
    if not torch.equal(torch.cat([parts[part].flatten() for part in order]), positions):
        return []
    return [(part, tuple(parts[part].shape)) for part in order]
