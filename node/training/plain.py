"""A model as stock transformers has it: adapters merged into their base, in a chosen dtype."""

from pathlib import Path
from typing import Any

import torch
import transformers

from node.protocol.errors import ConfigError, printable
from node.training.fresh import GENERATION_CONFIG
from node.training.model import load_module


def load(base: Path, adapters: Path | None) -> Any:
    module = load_module(base, None)
    return merged(module, adapters) if adapters else module


def merged(module: Any, adapters: Path) -> Any:
    import peft

    # Without this file, peft would look for a pickle.
    if not (adapters / peft.utils.SAFETENSORS_WEIGHTS_NAME).is_file():
        raise ConfigError(f"{adapters} has no {peft.utils.SAFETENSORS_WEIGHTS_NAME}")
    try:
        adapted = peft.PeftModel.from_pretrained(module, adapters, torch_device="cpu")
        return adapted.merge_and_unload().requires_grad_()
    except Exception as error:  # peft has errors of many kinds for adapters that do not fit.
        raise ConfigError(f"cannot merge the adapters: {printable(error)}") from error


def save(module: Any, out: Path, dtype: str, shard_mb: int) -> None:
    """The weights and the config, but not the generation config, which the caller copies."""
    module = module.to(getattr(torch, dtype))
    for name, parameter in module.named_parameters():
        if not parameter.isfinite().all():
            raise ConfigError(f"{name} has values that {dtype} cannot hold: choose bfloat16")
    # transformers loads some generation configs that it then refuses to save.
    module.generation_config = transformers.GenerationConfig()
    module.save_pretrained(out, max_shard_size=shard_mb * 10**6)
    (out / GENERATION_CONFIG).unlink(missing_ok=True)
