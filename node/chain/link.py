"""What `Connection` needs from one open socket, be it to a subtensor node or to a devnet.

A link raises muster's own errors for what the other side has said. Any other exception means that
the link is broken.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Item = tuple[str, str, list[Any]]
"""A pallet, one of its storage items, and that item's keys."""
Call = tuple[str, str, dict[str, Any]]
"""A pallet, one of its calls, and that call's arguments."""
BEST_BLOCK: Item = ("System", "Number", [])


@dataclass(frozen=True)
class Header:
    """A finalized block. Its hash is given if that takes no further request."""

    number: int
    hash: str | None = None


class Link(Protocol):
    """Reads are at the block with the given hash, or else at the newest, which is not final."""

    block_time: float
    on_demand: bool
    """Whether the chain makes a block only when all its clients `want` one."""

    async def close(self) -> None: ...

    async def finalized(self) -> Header: ...

    def headers(self) -> AsyncIterator[Header]:
        """The blocks as they become final, though not every one. This costs no requests."""

    async def want(self, after: int) -> None:
        """Tell an on-demand chain that this client waits for the block that follows `after`."""

    async def block_hash(self, block: int) -> str | None: ...

    async def metagraph(self, netuid: int, block_hash: str) -> dict[str, Any] | None: ...

    async def storage(self, items: Sequence[Item], block_hash: str | None = None) -> list[Any]:
        """All in one request. An item that this runtime lacks is None."""

    def timelock(self, **weights_and_epoch: Any) -> tuple[bytes, int]:
        """Hide weights for commit-reveal. Returns them and the drand round that will open them."""

    async def write(self, call: Call, pair: Any, recent: Header) -> None:
        """Sign with a fresh nonce, and return once the call has a place in a block."""
