"""The files beside a model's weights: its config, tokenizer, chat template and generation config.

They are written so that transformers 4.57 and 5 both read them, and read the same from them.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from node.data.chat_template import PLAIN_TEMPLATE, TEMPLATE_FILE
from node.data.tokens import END_OF_TEXT, byte_tokenizer
from node.protocol.errors import ConfigError
from node.store import checkpoint
from node.store.files import write_bytes
from node.training.fresh import GENERATION_CONFIG
from node.training.portable import with_old_keys

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_KEPT = (
    *("model_max_length", "truncation_side", "clean_up_tokenization_spaces"),
    *("split_special_tokens", "additional_special_tokens", "extra_special_tokens"),
    *("chat_template", "response_template", "chat_control_tokens", "sanitize_control_tokens"),
)
"""The settings of a tokenizer that tokenizer.json does not hold, besides its named tokens."""
_ANSWER = "The answer is here"
_CALL = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {}}}
_SAMPLE = "It's 12,345.6 km:\n\n\tdef __init__(self):  # Grüße, 世界!\r\n    return (x);\n"


def rewrite(folder: Path, end_token: bool = True) -> Any:
    """Bring a checkpoint's description to what genesis writes today. A second call changes nothing.

    The owner can add chats at any time, so every model gets a chat template and the tokens that end
    an answer. With `end_token`, an earlier release's byte tokenizer gets today's end of text.
    Returns the tokenizer.
    """
    stock = rewrite_tokenizer(folder, end_token)
    config = checkpoint.read_config(folder)
    checkpoint.write_config(folder, with_old_keys(config))
    if (folder / GENERATION_CONFIG).is_file():
        settings = _read(folder / GENERATION_CONFIG)
    else:
        named = (f"{role}_token_id" for role in ("bos", "eos", "pad"))
        settings = {key: config[key] for key in named if config.get(key) is not None}
    known = settings.get("eos_token_id")
    stops = [*(known if isinstance(known, list) else [known]), stock.eos_token_id, *_ends(stock)]
    if stops := [each for each in dict.fromkeys(stops) if each is not None]:
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    _write(folder / GENERATION_CONFIG, settings)
    return stock


def rewrite_tokenizer(folder: Path, end_token: bool = True) -> Any:
    """Returns the tokenizer, which is then tokenizer.json as it stands, just as nodes read it.

    A model's own tokenizer class rebuilds parts of that file, and each version does so differently.
    """
    saved, whole = _read(folder / TOKENIZER_CONFIG), _read(folder / TOKENIZER)
    settings = {
        key: value
        for key, value in saved.items()
        if key in _KEPT or (key.endswith("_token") and isinstance(value, str | dict))
    }
    # Version 4 has another name for a list of these, and keeps this one for tokens with names.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := saved.get("model_specific_special_tokens"):
        settings["extra_special_tokens"] = named
    if end_token and _is_bytes_without_end(whole):
        today = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
        write_bytes(folder / TOKENIZER, today.backend_tokenizer.to_str(pretty=True).encode())
        settings["eos_token"] = END_OF_TEXT
    settings |= {
        "padding_side": saved.get("padding_side", "right"),
        "tokenizer_class": "PreTrainedTokenizerFast",
        # Version 4 would add token_type_ids, which `generate` refuses.
        "model_input_names": ["input_ids", "attention_mask"],
        # Version 4 overwrites what tokenizer.json says with this.
        "add_prefix_space": (whole.get("pre_tokenizer") or {}).get("add_prefix_space", False),
    }
    _write(folder / TOKENIZER_CONFIG, settings)
    has_template = "chat_template" in settings or (folder / TEMPLATE_FILE).exists()
    if "eos_token" in settings and not has_template:
        write_bytes(folder / TEMPLATE_FILE, PLAIN_TEMPLATE.encode())
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def require_own_tokens(folder: Path, stock: Any) -> None:
    """Beside some architectures, transformers 5 puts their usual rules into any tokenizer."""
    found = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if found(_SAMPLE).input_ids != stock(_SAMPLE).input_ids:
        raise ConfigError(
            f"transformers loads any tokenizer of this model_type as a {type(found).__name__}, "
            "which would give the finished model other tokens than it was trained on: "
            "name the tokenizer that belongs to the architecture, or choose another model_type"
        )


def _is_bytes_without_end(whole: dict[str, Any]) -> bool:
    today = json.loads(byte_tokenizer().to_str())
    vocabulary = today["model"]["vocab"]
    vocabulary["ÿ"] = vocabulary.pop(END_OF_TEXT)
    return (
        not whole.get("added_tokens")
        and whole["model"].get("vocab") == vocabulary
        and all(whole.get(part) == today[part] for part in ("normalizer", "pre_tokenizer"))
    )


def _ends(stock: Any) -> list[int]:
    """The tokens with which the chat template ends an answer, and a call of a tool."""
    added = stock.added_tokens_decoder

    def after(marker: str, **answer: Any) -> list[int]:
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", **answer}]
        with suppress(Exception):  # A template can raise anything, and many refuse tools.
            _, found, rest = stock.apply_chat_template(chat, tokenize=False).rpartition(marker)
            tokens = stock.encode(rest, add_special_tokens=False) if found else []
            return [token for token in tokens if token in added and added[token].content.strip()]
        return []

    closing = after(_ANSWER, content=_ANSWER)
    # A template may close an answer with a tag first, and may open the next turn after it.
    end = [token for token in closing if added[token].special][:1] or closing[-1:]
    called = after("look", content="", tool_calls=[_CALL])
    return end if set(end) & set(called) else end + called[-1:]


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _write(file: Path, values: dict[str, Any]) -> None:
    write_bytes(file, json.dumps(values, indent=2, sort_keys=True).encode() + b"\n")
