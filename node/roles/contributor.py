"""The training half of a round: train, commit, deliver."""

import asyncio
from time import perf_counter

from node.observe.events import Committed, Delivered, Phase, Trained, Trouble
from node.protocol.admission import oldest_block
from node.protocol.calls import Method
from node.protocol.commitment import Pointer
from node.protocol.errors import Malformed, Unavailable
from node.protocol.messages import MAX_STRETCHES, Manifest, Receipt, steps_in
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed, unseal
from node.reduce.state import State
from node.roles.announcer import Announcer
from node.roles.context import Node
from node.roles.follower import Follower
from node.roles.peers import Peers
from node.roles.publisher import Publisher
from node.roles.saved_work import restore_work, save_work
from node.roles.tasks import each
from node.roles.worker import Diverged, Worker

REPORT_SECONDS = 30


class Contributor:
    def __init__(
        self,
        node: Node,
        peers: Peers,
        follower: Follower,
        announcer: Announcer,
        worker: Worker,
        publisher: Publisher | None,
    ) -> None:
        self.node, self.peers, self.worker = node, peers, worker
        self.follower, self._announcer, self._publisher = follower, announcer, publisher
        self._lead = node.spec.schedule.lead_blocks
        with node.tolerating("loading the saved work"):
            restore_work(node, worker)

    def submitted(self, now: Round) -> Signed[Manifest] | None:
        submission = self.worker.submission
        return (
            submission.manifest
            if submission and submission.manifest.body.round == now.number
            else None
        )

    async def contribute(self, now: Round) -> None:
        """Train and commit. After a restart, this commits the update that was saved."""
        node, worker = self.node, self.worker
        await asyncio.to_thread(worker.settle, self.follower.head, self.follower.state)
        if not self.submitted(now):
            allowance = node.spec.training.allowance(now.number - worker.head.round)
            await self._await_resume(now.commit - self._lead)
            with node.phase(now.number, Phase.TRAINING), node.tolerating("training"):
                await self._train(now, allowance, now.commit - self._lead, True)
        with node.phase(now.number, Phase.COMMITTING):
            await self._commit(now)

    @property
    def paused(self) -> bool:
        return self.node.folder.paused.exists()

    async def _await_resume(self, until: int) -> None:
        while self.paused and (block := await self.node.chain.head()) < until:
            await self.node.chain.wait(block + 1)

    async def _commit(self, now: Round) -> None:
        node, worker = self.node, self.worker
        if worker.steps and not self.submitted(now):
            await self._prepare(now)
        if manifest := self.submitted(now):
            pointer = Pointer(now.number, manifest.digest)
            if await node.persist(
                now.commit, {"committing": lambda: self._announcer.submit(pointer)}
            ):
                node.emit(Committed(now.number, manifest.digest, worker.steps))

    async def overlap(self, now: Round, until: int) -> None:
        """Train on while the round settles. These steps count towards the next update."""
        training = self.node.spec.training
        if (manifest := self.submitted(now)) and training.overlap_steps:
            done = steps_in(manifest.body.claim)
            most = training.allowance(training.carry_rounds)
            with self.node.tolerating("training"):
                await self._train(now, min(done + training.overlap_steps, most), until, False)

    async def _train(self, now: Round, steps: int, until: int, may_wait: bool) -> None:
        node, worker = self.node, self.worker
        oldest = oldest_block(worker.head, node.hotkey, node.me(await node.subnet()).registered)
        if worker.submission:  # A submitted block is closed, or its steps could be claimed twice.
            oldest = max(oldest, worker.submission.manifest.body.claim[-1].block + 1)
        oldest = max(oldest, worker.claim[-1].block) if worker.claim else oldest
        if may_wait and worker.steps < steps:
            await node.chain.wait(min(oldest, until))
        losses: list[float] = []
        since, micro_batch = perf_counter(), worker.learner.micro_batch
        while worker.steps < steps and (block := await node.chain.head()) < until:
            # Remote data is fetched ahead, which a block that is not yet known would not allow.
            settled = worker.corpus.remote and worker.claim and worker.claim[-1].block >= oldest
            if settled or len(worker.claim) >= MAX_STRETCHES:  # The last block feeds the rest.
                block = worker.claim[-1].block
            if block < oldest or self.paused:
                break
            try:
                losses.append(
                    await asyncio.to_thread(worker.step, block, await node.chain.block_hash(block))
                )
            except Diverged:
                return self._diverged()
            if worker.learner.micro_batch < micro_batch:
                micro_batch = worker.learner.micro_batch
                node.emit(
                    Trouble("training", f"out of memory; the micro-batch is now {micro_batch}")
                )
            if perf_counter() - since > REPORT_SECONDS:
                losses, since = self._report(now, losses, since), perf_counter()
        self._report(now, losses, since)

    def _report(self, now: Round, losses: list[float], since: float) -> list[float]:
        if losses:
            speed = len(losses) * self.node.spec.step_tokens / (perf_counter() - since)
            self.node.emit(Trained(now.number, self.worker.steps, sum(losses) / len(losses), speed))
        return []

    def _diverged(self) -> None:
        self.node.emit(
            Trouble("training", "the loss is not finite; rolled back to the agreed state")
        )

    async def _prepare(self, now: Round) -> None:
        """Everything is on disk before the chain hears of it."""
        node, worker = self.node, self.worker
        try:
            submission, pieces = await asyncio.to_thread(worker.submit, now.number)
        except Diverged:
            return self._diverged()
        try:
            await asyncio.to_thread(node.database.add_pieces, pieces, now.number)
            await asyncio.to_thread(save_work, node, worker)
        except OSError:
            worker.submission = None  # Committing what cannot be delivered would earn a FAIL.
            raise
        if self._publisher and node.spec.is_checkpoint(now.number):
            own = State(worker.state.layout, submission.weights, worker.state.momentum)
            self._publisher.offer(worker.head, own, submission.manifest.body.claim)

    def release(self, now: Round, subnet: Subnet) -> Signed[Manifest] | None:
        """The manifest, if it stands at the commit block. Peers may now fetch it, and not copy."""
        node = self.node
        if not (manifest := self.submitted(now)):
            return None
        if subnet.submissions(now.number).get(node.hotkey) != manifest.digest:
            self._lead = min(self._lead + 2, max(self._lead, node.spec.schedule.train_blocks // 2))
            advice = f"training will stop {self._lead} blocks before the next"
            node.emit(Trouble("committing", f"the commitment missed the deadline; {advice}"))
            return None
        node.database.add_document(manifest, now.number)
        return manifest

    async def deliver(self, manifest: Signed[Manifest], validators: list[str]) -> None:
        """To the best-ranked validator that takes it."""
        cause: object = "no validator is active"
        for hotkey in validators:
            try:
                receipt = await self._upload(manifest, hotkey)
            except (Unavailable, Malformed) as error:
                cause = error
            else:
                return self.node.emit(Delivered(manifest.body.round, hotkey, receipt.raw.decode()))
        raise Unavailable(str(cause))

    async def _upload(self, manifest: Signed[Manifest], hotkey: str) -> Signed[Receipt]:
        names = manifest.body.pieces

        async def put(index: int) -> None:
            piece = self.piece(names[index])
            await self.peers.call(hotkey, Method.PUT, manifest.digest, index, piece)

        reply, wanted = await self.peers.call(hotkey, Method.OFFER, payload=manifest.raw)
        if not reply.document:
            await each([i for i, flag in enumerate(wanted[: len(names)]) if flag], put)
            reply, _ = await self.peers.call(hotkey, Method.OFFER, payload=manifest.raw)
        receipt = unseal(Receipt, (reply.document or "").encode(), self.node.verify)
        if (receipt.body.signer, receipt.body.manifest) != (hotkey, manifest.digest):
            raise Malformed("the receipt is for something else")
        return receipt

    def piece(self, name: str) -> bytes:
        return self.node.database.piece(name)
