"""Making an update, and committing to it on chain before anyone may see it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from node.exchange.state import State
from node.failures.reporting import tolerating
from node.failures.retries import before_deadline
from node.following.follower import Follower
from node.miner.local_model import Diverged, LocalModel
from node.miner.model_thread import on_model_thread
from node.miner.saved_steps import restore_steps, save_steps
from node.miner.saved_work import Work, restore_update, restore_work, secure_update
from node.miner.training_loop import DIVERGED
from node.observe.events import Committed, Emit, Trouble
from node.peers.announcer import Announcer
from node.ports import Chain
from node.protocol.commitment import Pointer
from node.protocol.head import Head
from node.protocol.messages import Claim, Manifest, steps_in
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed, Verify
from node.publishing.publisher import Publisher
from node.store.database import Database
from node.store.folder import Folder


@dataclass(eq=False, kw_only=True)
class Submitter:
    """Takes an update through its three stages: `prepare`, `commit` and `release`.

    The manifest is the signed list of the update's pieces. Its digest goes on chain.
    """

    run: Run
    chain: Chain
    announcer: Announcer
    follower: Follower
    folder: Folder
    database: Database
    publisher: Publisher | None
    """For checkpoints of the miner's own weights. A validator's repo holds only agreed states."""
    emit: Emit

    def __post_init__(self) -> None:
        # Kept apart from the local model's, which is dropped if an overlapped step diverges.
        self._manifest: Signed[Manifest] | None = None
        self._checkpoint: tuple[Head, State, Claim] | None = None
        self._added_lead = 0
        self._unsaved: Work | None = None
        self._saving: asyncio.Task[None] | None = None

    def restore(self, model: LocalModel, verify: Verify) -> None:
        """Take up the work that was saved before a restart."""
        for restore in (restore_work, restore_update):
            with tolerating(self.emit, "loading the saved work"):
                restore(self.folder, self.database, verify, model)
        self._manifest = model.submission.manifest if model.submission else None
        with tolerating(self.emit, "loading the saved steps"):
            restore_steps(self.folder, model)

    async def put_aside(self, model: LocalModel) -> None:
        """Save the steps that no update holds yet, for a node that is stopping."""
        with tolerating(self.emit, "saving the steps"):
            await self.follower.save()
            await on_model_thread(model.move_to, self.follower.head, self.follower.state)
            await on_model_thread(save_steps, self.folder, model)

    def manifest_of(self, now: Round) -> Signed[Manifest] | None:
        manifest = self._manifest
        return manifest if manifest and manifest.body.round == now.number else None

    def last_training_block(self, now: Round) -> int:
        """Training ends early enough for the commitment to be final by the deadline."""
        return now.commit - self._lead(now)

    def _lead(self, now: Round) -> int:
        schedule = self.run.spec_in(now.number).schedule
        wanted = min(schedule.lead_blocks + self._added_lead, schedule.train_blocks // 2)
        return max(schedule.lead_blocks, wanted)

    async def prepare(self, now: Round, model: LocalModel) -> Signed[Manifest] | None:
        """Encode and save the round's update, if there is one and that is not done yet."""
        if self.manifest_of(now) or not model.steps:
            return self.manifest_of(now)
        try:
            submission, pieces = await on_model_thread(model.submit, now.number)
        except Diverged:
            self.emit(DIVERGED)
            return None
        try:
            await self.follower.save()  # The work is of no use without the state that it is on.
            await asyncio.to_thread(self.database.add_pieces, pieces, now.number)
            await self.saved()
            self._unsaved = await on_model_thread(secure_update, self.folder, self.database, model)
        except OSError:
            model.submission = None  # Committing what cannot be delivered would earn a FAIL.
            raise
        self._manifest = submission.manifest
        await asyncio.to_thread(self.folder.drop_steps)
        if self.publisher and self.run.spec_in(now.number).is_checkpoint(model.head.progress + 1):
            own = replace(model.state, weights=submission.weights)
            self._checkpoint = model.head, own, submission.manifest.body.claim
        return self._manifest

    @contextmanager
    def delivery_first(self) -> Iterator[None]:
        """Keep the link free for the update. The miner's checkpoint is uploaded afterwards."""
        with self.publisher.held() if self.publisher else nullcontext():
            yield
        if self.publisher and self._checkpoint:
            self.publisher.publish_checkpoint(*self._checkpoint)
            self._checkpoint = None

    async def commit(self, now: Round, manifest: Signed[Manifest]) -> None:
        pointer = Pointer(now.number, manifest.digest)
        write = {"committing": lambda: self.announcer.submit(pointer)}
        if await before_deadline(self.chain, self.emit, now.commit, write):
            self.emit(Committed(now.number, manifest.digest, steps_in(manifest.body.claim)))
        if work := self._unsaved:
            self._unsaved, self._saving = None, asyncio.ensure_future(self._save(work))

    async def _save(self, work: Work) -> None:
        with tolerating(self.emit, "saving the work"):
            await asyncio.to_thread(self.folder.save_work, *work)

    async def saved(self) -> None:
        """Returns when the work behind the last commitment is on disk, or has failed to be."""
        if saving := self._saving:
            await asyncio.wait([saving])
            self._saving = None
            saving.result()

    async def release(self, now: Round, subnet: Subnet) -> Signed[Manifest] | None:
        """Let peers fetch the update, now that it is too late for them to commit to a copy.

        `subnet` is that of the commit block. Returns the manifest, if its digest stands there.
        """
        self.announcer.require_sole_writer(subnet)
        if not (manifest := self.manifest_of(now)):
            return None
        if subnet.submissions(now.number).get(manifest.body.signer) != manifest.digest:
            self._added_lead += 2
            advice = f"training will stop {self._lead(now)} blocks before the next"
            self.emit(Trouble("committing", f"the commitment missed the deadline; {advice}"))
            return None
        await asyncio.to_thread(self.database.add_document, manifest, now.number)
        return manifest
