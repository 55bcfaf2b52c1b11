"""Sets chain weights beside the main loop, as soon as the chain allows, and reads them back."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from node.observe.events import WeightsSet
from node.protocol.errors import Refused, Unavailable
from node.protocol.record import Record
from node.protocol.rewards import same_weights, weights
from node.protocol.schedule import EPOCH_BLOCKS
from node.roles.context import Node
from node.roles.follower import Follower

RETRY_BLOCKS = 5
REVEAL_BLOCKS = 3 * EPOCH_BLOCKS
Wait = Callable[[int], Awaitable[None]]


class WeightSetter:
    def __init__(self, node: Node, follower: Follower) -> None:
        self._node, self._follower = node, follower
        self._wake = asyncio.Event()
        self._done = 0
        self._hidden: deque[tuple[int, dict[int, float]]] = deque(maxlen=64)
        follower.listeners.append(lambda head, state: self._wake.set())

    async def run(self) -> None:
        while await self._wake.wait():
            self._wake.clear()
            while self._due() and not await self._attempt(self._node.chain.reached):
                await asyncio.sleep(self._node.config.chain.timeout / 60)

    async def finish(self) -> None:
        """At the end of the run, when there is no main loop left to be beside."""
        for _ in range(10):
            if not self._due() or await self._attempt(self._node.chain.wait):
                return

    def _due(self) -> Record | None:
        head = self._follower.head
        fresh = head.record and self._follower.in_sync and head.round > self._done
        return head.record.body if fresh and head.record else None

    async def _attempt(self, wait: Wait) -> bool:
        with self._node.tolerating("setting weights"):
            try:
                await self._set(wait)
            except Refused:
                await wait(await self._node.chain.head() + RETRY_BLOCKS)
                raise
            return True
        return False

    async def _set(self, wait: Wait) -> None:
        node, chain = self._node, self._node.chain
        rules = await chain.weight_rules()
        if (last := node.me(await node.subnet()).weights_block) and self._shares_due():
            await wait(last + rules.rate_limit)
        subnet = await node.subnet()
        if not (record := self._due()):
            return
        holders = [(n.uid, n.hotkey, n.registered) for n in subnet.neurons]
        if not (shares := weights(record, holders)):
            self._done = record.round  # Nobody has earned anything, and no default is set.
            return
        if not (me := node.me(subnet)).permit:
            raise Refused("this hotkey has no validator permit")
        expected = await chain.set_weights(shares)
        written = await chain.head(fresh=True)
        await wait(written + node.spec.schedule.lead_blocks)
        shown = await chain.weights(me.uid)
        if rules.commit_reveal:
            check = self._check_revealed(written, expected, shown)
        elif same_weights(expected, shown):
            check = "read back"
        else:
            raise Unavailable("the chain does not show the weights that were set")
        self._done = record.round
        node.emit(WeightsSet(record.round, expected, check))

    def _shares_due(self) -> bool:
        return bool((record := self._due()) and weights(record))

    def _check_revealed(
        self, block: int, expected: dict[int, float], shown: dict[int, float]
    ) -> str:
        """Under commit-reveal the chain shows weights an epoch or so later, or silently never."""
        revealed = max(
            (at for at, earlier in self._hidden if same_weights(earlier, shown)), default=None
        )
        while revealed is not None and self._hidden and self._hidden[0][0] <= revealed:
            self._hidden.popleft()
        self._hidden.append((block, expected))
        if revealed is not None:
            return f"committed; those of block {revealed} are revealed and read back"
        if block - self._hidden[0][0] > REVEAL_BLOCKS:
            return f"committed, but none since block {self._hidden[0][0]} were revealed"
        return "committed, to be revealed"
