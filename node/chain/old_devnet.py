"""The link to a devnet that release 1 serves, so that its nodes can be upgraded before its host."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from node.chain.devnet import DevnetLink, DevnetSocket
from node.chain.link import Header, Item
from node.concurrency import cancel_all

_POLL_SECONDS = 0.25
_FIXED: dict[str, Any] = {
    "Tempo": 360,
    "MaxSpace": 3100,
    "WeightsSetRateLimit": 100,
    "CommitRevealWeightsEnabled": False,
    "MinAllowedWeights": 1,
    "ImmunityPeriod": 65535,
    "ActivityCutoff": 65535,
    "SubnetOwner": "",
}
"""That devnet has no settings. It never evicts a UID, and never masks a validator."""


class OldDevnetLink(DevnetLink):
    """It sends nothing unasked, does not say whether it is on demand, and reads items singly."""

    _WRITE, _WANT = "submit", "next_block"

    @classmethod
    async def over(cls, socket: DevnetSocket) -> "OldDevnetLink":
        name, block_time = await socket.ask("block_hash", 0), await socket.ask("block_time")
        return cls(socket, name, block_time, on_demand=True)

    async def headers(self) -> AsyncIterator[Header]:
        answers = super().headers()
        answer = asyncio.ensure_future(anext(answers))
        try:
            while True:
                if (await asyncio.wait([answer], timeout=_POLL_SECONDS))[0]:
                    yield answer.result()
                    answer = asyncio.ensure_future(anext(answers))
                else:
                    yield await self.finalized()
        finally:
            await cancel_all([answer])

    async def storage(self, items: Sequence[Item], block_hash: str | None = None) -> list[Any]:
        maps: dict[str, dict[Any, Any]] = {}

        async def read(pallet: str, name: str, keys: list[Any]) -> Any:
            if name == "Number":
                return await self.socket.ask("head")
            if name not in ("CommitmentOf", "Weights"):
                return _FIXED.get(name)
            if name not in maps:
                rows = await self.socket.ask("query", f"{pallet}.{name}", keys[:1], block_hash)
                maps[name] = dict(rows)
            return maps[name].get(keys[1])

        return [await read(*item) for item in items]
