"""Takes a worker's steps, on the blocks that it may claim."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter

from node.observe.events import Trained, Trouble
from node.protocol.errors import Unavailable
from node.protocol.messages import MAX_STRETCHES
from node.protocol.v1.admission import oldest_block
from node.roles.context import Node
from node.roles.tasks import beside
from node.roles.worker import Diverged, Worker

REPORT_SECONDS = 30
DIVERGED = Trouble("training", "the loss is not finite; rolled back to the agreed state")
_THREAD = ThreadPoolExecutor(1, "steps")
"""Always the same one, since torch keeps workers and scratch memory for each thread."""


class Stepper:
    """Lives for one spell of training. The chain is read beside the steps, never between them."""

    def __init__(self, node: Node, worker: Worker, round_number: int) -> None:
        self._node, self._worker, self._round = node, worker, round_number
        self._hashes: dict[int, str] = {}
        self._losses: list[float] = []
        self._since = 0.0
        self.stopped = False

    async def train(self, steps: int, until: int, ahead: bool = False) -> None:
        """Until the worker has `steps`, or `until` is reached. `ahead` is for overlapped steps."""
        node, worker = self._node, self._worker
        if worker.steps >= steps:
            return
        oldest = oldest_block(worker.head, node.hotkey, node.me(await node.subnet()).registered)
        if worker.submission:  # A submitted block is closed, or its steps could be claimed twice.
            oldest = max(oldest, worker.submission.manifest.body.claim[-1].block + 1)
        oldest = max(oldest, worker.claim[-1].block) if worker.claim else oldest
        if not ahead:  # Only the main loop asks for blocks, and overlapped steps run beside it.
            await node.chain.wait(min(oldest, until))
        while await self._look(oldest) < oldest:
            if self.stopped or not ahead:
                return
            await asyncio.sleep(node.config.chain.timeout / 600)
        self._since = perf_counter()
        try:
            await beside(self._watch(oldest), self._steps(steps, oldest, until, ahead))
        except Diverged:
            node.emit(DIVERGED)
        self._report()

    async def _look(self, oldest: int) -> int:
        chain, claim = self._node.chain, self._worker.claim
        head = await chain.head()
        blocks = {head, max(head - 1, min(head, oldest)), *(s.block for s in claim[-1:])}
        found = {block: await chain.block_hash(block) for block in sorted(blocks)}
        self._hashes = dict(sorted((self._hashes | found).items())[-4:]) | found
        return head

    async def _watch(self, oldest: int) -> None:
        seen = max(self._hashes)
        while True:
            await self._node.chain.reached(seen := max(seen + 1, max(self._hashes) + 1))
            with suppress(Unavailable):
                await self._look(oldest)

    async def _steps(self, steps: int, oldest: int, until: int, ahead: bool) -> None:
        node, worker = self._node, self._worker
        loop, wait = asyncio.get_running_loop(), node.chain.reached if ahead else node.chain.wait
        # One block behind, it leaves the newest for the overlapped steps to start on at once.
        lag = int(bool(node.spec.training.overlap_steps) and not ahead)
        micro_batch, paused = worker.learner.micro_batch, node.folder.paused
        current = worker.claim[-1].block if worker.claim else -1
        source = (current, self._hashes[current]) if current >= oldest else None
        while worker.steps < steps and max(self._hashes) < until:
            # Remote data is fetched ahead, which a block that is not yet known would not allow.
            # And half of a claim's room is kept for the blocks that later spells must move to.
            if not (source and (worker.corpus.remote or len(worker.claim) >= MAX_STRETCHES // 2)):
                block = max(oldest, source[0] if source else 0, max(self._hashes) - lag)
                source = (block, self._hashes[block]) if block in self._hashes else source
            full = len(worker.claim) >= MAX_STRETCHES and source and source[0] != current
            if not source or full or self.stopped or paused.exists():
                break
            try:
                self._losses.append(await loop.run_in_executor(_THREAD, worker.step, *source))
            except Unavailable as error:
                node.emit(Trouble("fetching data", str(error)))
                await wait(await node.chain.head() + 1)
                continue
            current = source[0]
            if worker.learner.micro_batch < micro_batch:
                micro_batch = worker.learner.micro_batch
                node.emit(
                    Trouble("training", f"out of memory; the micro-batch is now {micro_batch}")
                )
            if perf_counter() - self._since > REPORT_SECONDS:
                self._report()

    def _report(self) -> None:
        losses, seconds = self._losses, perf_counter() - self._since
        self._losses, self._since = [], perf_counter()
        if losses:
            loss, speed = (
                sum(losses) / len(losses),
                len(losses) * self._node.spec.step_tokens / seconds,
            )
            self._node.emit(Trained(self._round, self._worker.steps, loss, speed, seconds))
