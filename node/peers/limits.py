"""How much one peer may ask of a node. p2pd itself has no limits."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiolimiter import AsyncLimiter

from node.protocol.errors import Refused

STREAMS_PER_PEER = 32
SHARED_TURNS = 128
"""Calls that are answered at once, beside the one that each peer is always allowed."""
CALLS_PER_SECOND = 2000


@dataclass
class _Use:
    streams: int = 0
    calls: AsyncLimiter = field(default_factory=lambda: AsyncLimiter(CALLS_PER_SECOND, 1))
    own_turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def matters(self) -> bool:
        """False once forgetting this peer would give it nothing."""
        return bool(self.streams) or not self.calls.has_capacity(CALLS_PER_SECOND)


class Limits:
    """Makes incoming calls wait their turn.

    Each peer has one turn of its own, which no crowd of other peers can take from it. Its further
    calls use a shared turn if one is free, and otherwise queue for its own.
    """

    def __init__(self) -> None:
        self._peers: dict[str, _Use] = {}
        self._shared = 0

    @asynccontextmanager
    async def turn(self, peer: str) -> AsyncIterator[None]:
        """Raises Refused if the peer has more calls open than its queue holds."""
        with self.stream(peer):
            use = self._peers[peer]
            await use.calls.acquire()
            shares = use.own_turn.locked() and self._shared < SHARED_TURNS
            async with self._shared_turn() if shares else use.own_turn:
                yield

    @contextmanager
    def stream(self, peer: str) -> Iterator[None]:
        """Counts an open stream against its peer, be it in use, waiting or idle."""
        if peer not in self._peers:
            self._peers = {key: use for key, use in self._peers.items() if use.matters}
        use = self._peers.setdefault(peer, _Use())
        if use.streams >= STREAMS_PER_PEER:
            raise Refused("too many calls")
        use.streams += 1
        try:
            yield
        finally:
            use.streams -= 1

    @asynccontextmanager
    async def _shared_turn(self) -> AsyncIterator[None]:
        self._shared += 1
        try:
            yield
        finally:
            self._shared -= 1
