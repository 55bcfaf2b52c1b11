"""Judging against a deadline, and agreeing with the other validators on how much of it counts."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import race, run_all
from node.peers.calls import Peers
from node.peers.service import Answer
from node.ports import Chain
from node.proof.inputs import RoundInputs
from node.proof.judge import Judge
from node.protocol.calls import Method, Reply, Request
from node.protocol.errors import Refused, Unavailable
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import active
from node.protocol.turns import EVERY_TURN, majority_reach

_REACH_BYTES = 8


@dataclass(eq=False, kw_only=True)
class TimedProbing:
    """Probes for as long as there is time, and compares reaches (see `protocol/turns.py`).

    A record goes as far as most of the stake has got. So a majority can check it without further
    probes, and a validator cannot leave miners out by pretending to be slow.
    """

    run: Run
    chain: Chain
    peers: Peers
    judge: Judge

    def __post_init__(self) -> None:
        self._round, self._reach = 0, 0
        self._reported = asyncio.Condition()

    async def probe(self, inputs: RoundInputs, until: int, report: bool = False) -> int:
        """The reach at block `until`. With `report`, it is what the other validators are told."""
        steps, reach = self.judge.probe_in_turns(inputs), 0
        step: asyncio.Future[int] | None = None

        async def advance() -> None:
            nonlocal step, reach
            while reach < EVERY_TURN:
                step = asyncio.ensure_future(asyncio.to_thread(next, steps, EVERY_TURN))
                reach = await asyncio.shield(step)

        try:
            try:
                await self.chain.before(until, advance())
            except Unavailable:
                if step and step.done():
                    step.result()  # Raises if the data was out of reach, and not the time up.
            if report:
                async with self._reported:
                    self._round, self._reach = inputs.round, reach
                    self._reported.notify_all()
            if step:  # A probe cannot be interrupted, and the device must be free for what follows.
                await step
            await asyncio.to_thread(steps.close)
        finally:
            if step:
                step.cancel()
        return reach

    async def agreed_reach(self, now: Round, subnet: Subnet, own: int) -> int:
        """How far most of the stake has got. If too few say, this validator's own reach."""
        stakes = {neuron.hotkey: neuron.stake for neuron in active(self.run, subnet, now.number)}
        reaches, settled = {self.peers.hotkey: own}, asyncio.Event()

        def so_far() -> int | None:
            reports = [(reach, stakes.get(hotkey, 0)) for hotkey, reach in reaches.items()]
            return majority_reach(reports, sum(stakes.values()))

        async def ask(hotkey: str) -> None:
            with suppress(Unavailable):
                _, raw = await self.peers.call(hotkey, Method.REACH, index=now.number)
                reaches[hotkey] = min(EVERY_TURN, int.from_bytes(raw[:_REACH_BYTES]))
                if so_far() == EVERY_TURN:
                    settled.set()

        async def until_settled() -> None:
            await settled.wait()

        if so_far() is None:
            slot = self.run.spec_in(now.number).schedule.slot_blocks
            deadline = await self.chain.head() + max(2, slot // 4)
            asking = run_all(*(ask(hotkey) for hotkey in stakes if hotkey not in reaches))
            with suppress(Unavailable):
                await self.chain.before(deadline, race(until_settled(), asking))
        return own if (agreed := so_far()) is None else agreed

    async def serve(self, request: Request, payload: bytes) -> Answer:
        """The caller may have seen the deadline a moment before this node did."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.peers.config.timeout / 3), self._reported:
                await self._reported.wait_for(lambda: self._round >= request.index)
        if self._round != request.index:
            raise Refused(f"round {request.index} has not been judged here")
        return Reply(), self._reach.to_bytes(_REACH_BYTES)
