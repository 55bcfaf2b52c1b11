"""Loads a model's weights whole, or refuses them.

Left to itself, transformers gives random values to each tensor that it does not find, drops those
that it does not expect, and only logs that it has done so.
"""

import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from node.protocol.errors import ConfigError, printable

_LEFTOVER = re.compile(
    r"(\.(attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq|position_ids|(cos|sin)_cached)$"
)
"""Constants that older checkpoints hold, and that today's models compute for themselves."""
_WRAPPER = re.compile(r"(^|\.)(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_FLOATS = ("F16", "BF16", "F32", "F64")
_NAMED = 3
_UNQUANTIZED = "name the model that it was quantized from"


def pretrained(name: str | Path, revision: str | None = None, device_map: Any = None) -> Any:
    """The model in a folder or a repo, in float32, with each tensor as its files have it."""
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        _refuse_quantized(config, Path(name))
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            use_safetensors=True,
            device_map=device_map,
            ignore_mismatched_sizes=True,  # They are then reported by name, and refused below.
            output_loading_info=True,
            **source,
        )
        _require_whole(report)
        if any(parameter.is_meta for parameter in module.parameters()):
            raise ValueError("it does not fit on the devices of training.device_map")
        _settle_tying(module, Path(name))
        require_finite(module, "take a checkpoint from before its training diverged")
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each architecture and each file format has errors of its own.
        cause = printable(_unconverted(error) or error, 1000)
        raise ConfigError(f"cannot load the model {name}: {cause}") from error
    return module


def listed(names: Iterable[str]) -> str:
    """The first few of these names, and how many more there are."""
    ordered = sorted(names)
    more = f" and {len(ordered) - _NAMED} more" if len(ordered) > _NAMED else ""
    return ", ".join(ordered[:_NAMED]) + more


def require_finite(module: Any, remedy: str) -> None:
    if bad := [name for name, each in module.named_parameters() if not each.isfinite().all()]:
        raise ConfigError(f"there are infinite or NaN values in {listed(bad)}: {remedy}")


def is_tied(module: Any) -> bool:
    """Whether the output layer and the embeddings share one matrix, whatever the config says."""
    return module.get_output_embeddings().weight is module.get_input_embeddings().weight


def mark_untied(module: Any) -> None:
    """Make the config say so, or else the next program to load the model might drop its head."""
    for config in (module.config, module.config.get_text_config()):
        config.tie_word_embeddings = False


def _refuse_quantized(config: Any, folder: Path) -> None:
    if any(getattr(each, "quantization_config", 0) for each in (config, config.get_text_config())):
        raise ValueError(f"its config has a quantization_config: {_UNQUANTIZED}")
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                dtypes = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path.name} is damaged ({error}): download it again") from None
        if coarse := [n for n in dtypes if n.endswith("weight") and dtypes[n] not in _FLOATS]:
            raise ValueError(f"it holds {listed(coarse)} in quantized form: {_UNQUANTIZED}")


def _require_whole(report: dict[str, Any]) -> None:
    unexpected = [name for name in report["unexpected_keys"] if not _LEFTOVER.search(name)]
    reshaped = [
        f"{name} ({list(found)}, and not {list(wanted)})"
        for name, found, wanted in report["mismatched_keys"]
    ]
    kinds = {
        "missing, and so would be random": report["missing_keys"],
        "unexpected, and so would be dropped": unexpected,
        "of another shape": reshaped,
    }
    if faults := [f"{kind}: {listed(names)}" for kind, names in kinds.items() if names]:
        wrapper = next(filter(None, map(_WRAPPER.search, sorted(unexpected))), None)
        remedy = (
            f'Save the model again without its wrapper, so that no name has "{wrapper[2]}."'
            if wrapper
            else "Use the config.json that the weights were saved with, as a causal language model"
        )
        raise ValueError(
            f"its weights do not fit its config. Tensors {'; '.join(faults)}. {remedy}"
        )


def _unconverted(error: Exception) -> str | None:
    """transformers names the experts that it cannot fuse only in its report, not in its error."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if names := getattr(frame.f_locals.get("loading_info"), "conversion_errors", None):
            return f"parts of {listed(names)} are missing or of another shape: download it again"
    return None


def _settle_tying(module: Any, folder: Path) -> None:
    """Given a tied config and two matrices, transformers 5 keeps both, and version 4 only one."""
    tied = module.get_expanded_tied_weights_keys(all_submodels=True).items()
    tensor = module.get_parameter_or_buffer
    if not (apart := [pair for pair in tied if tensor(pair[0]) is not tensor(pair[1])]):
        return
    # An earlier release may have started a run on such files, and its nodes trained both matrices.
    if not ((folder.parent if folder.name == "base" else folder) / "muster/run.json").is_file():
        raise ValueError(
            f"its config ties {' to '.join(apart[0])}, but its weights have other values for each. "
            "To keep both, set tie_word_embeddings to false in its config.json"
        )
    mark_untied(module)
