"""One connection to the chain, with a deadline on every request, and the block clock that it gives.

The chain sends each finalized block unasked, so the clock costs no requests. It is asked for its
head only when it has been silent for too long.

An on-demand devnet makes a block once every client asks for one. So there are two ways to wait for
a block here: `wait` asks for it, and `reached` only watches. On a real chain they come to the same.
"""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from cachetools import LRUCache

from node.chain.dialling import dial, route_note
from node.chain.link import BEST_BLOCK, Call, Header, Link
from node.chain.pacing import Pacer, Throttled
from node.chain.refusals import NonceTaken
from node.concurrency import cancel_all, race
from node.protocol.errors import (
    ConfigError,
    MusterError,
    NeedsOperator,
    Unavailable,
    printable,
    redacted,
)

T = TypeVar("T")
SILENT_BLOCKS = 3
NONCE_ATTEMPTS = 3
_REDIAL_SECONDS = 0.25, 30


class Connection:
    """Connects when it is first used. After a failure, the next call goes to the next endpoint."""

    def __init__(
        self, endpoints: Sequence[str], timeout: float = 60, token: str | None = None
    ) -> None:
        """`token` is a devnet's. It is shown to the first endpoint, and to no other."""
        self._tokens = dict.fromkeys(endpoints[:1], token)
        self._endpoints, self._timeout = deque(endpoints), timeout
        self._pacers = {endpoint: Pacer(timeout) for endpoint in endpoints}
        self._denied: set[str] = set()
        self._link: Link | None = None
        self._following: asyncio.Task[None] | None = None
        self._retired: dict[asyncio.Task[None], Link] = {}
        self._connecting, self._asking = asyncio.Lock(), asyncio.Lock()
        self._writing = asyncio.Lock()
        self._head = -1
        self._hashes: LRUCache[int, str] = LRUCache(maxsize=4096)
        self._heard_at = self._asked_at = self._advanced_at = -float("inf")
        self._unannounced = 0
        """How often in a row a new block was learned of only by asking."""
        self._news = asyncio.Event()
        self._not_paced = asyncio.Event()
        self._not_paced.set()

    async def __aenter__(self) -> "Connection":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def call(self, use: Callable[[Link], Awaitable[T]]) -> T:
        """Run something on the link. Raises Refused if the chain says no."""
        link, endpoint = await self._connected()
        try:
            return await use(link)
        except Throttled as error:
            if len(self._endpoints) > 1:
                self._drop(link)
            raise _outage(endpoint, error) from None
        except Unavailable:
            raise
        except Exception as error:  # noqa: BLE001  The SDK raises anything on a garbled reply.
            self._drop(link)
            raise _outage(endpoint, error) from None

    async def _connected(self) -> tuple[Link, str]:
        async with self._connecting:
            endpoint = self._endpoints[0]
            if self._link is None:
                try:
                    self._link = await dial(
                        endpoint, self._pacers[endpoint], self._tokens.get(endpoint)
                    )
                except Exception as error:  # noqa: BLE001
                    self._endpoints.rotate(-1)
                    raise self._dial_failure(endpoint, error) from None
                self._denied.discard(endpoint)
                self._advanced_at, self._unannounced = _now(), 0
                self._following = asyncio.create_task(self._follow(self._link))
            return self._link, endpoint

    def _dial_failure(self, endpoint: str, error: Exception) -> MusterError:
        """One endpoint that turns us away is only an outage, as long as another may serve."""
        if isinstance(error, NeedsOperator | ConfigError):
            self._denied.add(endpoint)
            if self._denied == set(self._endpoints):
                if isinstance(error, ConfigError):
                    return error
                return NeedsOperator(f"{_named(endpoint)}: {error.cause}", error.remedy)
        return _outage(endpoint, error)

    async def _follow(self, link: Link) -> None:
        with suppress(Exception):  # The next call redials, and reports what it finds.
            async for header in link.headers():
                self._unannounced = 0
                self._saw(header)
        # Without a pause, an endpoint that takes connections and drops them would be hammered.
        self._heard_at = -float("inf")
        await asyncio.sleep(min(link.block_time, 3))
        self._drop(link)

    def _drop(self, link: Link) -> None:
        """Move on to the next endpoint. The old link stays open for a write that is on its way."""

        async def close_when_idle() -> None:
            async with self._writing:
                pass
            await _close(link)

        if link is self._link:
            self._endpoints.rotate(-1)
            self._forget_link()
            closing = asyncio.create_task(close_when_idle())
            self._retired[closing] = link
            closing.add_done_callback(self._retired.pop)

    def _forget_link(self) -> None:
        if self._following:
            self._following.cancel()
        self._link, self._heard_at = None, -float("inf")
        self._announce()

    async def close(self) -> None:
        links = [*self._retired.values(), *([self._link] if self._link else [])]
        self._forget_link()
        await cancel_all([*self._retired, *([self._following] if self._following else [])])
        self._following = None
        for link in links:
            await _close(link)

    def _saw(self, header: Header) -> None:
        self._heard_at = _now()
        if header.hash:
            self._remember_hash(header.number, header.hash)
        if header.number > self._head:
            self._head, self._advanced_at = header.number, _now()
            self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    @property
    def _longest_silence(self) -> float:
        if not self._link or self._link.on_demand:
            return self._timeout
        return max(1.0, SILENT_BLOCKS * self._link.block_time)

    async def head(self, fresh: bool = False) -> int:
        """The newest finalized block. With `fresh`, it is no older than a block's time.

        On demand, blocks take no time, so `fresh` then always asks.
        """
        called = _now()

        def known() -> bool:
            if not (link := self._link):
                return False
            if fresh and link.on_demand:
                return self._asked_at > called
            return _now() - self._heard_at < (link.block_time if fresh else self._longest_silence)

        if not known():
            # Hundreds of peers' calls may ask at once, and share a request.
            async with self._asking:
                if not known():
                    await self.call(self._ask_for_head)
        return self._head

    async def _ask_for_head(self, link: Link) -> None:
        asked, header = _now(), await link.finalized()
        self._asked_at = asked
        self._unannounced += header.number > self._head
        self._saw(header)
        stalled = _now() - self._advanced_at > max(self._timeout, self._longest_silence)
        if not link.on_demand and (self._unannounced > 2 or (stalled and len(self._endpoints) > 1)):
            self._drop(link)

    async def reached(self, block: int) -> None:
        """Wait for a block without asking for it, and through any outage."""
        pause = _REDIAL_SECONDS[0]
        while self._head < block:
            try:
                await self._await_news(block, ask=False)
                pause = _REDIAL_SECONDS[0]
            except Unavailable as error:
                await self._news_within(max(pause, error.retry_after))
                await asyncio.sleep(_REDIAL_SECONDS[0])
                pause = min(2 * pause, _REDIAL_SECONDS[1])

    async def wait(self, block: int) -> None:
        """Ask for blocks until this one is final."""
        while self._head < block:
            await self._await_news(block, ask=True)

    async def _await_news(self, block: int, ask: bool) -> None:
        if (head := await self.head()) < block:
            if ask:
                await self.call(lambda link: link.want(head))
            if self._head == head and self._link:
                await self._news_within(self._heard_at + self._longest_silence - _now())

    async def _news_within(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(max(seconds, 0.01)):
                await self._news.wait()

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

        await race(self.reached(block), ask_once_free())

    async def wait_for_writes(self) -> None:
        """Wait until all that has been sent to the chain so far is final."""
        (best,) = await self.call(lambda link: link.storage([BEST_BLOCK]))
        await self.wait(int(best) + 1)

    async def block_hash(self, block: int) -> str:
        """With its `0x`."""
        if block not in self._hashes:
            self._remember_hash(block, await self.call(lambda link: link.block_hash(block)))
        return self._hashes[block]

    def _remember_hash(self, block: int, found: object) -> None:
        if not re.fullmatch("0x[0-9a-f]{64}", str(found)):
            raise Unavailable(f"the chain gave no hash for block {block}")
        self._hashes[block] = str(found)

    async def write(self, call: Call, pair: Any) -> None:
        """Writes go one at a time, so that each can take its nonce from the chain."""
        async with self._writing:
            recent = Header(head := await self.head(), await self.block_hash(head))
            for _ in range(NONCE_ATTEMPTS - 1):
                with suppress(NonceTaken):
                    return await self.call(lambda link: link.write(call, pair, recent))
            await self.call(lambda link: link.write(call, pair, recent))


def _now() -> float:
    return asyncio.get_running_loop().time()


def _named(endpoint: str) -> str:
    return f"chain {redacted(endpoint)}{route_note(endpoint)}"


def _outage(endpoint: str, error: Exception) -> Unavailable:
    cause = printable(redacted(str(error))) or "no answer in time"
    wait = error.retry_after if isinstance(error, Unavailable) else 0
    return Unavailable(f"{_named(endpoint)}: {cause}", wait)


async def _close(link: Link) -> None:
    with suppress(Exception):  # It is being thrown away, most often because it is broken.
        await asyncio.wait_for(link.close(), 2)
