"""The network in memory: each node's link, with its faults and its bandwidth, and calls over it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import inf
from random import Random

from node.protocol.calls import Method
from node.protocol.commitment import Address
from node.protocol.errors import Unavailable

TIMEOUT = 3.0
_UPLOADS = f'"method":"{Method.PUT}"'.encode()
_DOWNLOADS = f'"method":"{Method.PIECE}"'.encode(), f'"method":"{Method.REDUCED}"'.encode()


@dataclass(eq=False)
class Direction:
    """One way of a link. It carries one piece at a time, and counts their bytes."""

    carried: int = 0
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def carry(self, size: int, bandwidth: float) -> None:
        if bandwidth < inf:
            async with self.busy:
                await asyncio.sleep(size / bandwidth)
        self.carried += size


@dataclass(eq=False)
class Link:
    """One node's surroundings, and what is wrong with them just now."""

    side: int = 0
    """Nodes on different sides of a partition cannot reach each other."""
    delay: float = 0.02
    corruption: float = 0.0
    """The share of the node's messages in which a byte is flipped."""
    bandwidth: float = inf
    """Bytes of pieces a second, each way. All else is small, and is not held up by them."""
    up: Direction = field(default_factory=Direction)
    down: Direction = field(default_factory=Direction)
    inbound: bool = True
    chain_up: bool = True
    hub_up: bool = True
    thawed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.thawed.set()


async def _carry(size: int, sender: Link, receiver: Link) -> None:
    """This time is not counted against the call's timeout, as one piece here stands for many."""
    if size:
        await sender.up.carry(size, sender.bandwidth)
        await receiver.down.carry(size, receiver.bandwidth)


class SimTransport:
    """The `Transport` port for one node. A crash closes it, and a restart makes a new one."""

    admit: Callable[[str], Awaitable[bool]]
    handle: Callable[[str, bytes], Awaitable[bytes]]

    def __init__(
        self, network: dict[str, "SimTransport"], peer: str, link: Link, random: Random
    ) -> None:
        self._network, self._peer, self._link, self._random = network, peer, link, random
        self._connected: set[SimTransport] = set()
        self._serving: dict[asyncio.Task[bytes | None], None] = {}
        self.sent = self.received = 0

    def close(self) -> None:
        self._network.pop(self._peer, None)
        while self._connected:
            self._connected.pop()._connected.discard(self)
        for task in self._serving:
            task.cancel()

    async def call(self, peer: str, address: Address | None, request: bytes) -> bytes:
        await self._link.thawed.wait()
        await asyncio.sleep(self._random.uniform(0, self._link.delay))
        other = self._network.get(peer)
        if not other or not (other in self._connected or (address and other._link.inbound)):
            raise Unavailable("connection refused")
        if other._link.side != self._link.side:
            await asyncio.sleep(TIMEOUT)
            raise Unavailable("no route")
        self._connected.add(other)
        other._connected.add(self)
        header, _, payload = request.partition(b"\n")
        if _UPLOADS in header:
            await _carry(len(payload), self._link, other._link)
        if self._network.get(peer) is not other:
            raise Unavailable("it closed the stream")
        task = asyncio.ensure_future(other._serve(self._peer, self._send(request)))
        other._serving[task] = None
        task.add_done_callback(other._serving.pop)
        await asyncio.wait([task], timeout=TIMEOUT)
        task.cancel()
        if not task.done() or task.cancelled() or (reply := task.result()) is None:
            raise Unavailable("no answer")
        if any(method in header for method in _DOWNLOADS):
            await _carry(len(reply.partition(b"\n")[2]), other._link, self._link)
        self.received += len(reply)
        return reply

    async def _serve(self, peer: str, request: bytes) -> bytes | None:
        await self._link.thawed.wait()
        if not await self.admit(peer):
            return None
        self.received += len(request)
        reply = await self.handle(peer, request)
        await asyncio.sleep(self._random.uniform(0, self._link.delay))
        return self._send(reply)

    def _send(self, data: bytes) -> bytes:
        self.sent += len(data)
        if self._link.corruption and self._random.random() < self._link.corruption:
            at = int(self._random.random() * len(data))
            return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]
        return data
