"""Refuses keys of `model.config` that would have no effect, as transformers accepts any key."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

import transformers
from transformers.modeling_rope_utils import RopeParameters

from node.protocol.errors import ConfigError, printable

_OF_ANY_MODEL = ("model_type", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")
_OLD_ROPE_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor")


def require_known(given: Mapping[str, Any], config: Any) -> None:
    """`config` is what transformers has made of the `given` keys."""
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), type(config))
    source = inspect.getsource(inspect.getmodule(model) or model)
    # Some architectures read settings that their config class does not declare.
    read = re.findall(r'(?:config\.|attr\([\w.]*config, ")(\w+)', source)
    for place, key, known in _unknown(given, config, read, "model.config"):
        close = get_close_matches(key, known, 1)
        raise ConfigError(
            f"{place}.{printable(key)} is no setting of a {config.model_type} model, and would be "
            "ignored: " + (f"correct it, perhaps to {close[0]}" if close else "remove it")
        )


def _unknown(
    given: Mapping[str, Any], config: Any, read: list[str], place: str
) -> Iterator[tuple[str, str, Collection[str]]]:
    """Each key that nothing reads, with its table and with the keys that it might have been."""
    known = {*_OF_ANY_MODEL, *config.__dataclass_fields__, *config.attribute_map, *read}
    known |= set(_OLD_ROPE_KEYS if "rope_parameters" in known else ())
    # A config may also take a setting under an older name, as a keyword argument.
    source = inspect.getsource(type(config))
    known |= set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source))
    for key, value in given.items():
        if key not in known:
            if key in vars(config):  # Otherwise the base class has taken it in.
                yield place, key, known
        elif isinstance(value, dict) and key in config.sub_configs:
            yield from _unknown(value, getattr(config, key), read, f"{place}.{key}")
        elif isinstance(value, dict) and key in ("rope_parameters", "rope_scaling"):
            names = {*RopeParameters.__annotations__, "type"}
            names |= set(config.ignore_keys_at_rope_validation or ())
            tables = [each for each in value.values() if isinstance(each, dict)] or [value]
            yield from ((f"{place}.{key}", k, names) for t in tables for k in t if k not in names)
