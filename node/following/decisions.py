"""Learning from the chain's votes which record was decided last."""

from dataclasses import dataclass

from node.chain.registration import newest_subnet
from node.ports import Chain
from node.protocol.commitment import Pointer
from node.protocol.errors import Pruned
from node.protocol.run import Run
from node.protocol.tally import named_by_majority, tally
from node.protocol.voids import VoidRound, diagnose


@dataclass(frozen=True)
class Decision:
    """What a look at the tallies of some rounds has shown."""

    record: Pointer | None
    """The newest record that they decided."""
    certain: bool = True
    """False if the chain has pruned a tally, and no majority vouches for a record in its place."""
    voids: tuple[VoidRound, ...] = ()
    """The rounds after that record, oldest first."""


async def newest_decision(chain: Chain, run: Run, last: int, after: int) -> Decision:
    """Look at the tallies from round `last` backwards, down to the one that follows `after`."""
    voids: tuple[VoidRound, ...] = ()
    for number in range(last, after, -1):
        try:
            subnet = await chain.subnet(run.round(number).tally)
        except Pruned:
            found = named_by_majority(run, await newest_subnet(chain))
            return Decision(found, found is not None, voids)
        if found := tally(run, subnet, number):
            return Decision(found, True, voids)
        voids = (diagnose(run, subnet, number), *voids)
    return Decision(None, True, voids)
