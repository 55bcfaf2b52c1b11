"""A validator's votes in one round: at most two, as the chain's write budget allows no more."""

from node.observe.events import Abstained, Voted
from node.protocol.commitment import NIL, Pointer
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import support, tally, vote_of
from node.roles.announcer import Announcer
from node.roles.bench import Bench
from node.roles.context import Node


class Ballot:
    def __init__(
        self, node: Node, announcer: Announcer, bench: Bench | None, now: Round, ranking: list[str]
    ) -> None:
        """Without a bench, as when this node is behind, it can only vote nil."""
        self._node, self._announcer, self._bench = node, announcer, bench
        self._now, self._ranking = now, ranking

    @property
    def _vote(self) -> str | None:
        vote = self._announcer.vote
        return vote.digest if vote and vote.round == self._now.number else None

    async def decide(self) -> None:
        node, slots = self._node, self._now.slots
        rank = [*self._ranking, node.hotkey].index(node.hotkey)
        for slot, ends in enumerate(slots):
            if self._bench and not self._vote:
                # Only proposals whose slot is over count, so that nobody can jump the queue.
                choice = await self._best(await node.subnet(), self._ranking[:slot])
                if not choice and (rank <= slot or ends == slots[-1]):
                    choice = await self._bench.propose()
                if choice:
                    await self._cast(choice)
            await node.chain.wait(ends)
        await self._settle(await node.subnet())

    async def _settle(self, subnet: Subnet) -> None:
        """If the votes are split, all move to the same record: the one with the most stake."""
        run, number = self._node.run, self._now.number
        if self._vote and tally(run, subnet, number) == Pointer(number, self._vote):
            return
        stakes = support(run, subnet, number)

        def backing(hotkey: str) -> int:
            return -stakes[_standing_vote(subnet, hotkey, number) or NIL]

        choice = await self._best(subnet, sorted(self._ranking, key=backing)) or self._vote or NIL
        if choice != self._vote:
            await self._cast(choice)

    async def _best(self, subnet: Subnet, hotkeys: list[str]) -> str | None:
        """The first record that holds: the one with a majority already, then these validators'."""
        votes = {key: _standing_vote(subnet, key, self._now.number) for key in self._ranking}
        leading = tally(self._node.run, subnet, self._now.number)
        for name in dict.fromkeys([leading.digest if leading else None, *map(votes.get, hotkeys)]):
            voters = [hotkey for hotkey, vote in votes.items() if vote == name]
            if name and self._bench and await self._bench.approves(name, voters):
                return name
        return None

    async def _cast(self, name: str) -> None:
        vote = Pointer(self._now.number, name)
        if await self._node.persist(
            self._now.tally, {"voting": lambda: self._announcer.cast(vote)}
        ):
            self._node.emit(Abstained(vote.round) if name == NIL else Voted(vote.round, name))


def _standing_vote(subnet: Subnet, hotkey: str, round_number: int) -> str | None:
    vote = vote_of(subnet.by_hotkey[hotkey]) if hotkey in subnet.by_hotkey else None
    return vote.digest if vote and vote.round == round_number and vote.digest != NIL else None
