"""Sets chain weights beside the main loop, as soon as the chain allows, and reads them back."""

import asyncio
from collections import deque

from node.observe.events import WeightsSet
from node.protocol.errors import Refused, Unavailable
from node.protocol.record import Record
from node.protocol.rewards import same_weights, weights
from node.protocol.schedule import EPOCH_BLOCKS
from node.roles.context import Node
from node.roles.follower import Follower
from node.roles.tasks import beside

RETRY_BLOCKS = 5
LAST_ATTEMPTS = 10
REVEAL_BLOCKS = 3 * EPOCH_BLOCKS


class WeightSetter:
    def __init__(self, node: Node, follower: Follower) -> None:
        self._node, self._follower = node, follower
        self._changed = asyncio.Event()
        self._done = 0
        self._hidden: deque[tuple[int, dict[int, float]]] = deque(maxlen=64)
        follower.listeners.append(lambda head, state: self._changed.set())

    async def run(self) -> None:
        """Returns once the weights of the run's last round are set, or cannot be."""
        attempts = 0
        while attempts < LAST_ATTEMPTS:
            self._changed.clear()
            if self._due():
                attempts += self._follower.head.final
                with self._node.tolerating("setting weights"):
                    await self._set()
                    continue
                await self._pause()
            elif self._follower.head.final:
                return
            else:
                await self._changed.wait()

    async def _wait(self, block: int) -> None:
        """Once the run is over, there is no main loop left to ask for blocks."""
        chain = self._node.chain
        while not self._follower.head.final and await chain.head() < block:
            self._changed.clear()
            await beside(self._until_changed(), chain.reached(block))
        await chain.wait(block)

    async def _until_changed(self) -> None:
        await self._changed.wait()

    async def _pause(self) -> None:
        try:
            await self._wait(await self._node.chain.head() + RETRY_BLOCKS)
        except Unavailable:
            await asyncio.sleep(self._node.config.chain.timeout / 10)

    def _due(self) -> Record | None:
        """The newest record, unless its weights are set or nobody has earned anything."""
        record = self._follower.head.record
        if record and self._follower.in_sync and record.body.round > self._done:
            return record.body if weights(record.body) else None
        return None

    async def _set(self) -> None:
        node, chain = self._node, self._node.chain
        rules = await chain.weight_rules()
        if last := node.me(await node.subnet()).weights_block:
            await self._wait(last + rules.rate_limit)
        subnet = await node.subnet()
        if not (record := self._due()):
            return
        if shares := weights(record, [(n.uid, n.hotkey, n.registered) for n in subnet.neurons]):
            if not (me := node.me(subnet)).permit:
                raise Refused("this hotkey has no validator permit")
            expected = await chain.set_weights(shares)
            written = await chain.head(fresh=True)
            await self._wait(written + node.spec.schedule.lead_blocks)
            shown = await chain.weights(me.uid)
            if not (rules.commit_reveal or same_weights(expected, shown)):
                raise Unavailable("the chain does not show the weights that were set")
            check = self._revealed(written, expected, shown) if rules.commit_reveal else "read back"
            node.emit(WeightsSet(record.round, expected, check))
        self._done = record.round

    def _revealed(self, block: int, expected: dict[int, float], shown: dict[int, float]) -> str:
        """Under commit-reveal the chain shows weights an epoch or so later, or silently never."""
        found = max((at for at, old in self._hidden if same_weights(old, shown)), default=None)
        while found is not None and self._hidden and self._hidden[0][0] <= found:
            self._hidden.popleft()
        self._hidden.append((block, expected))
        if found is not None:
            return f"committed; those of block {found} are revealed and read back"
        if block - self._hidden[0][0] > REVEAL_BLOCKS:
            return f"committed, but none since block {self._hidden[0][0]} were revealed"
        return "committed, to be revealed"
