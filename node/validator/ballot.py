"""A validator's votes in one round: at most two, as the chain's write budget allows no more."""

from dataclasses import dataclass

from node.chain.registration import newest_subnet
from node.failures.retries import before_deadline
from node.observe.events import Abstained, Emit, Voted
from node.peers.announcer import Announcer
from node.ports import Chain
from node.protocol.commitment import NIL, Pointer
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import support, tally, vote_of
from node.validator.proposals import Proposals


@dataclass(eq=False, kw_only=True)
class Ballot:
    """The validators take turns by rank, one slot of blocks each. To propose is to vote first.

    Each votes for the best-ranked record that it has checked, or for its own once its turn has
    come, as it has for all in the last slot. If the votes are split after that, each may move once.
    """

    run: Run
    chain: Chain
    announcer: Announcer
    proposals: Proposals | None
    """None for a validator that is behind. It votes nil, which keeps its stake in the count."""
    now: Round
    hotkey: str
    ranking: list[str]
    """The validators' hotkeys, in the order that the commit block's hash has drawn."""
    emit: Emit

    async def vote(self) -> None:
        rank, slots = [*self.ranking, self.hotkey].index(self.hotkey), self.now.slots
        for slot, ends in enumerate(slots):
            if self.proposals and not self._own_vote:
                # Only proposals whose slot is over count, so that nobody can jump the queue.
                subnet = await newest_subnet(self.chain)
                choice = await self._first_approved(subnet, self.ranking[:slot], last_chance=False)
                if not choice and (rank <= slot or ends == slots[-1]):
                    choice = await self.proposals.propose()
                if choice:
                    await self._cast(choice)
            await self.chain.wait(ends)
        await self._converge(await newest_subnet(self.chain))

    @property
    def _own_vote(self) -> str | None:
        vote = self.announcer.vote
        return vote.digest if vote and vote.round == self.now.number else None

    async def _converge(self, subnet: Subnet) -> None:
        """Unless our record has a majority, move to the approved one with the most stake."""
        number, own = self.now.number, self._own_vote
        if own and tally(self.run, subnet, number) == Pointer(number, own):
            return
        stakes = support(self.run, subnet, number)
        by_stake = sorted(self.ranking, key=lambda key: -stakes[self._vote_of(subnet, key) or NIL])
        choice = await self._first_approved(subnet, by_stake, last_chance=True) or own or NIL
        if choice != own:
            await self._cast(choice)

    async def _first_approved(
        self, subnet: Subnet, hotkeys: list[str], last_chance: bool
    ) -> str | None:
        """Of the record that has a majority already, and then of these validators' records."""
        votes = {hotkey: self._vote_of(subnet, hotkey) for hotkey in self.ranking}
        leading = tally(self.run, subnet, self.now.number)
        for digest in dict.fromkeys(
            [leading.digest if leading else None, *map(votes.get, hotkeys)]
        ):
            voters = [hotkey for hotkey, vote in votes.items() if vote == digest]
            anyway = last_chance or bool(leading and leading.digest == digest)
            if digest and self.proposals and await self.proposals.approves(digest, voters, anyway):
                return digest
        return None

    def _vote_of(self, subnet: Subnet, hotkey: str) -> str | None:
        """The record that this validator backs in this round, if any."""
        vote = vote_of(subnet.by_hotkey[hotkey]) if hotkey in subnet.by_hotkey else None
        backs = vote and vote.round == self.now.number and vote.digest != NIL
        return vote.digest if vote and backs else None

    async def _cast(self, digest: str) -> None:
        vote = Pointer(self.now.number, digest)
        write = {"voting": lambda: self.announcer.cast(vote)}
        if await before_deadline(self.chain, self.emit, self.now.tally, write):
            self.emit(Abstained(vote.round) if digest == NIL else Voted(vote.round, digest))
