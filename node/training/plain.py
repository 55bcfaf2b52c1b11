"""A model as stock transformers has it: adapters merged into their base, in a chosen dtype.

Each step is checked by the loss on made-up tokens, which needs no data. The comparison is token by
token, so that errors in opposite directions cannot cancel.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from node.exchange.layout import Vector
from node.protocol.errors import ConfigError, printable
from node.training import loading, portable
from node.training.fresh import GENERATION_CONFIG

TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2.5e-2}
"""By how much rounding the weights may move a token's loss on average, as a share of the loss.

The short dtypes get about eight times what they do to distilgpt2 and SmolLM2-135M.
"""
_ROWS, _LENGTH = 2, 64


def probe(module: Any) -> NDArray[np.int64]:
    """Rows of random tokens, which are the same for every model of one vocabulary."""
    config = module.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = positions if 1 < positions < _LENGTH else _LENGTH
    return np.random.default_rng(0).integers(config.vocab_size, size=(_ROWS, length))


@torch.no_grad()
def losses(module: Any, rows: NDArray[np.int64]) -> Vector:
    """Each token's loss, by nothing but the model's own forward pass."""
    tokens = torch.from_numpy(rows).to(module.device)
    logits = module.eval()(input_ids=tokens[:, :-1], use_cache=False).logits.float()
    found = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
    return found.cpu().numpy()


def require_same(found: Vector, wanted: Vector, what: str, dtype: str = "float32") -> None:
    gap, allowed = np.abs(found - wanted).mean(), TOLERANCES[dtype] * wanted.mean()
    if not gap <= allowed:
        raise ConfigError(
            f"{what}: a token's loss differs by {gap:.4f} on average, and rounding to {dtype} "
            f"explains at most {allowed:.4f}" + ". Try --dtype float32" * (dtype != "float32")
        )


def require_causal(module: Any) -> None:
    """A model that sees the token which it is to predict reaches a low loss by copying it."""
    rows = probe(module)
    changed, half = rows.copy(), rows.shape[1] // 2
    changed[:, half + 1 :] = rows[::-1, half + 1 :]
    before, after = (losses(module, each)[:, :half] for each in (rows, changed))
    if np.abs(before - after).mean() > 1e-5 * before.mean():
        raise ConfigError(
            f"this {module.config.model_type} model sees the tokens after the one that it "
            "predicts, as an encoder does: name a causal language model"
        )


def with_saved_adapters(module: Any, folder: Path) -> Any:
    """Adapters that were trained elsewhere, as stock peft runs them, if all their tensors load."""
    import peft

    # Without this file, peft would look for a pickle.
    if not (folder / peft.utils.SAFETENSORS_WEIGHTS_NAME).is_file():
        raise ConfigError(f"{folder} has no {peft.utils.SAFETENSORS_WEIGHTS_NAME}")
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of what `merged` takes care of.
            adapted = peft.PeftModel.from_pretrained(
                module, folder, torch_device="cpu", strict_adapter_check="error"
            )
    except Exception as error:  # peft has errors of many kinds for adapters that do not fit.
        raise ConfigError(
            f"the adapters do not fit their base: {printable(error, 600)}. "
            "Check base_model_name_or_path and target_modules in their adapter_config.json"
        ) from error
    loading.require_finite(adapted, "take adapters from before their training diverged")
    return adapted


def merged(adapted: Any) -> Any:
    """The base, changed in place so that it computes what it did with its adapters."""
    rows, base = probe(adapted), adapted.get_base_model()
    try:
        wanted = losses(adapted, rows)
        embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
        was_tied = getattr(base.config.get_text_config(), "tie_word_embeddings", False)
        if was_tied and any(hasattr(layer, "base_layer") for layer in (embeddings, head)):
            # An adapter belongs to only one of the two layers, so the head needs its own matrix.
            inner = getattr(head, "base_layer", head)
            inner.weight = torch.nn.Parameter(inner.weight.detach().clone())
        with warnings.catch_warnings(action="ignore"):  # It warns of tied layers all the same.
            module = adapted.merge_and_unload().requires_grad_()
    except Exception as error:  # Some kinds of adapters, such as prompts, are no part of a weight.
        raise ConfigError(
            f"cannot merge the adapters: {printable(error)}. Start from LoRA or from a plain model"
        ) from error
    if was_tied and not loading.is_tied(module):
        loading.mark_untied(module)
    require_same(losses(module, rows), wanted, "merging the adapters gives another model")
    return module


def save(module: Any, out: Path, dtype: str, shard_mb: int) -> None:
    """The weights and the config, but not the generation config, which the caller copies."""
    parts = portable.stock_parts(module)
    for parameter in module.parameters():  # One at a time, so that there is never a second model.
        parameter.data = parameter.data.to(getattr(torch, dtype))
    loading.require_finite(module, f"{dtype} cannot hold them, so choose bfloat16")
    # transformers loads some generation configs that it then refuses to save.
    module.generation_config = type(module.generation_config)()
    module.save_pretrained(
        out,
        state_dict=portable.split(module, parts),
        save_original_format=not parts,
        max_shard_size=shard_mb * 10**6,
    )
    (out / GENERATION_CONFIG).unlink(missing_ok=True)


def require_written(folder: Path, rows: NDArray[np.int64], wanted: Vector, dtype: str) -> None:
    """The folder, loaded by stock transformers, must give these losses on these rows.

    It computes in float32, as the noise of a short dtype's arithmetic would hide a real fault.
    """
    module = loading.pretrained(folder)
    require_same(losses(module, rows), wanted, "the written model is not the trained one", dtype)
    if dtype == "float16" and not np.isfinite(losses(module.half(), rows[:1, :8])).all():
        raise ConfigError("the model's activations overflow in float16: choose bfloat16")
