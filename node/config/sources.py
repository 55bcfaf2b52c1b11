"""Where a node's settings come from: file, credentials, environment and flags. The last wins."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from node.config.files import beside, keys_of, read_toml, validate
from node.config.schema import NodeConfig
from node.protocol.errors import ConfigError, printable
from node.store.moves import read_moves
from node.text import decode_text, read_file

SECRETS = ("wallet.password", "hub.token", "chain.token", "mqtt.password")


class _Environment(BaseSettings, NodeConfig):
    """Only tells pydantic-settings which variables to look for."""

    model_config: ClassVar[Any] = {"env_prefix": "MUSTER_", "env_nested_delimiter": "__"}


def load_config(path: Path, flags: Mapping[str, object] | None = None) -> NodeConfig:
    return trace_config(path, flags)[0]


def trace_config(
    path: Path, flags: Mapping[str, object] | None = None
) -> tuple[NodeConfig, dict[str, str]]:
    """The config, and the source of each dotted key that is set."""
    values = read_toml(path, "config file")
    sources = dict.fromkeys(flatten(values), "file")
    layers = {"credential": _credentials(), "environment": _environment(), "flag": flags or {}}
    for source, layer in layers.items():
        for key, value in layer.items():
            place(values, key, value)
            sources[key] = source
    where = f"{path} (with MUSTER_*)" if layers["environment"] else str(path)
    config = validate(NodeConfig, values, where)
    for section in (config, config.wallet, config.mqtt, config.trackers):
        for name, value in section:
            if isinstance(value, Path):
                setattr(section, name, beside(path, value))
    for move in read_moves(config.folder):
        if move.left == config.run.id:
            config.run.repo, config.run.id = move.repo, move.id
            sources |= dict.fromkeys(("run.repo", "run.id"), "successor")
    return config, sources


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = isinstance(value, dict)
        flat |= {f"{key}.{k}": v for k, v in value.items()} if inner else {key: value}
    return flat


def place(values: dict[str, Any], key: str, value: object) -> None:
    table, _, name = key.rpartition(".")
    if table and not isinstance(values.get(table), dict):
        values[table] = {}
    (values[table] if table else values)[name] = value


def _credentials() -> dict[str, object]:
    """Files that systemd's LoadCredential= provides, or Docker's secrets. Empty ones are unset."""
    found: dict[str, object] = {}
    if folder := os.environ.get("CREDENTIALS_DIRECTORY"):
        for name in (*SECRETS, "hotkey"):
            if (file := Path(folder, name)).is_file():
                raw = read_file(file, "credential")
                if name == "hotkey" and raw.strip():
                    found["wallet.hotkey_file"] = file
                elif text := decode_text(raw, file).strip():
                    found[name] = text
    return found


def _environment() -> dict[str, object]:
    known = ["MUSTER_" + key.upper().replace(".", "__") for key in keys_of(NodeConfig)]
    for name in map(str.upper, os.environ):
        # Only near misses: Kubernetes, for one, sets MUSTER_PORT for a service of that name.
        near = name.startswith("MUSTER_") and get_close_matches(name, known, cutoff=0.92)
        if near and name not in known:
            raise ConfigError(f"unknown variable {printable(name)}; did you mean {near[0]}?")
    try:
        return flatten(EnvSettingsSource(_Environment, env_ignore_empty=True)())
    except SettingsError as error:
        raise ConfigError(f"a MUSTER_* variable is not valid: {printable(error)}") from None
