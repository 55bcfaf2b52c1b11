"""A validator's round."""

from node.observe.events import Phase, Trouble
from node.proof.examiner import Examiner
from node.protocol.messages import Presence
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import eligible
from node.roles.announcer import Announcer
from node.roles.ballot import Ballot
from node.roles.bench import Bench
from node.roles.context import Node
from node.roles.contributor import Contributor
from node.roles.follower import Follower
from node.roles.heartbeat import Pulse
from node.roles.inbox import Inbox
from node.roles.peers import Peers


class Validator:
    def __init__(
        self,
        node: Node,
        peers: Peers,
        follower: Follower,
        announcer: Announcer,
        examiner: Examiner,
        contributor: Contributor | None,
    ) -> None:
        self._node, self._peers, self._follower = node, peers, follower
        self._announcer, self._examiner, self._contributor = announcer, examiner, contributor
        self.inbox = Inbox(node, peers, follower)

    async def play(self, now: Round) -> None:
        node = self._node
        if self._contributor and self._follower.in_sync:
            with node.tolerating("training"):
                await self._contributor.contribute(now)
        await node.chain.wait(now.commit)
        subnet = await node.chain.subnet(now.commit)
        with node.phase(now.number, Phase.DELIVERING):
            await self._report(now, subnet)
            await node.chain.wait(now.deliver)
        if (me := subnet.by_hotkey.get(node.hotkey)) and eligible(node.run.rules(now.number), me):
            with node.phase(now.number, Phase.JUDGING):
                bench = await self._judge(now, subnet)
            ranking = [neuron.hotkey for neuron in self._peers.validators(subnet)]
            with node.phase(now.number, Phase.VOTING):
                await Ballot(node, self._announcer, bench, now, ranking).decide()
        else:
            node.emit(Trouble("voting", "this hotkey lacks a permit or the run's minimum stake"))

    async def _report(self, now: Round, subnet: Subnet) -> None:
        """The other validators fetch this one's own update, as they do any that it holds."""
        node, trains = self._node, self._contributor and not self._contributor.paused
        presence = Presence.TRAINING if trains else Presence.VALIDATING
        if not self._follower.in_sync:
            presence = Presence.SYNCING
        if self._contributor:
            self._contributor.release(now, subnet)
        self.inbox.tray(now.number).presences[node.hotkey] = presence
        await self._peers.refresh()
        pulse = Pulse(node, self._peers, now.number, presence, self._peers.other_validators(subnet))
        await node.persist(now.deliver, {"reporting": pulse.send})

    async def _judge(self, now: Round, subnet: Subnet) -> Bench | None:
        if not self._follower.in_sync:
            return None
        await self._peers.refresh()
        bench = Bench(
            self._node, self._peers, self._follower, self.inbox, self._examiner, now, subnet
        )
        with self._node.tolerating("judging"):
            await bench.judge()
        return bench
