"""The devnet's chain, plugged in beneath the SDK's `Client` in place of a subtensor node."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import count
from typing import Any

import aiohttp
from bittensor import Balance, ChainError, ExtrinsicResult

from node.protocol.wire import canonical


def call_message(chain: str, call: list[Any], nonce: int) -> bytes:
    """What a hotkey signs to make a write. The chain's name and the nonce stop replays."""
    return b"muster/devnet-call/" + canonical([chain, call, nonce])


class DevnetSubstrate:
    """The part of `bittensor.Substrate` that muster's reads and writes reach."""

    def __init__(self, endpoint: str) -> None:
        self.token_symbols: dict[int, str] = {}
        self._url = endpoint.rstrip("/") + "/chain"
        self._ids = count()
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._writing = asyncio.Lock()
        self._session: aiohttp.ClientSession | None = None

    async def connect(self) -> None:
        self._session = aiohttp.ClientSession()
        try:
            self._socket = await self._session.ws_connect(self._url)
        except aiohttp.ClientError as error:
            raise ConnectionError(str(error)) from None
        self._reader = asyncio.create_task(self._read())

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _read(self) -> None:
        with suppress(ValueError, TypeError, KeyError):  # Garbage ends the connection.
            async for message in self._socket:
                reply = message.json()
                if (waiting := self._replies.get(reply["id"])) and not waiting.done():
                    waiting.set_result(reply)
        for waiting in self._replies.values():
            if not waiting.done():
                waiting.set_exception(ConnectionError("the devnet closed the connection"))

    async def ask(self, method: str, *params: Any) -> Any:
        if self._reader.done():
            raise ConnectionError("the devnet closed the connection")
        number = next(self._ids)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            await self._socket.send_json({"id": number, "method": method, "params": params})
            reply = await self._replies[number]
        finally:
            del self._replies[number]
        if "error" in reply:
            raise ChainError(reply["error"])
        return reply["result"]

    def balance(self, rao: int, netuid: int = 0) -> Balance:
        return Balance.from_rao(rao, netuid)

    async def block_number(self) -> int:
        return int(await self.ask("head"))

    async def finalized_block_number(self) -> int:
        return await self.block_number()

    async def block_time(self) -> float:
        return float(await self.ask("block_time"))

    async def block_hash(self, block: int | None = None) -> str:
        return str(await self.ask("block_hash", block))

    async def blocks(self, *, finalized: bool = False) -> AsyncIterator[dict[str, Any]]:
        """Asks for each block only when the caller wants it: that is how the devnet sees demand."""
        number = await self.block_number()
        while True:
            yield {"header": {"number": number}}
            number = await self.ask("next_block", number)

    async def query(
        self, module: str, item: str, params: Any = None, block_hash: str | None = None
    ) -> Any:
        return await self.ask("query", f"{module}.{item}", params or [], block_hash)

    query_map = query

    async def runtime_call(
        self, api: str, method: str, params: Any, block_hash: str | None = None
    ) -> Any:
        return await self.query(api, method, params, block_hash)

    async def compose(self, call: Any) -> Any:
        return call

    async def estimate_fee(self, call: Any, keypair: Any) -> Balance:
        return Balance.from_rao(0)

    async def submit(self, call: Any, keypair: Any, **options: Any) -> ExtrinsicResult:
        """Returns once the write is certain to be in the next block."""
        async with self._writing:
            nonce = await self.ask("nonce", keypair.ss58_address)
            message = call_message(await self.block_hash(0), list(call), nonce)
            signature = bytes(keypair.sign(message)).hex()
            try:
                await self.ask("submit", keypair.ss58_address, list(call), nonce, signature)
            except ChainError as error:
                return ExtrinsicResult(False, error.message, error=error)
        return ExtrinsicResult(True)
