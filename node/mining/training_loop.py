"""The training loop: one step after another, on the data that the chain's blocks assign."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

from node.mining.data_blocks import DataBlocks
from node.mining.local_model import Diverged, LocalModel
from node.observe.events import Emit, Trained, Trouble
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.runtime.ports import Chain
from node.runtime.registration import newest_subnet, registered
from node.runtime.retries import patiently
from node.runtime.tasks import beside

REPORT_SECONDS = 30
DATA_PAUSES = (0.5, 12.0)
"""After a failed download of data. The longest is one block of the real chain."""
DIVERGED = Trouble("training", "the loss is not finite; rolled back to the agreed state")
_THREAD = ThreadPoolExecutor(1, "steps")
"""All steps run on one thread, since torch keeps workers and scratch memory for each thread."""


@dataclass(eq=False, kw_only=True)
class TrainingLoop:
    """Takes the local model's steps. The chain is read beside them, never between them."""

    run: Run
    chain: Chain
    model: LocalModel
    paused: Callable[[], bool]
    emit: Emit

    async def oldest_block(self, now: Round) -> int:
        """The first block whose data the next step may use."""
        model, hotkey = self.model, self.model.signer.hotkey
        me = registered(await newest_subnet(self.chain), hotkey, self.run.spec.netuid)
        oldest = self.run.rules(now.number).oldest_block(model.head, hotkey, me.registered)
        if model.submission:  # More steps on a submitted block would be claimed twice.
            oldest = max(oldest, model.submission.manifest.body.claim[-1].block + 1)
        return max(oldest, model.claim[-1].block) if model.claim else oldest

    async def train(
        self, now: Round, steps: int, oldest: int, until: int, stop: asyncio.Event | None = None
    ) -> None:
        """Until the model has taken `steps`, block `until` is final, or the operator pauses.

        Overlapped steps pass `stop`, which is set when the next agreed state is here.
        """
        spec, model, stopped = self.run.rules(now.number).spec, self.model, stop or asyncio.Event()
        # A round's own steps keep one block behind, so that the overlapped steps, which need a
        # block of their own, can start on the newest at once.
        lag = int(spec.training.overlap_steps > 0 and stop is None)
        blocks = DataBlocks(self.chain, oldest)
        progress = _Progress(self.emit, now.number, spec.step_tokens, model)

        async def step() -> bool:
            # Remote data is downloaded ahead, which is only possible on a block that is known.
            block = blocks.choose(model.claim, stay=model.corpus.remote, lag=lag)
            if block is None or blocks.newest >= until or stopped.is_set() or self.paused():
                return False
            loss = await asyncio.get_running_loop().run_in_executor(
                _THREAD, model.step, now.number, block, blocks.hashes[block]
            )
            progress.add(loss)
            return True

        async def take_steps() -> None:
            while model.steps < steps:
                if not await patiently(self.emit, "fetching data", step, pauses=DATA_PAUSES):
                    break

        if await self.chain.head() < oldest:
            await beside(_until_set(stopped), self.chain.wait(oldest))
        await blocks.read(model.claim)
        progress.start()
        try:
            await beside(blocks.follow(), take_steps())
        except Diverged:
            self.emit(DIVERGED)
        progress.report()


async def _until_set(event: asyncio.Event) -> None:
    await event.wait()


class _Progress:
    """Reports the mean loss and the speed now and then, and any shrinking of the micro-batch."""

    def __init__(self, emit: Emit, round_number: int, step_tokens: int, model: LocalModel) -> None:
        self._emit, self._round, self._step_tokens = emit, round_number, step_tokens
        self._model, self._micro_batch = model, model.trainer.micro_batch
        self.start()

    def start(self) -> None:
        self._losses: list[float] = []
        self._since = perf_counter()

    def add(self, loss: float) -> None:
        self._losses.append(loss)
        if (size := self._model.trainer.micro_batch) < self._micro_batch:
            self._micro_batch = size
            self._emit(Trouble("training", f"out of memory; the micro-batch is now {size}"))
        if perf_counter() - self._since > REPORT_SECONDS:
            self.report()

    def report(self) -> None:
        losses, seconds = self._losses, perf_counter() - self._since
        self.start()
        if losses:
            loss, speed = sum(losses) / len(losses), len(losses) * self._step_tokens / seconds
            self._emit(Trained(self._round, self._model.steps, loss, speed, seconds))
