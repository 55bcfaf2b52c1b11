"""What the roles need from the outside. Each call raises Unavailable if it fails."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from node.protocol.commitment import Address
from node.protocol.subnet import Subnet, WeightRules


class Chain(Protocol):
    async def head(self, fresh: bool = False) -> int:
        """The newest finalized block."""

    async def wait(self, block: int) -> None:
        """The main loop has nothing to do before this block."""

    async def reached(self, block: int) -> None:
        """Wait for a block while the node is still at work. Never raises."""

    async def block_hash(self, block: int) -> str: ...

    async def subnet(self, block: int) -> Subnet: ...

    async def commit(self, raw: bytes) -> None: ...

    async def set_weights(self, weights: Mapping[int, float]) -> dict[int, float]: ...

    async def weights(self, uid: int) -> dict[int, float]: ...

    async def weight_rules(self) -> WeightRules: ...


class Transport(Protocol):
    sent: int
    received: int

    async def call(self, peer: str, address: Address | None, request: bytes) -> bytes: ...


class Hub(Protocol):
    async def push(
        self, repo: str, files: Mapping[str, Path], message: str, tag: str | None = None
    ) -> None: ...

    async def tags(self, repo: str) -> list[str]: ...

    async def files(self, repo: str) -> list[str]: ...

    async def fetch(
        self, repo: str, revision: str, names: Iterable[str], folder: Path, max_bytes: int
    ) -> None: ...

    async def forget(self, repo: str, tags: Iterable[str], files: Iterable[str]) -> None: ...
