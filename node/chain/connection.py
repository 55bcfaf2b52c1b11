"""One connection to the chain, with a deadline on every call, and the block clock that it gives.

An on-demand devnet makes a block once every client asks for one. So there are two ways to wait for
a block here: `wait` asks for it, and `reached` only watches. On a real chain they come to the same.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import bittensor as bt
from bittensor.settings import resolve_endpoint

from node.chain.devnet import DevnetSubstrate
from node.protocol.errors import Refused, Unavailable, printable, redacted
from node.runtime.tasks import beside, end

T = TypeVar("T")


class Connection:
    """The SDK's client, connected when it is first used.

    After a failure, the next call goes to the next endpoint.
    """

    def __init__(self, endpoints: Sequence[str], timeout: float = 60) -> None:
        self._endpoints = list(endpoints)
        self._timeout = timeout
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self._pulling = asyncio.Lock()
        self._blocks: AsyncIterator[Any] | None = None
        self._head = -1
        self._stale_at = 0.0
        self._reading: asyncio.Task[None] | None = None
        self._poll = 1.0
        self._not_paced = asyncio.Event()
        self._not_paced.set()
        self.substrate: Any = None

    async def __aenter__(self) -> "Connection":
        return self

    async def __aexit__(self, *error: object) -> None:
        await end([self._reading] if self._reading else [])
        await self.close()

    async def call(self, use: Callable[[Any], Awaitable[T]]) -> T:
        """Run something on the SDK's client. Raises Refused if the chain says no."""
        endpoint, client = self._endpoints[0], None
        try:
            client = await self._connected()
            async with asyncio.timeout(self._timeout):
                return await use(client)
        except (bt.RpcConnectionError, bt.RpcPolicyError, bt.ConnectionNotReady) as error:
            failure: Exception = error
        except bt.BittensorError as error:
            raise Refused(f"the chain refused: {printable(error)}") from None
        except Exception as error:  # noqa: BLE001  The SDK raises anything on a garbled reply.
            failure = error
        if client is self._client:
            await self._fail_over()
        cause = printable(redacted(str(failure))) or "no answer in time"
        raise Unavailable(f"chain {redacted(endpoint)}: {cause}")

    async def _connected(self) -> Any:
        async with self._connecting:
            if self._client is None:
                if (endpoint := self._endpoints[0]).startswith("http"):
                    self.substrate, label = DevnetSubstrate(endpoint), "local"
                else:
                    # No fallbacks: the SDK would otherwise add public hosts of its own.
                    label, url = endpoint, resolve_endpoint(endpoint)[1]
                    self.substrate = bt.RpcSubstrate(
                        url, fallback_endpoints=[], archive_endpoints=[]
                    )
                async with asyncio.timeout(self._timeout):
                    await self.substrate.connect()
                    self._poll = min(max(await self.substrate.block_time() / 4, 0.02), 3)
                self._client = bt.Client(label, substrate=self.substrate)
            return self._client

    async def _fail_over(self) -> None:
        self._endpoints.append(self._endpoints.pop(0))
        await self.close()

    async def close(self) -> None:
        substrate, self.substrate, self._client, self._blocks = self.substrate, None, None, None
        if substrate:
            with suppress(Exception):  # It is being thrown away, most often because it is broken.
                await asyncio.wait_for(substrate.close(), 2)

    async def head(self, fresh: bool = False) -> int:
        """The newest finalized block. Unless `fresh`, it may be a quarter of a block old."""
        now = asyncio.get_running_loop().time()
        if fresh:
            await self._read_head(now)
        elif now >= self._stale_at:
            # Hundreds of peers' calls may ask at once, and they share one request.
            if not self._reading or self._reading.done():
                self._reading = asyncio.ensure_future(self._read_head(now))
                self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._reading)
        return self._head

    async def _read_head(self, now: float) -> None:
        self._saw(await self.call(lambda client: client.finalized_block()))
        self._stale_at = now + self._poll

    def _saw(self, block: int) -> None:
        self._head = max(self._head, block)

    async def reached(self, block: int) -> None:
        """Wait for a block without asking for it, and through any outage."""
        while True:
            with suppress(Unavailable):
                if await self.head() >= block:
                    return
            await asyncio.sleep(self._poll)

    async def wait(self, block: int) -> None:
        """Ask for blocks until this one is final."""
        while self._head < block:
            async with self._pulling:
                if self._head < block:
                    await self._pull(block)

    @contextmanager
    def paced(self) -> Iterator[None]:
        """While this is open, only the round loop asks for blocks: background waits just watch."""
        self._not_paced.clear()
        try:
            yield
        finally:
            self._not_paced.set()

    async def wait_in_background(self, block: int) -> None:
        async def ask_once_free() -> None:
            await self._not_paced.wait()
            await self.wait(block)

        await beside(self.reached(block), ask_once_free())

    async def _pull(self, block: int) -> None:
        await self.head()
        if not (client := self._client):
            await self.head(fresh=True)
            return
        blocks, self._blocks = self._blocks or client.blocks(finalized=True), None
        header = asyncio.ensure_future(anext(blocks))
        try:
            # A quiet subscription may be dead, or the chain may just be slow: ask which.
            while not (await asyncio.wait([header], timeout=self._timeout))[0]:
                known = self._head
                if await self.head(fresh=True) > known or self._head >= block:
                    return
                if len(self._endpoints) > 1:
                    await self._fail_over()
                    return
            self._saw((await self.call(lambda _: header)).number)
            self._blocks = blocks if client is self._client else None
        finally:
            header.cancel()
