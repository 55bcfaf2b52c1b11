"""Who validates, and which record the chain's votes decide."""

from collections import Counter

from node.protocol.commitment import NIL, Pointer
from node.protocol.draws import shuffled
from node.protocol.run import Run
from node.protocol.spec import RAO_PER_TAO, Recipe, RunSpec
from node.protocol.subnet import Neuron, Subnet


def eligible(spec: Recipe, neuron: Neuron) -> bool:
    """Whether a hotkey may validate at all."""
    wanted = spec.validators
    return (
        neuron.permit
        and neuron.stake >= wanted.min_stake * RAO_PER_TAO
        and (not wanted.allowed or neuron.hotkey in wanted.allowed)
        and neuron.hotkey not in spec.blocked
    )


def vote_of(neuron: Neuron) -> Pointer | None:
    return neuron.commitment.vote if neuron.commitment else None


def active(run: Run, subnet: Subnet, round_number: int) -> list[Neuron]:
    """The validators whose stake counts in a round.

    One that has been silent for `active_rounds` drops out only if most of the stake has gone on
    without it, so a minority never comes to decide alone. An owner that sets a floor on the
    deciding stake, or changes the list of validators, lets the silent ones go in any case.
    """
    now, stage = run.round_at(subnet.block).number, run.stage(round_number)
    wanted, last_votes = stage.spec.validators, {}
    for neuron in subnet.neurons:
        voted = [vote.round] if (vote := vote_of(neuron)) and vote.round <= now else []
        if neuron.hotkey in wanted.first:  # They start as if they had just voted.
            voted.append(stage.validators_since - 1)
        if voted and eligible(stage.spec, neuron):
            last_votes[neuron] = max(voted)

    def has_left(neuron: Neuron) -> bool:
        since = last_votes[neuron]
        if round_number - since <= wanted.active_rounds:
            return False
        is_replaced = since < stage.validators_since > 1 and neuron.hotkey not in wanted.first
        if is_replaced or wanted.min_deciding_stake or not run.is_current:
            return True
        there = [(last, other.stake) for other, last in last_votes.items() if last >= since]
        went_on = sum(stake for last, stake in there if last - since >= wanted.active_rounds)
        return 2 * went_on > sum(stake for _, stake in there)

    return [neuron for neuron in last_votes if not has_left(neuron)]


def stakes_of(run: Run, subnet: Subnet, round_number: int) -> dict[str, int]:
    return {neuron.hotkey: neuron.stake for neuron in active(run, subnet, round_number)}


def offering(run: Run, subnet: Subnet, round_number: int) -> list[Neuron]:
    """Those who offer to validate: active ones first, in an order that the block's hash draws."""
    spec, counted = run.spec_in(round_number), stakes_of(run, subnet, round_number)
    offers = (n.hotkey for n in subnet.neurons if n.sets_weights and eligible(spec, n))
    drawn = shuffled(offers, "rank", subnet.hash)
    return [subnet.by_hotkey[key] for key in sorted(drawn, key=lambda key: key not in counted)]


def record_keepers(run: Run, subnet: Subnet) -> list[Neuron]:
    """Whom to ask for decided records: today's validators, and then any that an amendment may have
    removed since, or may have added unknown to this node."""
    today = offering(run, subnet, run.round_at(subnet.block).number)
    offers = (n for n in subnet.neurons if n.permit and n.commitment and n.commitment.validator)
    return today + [neuron for neuron in offers if run.spec.owner and neuron not in today]


def support(run: Run, subnet: Subnet, round_number: int) -> Counter[str]:
    """Record digest -> the stake that votes for it."""
    stakes: Counter[str] = Counter()
    for neuron in active(run, subnet, round_number):
        if (vote := vote_of(neuron)) and vote.round == round_number and vote.digest != NIL:
            stakes[vote.digest] += neuron.stake
    return stakes


def _decides(spec: RunSpec, stake: int, voters: list[Neuron]) -> bool:
    floor = spec.validators.min_deciding_stake * RAO_PER_TAO
    return 2 * stake > sum(n.stake for n in voters) and stake >= floor


def tally(run: Run, subnet: Subnet, round_number: int) -> Pointer | None:
    """The record that these votes decide, or None if no record has a majority."""
    for digest, stake in support(run, subnet, round_number).most_common(1):
        if _decides(run.spec_in(round_number), stake, active(run, subnet, round_number)):
            return Pointer(round_number, digest)
    return None


def named_by_majority(run: Run, subnet: Subnet) -> Pointer | None:
    """The newest decided record, for a node whose missed tally blocks the chain has pruned.

    A validator vouches for the record that it calls decided, and for a vote that has stood
    unchanged since before its tally: it may have stopped before it could say more.
    """

    def vouched(neuron: Neuron) -> set[Pointer]:
        decided, vote = neuron.commitment.decided if neuron.commitment else None, vote_of(neuron)
        in_time = vote and neuron.commitment_block <= run.round(vote.round).tally
        return {
            pointer
            for pointer in (decided, vote if in_time else None)
            if pointer and pointer.digest != NIL
            if run.round(pointer.round).tally <= subnet.block
        }

    spec = run.spec_in(run.round_at(subnet.block).number)
    claims = {n.hotkey: vouched(n) for n in subnet.neurons if eligible(spec, n)}
    for pointer in sorted(set().union(*claims.values()), reverse=True):
        voters = active(run, subnet, pointer.round)
        stake = sum(n.stake for n in voters if pointer in claims.get(n.hotkey, ()))
        if _decides(run.spec_in(pointer.round), stake, voters):
            return pointer
    return None
