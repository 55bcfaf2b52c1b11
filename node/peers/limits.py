"""How much one peer may ask of a node. p2pd itself has no limits."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from node.protocol.errors import Refused

STREAMS_PER_PEER = 32
SHARED_TURNS = 128
"""Calls that are answered at once, beside the one that each peer is always allowed."""
CALLS_PER_SECOND = 2000


@dataclass
class _Use:
    streams: int = 0
    second: int = 0
    calls: int = 0
    own_turn: asyncio.Lock = field(default_factory=asyncio.Lock)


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
        now = asyncio.get_running_loop().time
        with self.stream(peer):
            use = self._peers[peer]
            while use.second == int(now()) and use.calls >= CALLS_PER_SECOND:
                await asyncio.sleep(use.second + 1 - now())
            use.calls = use.calls + 1 if use.second == int(now()) else 1
            use.second = int(now())
            shares = use.own_turn.locked() and self._shared < SHARED_TURNS
            async with self._shared_turn() if shares else use.own_turn:
                yield

    @contextmanager
    def stream(self, peer: str) -> Iterator[None]:
        """Counts an open stream against its peer, be it in use, waiting or idle."""
        if peer not in self._peers:
            second = int(asyncio.get_running_loop().time())
            self._peers = {p: u for p, u in self._peers.items() if u.streams or u.second >= second}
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


class Pace:
    """Keeps this node's own calls within its peers' limit, wherever their seconds begin."""

    def __init__(self) -> None:
        self._second, self._calls = 0, Counter[str]()

    def pause(self, peer: str, now: float) -> float:
        """The seconds to wait before asking again, or 0 if the call may go."""
        if int(now) != self._second:
            self._second, self._calls = int(now), Counter()
        if self._calls[peer] >= CALLS_PER_SECOND // 2 - STREAMS_PER_PEER:
            return self._second + 1 - now
        self._calls[peer] += 1
        return 0
