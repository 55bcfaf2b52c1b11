"""The starting model and tokenizer of a new run."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

from node.data.tokens import END_OF_TEXT, byte_tokenizer
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import BYTES, ModelSpec
from node.training import config_keys, loading, portable
from node.training.model import LanguageModel
from node.training.needs import host_memory

GENERATION_CONFIG = "generation_config.json"
"""The byte tokenizer's only special token."""
MAX_LAYERS = 1000


def names_adapters(repo: str, revision: str | None) -> bool:
    """Whether this repo on huggingface.co holds adapters. If it cannot be reached, it does not."""
    try:
        return transformers.utils.find_adapter_config_file(repo, revision=revision) is not None
    except (OSError, ValueError):  # Loading it then fails too, and says why.
        return False


def load_tokenizer(spec: ModelSpec) -> Any:
    if (name := spec.tokenizer_name) == BYTES:
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=byte_tokenizer(), eos_token=END_OF_TEXT
        )
    revision = spec.revision if name == spec.pretrained else None
    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # noqa: BLE001  Each tokenizer has errors of its own.
        raise ConfigError(f"cannot load the tokenizer {name}: {printable(error)}") from None


def starting_model(spec: ModelSpec, tokenizer: Any, seed: int) -> LanguageModel:
    require_memory(skeleton(described(spec)))
    torch.manual_seed(seed)
    if spec.pretrained:
        module = loading.pretrained(spec.pretrained, spec.revision)
    else:
        module = skeleton(_config(spec, tokenizer).to_dict(), "cpu")
    if (rows := module.get_input_embeddings().num_embeddings) < len(tokenizer):
        raise ConfigError(f"the tokenizer has {len(tokenizer)} tokens, but vocab_size is {rows}")
    return LanguageModel(module)


def _config(spec: ModelSpec, tokenizer: Any) -> Any:
    """Given a `tokenizer`, the config takes from it the ids that begin and end a text."""
    roles = ("bos_token_id", "eos_token_id") if tokenizer else ()
    tokens = {role: getattr(tokenizer, role) for role in roles}
    if isinstance(spec.config, dict) and "model_type" not in spec.config:
        raise ConfigError('model.config needs a model_type, such as "llama"')
    try:
        if not isinstance(spec.config, dict):
            name = spec.config or spec.pretrained
            return transformers.AutoConfig.from_pretrained(
                name, revision=spec.revision, trust_remote_code=False, **tokens
            )
        _require_few_layers(spec.config)
        size = {"vocab_size": len(tokenizer)} if tokenizer else {}
        config = transformers.AutoConfig.for_model(**size | tokens | deepcopy(spec.config))
    except Exception as error:  # Each architecture has errors of its own for a bad config.
        raise ConfigError(f"cannot read the model's config: {printable(error)}") from error
    config_keys.require_known(spec.config, config)
    return config


def config_json(module: Any, dtype: str = "float32") -> dict[str, Any]:
    config: dict[str, Any] = json.loads(module.config.to_json_string())
    config.pop("auto_map", None)
    for part in filter(None, (config, *map(config.get, module.config.sub_configs))):
        part["dtype"] = dtype
    # The two versions of transformers have different defaults for this.
    config["tie_word_embeddings"] = loading.is_tied(module)
    return portable.with_old_keys(config | {"architectures": [type(module).__name__]})


def generation_config(module: Any) -> dict[str, Any]:
    """How the model is to be sampled from."""
    config: dict[str, Any] = json.loads(module.generation_config.to_json_string())
    config.pop("_from_model_config", None)  # With it, transformers may replace these settings.
    return config


def adapter_config(module: Any, base: str | None, revision: str | None) -> dict[str, Any]:
    """The adapters' config for stock peft, which loads their base from this repo."""
    config = module.peft_config["default"].to_dict()
    named = {"base_model_name_or_path": base, "revision": revision}
    return {
        key: sorted(value) if isinstance(value, set) else value
        for key, value in (config | named | {"inference_mode": True}).items()
    }


def skeleton(config: dict[str, Any], device: str = "meta") -> Any:
    """A model without weights, to count parameters with. On a device, they are random."""
    try:
        _require_few_layers(config)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**config),
                dtype=torch.float32,
                trust_remote_code=False,
            )
    except Exception as error:
        raise ConfigError(f"cannot build the model: {printable(error)}") from error


def _require_few_layers(config: dict[str, Any]) -> None:
    """Even a config alone can have a list with an entry for each layer."""
    if any("layer" in k and isinstance(v, int) and v > MAX_LAYERS for k, v in config.items()):
        raise ValueError(f"it has over {MAX_LAYERS} layers")


def require_memory(module: Any) -> None:
    """Refuse a model whose weights alone would not fit, before any of them is allocated."""
    if 4 * (parameters := module.num_parameters()) > (memory := host_memory()[0]):
        raise ConfigError(
            f"the model has {parameters:,} parameters, which take {4 * parameters / 1e9:,.0f} GB, "
            f"and this machine has {memory / 1e9:,.0f} GB of memory"
        )


def require_positions(module: Any, length: int) -> None:
    positions = getattr(module.config, "max_position_embeddings", None)
    if positions and 0 < positions < length:
        raise ConfigError(
            f"a sequence length of {length} is over the model's {positions} positions"
        )


def described(spec: ModelSpec) -> dict[str, Any]:
    """The config of a run spec's model. Only a missing vocab_size needs the tokenizer."""
    if not isinstance(spec.config, dict):
        return dict(_config(spec, None).to_dict())
    if "vocab_size" not in spec.config:
        return dict(_config(spec, load_tokenizer(spec)).to_dict())
    _config(spec, None)  # This refuses keys that are misspelt.
    return deepcopy(spec.config)


def buffers(model: LanguageModel) -> dict[str, NDArray[Any]]:
    """The tensors that a checkpoint needs besides those that are trained."""
    named = model.module.named_parameters(remove_duplicate=False)
    trained = {name for name, parameter in named if parameter.requires_grad}
    saved = model.module.state_dict()
    return {name: tensor.numpy() for name, tensor in saved.items() if name not in trained}


def sample_text(folder: Path, prompt: str, tokens: int, seed: int) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    module = LanguageModel.load(folder, torch.device("cpu")).module
    torch.manual_seed(seed)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    out = module.generate(ids, max_new_tokens=tokens, do_sample=True, temperature=0.8, top_k=20)
    return str(tokenizer.decode(out[0]))
