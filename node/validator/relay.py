"""Passing signed statements on among the validators. `protocol/relay.py` has the rules."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic

from node.concurrency import cancel_all
from node.peers.calls import Peers
from node.peers.service import Answer
from node.ports import Chain
from node.protocol.calls import Method, Reply, Request
from node.protocol.errors import Malformed, Refused, Unavailable
from node.protocol.relay import D, Relayed, step_ends
from node.protocol.reports import is_majority
from node.protocol.seats import Seats
from node.protocol.wire import Signer, Verify

_DIGEST_BYTES = 32


@dataclass(eq=False, kw_only=True)
class Relay(Generic[D]):
    """In each step a validator asks every other one, which answers once it has begun that step."""

    kind: type[D]
    method: Method
    chain: Chain
    background_chain: Chain
    peers: Peers
    signer: Signer
    verify: Verify

    def __post_init__(self) -> None:
        self._known: Relayed[D] | None = None
        self._begun = 0, 0
        """The round and the step."""
        self._changed = asyncio.Condition()

    async def agree(self, seats: Seats, blocks: range, own: D | None) -> list[D]:
        """The statements that every honest validator holds at the end of these blocks."""
        me, steps = self.signer.hotkey, step_ends(blocks, seats.stakes.values())
        # A round is entered again after an outage, and a second statement would undo the first.
        if not (known := self._known) or known.round != seats.round:
            known = self._known = Relayed(
                self.kind, self.peers.run.id, seats.round, seats.members, self.signer, self.verify
            )
            # One that is too late for the others must not count here either.
            if own and (await self.chain.head() < steps[0] or is_majority(seats.stakes, [me])):
                await asyncio.to_thread(known.add_own, own)
        others = sorted(seats.members - {me})
        for step, ends in enumerate(steps, 1):
            async with self._changed:
                self._begun = max(self._begun, (seats.round, step))
                self._changed.notify_all()
            if others and await self.chain.head() < ends:
                await self._take_step(known, step, ends, others)
        return known.statements

    async def _take_step(
        self, known: Relayed[D], step: int, ends: int, others: Sequence[str]
    ) -> None:
        async def ask_again(hotkey: str, first: asyncio.Task[bool]) -> bool:
            answered = await first
            while not answered:
                await self.background_chain.wait(await self.chain.head() + 1)
                answered = await self._ask(known, step, hotkey)
            return answered

        first = [asyncio.ensure_future(self._ask(known, step, hotkey)) for hotkey in others]
        again = [
            asyncio.ensure_future(ask_again(*each)) for each in zip(others, first, strict=True)
        ]
        try:
            # An on-demand chain stands still until everyone has been asked once.
            with suppress(Unavailable):
                await self.chain.before(ends, asyncio.wait(first))
            await self.chain.wait(ends)
        finally:
            await cancel_all([*again, *first])

    async def _ask(self, known: Relayed[D], step: int, hotkey: str) -> bool:
        """Whether this validator has given all that it has for the step."""
        seen: set[str] = set()
        with suppress(Unavailable, Malformed):
            for _ in range(2 * len(known.members)):
                digests = bytes.fromhex("".join(sorted(seen | known.digests)))
                reply, message = await self.peers.call(
                    hotkey, self.method, index=known.round, payload=bytes([step]) + digests
                )
                for line in await asyncio.to_thread(known.check, message, step):
                    seen.add(line.statement.digest)
                    known.accept(line)
                if not reply.busy:
                    return True
        return False

    async def serve(self, request: Request, payload: bytes) -> Answer:
        """The caller may have seen the step's first block a moment before this node did."""
        wanted = request.index, int.from_bytes(payload[:1])
        with suppress(TimeoutError):
            async with asyncio.timeout(self.peers.config.timeout / 3), self._changed:
                await self._changed.wait_for(lambda: self._begun >= wanted)
        if not (known := self._known) or known.round != request.index or self._begun < wanted:
            raise Refused(f"round {request.index} has not got to that step here")
        starts = range(1, len(payload), _DIGEST_BYTES)[: 4 * len(known.members)]
        digests = {payload[at : at + _DIGEST_BYTES].hex() for at in starts}
        message, has_more = known.message(wanted[1], digests)
        return Reply(busy=has_more), message
