"""Who may write to a devnet. The host's token allows all, and any other one Hub namespace."""

import hmac
import secrets
from pathlib import Path

from node.store.files import write_bytes


class Tokens:
    """Derives every other token from the host's, so that only that one is stored."""

    def __init__(self, host: str) -> None:
        self.host = host

    @classmethod
    def in_folder(cls, folder: Path) -> "Tokens":
        if not (path := folder / "token").exists():
            write_bytes(path, f"{secrets.token_hex(24)}\n".encode(), mode=0o600)
        return cls(path.read_text().strip())

    def for_namespace(self, namespace: str) -> str:
        return f"{namespace}.{self.ticket(namespace)}"

    def ticket(self, subject: str) -> str:
        return hmac.digest(self.host.encode(), subject.encode(), "sha256").hex()[:48]

    def allows(self, token: str, namespace: str | None = None) -> bool:
        valid = [self.host, self.for_namespace(namespace)] if namespace else [self.host]
        return any(hmac.compare_digest(token.encode(errors="replace"), v.encode()) for v in valid)
