"""Why a round decided nothing, as far as the votes on chain at its tally can tell."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

from node.protocol.commitment import NIL
from node.protocol.run import Run
from node.protocol.spec import RAO_PER_TAO
from node.protocol.subnet import Neuron, Subnet
from node.protocol.tally import active, support, vote_of


class Cause(StrEnum):
    """The main reason why no record had a majority."""

    NO_VALIDATORS = "no_validators"
    NO_VOTES = "no_votes"
    ABSTAINED = "abstained"
    SPLIT = "split"
    TOO_LITTLE_STAKE = "too_little_stake"
    SLOW_JUDGING = "slow_judging"
    """Only a validator can tell this, from how long its own judging took."""


MEANINGS = {
    Cause.NO_VALIDATORS: ("no validator is active", "Start a validator that has a permit."),
    Cause.NO_VOTES: (
        "too much of the stake did not vote in time",
        "Those validators are down, cannot write to the chain, or judge too slowly for the "
        "schedule. Their logs say which. One that has left for good must give up its permit.",
    ),
    Cause.ABSTAINED: (
        "too much of the stake had no record that it could vouch for",
        "Those validators are catching up, are cut off, or failed to judge. Their logs say which.",
    ),
    Cause.SPLIT: (
        "the validators voted for different records",
        "They could not reach each other in time, and so combined different reports.",
    ),
    Cause.TOO_LITTLE_STAKE: (
        "the majority holds less than validators.min_deciding_stake",
        "More of the stake must validate.",
    ),
    Cause.SLOW_JUDGING: (
        "computing and trying the aggregate took longer than the schedule allows",
        "Validate on a faster machine, or have the run's owner raise schedule.judge_blocks.",
    ),
}
"""Each cause in words, and what to do about it."""


@dataclass(frozen=True)
class VoidRound:
    """A round that decided nothing, with its cause and the facts behind that."""

    round: int
    cause: Cause
    detail: str
    meanings: ClassVar[dict[Cause, tuple[str, str]]] = MEANINGS

    @property
    def meaning(self) -> str:
        return f"{self.meanings[self.cause][0]} ({self.detail})"

    @property
    def remedy(self) -> str:
        return self.meanings[self.cause][1]


def diagnose(run: Run, subnet: Subnet, round_number: int) -> VoidRound:
    """`subnet` is that of the tally block of a round in which no record had a majority."""
    voters, stakes = active(run, subnet, round_number), support(run, subnet, round_number)
    if not (total := sum(neuron.stake for neuron in voters)):
        return VoidRound(round_number, Cause.NO_VALIDATORS, "none with stake has voted lately")
    if 2 * (leading := max(stakes.values(), default=0)) > total:
        return VoidRound(round_number, Cause.TOO_LITTLE_STAKE, f"{leading / RAO_PER_TAO:g} TAO")

    votes = {
        n.uid: vote.digest for n in voters if (vote := vote_of(n)) and vote.round == round_number
    }
    silent = [neuron for neuron in voters if neuron.uid not in votes]
    nil = [neuron for neuron in voters if votes.get(neuron.uid) == NIL]

    def share(neurons: list[Neuron]) -> float:
        return sum(neuron.stake for neuron in neurons) / total

    facts = [f"the leading record has {leading / total:.0%} of the stake"] if leading else []
    for neurons, what in ((silent, "cast no vote"), (nil, "voted nil")):
        if neurons:
            uids = ", ".join(str(neuron.uid) for neuron in neurons)
            facts.append(f"{share(neurons):.0%} {what}: UID {uids}")
    if 2 * sum(stakes.values()) > total:
        cause = Cause.SPLIT
    else:
        cause = Cause.NO_VOTES if share(silent) >= share(nil) else Cause.ABSTAINED
    return VoidRound(round_number, cause, "; ".join(facts))
