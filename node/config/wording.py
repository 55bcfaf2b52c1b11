"""pydantic's complaints, put in words that an operator can act on."""

from collections.abc import Mapping
from typing import Any

_REPO = "NAMESPACE/NAME, as in the repo's address on the Hub, without the host"
_HOTKEY = "an SS58 address, such as `btcli wallet list` shows"
_FORMS = {
    "repo": _REPO,
    "wallet.name": "a name that is not empty and has no slash; a folder goes in wallet.path",
    "wallet.hotkey": "the hotkey's name in its wallet, such as default",
    "training.device": "auto, cpu, cuda or cuda:N",
    "mqtt.host": "a host name or an IP address, without mqtt:// or a port; see mqtt.port",
    "trackers.wandb": "a project's name, or ENTITY/PROJECT",
    "mqtt.prefix": "words joined by slashes, without spaces, + or #",
    "name": "a short name of letters, digits and simple punctuation, which begins with a letter",
    **dict.fromkeys(("first", "allowed", "trusted", "owner"), _HOTKEY),
}
"""What a key's pattern means, by the dotted key or by its last part."""
_TYPES = {
    **dict.fromkeys(("model_type", "dict_type"), "must be a table, with its keys below a [header]"),
    **dict.fromkeys(("tuple_type", "list_type"), 'must be a list, such as ["a", "b"]'),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "must be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "must be a number, such as 1000 or 0.5"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
    "string_type": "must be text in quotes",
    "path_type": "must be a path in quotes",
}


def plain_words(key: str, complaint: Mapping[str, Any]) -> str:
    """What is wrong with the value of this dotted key. The value is not repeated."""
    if complaint["type"] == "string_pattern_mismatch":
        last = [part for part in key.split(".") if not part.isdigit()][-1:]
        form = _FORMS.get(key) or _FORMS.get("".join(last))
        return f"must be {form}" if form else "is not in the form that docs/configuration.md gives"
    return _TYPES.get(complaint["type"]) or str(complaint["msg"]).removeprefix("Value error, ")
