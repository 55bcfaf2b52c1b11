"""Reading TOML into a model, with mistakes named in one line."""

import os
import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from node.config.limits import check_limits
from node.config.wording import plain_words
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import Recipe
from node.text import decode_text

M = TypeVar("M", bound=BaseModel)
MAX_FILE_BYTES = 256 << 10
MAX_DEPTH = 16
_NO_SUBNET = {"netuid": 0, "validators": {"first": ["5" * 48]}}
_DOTS_IN_A_LINE = 1000
"""A key with more parts than this is refused unparsed, as tomllib takes quadratic time over it."""


def load_recipe(path: Path, for_chain: bool = True, owner: str | None = None) -> Recipe:
    """A spec that is only tried out need not name its subnet and its validators yet.

    One that names no owner has `owner`, or else its first validator. `owner = false` has none.
    """
    values = read_toml(path, "run spec") | ({} if for_chain else _NO_SUBNET)
    if "owner" not in values:
        unsteered = values | {"paused": False, "ended": False}  # Either would need an owner.
        values["owner"] = owner or validate(Recipe, unsteered, str(path)).validators.first[0]
    elif values["owner"] is False:
        del values["owner"]
    recipe = validate(Recipe, values, str(path))
    check_limits(recipe, str(path))
    fields = recipe.model_dump()
    # A dump forgets which keys the owner has set, and only the others may be derived.
    fields |= {table: getattr(recipe, table) for table in ("training", "exchange", "scoring")}
    for key in {"sequence_length", "held_out"} - recipe.data.model_fields_set:
        del fields["data"][key]
    for origin in (fields["data"], *fields["data"].get("sources", ())):
        if origin["path"]:
            origin["path"] = str(beside(path, Path(origin["path"])))
    for key in ("config", "pretrained", "tokenizer"):  # Each is a local path or a Hub repo.
        if isinstance(name := fields["model"][key], str) and beside(path, Path(name)).exists():
            fields["model"][key] = str(beside(path, Path(name)))
    return Recipe.model_validate(fields)


def beside(file: Path, path: Path) -> Path:
    try:
        return (file.parent / Path(str(path).strip()).expanduser()).resolve()
    except (RuntimeError, ValueError) as error:
        raise ConfigError(printable(f"{file}: cannot use the path {path}: {error}")) from None


def read_toml(path: Path, what: str) -> dict[str, Any]:
    text = decode_text(read_at_most(Path(os.path.expanduser(path)), what, MAX_FILE_BYTES), path)
    too_deep = ConfigError(f"{path} has tables or lists nested over {MAX_DEPTH} deep")
    if any(line.count(".") > _DOTS_IN_A_LINE for line in text.split("\n")):
        raise too_deep
    try:
        if _depth(values := tomllib.loads(text)) > MAX_DEPTH:
            raise too_deep
        return values
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        hints = (hint for pattern, hint in _TYPING_HINTS.items() if re.search(pattern, text))
        raise ConfigError("; ".join([f"{path} is not valid TOML: {error}", *hints])) from None


def read_at_most(path: Path, what: str, limit: int) -> bytes:
    """A file's bytes. Its size is not asked for, since a pipe or a device has none."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(raw) > limit:
        raise ConfigError(f"{path} is too large: the limit for a {what} is {limit:,} bytes")
    return raw


def _depth(value: object) -> int:
    inner = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


_TYPING_HINTS = {
    "=\\s*[\u201c\u201d\u2018\u2019]": "use straight quotes",
    "[\u00a0\u200b]": "it holds a no-break or zero-width space",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
}


def validate(model: type[M], values: dict[str, Any], source: str) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the more useful to hear of.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = [part for part in map(str, first["loc"]) if "[" not in part]
    key = ".".join(place)
    if first["type"] == "extra_forbidden":
        close = closest(key.lower(), keys_of(model))
        problem = f"unknown key {key}" + (f"; did you mean {close}?" if close else "")
        if len(place) > 1 and place[-1] in model.model_fields:  # As when it is added at the end.
            problem = (
                f"unknown key {key}; did you mean {place[-1]}? It goes above the first [table]"
            )
    elif key == "run.id" and first["type"] != "missing":
        problem = "run.id must be the 64 digits that `muster genesis` printed"
    elif first["type"] == "missing":
        problem = f"{key} is not set" + (f"; name one: {_NETWORK_HINT}" if key == "network" else "")
    else:
        problem = f"{key}: {plain_words(key, first)}"
    raise ConfigError(printable(f"{source}: {problem.removeprefix(': ')}", 600))


_NETWORK_HINT = 'network = "finney", "test", a ws:// node or a devnet\'s http:// address'


def closest(key: str, known: list[str]) -> str | None:
    misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    return next(
        iter(
            get_close_matches(key, known, cutoff=0.8) or misplaced or get_close_matches(key, known)
        ),
        None,
    )


def keys_of(model: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        for kind in get_args(field.annotation) or (field.annotation,):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{inner}" for inner in keys_of(kind)]
    return keys
