"""A node's config: what one operator chooses."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)

from node.observe.secrecy import admit, admit_address, admit_token, masked
from node.observe.trackers import PROJECT_PATTERN
from node.protocol.commitment import REPO_PATTERN

NETWORKS = ("finney", "test", "archive", "local")


def check_network(value: str) -> str:
    if (value := admit_address(value)).lower() in NETWORKS:
        return value.lower()
    if not value.startswith(("ws://", "wss://", "http://", "https://")):
        raise ValueError(
            f"{masked(value)!r} is not {', '.join(NETWORKS)}, a ws:// or wss:// node, "
            "or a devnet's http:// address"
        )
    return _with_host(value)


def _with_host(url: str) -> str:
    """Refuse an address that no amount of retrying could reach."""
    with suppress(ValueError):
        if (parts := urlsplit(url)).hostname and parts.port != 0:
            return url
    raise ValueError("the address needs a host, and any port must be a number from 1 to 65535")


def check_hub(value: str) -> str:
    if not (value := admit_address(value)).startswith(("http://", "https://")):
        raise ValueError(f"{masked(value)!r} is not an http:// or https:// address")
    return _with_host(value)


def _ip(value: object) -> IPv4Address | IPv6Address:
    with suppress(ValueError):
        return ip_address(str(value).strip())
    if re.fullmatch(r"(\[.*\]|[\d.]+):\d+", text := str(value).strip()):
        raise ValueError("give the IP address alone; its port has a key of its own")
    if text.startswith("["):
        raise ValueError("write the IP address without brackets, as in 2001:db8::7")
    raise ValueError("must be an IP address, such as 203.0.113.7 or 2001:db8::7, and not a name")


def _token(key: str) -> BeforeValidator:
    return BeforeValidator(lambda v: admit_token(v, key) if isinstance(v, str) else v)


def _password(value: SecretStr) -> SecretStr:
    admit(value.get_secret_value())
    return value


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Word = BeforeValidator(_word)
Network = Annotated[str, AfterValidator(check_network)]
HubAddress = Annotated[str, AfterValidator(check_hub)]
Password = Annotated[SecretStr, AfterValidator(_password)]
Repo = Annotated[str, Field(pattern=REPO_PATTERN)]
IP = Annotated[IPv4Address | IPv6Address, BeforeValidator(_ip)]
Seconds = Annotated[float, Field(gt=0, le=10**6, allow_inf_nan=False)]


class Section(BaseModel):
    """The base of a config's tables. `docs/configuration.md` describes every key."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class RunConfig(Section):
    repo: Repo
    id: Annotated[str, Word] = Field(pattern=r"^[0-9a-f]{64}$")
    follow_successor: bool = False


class WalletConfig(Section):
    name: str = Field("default", pattern="^[^/]+$")
    hotkey: str = Field("default", pattern=r"\S")
    path: Path = Path("~/.bittensor/wallets")
    hotkey_file: Path | None = None
    password: Password | None = None

    @property
    def keyfile(self) -> Path:
        return self.hotkey_file or self.path / self.name / "hotkeys" / self.hotkey


class ChainConfig(Section):
    fallbacks: list[Network] = []
    token: Annotated[SecretStr | None, _token("chain.token")] = None
    timeout: Seconds = 60


class HubConfig(Section):
    endpoint: HubAddress | None = None
    data_endpoint: HubAddress | None = None
    repo: Repo | None = None
    token: Annotated[SecretStr | None, _token("hub.token")] = None
    publish_updates: bool = False
    keep_checkpoints: int | None = Field(None, ge=1)
    keep_aggregates: bool = True
    timeout: Seconds = 60

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if not (self.keep_aggregates or self.keep_checkpoints):
            raise ValueError("keep_aggregates = false needs keep_checkpoints")
        return self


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
    device: Annotated[str, Word] = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Annotated[Literal["auto", "fp32", "bf16"], Word] = "auto"
    threads: int | None = Field(None, ge=1, le=4096)
    micro_batch: int | None = Field(None, ge=1)
    checkpointing: bool | None = None
    compile: bool | None = None
    encode_on_device: bool | None = None
    device_map: Literal["auto", "balanced", "sequential"] | dict[str, int | str] | None = None


