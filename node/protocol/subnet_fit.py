"""Whether a run, and a hotkey in it, can work under the subnet's own settings.

`muster genesis`, `muster doctor` and the daemons all ask here, so that they agree.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil

from node.protocol.commitment import MAX_BYTES
from node.protocol.errors import NeedsOperator
from node.protocol.schedule import WRITES_PER_ROUND
from node.protocol.spec import RAO_PER_TAO, Recipe
from node.protocol.subnet import Neuron, Subnet, SubnetSettings
from node.protocol.tally import eligible
from node.protocol.verdicts.pay import averaged_rounds

VOTE_BYTES = 160
"""A validator's usual commitment: a vote, an IPv4 address and a repo's name of 38 characters."""
START_UP_BLOCKS = 300
"""An hour for a newcomer to download the run. It also misses the round that is then under way."""
END_THE_BURN = "The subnet's owner must turn off its commitment burn: muster writes only free ones."
SECOND_HOTKEY = "Train under a second hotkey, with `muster miner`."


@dataclass(frozen=True)
class Objection:
    """Something that will go wrong, and what to do about it."""

    cause: str
    remedy: str
    fatal: bool = False
    """Whether the run cannot work at all."""


def require_none_fatal(objections: Iterable[Objection]) -> None:
    if fatal := [objection for objection in objections if objection.fatal]:
        causes, remedies = zip(*((each.cause, each.remedy) for each in fatal), strict=True)
        raise NeedsOperator("; ".join(causes), " ".join(remedies))


def summary(settings: SubnetSettings) -> str:
    return (
        f"tempo {settings.tempo:,}, finality lag {settings.finality_lag}, "
        f"immunity {settings.immunity:,} and activity cutoff {settings.activity_cutoff:,} blocks; "
        f"{settings.commitment_budget:,} bytes of commitments an epoch; "
        f"commit-reveal is {'on' if settings.reveal_epochs else 'off'}"
    )


def to_run(spec: Recipe, settings: SubnetSettings) -> Iterator[Objection]:
    yield from to_subnet(settings)
    yield from to_schedule(spec, settings)
    yield from to_lag(spec, settings)


def to_subnet(settings: SubnetSettings) -> Iterator[Objection]:
    """What holds for any run."""
    if settings.commitments_burn:
        yield Objection("the subnet charges for commitments", END_THE_BURN, fatal=True)
    if settings.activity_cutoff <= settings.weights_gap + settings.finality_lag + 1:
        yield Objection(
            f"the chain ignores a validator {settings.activity_cutoff:,} blocks after its last "
            f"weights, and takes new ones only every {settings.weights_gap:,}",
            "The subnet's owner must raise its activity cutoff.",
        )
    if settings.null_consensus:
        yield Objection(
            "the subnet uses null consensus, under which only one hotkey has a permit: it decides "
            "every round alone, and none is decided if it has no stake or does not validate here",
            "The subnet's owner can switch its epoch consensus to Yuma.",
        )
    if settings.least_weights > 1:
        yield Objection(
            f"the subnet demands {settings.least_weights} weights of each validator, so while "
            "fewer miners earn, the rest are set to zero",
            "The subnet's owner can set min_allowed_weights to 1.",
        )


def to_schedule(spec: Recipe, settings: SubnetSettings) -> Iterator[Objection]:
    yield from _to_budget(spec, settings)
    yield from _to_immunity(spec, settings)


def _to_budget(spec: Recipe, settings: SubnetSettings) -> Iterator[Objection]:
    budget, length = settings.commitment_budget, spec.schedule.round_blocks
    rounds, most_bytes = ceil(settings.tempo / length), WRITES_PER_ROUND * MAX_BYTES
    if rounds * most_bytes <= budget:
        return
    safe_rounds = max(1, budget // most_bytes)
    epoch = f"an epoch of {settings.tempo:,} blocks has {rounds} rounds"
    remedy = (
        f"Make rounds at least {ceil(settings.tempo / safe_rounds):,} blocks long, "
        f"or the subnet's tempo at most {safe_rounds * length:,}."
    )
    if (votes := budget // VOTE_BYTES) < rounds:
        cause = f"{epoch}, but the chain's commitment budget lasts for only {votes} votes"
        yield Objection(cause, remedy, fatal=True)
    else:
        cause = f"{epoch}, so long commitments and restarts can use up the commitment budget"
        yield Objection(cause, remedy)


def rounds_within_immunity(spec: Recipe, settings: SubnetSettings) -> int:
    """How many of a newcomer's rounds the chain is sure to pay by before its immunity ends.

    It may just miss one round, and each round is credited in the next.
    """
    blocks = settings.immunity - settings.pay_delay - START_UP_BLOCKS
    return max(0, blocks // spec.schedule.round_blocks - 2)


def _to_immunity(spec: Recipe, settings: SubnetSettings) -> Iterator[Objection]:
    rounds, span = rounds_within_immunity(spec, settings), spec.scoring.average_rounds
    reached = rounds / averaged_rounds(spec.scoring)
    if reached < 1:
        shorten = "Lower scoring.average_rounds" if rounds and span > 1 else "Shorten the rounds"
        yield Objection(
            f"after its {settings.immunity:,} blocks of immunity, a newcomer may have only "
            f"{int(100 * reached)}% of an equal veteran's pay, so a full subnet evicts it first",
            f"{shorten}, or have the subnet's owner raise its immunity period.",
        )


def sized_for_immunity(recipe: Recipe, settings: SubnetSettings) -> Recipe:
    """With a shorter average of credit if a newcomer needs it, unless the owner has chosen one."""
    scoring, rounds = recipe.scoring, max(1, rounds_within_immunity(recipe, settings))
    if "average_rounds" in scoring.model_fields_set or rounds >= scoring.average_rounds:
        return recipe
    shorter = scoring.model_copy(update={"average_rounds": rounds})
    return recipe.model_copy(update={"scoring": shorter})


def to_lag(spec: Recipe, settings: SubnetSettings) -> Iterator[Objection]:
    """A write is final no sooner than the lag and one block after it was sent."""
    lag = settings.finality_lag
    for name in ("lead_blocks", "slot_blocks"):
        if (blocks := getattr(spec.schedule, name)) <= lag + 1:
            yield Objection(
                f"a write takes at least {lag + 1} blocks to become final, "
                f"and schedule.{name} is {blocks}",
                f"Make schedule.{name} at least {lag + 2}.",
                fatal=blocks <= lag,
            )


def to_validators(spec: Recipe, validators: Iterable[Neuron]) -> Iterator[Objection]:
    """To those whose votes count. A subnet's owner has a permit even without stake."""
    stake = sum(each.stake for each in validators if eligible(spec, each)) / RAO_PER_TAO
    if not stake or stake < spec.validators.min_deciding_stake:
        yield Objection(
            f"no round can be decided, as the run's eligible validators have a stake of {stake:g}",
            "Stake on them, beyond any validators.min_stake and validators.min_deciding_stake.",
            fatal=True,
        )


def to_owners_miners(subnet: Subnet, settings: SubnetSettings) -> Iterator[Objection]:
    if uids := [n.uid for n in subnet.neurons if n.coldkey == settings.owner and not n.permit]:
        yield _burned(f"UID {', '.join(map(str, uids))}")


def to_training(coldkey: str | None, validator: bool, settings: SubnetSettings) -> list[Objection]:
    """To a node that trains. Its coldkey may be unknown."""
    if validator:
        cause = "this validator also trains, but the chain drops a validator's weight on itself"
        return [Objection(cause, SECOND_HOTKEY)]
    return [_burned("this hotkey")] if coldkey == settings.owner else []


def _burned(whose: str) -> Objection:
    return Objection(
        f"the chain burns all that {whose} earns as a miner, as its coldkey owns the subnet",
        "Mine with a hotkey of another coldkey.",
    )
