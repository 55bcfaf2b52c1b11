"""Who validates, and which record the chain's votes decide."""

from collections import Counter

from node.protocol import formats
from node.protocol.commitment import NIL, Pointer
from node.protocol.draws import shuffled_by_weight
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.spec import RAO_PER_TAO
from node.protocol.subnet import Neuron, Subnet


def eligible(rules: Rules, neuron: Neuron) -> bool:
    """Whether a hotkey may validate at all."""
    wanted = rules.spec.validators
    return (
        neuron.permit
        and neuron.stake >= wanted.min_stake * RAO_PER_TAO
        and (not wanted.allowed or neuron.hotkey in wanted.allowed)
        and neuron.hotkey not in rules.spec.blocked
    )


def vote_of(neuron: Neuron) -> Pointer | None:
    return neuron.commitment.vote if neuron.commitment else None


def active(run: Run, subnet: Subnet, round_number: int) -> list[Neuron]:
    """The validators whose stake counts in a round: those that have voted lately.

    The spec's first validators start as if they had, and do so again when an amendment changes the
    list. A commitment that is too new to read may
    hold a vote, so it counts as one. Otherwise the nodes that have not upgraded would take
    themselves for the majority, and go their own way.
    """
    now, rules = run.round_at(subnet.block).number, run.rules(round_number)

    def voted_lately(neuron: Neuron) -> bool:
        if neuron.unreadable_format:
            written = run.round_at(neuron.commitment_block - 1).number
            return round_number - written <= rules.spec.validators.active_rounds
        vote = vote_of(neuron)
        voted = [vote.round] if vote and vote.round <= now else []
        if neuron.hotkey in rules.spec.validators.first:
            voted.append(run.stage(round_number).validators_since - 1)
        return bool(voted) and round_number - max(voted) <= rules.spec.validators.active_rounds

    return [n for n in subnet.neurons if eligible(rules, n) and voted_lately(n)]


def ranked(run: Run, subnet: Subnet, round_number: int) -> list[Neuron]:
    """Those who offer to validate, in the order that the block's hash draws, active ones first.

    A liar can void a round in which it ranks first. A draw by stake keeps a minority from getting
    that place in most rounds by splitting its stake over many hotkeys.
    """
    rules = run.rules(round_number)
    offers = {
        n.hotkey: n.stake if rules.ranks_by_stake else 1
        for n in subnet.neurons
        if eligible(rules, n) and n.commitment and n.commitment.validator
    }
    counted = {n.hotkey for n in active(run, subnet, round_number)}
    drawn = shuffled_by_weight(offers, "rank", subnet.hash)
    return [subnet.by_hotkey[key] for key in sorted(drawn, key=lambda key: key not in counted)]


def record_keepers(run: Run, subnet: Subnet) -> list[Neuron]:
    """Whom to ask for decided records: today's validators, and then any that an amendment may have
    removed since, or may have added unknown to this node."""
    today = ranked(run, subnet, run.round_at(subnet.block).number)
    offers = (n for n in subnet.neurons if n.permit and n.commitment and n.commitment.validator)
    return today + [neuron for neuron in offers if run.spec.owner and neuron not in today]


def support(run: Run, subnet: Subnet, round_number: int) -> Counter[str]:
    """Record digest -> the stake that votes for it."""
    stakes: Counter[str] = Counter()
    for neuron in active(run, subnet, round_number):
        if (vote := vote_of(neuron)) and vote.round == round_number and vote.digest != NIL:
            stakes[vote.digest] += neuron.stake
    return stakes


def _decides(rules: Rules, stake: int, voters: list[Neuron]) -> bool:
    floor = rules.spec.validators.min_deciding_stake * RAO_PER_TAO
    return 2 * stake > sum(n.stake for n in voters) and stake >= floor


def tally(run: Run, subnet: Subnet, round_number: int) -> Pointer | None:
    """The record that these votes decide, or None if no record has a majority."""
    for digest, stake in support(run, subnet, round_number).most_common(1):
        if _decides(run.rules(round_number), stake, active(run, subnet, round_number)):
            return Pointer(round_number, digest)
    return None


def upgrade_notice(run: Run, subnet: Subnet, round_number: int) -> str | None:
    """What to tell the operator, if some of the stake that counts cannot be read here."""
    voters = active(run, subnet, round_number)
    if not (newer := [n for n in voters if n.unreadable_format]):
        return None
    share = sum(n.stake for n in newer) / max(1, sum(n.stake for n in voters))
    return (
        f"this node must upgrade: it reads commitments up to format {formats.COMMITMENT.newest}, "
        f"and cannot count the votes of {share:.0%} of the stake, "
        f"in format {max(n.unreadable_format or 0 for n in newer)} "
        f"(UID {', '.join(str(n.uid) for n in newer)})"
    )


def hinges_on_unread_votes(run: Run, subnet: Subnet, round_number: int) -> bool:
    """Whether a round that looks void here may have been decided by votes in a newer format."""
    voters = active(run, subnet, round_number)
    unread = sum(n.stake for n in voters if n.unreadable_format)
    leading = max(support(run, subnet, round_number).values(), default=0)
    return bool(unread) and _decides(run.rules(round_number), leading + unread, voters)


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

    rules = run.rules(run.round_at(subnet.block).number)
    claims = {n.hotkey: vouched(n) for n in subnet.neurons if eligible(rules, n)}
    for pointer in sorted(set().union(*claims.values()), reverse=True):
        voters = active(run, subnet, pointer.round)
        stake = sum(n.stake for n in voters if pointer in claims.get(n.hotkey, ()))
        if _decides(run.rules(pointer.round), stake, voters):
            return pointer
    return None
