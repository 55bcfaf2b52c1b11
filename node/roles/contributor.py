"""The training half of a round: train, commit, deliver."""

import asyncio
from contextlib import suppress

from node.observe.events import Committed, Delivered, Phase, Trouble
from node.protocol.calls import Method
from node.protocol.commitment import Pointer
from node.protocol.errors import Malformed, Unavailable
from node.protocol.messages import Manifest, Receipt, steps_in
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
from node.roles.stepper import DIVERGED, Stepper
from node.roles.tasks import each, end
from node.roles.worker import Diverged, Worker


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

        # Kept apart from the worker's, which it drops if an overlapped step diverges.
        self._manifest = worker.submission.manifest if worker.submission else None
        self._ahead: tuple[Stepper, asyncio.Task[None]] | None = None

    def submitted(self, now: Round) -> Signed[Manifest] | None:
        return (
            self._manifest if self._manifest and self._manifest.body.round == now.number else None
        )

    async def contribute(self, now: Round) -> None:
        """Train and commit. After a restart, this commits the update that was saved."""
        node, worker, until = self.node, self.worker, now.commit - self._lead
        await node.subnet()  # Read while the overlapped steps still run.
        await self._halt()
        await asyncio.to_thread(worker.settle, self.follower.head, self.follower.state)
        if not self.submitted(now):
            allowance = node.spec.training.allowance(now.number - worker.head.round)
            await self.await_start(until)
            with node.phase(now.number, Phase.TRAINING), node.tolerating("training"):
                await Stepper(node, worker, now.number).train(allowance, until)
        with node.phase(now.number, Phase.COMMITTING):
            await self._commit(now)

    @property
    def paused(self) -> bool:
        return self.node.folder.paused.exists()

    async def await_start(self, until: int) -> None:
        while self.paused and (block := await self.node.chain.head()) < until:
            await self.node.chain.wait(block + 1)

    async def _commit(self, now: Round) -> None:
        node, worker = self.node, self.worker
        if worker.steps and not self.submitted(now):
            await self._prepare(now)
        if manifest := self.submitted(now):
            self._overlap(now, manifest.body)
            pointer = Pointer(now.number, manifest.digest)
            if await node.persist(
                now.commit, {"committing": lambda: self._announcer.submit(pointer)}
            ):
                node.emit(Committed(now.number, manifest.digest, steps_in(manifest.body.claim)))

    def _overlap(self, now: Round, manifest: Manifest) -> None:
        """Train on until the next round's state is here. These steps count towards its update."""
        node, training = self.node, self.node.spec.training
        stepper = Stepper(node, self.worker, now.number)
        most = training.allowance(training.carry_rounds)
        steps = min(steps_in(manifest.claim) + training.overlap_steps, most)

        async def train() -> None:
            with node.tolerating("training"):
                await stepper.train(steps, node.spec.schedule.round(now.number + 1).commit, True)

        # A validator's device is needed for judging meanwhile.
        if training.overlap_steps and not (self._ahead or self._announcer.identity.validator):
            self._ahead = stepper, asyncio.ensure_future(train())

    async def overlapped(self, now: Round) -> None:
        """Returns when the overlapped steps are taken, or at the tally. They go on beyond it."""
        if self._ahead:
            with suppress(Unavailable):
                await self.node.before(now.tally, asyncio.wait([self._ahead[1]]))

    async def _halt(self) -> None:
        if ahead := self._ahead:
            ahead[0].stopped = True
            await asyncio.wait([ahead[1]])
            self._ahead = None
            ahead[1].result()

    async def close(self) -> None:
        await end([self._ahead[1]] if self._ahead else [])

    async def _prepare(self, now: Round) -> None:
        """Everything is on disk before the chain hears of it."""
        node, worker = self.node, self.worker
        try:
            submission, pieces = await asyncio.to_thread(worker.submit, now.number)
        except Diverged:
            return node.emit(DIVERGED)
        try:
            await self.follower.save()  # The work is of no use without the state that it is on.
            await asyncio.to_thread(node.database.add_pieces, pieces, now.number)
            await asyncio.to_thread(save_work, node, worker)
        except OSError:
            worker.submission = None  # Committing what cannot be delivered would earn a FAIL.
            raise
        self._manifest = submission.manifest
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
