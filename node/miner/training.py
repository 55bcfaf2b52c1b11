"""When a miner trains: in the training phase, and after it too if the run overlaps."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from node.chain.registration import newest_subnet
from node.concurrency import cancel_all
from node.exchange.state import State
from node.failures.reporting import phase, tolerating
from node.miner.local_model import LocalModel
from node.miner.model_thread import on_model_thread
from node.miner.training_loop import Overlap, TrainingLoop
from node.observe.events import Emit, Phase
from node.ports import Chain
from node.protocol.errors import Unavailable
from node.protocol.head import Head
from node.protocol.messages import Manifest, steps_in
from node.protocol.run import Run
from node.protocol.schedule import Round


@dataclass(eq=False, kw_only=True)
class Training:
    """Starts and stops the training loop as the round goes."""

    run: Run
    chain: Chain
    model: LocalModel
    loop: TrainingLoop
    emit: Emit

    def __post_init__(self) -> None:
        self._overlap: asyncio.Task[None] | None = None
        self._stop_overlap = asyncio.Event()

    @property
    def paused(self) -> bool:
        return self.loop.paused()

    async def move_to(self, head: Head, state: State) -> None:
        """End the overlapped steps, and put the local model on the newest agreed state."""
        await newest_subnet(self.chain)  # Cached now, it will not hold up the first step.
        if overlap := self._overlap:
            self._stop_overlap.set()
            await asyncio.wait([overlap])
            self._overlap = None
            overlap.result()
        await on_model_thread(self.model.move_to, head, state)

    async def train(self, now: Round, until: int) -> None:
        """Take the round's steps, or as many of them as fit before block `until`."""
        model, amended = self.model, self.run.stage(now.number).work_since
        if model.claim and model.claim[0].block < amended:  # They were steps on other data.
            await on_model_thread(model.restart, model.head, model.state)
        steps = model.steps_due(now.number)
        await self.await_start(until)
        with phase(self.emit, now.number, Phase.TRAINING), tolerating(self.emit, "training"):
            if self.model.steps < steps:
                oldest = await self.loop.oldest_block(now)
                await self.chain.wait(min(oldest, until))
                if await self.chain.head() >= oldest:
                    await self.loop.train(now, steps, oldest, until)

    async def await_start(self, until: int) -> None:
        while self.paused and (block := await self.chain.head()) < until:
            await self.chain.wait(block + 1)

    def start_overlap(self, now: Round, submitted: Manifest, until: int) -> None:
        """Train on while this round is decided, towards the update that is due at block `until`."""
        settings = self.run.spec_in(now.number).training
        most = settings.allowance(settings.carry_rounds)
        taken = steps_in(submitted.claim)
        steps = min(taken + settings.inner_steps, most)
        overlap = Overlap(min(taken + settings.overlap_steps, most), self._stop_overlap)

        async def train() -> None:
            with tolerating(self.emit, "training"):
                if self.model.steps < overlap.steps:
                    # The next update builds on this round's record, and may claim no older block.
                    oldest = max(await self.loop.oldest_block(now), now.opens)
                    await self.loop.train(now, steps, oldest, until, overlap)

        following = self.run.stage(now.number + 1)
        of_use = following.work_since <= now.opens and not following.spec.paused
        if settings.overlap_steps and of_use and not self._overlap:
            self._stop_overlap.clear()
            self._overlap = asyncio.ensure_future(train())

    async def await_overlap(self, now: Round) -> None:
        """Returns when the overlapped steps are taken, or at the tally. They go on beyond it."""
        if self._overlap:
            with suppress(Unavailable):
                await self.chain.before(now.tally, asyncio.wait([self._overlap]))

    async def close(self) -> None:
        await cancel_all([self._overlap] if self._overlap else [])
        await on_model_thread(lambda: None)  # A step that has begun goes on to its end.
