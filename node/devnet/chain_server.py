"""The devnet's chain, served as JSON over a WebSocket."""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import web

from node.chain.keys import is_address
from node.devnet import bodies
from node.devnet.clock import Clock
from node.devnet.ledger import Ledger
from node.devnet.tokens import Tokens
from node.protocol.errors import Refused, printable

MAX_MESSAGE_BYTES = 1 << 16
MAX_CALLS_IN_FLIGHT = 256


class ChainServer:
    """Answers a `DevnetSubstrate`'s calls from the ledger, and passes demand to the clock."""

    def __init__(self, ledger: Ledger, clock: Clock, tokens: Tokens) -> None:
        self._ledger, self._clock, self._tokens = ledger, clock, tokens
        self._sockets: set[web.WebSocketResponse] = set()

    async def connect(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, timeout=1, compress=False)
        await socket.prepare(request)
        calls: set[asyncio.Task[None]] = set()
        self._sockets.add(socket)
        try:
            with (
                self._clock.connected(socket),
                suppress(ValueError, TypeError, KeyError, RecursionError, TimeoutError),
            ):
                # A client that has spoken may be silent for long. One that never has is dropped.
                message = await socket.receive(bodies.PATIENCE_SECONDS)
                while message.type is web.WSMsgType.TEXT:
                    if len(calls) >= MAX_CALLS_IN_FLIGHT:
                        break
                    call = message.json()
                    task = asyncio.create_task(
                        self._reply(socket, call["id"], call["method"], call["params"])
                    )
                    calls.add(task)
                    task.add_done_callback(calls.discard)
                    message = await socket.receive()
        finally:
            self._sockets.discard(socket)
            for task in calls:
                task.cancel()
        return socket

    async def close(self, app: web.Application) -> None:
        await asyncio.gather(*(socket.close() for socket in list(self._sockets)))

    async def _reply(
        self, socket: web.WebSocketResponse, number: Any, method: str, params: Any
    ) -> None:
        try:
            reply = {"result": await self._answer(socket, method, params)}
        except Refused as error:
            reply = {"error": str(error)}
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            reply = {"error": f"malformed call: {printable(error)}"}
        with suppress(ConnectionError):
            await socket.send_json({"id": number, **reply})

    async def _answer(self, client: object, method: str, params: Any) -> Any:
        ledger = self._ledger
        if method == "next_block":
            return await self._clock.next_block(client, *params)
        methods: dict[str, Any] = {
            "head": lambda: ledger.head,
            "block_time": lambda: self._clock.block_time,
            "block_hash": ledger.block_hash,
            "query": ledger.query,
            "nonce": ledger.nonce,
            "submit": ledger.submit,
            "register": self._register,
        }
        return methods[method](*params)

    def _register(
        self, token: str, hotkey: str, coldkey: str, stake: int, replace: int | None
    ) -> int:
        if not self._tokens.allows(token):
            raise Refused("registering takes the devnet's token")
        if not (is_address(hotkey) and is_address(coldkey) and 0 <= int(stake) < 2**63):
            raise Refused("that is not an SS58 address, or not a stake")
        return self._ledger.register(hotkey, coldkey, int(stake), replace)
