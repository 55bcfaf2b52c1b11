"""An invite: all that a partner needs to join a run, as one word that survives being mailed."""

import base64
import re
from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field

from node.config.schema import HubAddress, Network, NodeConfig, Repo
from node.observe.secrecy import admit, masked
from node.protocol.errors import ConfigError, Malformed
from node.protocol.wire import Digest, Model, canonical, digest_of, parse

PREFIX = "muster1"
MAX_INVITE_BYTES = 64 << 10
_CHECKSUM_BYTES = 4
_START = re.compile(r"muster(\d)(?=[a-z2-7]{60})")


class Invite(Model):
    """Only a devnet's invite has a `secret`, which registers its holder."""

    network: Network
    hub: HubAddress | None = None
    data_hub: HubAddress | None = None
    repo: Repo
    run: Digest
    role: Literal["miner", "validator"] = "miner"
    secret: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = Field(None, repr=False)

    @classmethod
    def to_run_of(cls, config: NodeConfig, address: str | None, role: str) -> "Invite":
        """`address` is the network as the partner reaches it, if that is not as this node does."""
        named = {
            "network": address or config.network,
            "hub": None if config.on_devnet else config.hub.endpoint,
            "data_hub": config.hub.data_endpoint,
        }
        if config.on_devnet and not (address or "http").startswith("http"):
            raise ConfigError("--address must be the devnet's http:// address")
        if keyed := next((each for each in named.values() if each and masked(each) != each), None):
            raise ConfigError(
                f"{masked(keyed)} holds a key of yours, which the invite would give away: "
                "name a public endpoint, with --address for the chain"
            )
        run = {"repo": config.run.repo, "run": config.run.id, "role": role}
        return cls.model_validate(named | run)

    @property
    def is_for_this_machine(self) -> bool:
        host = urlsplit(self.network).hostname or self.network
        return host in ("local", "localhost", "::1", "0.0.0.0", "::") or host.startswith("127.")

    def encode(self) -> str:
        """Base 32 has no punctuation, at which a double click or a chat program would stop."""
        raw = canonical(self.model_dump(mode="json", exclude_defaults=True))
        word = base64.b32encode(len(raw).to_bytes(2) + _checksum(raw) + raw).decode()
        return PREFIX + word.rstrip("=").lower()

    @classmethod
    def decode(cls, text: str) -> "Invite":
        """Line breaks, quotes and the words of a mail around it do no harm."""
        if not (start := _START.search(letters := _letters(text))):
            raise ConfigError(f"that is not an invite, which is one long word beginning {PREFIX}")
        if start[0] != PREFIX:
            raise ConfigError("the invite is from a newer muster: upgrade this one")
        word = re.split("[0189]", letters[start.end() :])[0].upper()
        framed = base64.b32decode(word + "A" * (-len(word) % 8))
        end = 2 + _CHECKSUM_BYTES + int.from_bytes(framed[:2])
        checksum, raw = framed[2 : 2 + _CHECKSUM_BYTES], framed[2 + _CHECKSUM_BYTES : end]
        if checksum == _checksum(raw):
            with suppress(Malformed):
                invite = parse(cls, raw)
                admit(invite.secret or "")
                return invite
        raise ConfigError("the invite is cut short or mistyped: copy all of it again")


def holds_invite(text: str) -> bool:
    return bool(_START.search(_letters(text)))


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _checksum(raw: bytes) -> bytes:
    return bytes.fromhex(digest_of(raw))[:_CHECKSUM_BYTES]