class StorageConfig(Section):
    keep_rounds: int = Field(4, ge=1, le=10**12)
    data_cache_mb: int = Field(256, ge=1)
    vector_mb: float | None = Field(None, ge=0, le=10**12, allow_inf_nan=False)
    max_gb: float = Field(200, gt=0, le=10**12, allow_inf_nan=False)


class HttpConfig(Section):
    host: IP = IPv4Address("127.0.0.1")
    port: int | None = Field(None, ge=0, lt=2**16)


class MqttConfig(Section):
    host: str | None = Field(None, pattern=r"^[a-zA-Z0-9_:-]{1,63}(\.[a-zA-Z0-9_-]{1,63})*\.?$")
    port: int | None = Field(None, ge=1, lt=2**16)
    prefix: str = Field("muster", pattern=r"^[\w.-]+(/[\w.-]+)*$")
    username: str | None = None
    password: Password | None = None
    tls: bool = False
    ca_file: Path | None = None

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.ca_file and not self.tls:
            raise ValueError("ca_file needs tls = true")
        if self.password and not self.username:
            raise ValueError("a password needs a username")
        return self


class TrackersConfig(Section):
    tensorboard: Path | None = None
    wandb: str | None = Field(None, pattern=PROJECT_PATTERN)


class NodeConfig(Section):
    """A node's whole config, with one field for each table or top-level key of the file."""

    network: Network
    folder: Path = Path()
    data: Path | None = None
    stop_timeout: float = Field(240, ge=0, le=3600)
    run: RunConfig
    wallet: WalletConfig = WalletConfig()
    chain: ChainConfig = ChainConfig()
    hub: HubConfig = HubConfig()
    p2p: P2pConfig = P2pConfig()
    training: TrainingConfig = TrainingConfig()
    storage: StorageConfig = StorageConfig()
    http: HttpConfig = HttpConfig()
    mqtt: MqttConfig = MqttConfig()
    trackers: TrackersConfig = TrackersConfig()

    @property
    def secrets(self) -> list[str]:
        found = self.wallet.password, self.hub.token, self.chain.token, self.mqtt.password
        return [value for value in map(secret, found) if value]

    @property
    def chain_token(self) -> str | None:
        """What the devnet that `network` names is shown. The token of another Hub never is."""
        return secret(self.chain.token or (self.hub.token if self.on_devnet else None))

    @property
    def on_devnet(self) -> bool:
        """Whether one devnet is both this node's chain and its Hub."""
        return is_own_hub(self.network, self.hub.endpoint)

    def trains(self, validator: bool) -> bool:
        return not validator if self.training.enabled is None else self.training.enabled

    @model_validator(mode="after")
    def _follow_the_network(self) -> Self:
        self.hub.endpoint = hub_endpoint(self.network, self.hub.endpoint)
        if not hub_token(self.network, self.hub.endpoint, secret(self.hub.token)):
            self.hub.token = None
        if self.p2p.allow_private is None:
            self.p2p.allow_private = self.network == "local" or self.network.startswith("http")
        return self


def secret(value: SecretStr | None) -> str | None:
    return value.get_secret_value() if value else None


def hub_endpoint(network: str | None, endpoint: str | None) -> str | None:
    """A devnet is its own Hub. None stands for huggingface.co."""
    chosen = endpoint or (network if network and network.startswith("http") else None)
    return chosen and chosen.rstrip("/")


def is_own_hub(network: str | None, endpoint: str | None) -> bool:
    """Whether the network is a devnet, and is the Hub too."""
    own = hub_endpoint(network, None)
    return bool(own) and own == hub_endpoint(network, endpoint)


def hub_token(network: str | None, endpoint: str | None, token: str | None) -> str | None:
    """The token, unless its form shows that it is for the other kind of Hub.

    One variable holds both kinds, and it outlasts the command that it was exported for.
    """
    if re.fullmatch(r"(.+\.)?[0-9a-f]{48}", token or ""):  # A devnet has made it.
        host = urlsplit(hub_endpoint(network, endpoint) or "//huggingface.co").hostname
        return None if host in ("huggingface.co", "hf.co") else token
    return None if (token or "").startswith("hf_") and is_own_hub(network, endpoint) else token
