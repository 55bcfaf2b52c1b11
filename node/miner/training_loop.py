"""The training loop: one step after another, on the data that the chain's blocks assign."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from node.chain.registration import newest_subnet, registered
from node.concurrency import race
from node.failures.retries import patiently
from node.miner.data_blocks import DataBlocks
from node.miner.local_model import Diverged, LocalModel
from node.miner.model_thread import on_model_thread
from node.miner.pacing import Pace
from node.observe.events import Emit, Trained, Trouble
from node.ports import Chain
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.schedule import Round

REPORT_SECONDS = 30
DATA_PAUSES = (0.5, 12.0)
"""After a failed download of data. The longest is one block of the real chain."""
DIVERGED = Trouble("training", "the loss is not finite; rolled back to the agreed state")


@dataclass(frozen=True)
class Overlap:
    """Marks steps that are taken while the last update is being decided."""

    steps: int
    """The model's steps at which they end, unless the miner needs the time to fill its round."""
    stop: asyncio.Event
    """Is set when the next agreed state is here."""


@dataclass(eq=False, kw_only=True)
class TrainingLoop:
    """Takes the local model's steps. The chain is read beside them, never between them."""

    run: Run
    chain: Chain
    model: LocalModel
    paused: Callable[[], bool]
    emit: Emit

    def __post_init__(self) -> None:
        self._pace = Pace()

    async def oldest_block(self, now: Round) -> int:
        """The first block whose data the next step may use."""
        model, hotkey = self.model, self.model.signer.hotkey
        me = registered(await newest_subnet(self.chain), hotkey, self.run.spec.netuid)
        standing = model.head.after_swaps([me]).standing(hotkey, me.registered)
        oldest = Rules.of(self.run, now.number).oldest_block(model.head, standing)
        if model.submission:  # More steps on a submitted block would be claimed twice.
            oldest = max(oldest, model.submission.manifest.body.claim[-1].block + 1)
        return max(oldest, model.claim[-1].block) if model.claim else oldest

    async def train(
        self, now: Round, steps: int, oldest: int, until: int, overlap: Overlap | None = None
    ) -> None:
        """Until the model has taken `steps`, block `until` is final, or the operator pauses.

        Where the spec allows several batch sizes, the steps are sized to last until that block.
        """
        spec, model, clock = self.run.spec_in(now.number), self.model, asyncio.get_running_loop()
        sizes, stopped = spec.training.batch_sizes, overlap.stop if overlap else asyncio.Event()
        # A devnet that makes its blocks on demand has no pace to keep.
        timed = await self.chain.block_seconds()
        block_seconds = timed if len(sizes) > 1 else None
        if overlap and not block_seconds:
            steps = overlap.steps
        # A round's own steps keep one block behind, so that the overlapped steps, which need a
        # block of their own, can start on the newest at once.
        lag = int(spec.training.overlap_steps > 0 and not overlap)
        # A chain that makes blocks on demand runs ahead while the overlapped steps are taken. They
        # stay on the oldest block allowed, so that their data does not depend on the host's speed.
        if on_oldest := bool(overlap and not timed):
            lag = until
        blocks = DataBlocks(self.chain, oldest)
        progress = _Progress(self.emit, now.number, spec.data.sequence_length, model)

        async def next_size() -> int:
            if not block_seconds:
                return spec.training.batch_size
            left = steps - model.steps
            if overlap and model.steps >= overlap.steps:
                # Steps on old weights teach less, so a miner with time to spare spends it here.
                seconds = blocks.seconds_until(until, block_seconds)
                if spare := self._pace.spare_seconds(sizes, left, seconds):
                    await race(_until_set(stopped), asyncio.sleep(spare))
            size = self._pace.batch_size(sizes, left, blocks.seconds_until(until, block_seconds))
            return size if model.steps else max(size, sizes[0])

        async def step() -> bool:
            size = await next_size()
            # Remote data is downloaded ahead, which is only possible on a block that is known.
            block = blocks.choose(model.claim, stay=model.corpus.remote, lag=lag)
            over = blocks.newest >= until or stopped.is_set() or self.paused()
            if over or block is None or not size:
                return False
            started = clock.time()
            loss = await on_model_thread(model.step, now.number, block, blocks.hashes[block], size)
            self._pace.note(size, clock.time() - started)
            progress.add(loss, size)
            return True

        async def take_steps() -> None:
            while model.steps < steps:
                if not await patiently(self.emit, "fetching data", step, pauses=DATA_PAUSES):
                    break

        if await self.chain.head() < oldest:
            await race(_until_set(stopped), self.chain.wait(oldest))
        await blocks.read(model.claim, on_oldest)
        progress.start()
        try:
            await race(blocks.follow(), take_steps())
        except Diverged:
            self.emit(DIVERGED)
        progress.report()


async def _until_set(event: asyncio.Event) -> None:
    await event.wait()


class _Progress:
    """Reports the mean loss and the speed now and then, and any shrinking of the micro-batch."""

    def __init__(self, emit: Emit, round_number: int, length: int, model: LocalModel) -> None:
        self._emit, self._round, self._length = emit, round_number, length
        self._model, self._micro_batch = model, model.trainer.micro_batch
        self.start()

    def start(self) -> None:
        self._losses: list[float] = []
        self._tokens, self._since = 0, perf_counter()

    def add(self, loss: float, sequences: int) -> None:
        self._losses.append(loss)
        self._tokens += sequences * self._length
        if (size := self._model.trainer.micro_batch) < self._micro_batch:
            self._micro_batch = size
            self._emit(Trouble("training", f"out of memory; the micro-batch is now {size}"))
        if perf_counter() - self._since > REPORT_SECONDS:
            self.report()

    def report(self) -> None:
        losses, tokens, seconds = self._losses, self._tokens, perf_counter() - self._since
        self.start()
        if losses:
            loss, speed = sum(losses) / len(losses), tokens / seconds
            self._emit(Trained(self._round, self._model.steps, loss, speed, seconds))
