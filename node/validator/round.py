"""A validator's round, from top to bottom. `Validator.play` is the place to start reading.

The chain's blocks are the only clock: `now` holds the block at which each phase ends.
"""

from dataclasses import dataclass

from node.concurrency import run_all, run_beside, run_with_chore
from node.exchange.state import State
from node.failures.reporting import phase, tolerating
from node.failures.retries import before_deadline
from node.following.follower import Follower
from node.following.sources import Sources
from node.miner.submitting import Submitter
from node.miner.training import Training
from node.observe.events import Abstained, Emit, Phase, Trouble, Voted
from node.peers.announcer import Announcer
from node.peers.calls import Peers
from node.peers.heartbeat import Heartbeats
from node.ports import Chain
from node.protocol.commitment import NIL, Pointer
from node.protocol.messages import Presence
from node.protocol.record import Record
from node.protocol.reports import Report, Reports
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.seats import Seats
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed
from node.publishing.publisher import Publisher
from node.validator.amendments import PostedAmendments
from node.validator.deciding import Deciding
from node.validator.inbox import Inbox
from node.validator.probing import Probing
from node.validator.relay import Relay
from node.validator.sharing import UpdateSharing
from node.validator.weights import WeightSetter


@dataclass(eq=False, kw_only=True)
class Validator:
    """Plays one round at a time, for the loop in `daemon/round_loop.py`."""

    run: Run
    chain: Chain
    background_chain: Chain
    peers: Peers
    follower: Follower
    training: Training | None
    """Only for a validator that also trains."""
    submitter: Submitter
    heartbeats: Heartbeats
    inbox: Inbox
    sharing: UpdateSharing
    posted_amendments: PostedAmendments
    probing: Probing
    reports: Relay[Report]
    deciding: Deciding
    announcer: Announcer
    publisher: Publisher
    weights: WeightSetter
    emit: Emit

    async def play(self, now: Round, sources: Sources) -> None:
        """May be entered at any block, as after a restart. It then joins what is left."""
        # 1. While the miners train, probe the updates of the last record. A validator that trains
        # too has half of the time for that.
        rests = Rules.of(self.run, now.number).rests(self.follower.head)
        training = self.training if self.follower.in_sync and not rests else None
        with phase(self.emit, now.number, Phase.PROBING):
            earlier = await self._state_to_rewind_to(now, sources)
            await self.probing.probe(now, self.chain, now.mid_training if training else now.commit)
        if training:
            with tolerating(self.emit, "training"):
                await self.probing.release()
                await self._train_and_commit(now, training)
        await self.chain.wait(now.commit)
        subnet = await self.chain.subnet(now.commit)
        seats = Seats.of(self.follower.head, subnet, now.number)

        # 2. The miners deliver their updates and heartbeats, which the inbox takes as they come.
        # The validators share those, and then pass on signed reports of what they hold and of
        # their probes. Probing goes on until the report is due.
        with phase(self.emit, now.number, Phase.DELIVERING):
            probing = self.probing.probe(now, self.background_chain, now.offered)
            reports = await run_beside(probing, self._receive(now, subnet, seats, bool(earlier)))

        # 3. The reports give the verdicts and the aggregate. The validators try that, and pass on
        # their trials too. Each then has the same record, and votes for it on chain.
        decided = None
        if self.peers.hotkey in seats.validators:
            with phase(self.emit, now.number, Phase.JUDGING), tolerating(self.emit, "judging"):
                await self.probing.release()
                if self.follower.in_sync and not self._has_voted(now):
                    decided = await self.deciding.decide(now, subnet, seats, reports)
            with phase(self.emit, now.number, Phase.VOTING):
                await self._vote(now, decided[0].digest if decided else NIL)
        else:
            lacks = "a permit, the run's minimum stake or a place on its list of validators"
            self.emit(Trouble("voting", f"this hotkey lacks {lacks}"))
        await self.chain.wait(now.tally)

        # 4. Apply the record that most of the stake voted for, publish it, and set chain weights.
        # The next round has opened by now. If no record has a majority, this round is void.
        with phase(self.emit, now.number + 1, Phase.SYNCING), tolerating(self.emit, "applying"):
            if record := await self.follower.next_record(sources):
                own = decided[1] if decided and decided[0].digest == record.digest else None
                state = earlier if record.body.rewind else own
                await self.adopt(record, state or await self.next_state(record, sources))

    async def _state_to_rewind_to(self, now: Round, sources: Sources) -> State | None:
        """If the owner's amendment asks for one. The report says whether it has come in time."""
        amendment = self.follower.head.rewinding(now.number)
        if amendment and amendment.rewind and self.follower.in_sync:
            with tolerating(self.emit, "rewinding"):
                return await self.chain.before(now.commit, sources.rewound(amendment.rewind))
        return None

    async def _train_and_commit(self, now: Round, training: Training) -> None:
        """As a miner does, but with no overlap: the device is needed for the trial."""
        await training.move_to(self.follower.head, self.follower.state)
        if not self.submitter.manifest_of(now):
            await training.train(now, until=self.submitter.last_training_block(now))
        with phase(self.emit, now.number, Phase.COMMITTING):
            if manifest := await self.submitter.prepare(now, training.model):
                await self.submitter.commit(now, manifest)

    async def _receive(self, now: Round, subnet: Subnet, seats: Seats, can_rewind: bool) -> Reports:
        updates, parent = await self.inbox.updates(now), self.follower.head
        if own := await self.submitter.release(now, subnet):
            await updates.add_manifest(own)
            updates.complete(own.body.signer)
        await self.peers.refresh()
        amendments: list[str] = []

        async def look_for_amendments() -> None:
            amendments.extend(await self.posted_amendments.collect(parent, now.number))

        async def agree() -> Reports:
            self.probing.warn_of_the_rest()
            report = await self.inbox.report(now, subnet, self.probing.probes(), amendments)
            report = report.model_copy(update={"can_rewind": can_rewind})
            own = report if self.follower.in_sync else None
            said = await self.reports.agree(seats, range(now.offered, now.shared), own)
            return Reports(seats.stakes, [each for each in said if each.parent == parent.digest])

        # A chain that makes its blocks on demand would reach the report before the Hub answers.
        if on_demand := not await self.chain.block_seconds():
            await look_for_amendments()
        looking = [] if on_demand else [look_for_amendments()]
        chores = run_all(*looking, self._send_heartbeat(now, subnet))
        return await run_with_chore(chores, self.sharing.share(now, subnet, agree))

    async def _send_heartbeat(self, now: Round, subnet: Subnet) -> None:
        presence = self._presence()
        self.inbox.note_presence(now, self.peers.hotkey, presence)
        send = self.heartbeats.sender(now.number, presence, self.peers.other_validators(subnet))
        await before_deadline(self.chain, self.emit, now.deliver, {"reporting": send})

    def _presence(self) -> Presence:
        if not self.follower.in_sync:
            return Presence.SYNCING
        trains = self.training and not self.training.paused
        return Presence.TRAINING if trains else Presence.VALIDATING

    def _has_voted(self, now: Round) -> bool:
        return bool((vote := self.announcer.vote) and vote.round == now.number)

    async def _vote(self, now: Round, digest: str) -> None:
        """A vote for NIL backs no record, but keeps this validator's stake in the count."""
        write = {"voting": lambda: self.announcer.cast(Pointer(now.number, digest))}
        if not self._has_voted(now) and await before_deadline(
            self.chain, self.emit, now.tally, write
        ):
            self.emit(Abstained(now.number) if digest == NIL else Voted(now.number, digest))

    async def next_state(self, record: Signed[Record], sources: Sources) -> State:
        """If judging has not left us the state: fetch its aggregate, and take the outer step.

        Validators take no part in the miners' all-reduce. They serve the pieces that it misses.
        """
        if rewind := record.body.rewind:
            return await sources.rewound(rewind)
        state = self.follower.begin_next_state(record)
        if state.needs_aggregate:
            await sources.complete_aggregate(record.body)
        return await state.finish()

    async def adopt(self, record: Signed[Record], state: State) -> None:
        """Pushing to the Hub and setting chain weights go on beside the next round."""
        await self.follower.adopt(record, state)
        self.publisher.publish_round(self.follower.head, state)
        self.weights.wake()
