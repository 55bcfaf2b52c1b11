"""A devnet's tokens. The host's allows all. Any other reads, and writes to one Hub namespace."""

import hmac
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from node.store.files import write_bytes


class Holder(NamedTuple):
    """Whom a token was given to. The host has no namespace, and not every token names a hotkey."""

    namespace: str = ""
    hotkey_start: str = ""
    """Only the start, since logs mask every long part of a token."""

    def __str__(self) -> str:
        return f"{self.namespace}:{self.hotkey_start}" if self.hotkey_start else self.namespace

    @classmethod
    def named(cls, text: str) -> "Holder":
        namespace, _, hotkey_start = text.partition(":")
        return cls(namespace, hotkey_start)


HOST = Holder()
NAMESPACE = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,40}"


class Tokens:
    """Derives every other token from the host's, so that only that one is stored."""

    def __init__(self, host: str) -> None:
        self.host = host

    @classmethod
    def in_folder(cls, folder: Path) -> "Tokens":
        if not (path := folder / "token").exists():
            write_bytes(path, f"{secrets.token_hex(24)}\n".encode(), mode=0o600)
        return cls(path.read_text().strip())

    def for_namespace(self, namespace: str, hotkey: str = "") -> str:
        """A token that names a hotkey is withdrawn with that hotkey."""
        holder = Holder(namespace, hotkey[:10])
        return f"{holder}.{self.ticket(str(holder))}"

    def ticket(self, subject: str) -> str:
        return hmac.digest(self.host.encode(), subject.encode(), "sha256").hex()[:48]

    def holder_of(self, token: str) -> Holder | None:
        """None unless this devnet made the token. A ticket for something else is no token."""
        if is_same(token, self.host):
            return HOST
        named = re.fullmatch(rf"({NAMESPACE})(?::([A-Za-z0-9]+))?\.[0-9a-f]+", token)
        holder = named and Holder(*named.groups(""))
        return holder if holder and is_same(token, self.for_namespace(*holder)) else None


def is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
