"""The two files that people write: a node's config, and a run spec."""

import tomllib
from difflib import get_close_matches
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from node.data.text import decode_text, read_file
from node.protocol.commitment import REPO_PATTERN
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import Recipe

M = TypeVar("M", bound=BaseModel)
NETWORKS = ("finney", "test", "archive", "local")


def check_network(value: str) -> str:
    if value.lower() in NETWORKS:
        return value.lower()
    if not value.startswith(("ws://", "wss://", "http://", "https://")):
        raise ValueError(
            f"{value!r} is not {', '.join(NETWORKS)}, a ws:// or wss:// node, "
            "or a devnet's http:// address"
        )
    return value


Network = Annotated[str, AfterValidator(check_network)]
Repo = Annotated[str, Field(pattern=REPO_PATTERN)]
IP = Annotated[IPv4Address | IPv6Address, Field(union_mode="left_to_right")]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class RunConfig(Section):
    repo: Repo
    id: str = Field(pattern=r"^[0-9a-f]{64}$")


class WalletConfig(Section):
    name: str = Field("default", pattern="^[^/]+$")
    hotkey: str = "default"
    path: Path = Path("~/.bittensor/wallets")
    password: SecretStr | None = None


class ChainConfig(Section):
    fallbacks: list[Network] = []
    timeout: Seconds = 60


class HubConfig(Section):
    endpoint: str | None = Field(None, pattern="^https?://")
    repo: Repo | None = None
    token: SecretStr | None = None
    publish_updates: bool = False
    keep_checkpoints: int | None = Field(None, ge=1)
    timeout: Seconds = 60


class P2pConfig(Section):
    host: IP = IPv4Address("127.0.0.1")
    port: int = Field(0, ge=0, lt=2**16)
    announce: IP | None = None
    announce_port: int | None = Field(None, ge=1, lt=2**16)
    inbound: bool = True
    allow_private: bool | None = None
    timeout: Seconds = 30


class TrainingConfig(Section):
    enabled: bool | None = None
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: int | None = Field(None, ge=1)
    micro_batch: int | None = Field(None, ge=1)


class StorageConfig(Section):
    keep_rounds: int = Field(4, ge=1)
    max_gb: float = Field(200, gt=0, allow_inf_nan=False)


class NodeConfig(Section):
    network: Network
    folder: Path = Path()
    data: Path | None = None
    run: RunConfig
    wallet: WalletConfig = WalletConfig()
    chain: ChainConfig = ChainConfig()
    hub: HubConfig = HubConfig()
    p2p: P2pConfig = P2pConfig()
    training: TrainingConfig = TrainingConfig()
    storage: StorageConfig = StorageConfig()

    @model_validator(mode="after")
    def _follow_the_network(self) -> Self:
        self.hub.endpoint = hub_endpoint(self.network, self.hub.endpoint)
        if self.p2p.allow_private is None:
            self.p2p.allow_private = self.network == "local" or self.network.startswith("http")
        return self


def secret(value: SecretStr | None) -> str | None:
    return value.get_secret_value() if value else None


def hub_endpoint(network: str | None, endpoint: str | None) -> str | None:
    """A devnet is its own Hub. None stands for huggingface.co."""
    chosen = endpoint or (network if network and network.startswith("http") else None)
    return chosen and chosen.rstrip("/")


class _Environment(BaseSettings, NodeConfig):
    """Only tells pydantic-settings which variables to look for."""

    model_config: ClassVar[Any] = {"env_prefix": "MUSTER_", "env_nested_delimiter": "__"}


def load_config(path: Path) -> NodeConfig:
    values = _read_toml(path, "config file")
    try:
        overrides = EnvSettingsSource(_Environment, env_ignore_empty=True)()
    except SettingsError as error:
        raise ConfigError(f"a MUSTER_* variable is not valid: {printable(error)}") from None
    for key, value in overrides.items():
        known = values.get(key)
        values[key] = (
            known | value if isinstance(known, dict) and isinstance(value, dict) else value
        )
    config = _validate(NodeConfig, values, f"{path} (with MUSTER_*)" if overrides else str(path))
    config.folder = _beside(path, config.folder)
    config.wallet.path = _beside(path, config.wallet.path)
    config.data = config.data and _beside(path, config.data)
    return config


def load_recipe(path: Path) -> Recipe:
    recipe = _validate(Recipe, _read_toml(path, "run spec"), str(path))
    fields = recipe.model_dump()
    if recipe.data.path:
        fields["data"]["path"] = str(_beside(path, Path(recipe.data.path)))
    for key in ("config", "pretrained", "tokenizer"):  # Each is a local path or a Hub repo.
        if isinstance(name := fields["model"][key], str) and _beside(path, Path(name)).exists():
            fields["model"][key] = str(_beside(path, Path(name)))
    return Recipe.model_validate(fields)


def _beside(file: Path, path: Path) -> Path:
    return (file.parent / Path(str(path).strip()).expanduser()).resolve()


def _read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(read_file(path.expanduser(), what), path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def _validate(model: type[M], values: dict[str, Any], source: str) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the more useful to hear of.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = [part for part in map(str, first["loc"]) if "[" not in part]
    key = ".".join(place)
    if first["type"] == "extra_forbidden":
        close = _closest(key.lower(), _keys(model))
        problem = f"unknown key {key}" + (f"; did you mean {close}?" if close else "")
    elif first["type"] == "missing":
        problem = f"{key} is not set" + (f"; name one: {_NETWORK_HINT}" if key == "network" else "")
    else:
        problem = f"{key}: {first['msg'].removeprefix('Value error, ')}"
    raise ConfigError(printable(f"{source}: {problem}", 600))


_NETWORK_HINT = 'network = "finney", "test", a ws:// node or a devnet\'s http:// address'


def _closest(key: str, known: list[str]) -> str | None:
    misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    return next(
        iter(
            get_close_matches(key, known, cutoff=0.8) or misplaced or get_close_matches(key, known)
        ),
        None,
    )


def _keys(model: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        for kind in get_args(field.annotation) or (field.annotation,):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{inner}" for inner in _keys(kind)]
    return keys
