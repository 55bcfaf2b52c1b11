"""The starting model and tokenizer of a new run."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

from node.data.tokens import byte_tokenizer
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import BYTES, ModelSpec
from node.training.model import LanguageModel
from node.training.needs import host_memory

GENERATION_CONFIG = "generation_config.json"
MAX_LAYERS = 1000


def names_adapters(repo: str, revision: str | None) -> bool:
    """Whether this repo on huggingface.co holds adapters. If it cannot be reached, it does not."""
    try:
        return transformers.utils.find_adapter_config_file(repo, revision=revision) is not None
    except (OSError, ValueError):  # Loading it then fails too, and says why.
        return False


def load_tokenizer(spec: ModelSpec) -> Any:
    if (name := spec.tokenizer_name) == BYTES:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
    revision = spec.revision if name == spec.pretrained else None
    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # noqa: BLE001  Each tokenizer has errors of its own.
        raise ConfigError(f"cannot load the tokenizer {name}: {printable(error)}") from None


def starting_model(spec: ModelSpec, tokenizer: Any, seed: int) -> LanguageModel:
    options = {"dtype": torch.float32, "trust_remote_code": False}
    require_memory(skeleton(described(spec)))
    torch.manual_seed(seed)
    try:
        if spec.pretrained:
            module = transformers.AutoModelForCausalLM.from_pretrained(
                spec.pretrained, revision=spec.revision, use_safetensors=True, **options
            )
        else:
            module = transformers.AutoModelForCausalLM.from_config(
                _config(spec, tokenizer), **options
            )
    except Exception as error:  # Each architecture has errors of its own for a bad config.
        raise ConfigError(f"cannot build the model: {printable(error)}") from error
    if (rows := module.get_input_embeddings().num_embeddings) < len(tokenizer):
        raise ConfigError(f"the tokenizer has {len(tokenizer)} tokens, but vocab_size is {rows}")
    return LanguageModel(module)


def _config(spec: ModelSpec, tokenizer: Any) -> Any:
    if not isinstance(spec.config, dict):
        return transformers.AutoConfig.from_pretrained(
            spec.config or spec.pretrained, revision=spec.revision, trust_remote_code=False
        )
    if "model_type" not in spec.config:
        raise ValueError('model.config needs a model_type, such as "llama"')
    tokens = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    return transformers.AutoConfig.for_model(
        **{"vocab_size": len(tokenizer), **tokens, **spec.config}
    )


def config_json(model: LanguageModel) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.module.config.to_json_string())
    config |= {"architectures": [type(model.module).__name__], "dtype": "float32"}
    config.pop("auto_map", None)
    # transformers 4 ignores the new names of these settings, and would silently use defaults.
    config["torch_dtype"] = "float32"
    if "rope_theta" in (rope := dict(config.get("rope_parameters") or {})):
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope | {"rope_theta": config["rope_theta"]}
    return config


def generation_config(module: Any, stop: int | None = None) -> dict[str, Any]:
    """How the model is to be sampled from, with `stop` among the tokens that end its text."""
    config: dict[str, Any] = json.loads(module.generation_config.to_json_string())
    config.pop("_from_model_config", None)  # With it, transformers may replace these settings.
    known = config.get("eos_token_id")
    stops = known if isinstance(known, list) else [] if known is None else [known]
    return config if stop in (None, *stops) else config | {"eos_token_id": [*stops, stop]}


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
        if any("layer" in k and isinstance(v, int) and v > MAX_LAYERS for k, v in config.items()):
            raise ValueError(f"it has over {MAX_LAYERS} layers")
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**config),
                dtype=torch.float32,
                trust_remote_code=False,
            )
    except Exception as error:
        raise ConfigError(f"cannot build the model: {printable(error)}") from error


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
    if isinstance(spec.config, dict) and "vocab_size" in spec.config:
        return dict(spec.config)
    try:
        tokenizer = load_tokenizer(spec) if isinstance(spec.config, dict) else None
        return dict(_config(spec, tokenizer).to_dict())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the model's config: {printable(error)}") from None


def buffers(model: LanguageModel) -> dict[str, NDArray[Any]]:
    """The tensors that a checkpoint needs besides the parameters."""
    trained = dict(model.module.named_parameters(remove_duplicate=False))
    saved = model.module.state_dict()
    return {name: tensor.numpy() for name, tensor in saved.items() if name not in trained}


def sample_text(folder: Path, prompt: str, tokens: int, seed: int) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    module = LanguageModel.load(folder, torch.device("cpu")).module
    torch.manual_seed(seed)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    out = module.generate(ids, max_new_tokens=tokens, do_sample=True, temperature=0.8, top_k=20)
    return str(tokenizer.decode(out[0]))
