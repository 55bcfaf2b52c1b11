"""Passing inventories on among the validators. `protocol/inventories.py` has the rules."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import cancel_all
from node.peers.calls import Peers
from node.peers.service import Answer
from node.ports import Chain
from node.protocol.calls import Method, Reply, Request
from node.protocol.errors import Malformed, Refused, Unavailable
from node.protocol.inventories import Inventories, step_ends
from node.protocol.messages import Inventory
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import active
from node.protocol.wire import Signer, Verify


@dataclass(eq=False, kw_only=True)
class InventoryRelay:
    """In each step a validator asks every other one, which answers once it has begun that step."""

    run: Run
    chain: Chain
    background_chain: Chain
    peers: Peers
    signer: Signer
    verify: Verify

    def __post_init__(self) -> None:
        self._known: Inventories | None = None
        self._begun = 0, 0
        """The round and the step."""
        self._changed = asyncio.Condition()

    async def agree(
        self, now: Round, subnet: Subnet, uids: Sequence[int], accusations: Sequence[str]
    ) -> Inventories:
        """From `Round.offered` to `Round.shared`. The arguments make this node's inventory."""
        stakes = {neuron.hotkey: neuron.stake for neuron in active(self.run, subnet, now.number)}
        # A round is entered again after an outage, and a second inventory would undo the first.
        if not (known := self._known) or known.own.round != now.number:
            own = Inventory(
                run=self.run.id,
                round=now.number,
                signer=self.signer.hotkey,
                uids=tuple(uids),
                accusations=tuple(accusations),
            )
            known = self._known = Inventories(own, stakes, self.signer, self.verify)
        others = [hotkey for hotkey in stakes if hotkey != self.signer.hotkey]
        for step, ends in enumerate(step_ends(now, stakes.values()), 1):
            async with self._changed:
                self._begun = max(self._begun, (now.number, step))
                self._changed.notify_all()
            if await self.chain.head() < ends:
                await self._take_step(known, step, ends, others)
        return known

    async def _take_step(
        self, known: Inventories, step: int, ends: int, others: Sequence[str]
    ) -> None:
        async def ask(hotkey: str) -> bool:
            try:
                _, message = await self.peers.call(
                    hotkey, Method.INVENTORIES, index=known.own.round, payload=bytes([step])
                )
                for inventory, line in await asyncio.to_thread(known.check, message, step):
                    known.accept(inventory, line)
            except (Unavailable, Malformed):
                return False
            return True

        async def ask_again(hotkey: str, first: asyncio.Task[bool]) -> bool:
            answered = await first
            while not answered:
                await self.background_chain.wait(await self.chain.head() + 1)
                answered = await ask(hotkey)
            return answered

        first = [asyncio.ensure_future(ask(hotkey)) for hotkey in others]
        again = [
            asyncio.ensure_future(ask_again(*each)) for each in zip(others, first, strict=True)
        ]
        try:
            if first:  # An on-demand chain stands still until everyone has been asked once.
                with suppress(Unavailable):
                    await self.chain.before(ends, asyncio.wait(first))
            await self.chain.wait(ends)
        finally:
            await cancel_all([*again, *first])

    async def serve(self, request: Request, payload: bytes) -> Answer:
        """The caller may have seen the step's first block a moment before this node did."""
        wanted = request.index, int.from_bytes(payload[:1])
        with suppress(TimeoutError):
            async with asyncio.timeout(self.peers.config.timeout / 3), self._changed:
                await self._changed.wait_for(lambda: self._begun >= wanted)
        if not self._known or self._known.own.round != request.index or self._begun < wanted:
            raise Refused(f"round {request.index} has not got to that step here")
        return Reply(), self._known.message(wanted[1])
