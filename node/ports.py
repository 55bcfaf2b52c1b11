"""What a node needs from the outside. Each call raises Unavailable if it fails."""

from collections.abc import Coroutine, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from node.protocol.commitment import Address
from node.protocol.subnet import Subnet, SubnetSettings

T = TypeVar("T")


class Chain(Protocol):
    """The run's subnet: the clock, the address book and the ballot box."""

    async def head(self, fresh: bool = False) -> int:
        """The newest finalized block. Unless `fresh`, the answer may be a moment old."""

    async def wait(self, block: int) -> None:
        """Returns once this block is final."""

    async def before(self, block: int, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`, or Unavailable if this block is final first."""

    async def block_seconds(self) -> float | None:
        """The time from one block to the next. None if the chain makes them on demand."""

    async def block_hash(self, block: int) -> str: ...

    async def subnet(self, block: int) -> Subnet: ...

    async def commit(self, raw: bytes) -> None: ...

    async def set_weights(self, weights: Mapping[int, float]) -> dict[int, float]:
        """Returns the shares that the chain will show for them."""

    async def weights(self, uid: int) -> dict[int, float]: ...

    async def settings(self) -> SubnetSettings: ...


class Transport(Protocol):
    """Carries a request to a peer and its reply back, and counts the bytes."""

    sent: int
    received: int

    async def call(self, peer: str, address: Address | None, request: bytes) -> bytes: ...


class Hub(Protocol):
    """Model repos on the Hugging Face Hub."""

    async def push(
        self,
        repo: str,
        files: Mapping[str, Path],
        message: str,
        tag: str | None = None,
        remove: Iterable[str] = (),
        private: bool = True,
    ) -> None:
        """If `private`, a new repo is made private, and one that is public is refused."""

    async def tags(self, repo: str) -> list[str]: ...

    async def files(self, repo: str) -> list[str]: ...

    async def download(
        self, repo: str, revision: str, names: Iterable[str], folder: Path, max_bytes: int
    ) -> None: ...

    async def forget(self, repo: str, tags: Iterable[str], files: Iterable[str]) -> None: ...
