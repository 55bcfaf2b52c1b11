"""A run's subnet: its metagraph, settings, commitments and weights."""

import asyncio
from collections.abc import Coroutine, Mapping
from copy import copy
from typing import Any, TypeVar

from cachetools import LRUCache

from node.chain import calls, storage
from node.chain.connection import Connection
from node.chain.keys import Key
from node.chain.link import Call, Link
from node.concurrency import before_block
from node.protocol.errors import ConfigError, Pruned, Refused
from node.protocol.schedule import KEPT_BLOCKS
from node.protocol.subnet import Neuron, Subnet, SubnetSettings

T = TypeVar("T")


class SubtensorChain:
    """The `Chain` port, over a connection. Without a key, it can only read."""

    def __init__(
        self, connection: Connection, netuid: int, run_id: str, key: Key | None = None
    ) -> None:
        self.connection = connection
        self.head, self.wait = connection.head, connection.wait
        self._netuid, self._run_id, self._key = netuid, run_id, key
        self._subnets: LRUCache[int, Subnet] = LRUCache(maxsize=8)
        self._reading = asyncio.Lock()

    def in_background(self) -> "SubtensorChain":
        """The same chain and caches, for tasks that must not hurry an on-demand devnet along."""
        view = copy(self)
        view.wait = self.connection.wait_in_background
        return view

    async def before(self, block: int, work: Coroutine[Any, Any, T]) -> T:
        return await before_block(block, self.connection.reached, work)

    async def block_seconds(self) -> float | None:
        async def read(link: Link) -> float | None:
            return None if link.on_demand else link.block_time

        return await self.connection.call(read)

    async def block_hash(self, block: int) -> str:
        return (await self.connection.block_hash(block))[2:]

    async def subnet(self, block: int) -> Subnet:
        async with self._reading:  # Many peers' calls ask for the same block at once.
            if block not in self._subnets:
                found = Subnet(block, await self.block_hash(block), await self._neurons(block))
                self._subnets[block] = found
            return self._subnets[block]

    async def _neurons(self, block: int) -> tuple[Neuron, ...]:
        at = await self.connection.block_hash(block)

        async def read(link: Link) -> tuple[Neuron, ...] | None:
            if (graph := await link.metagraph(self._netuid, at)) is None:
                return None
            slots = await link.storage(storage.commitment_items(self._netuid, graph), at)
            return storage.neurons_from(self._run_id, graph, slots)

        try:
            neurons = await self.connection.call(read)
        except (Refused, Pruned):
            # Nodes and gateways word this differently, so the block's age decides.
            if await self.head(fresh=True) - block >= KEPT_BLOCKS - 16:
                raise Pruned(f"the chain has pruned block {block}") from None
            raise
        if neurons is None:
            raise ConfigError(f"subnet {self._netuid} does not exist on this network")
        return neurons

    async def _stored_settings(self, link: Link) -> dict[str, Any]:
        items = storage.settings_items(self._netuid)
        return storage.by_name(items, await link.storage(items))

    async def settings(self) -> SubnetSettings:
        async def read(link: Link) -> SubnetSettings:
            return storage.settings_from(await self._stored_settings(link), await self.head())

        return await self.connection.call(read)

    async def emissions(self) -> dict[str, float]:
        """Hotkey -> what the last epoch paid it for each block, in the subnet's token."""
        tempo = (await self.settings()).tempo
        at = await self.connection.block_hash(await self.head())

        async def read(link: Link) -> dict[str, float]:
            return storage.emissions_from(await link.metagraph(self._netuid, at) or {}, tempo)

        return await self.connection.call(read)

    async def commit(self, raw: bytes) -> None:
        await self.connection.write(calls.commitment_call(self._netuid, raw), self._pair)

    async def set_weights(self, weights: Mapping[int, float]) -> dict[int, float]:
        async def prepare(link: Link) -> tuple[calls.Row, Call]:
            stored, public_key = await self._stored_settings(link), bytes(self._pair.public_key)
            row = calls.weights_row(weights, stored)
            return row, calls.weights_call(self._netuid, row, stored, public_key, link.timelock)

        row, call = await self.connection.call(prepare)
        await self.connection.write(call, self._pair)
        return storage.shares_from(row)

    async def weights(self, uid: int) -> dict[int, float]:
        async def read(link: Link) -> dict[int, float]:
            (row,) = await link.storage([storage.weights_item(self._netuid, uid)])
            return storage.shares_from(row)

        return await self.connection.call(read)

    @property
    def _pair(self) -> Any:
        assert self._key, "this view of the chain has no hotkey"
        return self._key.pair
