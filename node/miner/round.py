"""A miner's round, from top to bottom. `Miner.play` is the place to start reading.

The chain's blocks are the only clock: `now` holds the block at which each phase ends.
"""

from contextlib import suppress
from dataclasses import dataclass

from node.chain.registration import registered
from node.concurrency import run_all
from node.exchange.state import State
from node.failures.reporting import phase, tolerating
from node.failures.retries import before_deadline
from node.following.follower import Follower
from node.following.sources import Sources
from node.miner.all_reduce.all_reduce import AllReduce
from node.miner.delivery import Delivery
from node.miner.submitting import Submitter
from node.miner.training import Training
from node.observe.events import Emit, Phase
from node.peers.calls import Peers
from node.peers.heartbeat import Heartbeats
from node.ports import Chain
from node.protocol.errors import Unavailable
from node.protocol.messages import Presence
from node.protocol.record import Record
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed


@dataclass(eq=False, kw_only=True)
class Miner:
    """Plays one round at a time, for the loop in `daemon/round_loop.py`."""

    run: Run
    chain: Chain
    peers: Peers
    follower: Follower
    training: Training | None
    """None for a node that only follows the run."""
    submitter: Submitter
    delivery: Delivery
    heartbeats: Heartbeats
    all_reduce: AllReduce
    emit: Emit

    async def play(self, now: Round, sources: Sources) -> None:
        """May be entered at any block, as after a restart. It then joins what is left."""
        # 1. Train on the agreed state, and commit to the update on chain.
        rests = Rules.of(self.run, now.number).rests(self.follower.head)
        if self.training and self.follower.in_sync and not rests:
            with tolerating(self.emit, "training"):
                await self._train_and_commit(now, self.training)
        await self.chain.wait(now.commit)

        # 2. Deliver the update to a validator. Training goes on meanwhile, if the run overlaps.
        # 3. The validators check the updates, and vote on a record that says what they add up to.
        # In that time the miners fetch from each other the pieces that each will have to reduce.
        overlap = [self.training.await_overlap(now)] if self.training else []
        await run_all(self._deliver_and_prepare(now), *overlap)
        await self.chain.wait(now.tally)

        # 4. All-reduce the accepted updates, and apply the result. The validators have computed it
        # already, but sending it to every miner would swamp their links. The next round has opened
        # by now. If no record has a majority, this round is void, and its work carries over.
        with phase(self.emit, now.number + 1, Phase.SYNCING), tolerating(self.emit, "applying"):
            if record := await self.follower.next_record(sources):
                await self.adopt(record, await self.next_state(record, sources))

    async def _train_and_commit(self, now: Round, training: Training) -> None:
        await training.move_to(self.follower.head, self.follower.state)
        if not self.submitter.manifest_of(now):  # After a restart, the saved update is committed.
            if await self.chain.head() >= now.commit:
                return  # Any steps that were saved go into the next round's update.
            await training.train(now, until=self.submitter.last_training_block(now))
        with phase(self.emit, now.number, Phase.COMMITTING):
            if manifest := await self.submitter.prepare(now, training.model):
                next_due = self.submitter.last_training_block(self.run.round(now.number + 1))
                training.start_overlap(now, manifest.body, until=next_due)
                await self.submitter.commit(now, manifest)

    async def _deliver_and_prepare(self, now: Round) -> None:
        """Send every validator a heartbeat and one the update. Then prepare the all-reduce."""
        subnet = await self.chain.subnet(now.commit)
        await self.peers.refresh()
        manifest = await self.submitter.release(now, subnet)
        with phase(self.emit, now.number, Phase.DELIVERING), self.submitter.delivery_first():
            upload = [self.delivery.deliver(now, subnet, manifest)] if manifest else []
            await run_all(self._report(now, subnet), *upload)
        if manifest:
            await self._connect_if_unreachable(now, subnet)
        await self.all_reduce.prepare(now, subnet)

    async def _report(self, now: Round, subnet: Subnet) -> None:
        validators, accusations = self.peers.other_validators(subnet), self.all_reduce.accusations
        send = self.heartbeats.sender(now.number, self._presence(), validators, accusations)
        await before_deadline(self.chain, self.emit, now.deliver, {"reporting": send})

    async def _connect_if_unreachable(self, now: Round, subnet: Subnet) -> None:
        """In the all-reduce, other miners fetch pieces of this one's update.

        If they cannot dial this node, they can call back over a connection that it has opened.
        """
        own = registered(subnet, self.peers.hotkey, self.run.spec.netuid).commitment
        if own and not own.address:
            miners = map(subnet.by_hotkey.__getitem__, subnet.submissions(now.number))
            addressed = [n.hotkey for n in miners if n.commitment and n.commitment.address]
            with suppress(Unavailable):
                await self.chain.before(now.tally, self.heartbeats.greet(addressed))

    def _presence(self) -> Presence:
        if not self.follower.in_sync:
            return Presence.SYNCING
        return Presence.TRAINING if self.training and not self.training.paused else Presence.PAUSED

    async def next_state(self, record: Signed[Record], sources: Sources) -> State:
        """Compute the record's aggregate with the other miners, and take the outer step along it.

        What the all-reduce does not bring in time comes from the validators, or from the Hub.
        """
        if rewind := record.body.rewind:
            return await sources.rewound(rewind)
        state = self.follower.begin_next_state(record)
        if state.needs_aggregate:
            deadline = self.run.round(record.body.round + 1).mid_training
            if await self.chain.head() < deadline:
                with tolerating(self.emit, "all-reduce"):
                    await run_all(
                        self.all_reduce.fill(state.aggregate, deadline),
                        state.step_as_pieces_arrive(),
                    )
            await sources.complete_aggregate(record.body)
        return await state.finish()

    async def adopt(self, record: Signed[Record], state: State) -> None:
        """The next round trains on this state, once its digest has proved to be the record's."""
        await self.follower.adopt(record, state)
