"""The link to a devnet, which speaks JSON over a WebSocket in place of a subtensor node."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import aiohttp

from node.chain.link import Call, Header, Item
from node.chain.pacing import Pacer, Throttled
from node.chain.refusals import refusal
from node.protocol.errors import ConfigError, NeedsOperator, printable, redacted
from node.protocol.wire import canonical

_CLOSED = "the devnet closed the connection"
_GET_A_TOKEN = (
    "Ask its host for an invite or a token. That goes into hub.token or MUSTER_HUB__TOKEN, or into "
    "chain.token or MUSTER_CHAIN__TOKEN if the Hub is elsewhere."
)


def call_message(chain: str, call: list[Any], nonce: int) -> bytes:
    """What a hotkey signs to make a write. The chain's name and the nonce stop replays."""
    return b"muster/devnet-call/" + canonical([chain, call, nonce])


def open_timelock(**given: Any) -> tuple[bytes, int]:
    """A devnet has no drand beacon to open a real timelock. It keeps the weights secret itself."""
    return canonical([given["uids"], given["weights"], given["version_key"]]), 0


class DevnetSocket:
    """Matches replies to requests. What the devnet sends unasked goes to `news`."""

    def __init__(self, endpoint: str, pacer: Pacer, token: str | None) -> None:
        self._url, self._pacer = endpoint.rstrip("/") + "/chain", pacer
        self._ids = count()
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {token}"} if token else None
        )
        self.news: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue(maxsize=256)
        """None comes last, when the connection has closed."""

    async def connect(self) -> None:
        try:
            self._socket = await self._pacer.send(lambda: self._session.ws_connect(self._url))
        except aiohttp.WSServerHandshakeError as error:
            if error.status >= 500 or error.status == 429:
                raise
            if error.status == 401 and error.headers:
                said = printable(error.headers.get("X-Error-Message", error.message))
                raise ConfigError(f"chain {redacted(self._url)}: {said}. {_GET_A_TOKEN}") from None
            cause = f"no devnet answers there (HTTP {error.status})"
            raise NeedsOperator(cause, "Check network: a subtensor node's is ws://.") from None
        self._reader = asyncio.create_task(self._read())

    async def close(self) -> None:
        await self._session.close()

    async def _read(self) -> None:
        with suppress(ValueError, TypeError, KeyError):  # Garbage ends the connection.
            async for message in self._socket:
                if (reply := message.json())["id"] is None:
                    self._tell(reply)
                elif (waiting := self._replies.get(reply["id"])) and not waiting.done():
                    waiting.set_result(reply)
        self._tell(None)
        for waiting in self._replies.values():
            if not waiting.done():
                waiting.set_exception(ConnectionError(_CLOSED))

    def _tell(self, news: dict[str, Any] | None) -> None:
        if self.news.full():
            self.news.get_nowait()
        self.news.put_nowait(news)

    async def send(self, method: str, *params: Any, number: int | None = None) -> None:
        if self._reader.done():
            raise ConnectionError(_CLOSED)
        await self._socket.send_json({"id": number, "method": method, "params": params})

    async def ask(self, method: str, *params: Any) -> Any:
        return await self._pacer.send(partial(self._ask, method, *params))

    async def _ask(self, method: str, *params: Any) -> Any:
        number = next(self._ids)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            await self.send(method, *params, number=number)
            reply = await self._replies[number]
        finally:
            del self._replies[number]
        if "retry_after" in reply:
            raise Throttled(printable(reply["error"]), float(reply["retry_after"]))
        if "error" in reply:
            raise refusal(str(reply["error"]), str(reply["error"]))
        return reply["result"]


class DevnetLink:
    """A `Link` to a devnet."""

    timelock = staticmethod(open_timelock)

    def __init__(self, socket: DevnetSocket, name: str, block_time: float, on_demand: bool) -> None:
        """`name` is the hash of the chain's first block."""
        self.socket, self._name, self._wanted = socket, name, -1
        self.block_time, self.on_demand = float(block_time), on_demand

    async def close(self) -> None:
        await self.socket.close()

    async def finalized(self) -> Header:
        return Header(int(await self.socket.ask("head")))

    async def headers(self) -> AsyncIterator[Header]:
        while news := await self.socket.news.get():
            yield Header(int(news["result"]), news.get("hash"))
        raise ConnectionError(_CLOSED)

    async def want(self, after: int) -> None:
        if self.on_demand and after > self._wanted:
            self._wanted = after
            await self.socket.send("want", after)

    async def block_hash(self, block: int) -> str | None:
        return str(await self.socket.ask("block_hash", block))

    async def metagraph(self, netuid: int, block_hash: str) -> dict[str, Any] | None:
        graph: dict[str, Any] | None = await self.socket.ask("metagraph", netuid, block_hash)
        return graph

    async def storage(self, items: Sequence[Item], block_hash: str | None = None) -> list[Any]:
        return list(await self.socket.ask("storage", items, block_hash))

    async def write(self, call: Call, pair: Any, recent: Header) -> None:
        nonce = await self.socket.ask("nonce", pair.ss58_address)
        signature = bytes(pair.sign(call_message(self._name, list(call), nonce))).hex()
        await self.socket.ask("write", pair.ss58_address, list(call), nonce, signature)
