"""Reading TOML into a model, with mistakes named in one line."""

import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from node.data.text import decode_text, read_file
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import Recipe

M = TypeVar("M", bound=BaseModel)


def load_recipe(path: Path) -> Recipe:
    recipe = validate(Recipe, read_toml(path, "run spec"), str(path))
    fields = recipe.model_dump()
    if recipe.data.path:
        fields["data"]["path"] = str(beside(path, Path(recipe.data.path)))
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
    text = decode_text(read_file(path.expanduser(), what), path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hints = (hint for pattern, hint in _TYPING_HINTS.items() if re.search(pattern, text))
        raise ConfigError("; ".join([f"{path} is not valid TOML: {error}", *hints])) from None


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
    elif key == "run.id" and first["type"] != "missing":
        problem = "run.id must be the 64 digits that `muster genesis` printed"
    elif first["type"] == "missing":
        problem = f"{key} is not set" + (f"; name one: {_NETWORK_HINT}" if key == "network" else "")
    else:
        problem = f"{key}: {first['msg'].removeprefix('Value error, ')}"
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
