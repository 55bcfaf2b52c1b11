"""The devnet's chain, served as JSON over a WebSocket.

A client begins with `follow`, and is then sent each final block.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web

from node.chain.keys import is_address
from node.devnet import bodies
from node.devnet.access import Access
from node.devnet.chain_state import ChainState
from node.devnet.clock import Clock
from node.devnet.rate_limit import RateLimit
from node.devnet.tokens import HOST
from node.protocol.errors import Refused, printable

MAX_MESSAGE_BYTES = 1 << 16
MAX_CALLS_IN_FLIGHT = 256


@dataclass(eq=False)
class _Client:
    socket: web.WebSocketResponse
    address: str | None
    follows: bool = False
    tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def start(self, work: Any) -> None:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)


class ChainServer:
    """Answers a `DevnetLink`'s calls from the ledger, and passes demand to the clock."""

    def __init__(
        self, chain_state: ChainState, clock: Clock, access: Access, rate_limit: float | None = None
    ) -> None:
        self._chain_state, self._clock, self._access = chain_state, clock, access
        self._limit = RateLimit(rate_limit) if rate_limit else None
        self._clients: set[_Client] = set()

    async def connect(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, timeout=1, compress=False)
        await socket.prepare(request)
        self._clients.add(client := _Client(socket, request.remote))
        try:
            with (
                self._clock.connected(client, (self._access.holder_of(request) or HOST).namespace),
                suppress(ValueError, TypeError, KeyError, RecursionError, TimeoutError),
            ):
                # A client that has spoken may be silent for long. One that never has is dropped.
                message = await socket.receive(bodies.PATIENCE_SECONDS)
                while (
                    message.type is web.WSMsgType.TEXT and len(client.tasks) < MAX_CALLS_IN_FLIGHT
                ):
                    if (call := message.json())["method"] == "want":
                        self._clock.want(client, *call["params"])
                    else:
                        client.start(
                            self._reply(client, call["id"], call["method"], call["params"])
                        )
                    message = await socket.receive()
        finally:
            self._clients.discard(client)
            for task in client.tasks:
                task.cancel()
        return socket

    async def close(self, app: web.Application) -> None:
        await asyncio.gather(*(client.socket.close() for client in list(self._clients)))

    async def _reply(self, client: _Client, number: Any, method: str, params: Any) -> None:
        reply: dict[str, Any]
        if (
            self._limit
            and method != "follow"
            and (delay := await self._limit.delay(client.address))
        ):
            reply = {"error": "too many requests from this address", "retry_after": delay}
        else:
            try:
                reply = {"result": await self._answer(client, method, params)}
            except Refused as error:
                reply = {"error": str(error)}
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                reply = {"error": f"malformed call: {printable(error)}"}
        with suppress(ConnectionError):
            await client.socket.send_json({"id": number, **reply})

    async def _answer(self, client: _Client, method: str, params: Any) -> Any:
        chain_state = self._chain_state
        methods: dict[str, Any] = {
            "follow": partial(self._follow, client),
            "head": lambda: chain_state.final,
            "netuid": lambda: chain_state.netuid,
            "block_hash": chain_state.block_hash,
            "storage": chain_state.storage,
            "metagraph": chain_state.metagraph,
            "nonce": chain_state.nonce,
            "write": self._write,
            "register": self._register,
            "swap": self._swap,
        }
        return methods[method](*params)

    def _follow(self, client: _Client) -> tuple[str, float, bool]:
        if not client.follows:
            client.follows = True
            client.start(self._send_blocks(client.socket))
        return self._chain_state.block_hash(0), self._clock.block_time, self._clock.on_demand

    async def _send_blocks(self, socket: web.WebSocketResponse) -> None:
        """A client that falls behind is sent only the newest."""
        block = -1
        with suppress(ConnectionError):
            while True:
                block = await self._clock.final_after(block)
                news = {"id": None, "result": block, "hash": self._chain_state.block_hash(block)}
                await socket.send_json(news)

    def _write(self, hotkey: str, call: list[Any], nonce: int, signature: str) -> None:
        if self._access.has_withdrawn(hotkey):
            raise Refused("the devnet's host has withdrawn this hotkey's access")
        self._chain_state.submit(hotkey, call, nonce, signature)

    def _require_host(self, token: str, *keys: str) -> None:
        if self._access.tokens.holder_of(token) != HOST:
            raise Refused("that takes the devnet's token")
        if not all(map(is_address, keys)):
            raise Refused("that is not an SS58 address")

    def _register(
        self, token: str, hotkey: str, coldkey: str, stake: int, replace: int | None
    ) -> int:
        self._require_host(token, hotkey, coldkey)
        if not 0 <= int(stake) < 2**63:
            raise Refused("that is not a stake")
        return self._chain_state.register(hotkey, coldkey, int(stake), replace)

    def _swap(self, token: str, old: str, new: str) -> int:
        self._require_host(token, old, new)
        return self._chain_state.swap(old, new)
