"""A validator's round, from top to bottom. `Validator.play` is the place to start reading.

The chain's blocks are the only clock: `now` holds the block at which each phase ends.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from node.concurrency import run_with_chore
from node.exchange.state import State
from node.failures.reporting import phase, tolerating
from node.failures.retries import before_deadline
from node.following.follower import Follower
from node.following.sources import Sources
from node.miner.submitting import Submitter
from node.miner.training import Training
from node.observe.events import Emit, Phase, Trouble
from node.peers.announcer import Announcer
from node.peers.calls import Peers
from node.peers.heartbeat import Heartbeats
from node.ports import Chain
from node.protocol.messages import Presence
from node.protocol.record import Record
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import eligible
from node.protocol.voids import Cause, VoidRound
from node.protocol.wire import Signed
from node.publishing.publisher import Publisher
from node.validator.amendments import PostedAmendments
from node.validator.ballot import Ballot
from node.validator.held_updates import HeldUpdates
from node.validator.inbox import Agreement, Inbox
from node.validator.proposals import Proposals
from node.validator.sharing import UpdateSharing
from node.validator.weights import WeightSetter


@dataclass(eq=False, kw_only=True)
class Validator:
    """Plays one round at a time, for the loop in `daemon/round_loop.py`."""

    run: Run
    chain: Chain
    peers: Peers
    follower: Follower
    training: Training | None
    """Only for a validator that also trains."""
    submitter: Submitter
    heartbeats: Heartbeats
    inbox: Inbox
    sharing: UpdateSharing
    posted_amendments: PostedAmendments
    new_proposals: Callable[[Round, Subnet, HeldUpdates], Proposals]
    announcer: Announcer
    publisher: Publisher
    weights: WeightSetter
    emit: Emit

    async def play(self, now: Round, sources: Sources) -> None:
        """May be entered at any block, as after a restart. It then joins what is left."""
        # 1. The miners train, and commit to their updates on chain. A validator may do so too.
        rests = Rules.of(self.run, now.number).rests(self.follower.head)
        if self.training and self.follower.in_sync and not rests:
            with tolerating(self.emit, "training"):
                await self._train_and_commit(now, self.training)
        await self.chain.wait(now.commit)
        subnet = await self.chain.subnet(now.commit)

        # 2. The miners deliver their updates and heartbeats, which the inbox takes as they come.
        # Meanwhile, and for a while after, the validators share them and agree on which count.
        # The validator also looks for amendments that the run's owner has posted.
        with phase(self.emit, now.number, Phase.DELIVERING):
            posted = asyncio.ensure_future(
                self.posted_amendments.collect(self.follower.head, now.number)
            )
            agreed = await run_with_chore(posted, self._receive(now, subnet))

        proposals = None
        me = subnet.by_hotkey.get(self.peers.hotkey)
        if me and eligible(self.run.spec_in(now.number), me):
            # 3. Judge the updates, as many as there is time for, and draft a record.
            with phase(self.emit, now.number, Phase.JUDGING):
                if self.follower.in_sync:
                    proposals = await self._judge(now, subnet, agreed, posted.result())

            # 4. Vote on chain, for a better-ranked validator's record if it holds, or for our own.
            with phase(self.emit, now.number, Phase.VOTING):
                await self._ballot(now, subnet, proposals).vote()
        else:
            lacks = "a permit, the run's minimum stake or a place on its list of validators"
            self.emit(Trouble("voting", f"this hotkey lacks {lacks}"))
        await self.chain.wait(now.tally)

        # 5. Apply the record that most of the stake voted for, publish it, and set chain weights.
        # The next round has opened by now. If no record has a majority, this round is void.
        with phase(self.emit, now.number + 1, Phase.SYNCING), tolerating(self.emit, "applying"):
            if record := await self.follower.next_record(sources):
                known = proposals.state_of(record.body) if proposals else None
                await self.adopt(record, known or await self.next_state(record, sources))

    async def _train_and_commit(self, now: Round, training: Training) -> None:
        """As a miner does, but with no overlap: the device is needed for judging."""
        await training.move_to(self.follower.head, self.follower.state)
        if not self.submitter.manifest_of(now):
            await training.train(now, until=self.submitter.last_training_block(now))
        with phase(self.emit, now.number, Phase.COMMITTING):
            if manifest := await self.submitter.prepare(now, training.model):
                await self.submitter.commit(now, manifest)

    async def _receive(self, now: Round, subnet: Subnet) -> Agreement:
        updates = await self.inbox.updates(now)
        if own := await self.submitter.release(now, subnet):
            await updates.add_manifest(own)
            updates.complete(own.body.signer)
        await self.peers.refresh()
        return await run_with_chore(self._report(now, subnet), self.sharing.share(now, subnet))

    async def _report(self, now: Round, subnet: Subnet) -> None:
        """Send the other validators a heartbeat."""
        presence = self._presence()
        self.inbox.note_presence(now, self.peers.hotkey, presence)
        send = self.heartbeats.sender(now.number, presence, self.peers.other_validators(subnet))
        await before_deadline(self.chain, self.emit, now.deliver, {"reporting": send})

    def _presence(self) -> Presence:
        if not self.follower.in_sync:
            return Presence.SYNCING
        trains = self.training and not self.training.paused
        return Presence.TRAINING if trains else Presence.VALIDATING

    async def _judge(
        self, now: Round, subnet: Subnet, agreed: Agreement, amendments: tuple[str, ...]
    ) -> Proposals:
        began_in_time = await self.chain.head() < now.slots[0]
        await self.peers.refresh()
        proposals = self.new_proposals(now, subnet, await self.inbox.updates(now))
        with tolerating(self.emit, "judging"):
            await proposals.draft(
                await self.inbox.arrivals(now, subnet, agreed), agreed, amendments
            )
        if began_in_time:
            await self._warn_if_late(now)
        return proposals

    async def _warn_if_late(self, now: Round) -> None:
        """A draft that misses the first slot leaves the validators too little time to agree."""
        if (block := await self.chain.head()) >= now.slots[0]:
            late = f"it ended here at block {block}, and the first vote was due at {now.slots[0]}"
            void = VoidRound(now.number, Cause.SLOW_JUDGING, late)
            self.emit(Trouble("judging", f"{void.meaning}. {void.remedy}"))
            self.follower.foresee(void)

    def _ballot(self, now: Round, subnet: Subnet, proposals: Proposals | None) -> Ballot:
        return Ballot(
            run=self.run,
            chain=self.chain,
            announcer=self.announcer,
            proposals=proposals,
            now=now,
            hotkey=self.peers.hotkey,
            ranking=[neuron.hotkey for neuron in self.peers.validators(subnet)],
            emit=self.emit,
        )

    async def next_state(self, record: Signed[Record], sources: Sources) -> State:
        """If judging has not left us the state: fetch its aggregate, and take the outer step.

        Validators take no part in the miners' all-reduce. They serve the pieces that it misses.
        """
        state = self.follower.begin_next_state(record)
        if state.needs_aggregate:
            await sources.complete_aggregate(record.body)
        return await state.finish()

    async def adopt(self, record: Signed[Record], state: State) -> None:
        """Pushing to the Hub and setting chain weights go on beside the next round."""
        await self.follower.adopt(record, state)
        self.publisher.publish_round(self.follower.head, state)
        self.weights.wake()
