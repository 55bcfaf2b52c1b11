"""A run's subnet: its metagraph, commitments and weights."""

import asyncio
import re
from collections.abc import Coroutine, Mapping
from copy import copy
from typing import Any, TypeVar

import bittensor as bt
from bittensor.intents.weights import SetWeights, clip_to_max_weight
from cachetools import LRUCache

from node.chain.connection import Connection
from node.chain.keys import Key
from node.protocol.commitment import unreadable_format
from node.protocol.errors import ConfigError, Pruned, Refused, Unavailable
from node.protocol.schedule import KEPT_BLOCKS
from node.protocol.subnet import Neuron, Subnet, WeightRules, commitment_for
from node.runtime.tasks import before_block

T = TypeVar("T")
_FIELD_BYTES = 128
_ITEMS = bt.storage.SubtensorModule


class SubtensorChain:
    """The `Chain` port, over the SDK. Without a key, it can only read."""

    def __init__(
        self, connection: Connection, netuid: int, run_id: str, key: Key | None = None
    ) -> None:
        self.connection = connection
        self.head, self.wait = connection.head, connection.wait
        self._netuid, self._run_id, self._key = netuid, run_id, key
        self._subnets: LRUCache[int, Subnet] = LRUCache(maxsize=8)
        self._hashes: LRUCache[int, str] = LRUCache(maxsize=4096)
        self._reading = asyncio.Lock()

    def in_background(self) -> "SubtensorChain":
        """The same chain and caches, for tasks that must not hurry an on-demand devnet along."""
        view = copy(self)
        view.wait = self.connection.wait_in_background
        return view

    async def before(self, block: int, work: Coroutine[Any, Any, T]) -> T:
        return await before_block(block, self.connection.reached, work)

    async def block_hash(self, block: int) -> str:
        if block not in self._hashes:
            found = await self.connection.call(
                lambda _: self.connection.substrate.block_hash(block)
            )
            if not re.fullmatch("0x[0-9a-f]{64}", str(found)):
                raise Unavailable(f"the chain gave no hash for block {block}")
            self._hashes[block] = found[2:]
        return self._hashes[block]

    async def subnet(self, block: int) -> Subnet:
        async with self._reading:  # Many peers' calls ask for the same block at once.
            if block not in self._subnets:
                found = Subnet(block, await self.block_hash(block), await self._neurons(block))
                self._subnets[block] = found
            return self._subnets[block]

    async def _neurons(self, block: int) -> tuple[Neuron, ...]:
        async def read(client: Any) -> tuple[Neuron, ...] | None:
            # The SDK's own reading of commitments raises on some that any stranger can reveal.
            graph = await client.subnets.metagraph(self._netuid, block=block, commitments=False)
            if graph is None:
                return None
            rows = await client.query_map(
                bt.storage.Commitments.CommitmentOf, [self._netuid], block=block
            )
            slots = {str(hotkey): slot for hotkey, slot in rows}
            return tuple(self._neuron(n, slots.get(n.hotkey) or {}) for n in graph.neurons)

        try:
            neurons = await self.connection.call(read)
        except Refused:
            if await self.head(fresh=True) - block >= KEPT_BLOCKS - 16:
                raise Pruned(f"the chain has pruned block {block}") from None
            raise
        if neurons is None:
            raise ConfigError(f"subnet {self._netuid} does not exist on this network")
        return neurons

    def _neuron(self, neuron: Any, slot: Mapping[str, Any]) -> Neuron:
        raw = plain_bytes(slot.get("info", {}).get("fields") or [])
        return Neuron(
            uid=neuron.uid,
            hotkey=neuron.hotkey,
            coldkey=neuron.coldkey,
            registered=neuron.block_at_registration,
            stake=neuron.total_stake.rao,
            permit=neuron.validator_permit,
            weights_block=neuron.last_update,
            commitment=commitment_for(self._run_id, raw),
            unreadable_format=unreadable_format(self._run_id, raw),
            commitment_block=int(slot.get("block", 0)),
        )

    async def commit(self, raw: bytes) -> None:
        call = commitment_call(self._netuid, raw)
        await self._write(lambda c, **how: c.submit_call(call, signer="hotkey", **how))

    async def set_weights(self, weights: Mapping[int, float]) -> dict[int, float]:
        """Returns the shares that the chain will show, after the subnet's cap on any one."""
        version, cap = await self._items(_ITEMS.WeightsVersionKey, _ITEMS.MaxWeightsLimit)
        uids, values = list(weights), list(weights.values())
        intent = SetWeights(self._netuid, uids, values, version_key=version or 0)
        await self._write(lambda c, **how: c.execute(intent, **how))
        return dict(zip(uids, clip_to_max_weight(values, (cap or 65535) / 65535), strict=True))

    async def weights(self, uid: int) -> dict[int, float]:
        rows = await self.connection.call(
            lambda client: client.read("weights", netuid=self._netuid)
        )
        return dict(rows.get(uid, {}))

    async def weight_rules(self) -> WeightRules:
        limit, hidden = await self._items(
            _ITEMS.WeightsSetRateLimit, _ITEMS.CommitRevealWeightsEnabled
        )
        return WeightRules(int(limit or 0), bool(hidden))

    async def _items(self, *items: Any) -> list[Any]:
        async def read(client: Any) -> list[Any]:
            return [await client.query(item, [self._netuid]) for item in items]

        return await self.connection.call(read)

    async def _write(self, send: Any) -> None:
        assert self._key, "this view of the chain has no hotkey"
        pair = self._key.pair

        async def write(client: Any) -> None:
            (await send(client, wallet=pair, wait_for_finalization=False)).raise_for_failure()

        await self.connection.call(write)


def commitment_call(netuid: int, raw: bytes) -> Any:
    parts = [raw[start : start + _FIELD_BYTES] for start in range(0, len(raw), _FIELD_BYTES)]
    fields = [{f"Raw{len(part)}": "0x" + part.hex()} for part in parts]
    return bt.calls.Commitments.set_commitment(netuid=netuid, info={"fields": [fields]})


def plain_bytes(fields: list[Any]) -> bytes:
    """The bytes of a commitment's plain fields. Strangers may have written any other kind."""
    return b"".join(
        bytes.fromhex(value.removeprefix("0x"))
        for field in fields
        if isinstance(field, dict)
        for kind, value in field.items()
        if kind.startswith("Raw") and re.fullmatch("(0x)?([0-9a-f]{2})*", str(value))
        if isinstance(value, str)
    )
