"""A miner's round."""

from contextlib import suppress

from node.observe.events import Phase
from node.protocol.errors import Unavailable
from node.protocol.messages import Presence
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.roles.allreduce import AllReduce
from node.roles.context import Attempt, Node
from node.roles.contributor import Contributor
from node.roles.follower import Follower
from node.roles.heartbeat import Pulse
from node.roles.peers import Peers
from node.roles.tasks import together


class Miner:
    def __init__(
        self,
        node: Node,
        peers: Peers,
        follower: Follower,
        allreduce: AllReduce,
        contributor: Contributor | None,
    ) -> None:
        self._node, self._peers, self._follower = node, peers, follower
        self._allreduce, self._contributor = allreduce, contributor

    async def play(self, now: Round) -> None:
        node, contributor = self._node, self._contributor
        if contributor and self._follower.in_sync:
            with node.tolerating("training"):
                await contributor.contribute(now)
        await node.chain.wait(now.commit)
        overlap = [contributor.overlapped(now)] if contributor else []
        await together(self._report(now), *overlap)

    async def _report(self, now: Round) -> None:
        """Send the heartbeat, and deliver the update."""
        node, peers, contributor = self._node, self._peers, self._contributor
        subnet = await node.chain.subnet(now.commit)
        await peers.refresh()
        validators = peers.other_validators(subnet)
        accusations = list(self._allreduce.accusations.values())
        pulse = Pulse(node, peers, now.number, self._presence(), validators, accusations)
        tasks: dict[str, Attempt] = {"reporting": pulse.send}
        manifest = contributor.release(now, subnet) if contributor else None
        if contributor and manifest:
            tasks["delivering"] = lambda: contributor.deliver(manifest, validators)
        with node.phase(now.number, Phase.DELIVERING):
            await node.persist(now.deliver, tasks)
        if manifest and (own := node.me(subnet).commitment) and not own.address:
            await self._knock(now, subnet)

    async def _knock(self, now: Round, subnet: Subnet) -> None:
        """Owners cannot dial this node, but they can call back over a connection that it opens."""
        neurons = map(subnet.by_hotkey.__getitem__, subnet.submissions(now.number))
        owners = [n.hotkey for n in neurons if n.commitment and n.commitment.address]
        pulse = Pulse(self._node, self._peers, now.number, self._presence(), owners)
        with suppress(Unavailable):
            await self._node.before(now.tally, pulse.send())

    def _presence(self) -> Presence:
        if not self._follower.in_sync:
            return Presence.SYNCING
        trains = self._contributor and not self._contributor.paused
        return Presence.TRAINING if trains else Presence.PAUSED
