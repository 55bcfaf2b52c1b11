"""Where a run stands now, as a command can tell from the chain and the Hub."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from node.chain.keys import verify
from node.chain.registration import newest_subnet
from node.ports import Chain, Hub
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.protocol.subnet import Subnet, SubnetSettings
from node.protocol.tally import eligible, record_keepers
from node.protocol.vouching import named_by
from node.publishing import notices
from node.results.published import Published


@dataclass(frozen=True)
class Live:
    """It may be a round behind, which is why nodes themselves go only by decided records."""

    subnet: Subnet
    settings: SubnetSettings
    head: Head
    """The newest published record."""
    round: int
    """The round that is open."""
    run: Run
    """With the adopted amendments, and with the posted ones as if this round adopted them."""
    unusable: str = ""
    """Why the posted amendment that would come next cannot be adopted."""

    @property
    def specs_ahead(self) -> list[RunSpec]:
        """The spec of this round, and each one that amendments will bring."""
        first = self.run.stage(self.round).first
        return [stage.spec for stage in self.run.stages if stage.first >= first]


async def read_live(hub: Hub, chain: Chain, run: Run, scratch: Path) -> Live:
    subnet, settings = await newest_subnet(chain), await chain.settings()
    head = await _published_head(hub, run, subnet, scratch)
    now, amended = head.run.round_at(subnet.block).number, head.run
    try:
        async for further in notices.posted_amendments(hub, head.run, now, verify, scratch):
            amended = further
    except Malformed as error:
        return Live(subnet, settings, head, now, amended, str(error))
    return Live(subnet, settings, head, now, amended)


async def _published_head(hub: Hub, run: Run, subnet: Subnet, scratch: Path) -> Head:
    """The newest record that most of the stake names, or else that of the largest validator."""
    keepers = sorted(record_keepers(run, subnet), key=lambda neuron: -neuron.stake)
    heads = []
    for repo in dict.fromkeys(n.commitment.repo for n in keepers if n.commitment):
        published = Published(hub, run, scratch)
        with suppress(Unavailable, Malformed):
            await published.add([repo] if repo else [])
            if rounds := published.rounds():
                heads.append(Head(run, await published.record(rounds[-1])))

    def named_by_most(head: Head) -> bool:
        voters = [neuron for neuron in keepers if eligible(head.run.spec_in(head.round), neuron)]
        behind_it = sum(neuron.stake for neuron in voters if head.pointer in named_by(neuron))
        return 2 * behind_it > sum(neuron.stake for neuron in voters)

    fallback = heads[0] if heads else Head(run)
    return max(filter(named_by_most, heads), key=lambda head: head.round, default=fallback)
