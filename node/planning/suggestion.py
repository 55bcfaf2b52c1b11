"""The settings with which a swarm learns most in a given time."""

from dataclasses import replace
from math import ceil
from statistics import fmean, median
from typing import Any

from node.planning.efficiency import useful_tokens
from node.planning.goodput import busy_seconds
from node.planning.links import seconds_to_carry, transfers
from node.planning.problems import LEAST_PROBED_SHARE
from node.planning.scenario import WRITE_BLOCKS, Scenario
from node.protocol.schedule import KEPT_BLOCKS, LEAST_SHARE_BLOCKS, Schedule
from node.runs import defaults

MARGIN = 1.25
"""Each phase gets this much more than its estimate."""
SETTLING_SHARE, PAUSE_SHARE = 1 / 2, 1 / 50
"""The most of a round that may go to deciding it, and to a device's pauses."""
SHORTEST_ROUND = 72
"""Five rounds in an epoch leave a part of the commitment budget for restarts."""
SLOT_BLOCKS = WRITE_BLOCKS + 2
BATCH_LEEWAY = 2
"""The bounds also suit miners that are this many times slower or faster than any expected."""
STRETCHES = 1, 1.5, 2, 3, 5
"""The lengths of round that are compared, as multiples of the shortest. A longer round averages
less often, but takes fewer of its steps on old weights."""
NEARLY_BEST = 0.97
"""A shorter round is preferred if it learns this share of the most, as it pays miners sooner."""
LARGEST_BATCH = MOST_STEPS = 100_000


def suggest(scenario: Scenario, seconds: float | None = None) -> Scenario:
    """For a run of `seconds`, or else as long as the scenario's.

    The round has room for just this swarm, and records lengthen it for a larger one.
    """
    recipe = scenario.recipe
    seconds = seconds or recipe.rounds * scenario.round_seconds
    cap = max(recipe.scoring.max_updates, scenario.swarm.miners)
    scoring = recipe.scoring.model_copy(update={"max_updates": cap})
    for_all = recipe.schedule.model_copy(update={"miners": None})
    scenario = _with(scenario, scoring=scoring, schedule=for_all)
    for _ in range(2):  # The samples of data that a validator downloads depend on the schedule.
        scenario = _with(scenario, schedule=_schedule(scenario))
    tried = [_stretched(scenario, by, seconds) for by in STRETCHES]
    enough = NEARLY_BEST * max(map(useful_tokens, tried))
    return next(each for each in tried if useful_tokens(each) >= enough)


def settings(scenario: Scenario) -> dict[str, Any]:
    """The keys that `suggest` sets, as a run spec has them."""
    recipe = scenario.recipe
    return {
        "protocol": recipe.protocol,
        "rounds": recipe.rounds,
        "training": _training(scenario),
        "scoring": {"max_updates": recipe.scoring.max_updates},
        "schedule": recipe.schedule.model_dump(exclude={"start_block"}),
    }


def _with(scenario: Scenario, **changes: Any) -> Scenario:
    return replace(scenario, recipe=scenario.recipe.model_copy(update=changes))


def _stretched(scenario: Scenario, by: float, seconds: float) -> Scenario:
    shortest = scenario.recipe.schedule
    train = shortest.train_blocks + round((by - 1) * shortest.round_blocks)
    scenario = _with(scenario, schedule=shortest.model_copy(update={"train_blocks": train}))
    scenario = _with(scenario, rounds=max(1, int(seconds / scenario.round_seconds)))
    training = scenario.recipe.training.model_copy(update=_training(scenario))
    return _with(scenario, training=training)


def _schedule(scenario: Scenario) -> Schedule:
    swarm, judging = scenario.swarm, scenario.judging

    def blocks(seconds: float) -> int:
        return ceil(MARGIN * seconds / swarm.block_seconds)

    def carrying(key: str) -> int:
        found = (each for each in transfers(scenario) if each.key == f"schedule.{key}")
        return max(blocks(seconds_to_carry(scenario, each.node, each.size)) for each in found)

    # A miner's first upload has two thirds of delivery.
    upload = ceil(3 / 2 * blocks(seconds_to_carry(scenario, "miner", scenario.update_bytes)))
    spread = blocks(seconds_to_carry(scenario, "validator", swarm.miners * scenario.update_bytes))
    lead = max(SLOT_BLOCKS, blocks(scenario.submitting) + WRITE_BLOCKS)
    phases = Schedule.model_construct(
        train_blocks=0,
        deliver_blocks=min(max(SLOT_BLOCKS, upload, spread), KEPT_BLOCKS - 1 - LEAST_SHARE_BLOCKS),
        share_blocks=LEAST_SHARE_BLOCKS,
        judge_blocks=max(2, blocks(judging.deciding), carrying("judge_blocks")),
        slot_blocks=SLOT_BLOCKS,
        lead_blocks=lead,
        miners=swarm.miners,
        relay_steps=scenario.relay_steps,
    )
    settling, pauses = phases.round_blocks, scenario.submitting + scenario.loading
    whole = max(
        SHORTEST_ROUND,
        ceil(settling / SETTLING_SHARE),
        ceil(pauses / swarm.block_seconds / PAUSE_SHARE),
    )
    probing = blocks(judging.preparing + ceil(LEAST_PROBED_SHARE * swarm.miners) * judging.probe)
    train = max(whole - settling, probing - phases.deliver_blocks, 2 * carrying("train_blocks"))
    return phases.model_copy(update={"train_blocks": max(train, 2 * lead)})


def _training(scenario: Scenario) -> dict[str, int]:
    recipe, swarm, busy = scenario.recipe, scenario.swarm, busy_seconds(scenario)
    schedule, tokens = recipe.schedule, max(1, swarm.miners * fmean(swarm.speeds) * busy)
    # No miner's step can hold less than one sequence.
    least = swarm.miners * recipe.data.sequence_length * fmean(swarm.speeds) / min(swarm.speeds)
    wanted = max(defaults.useful_batch(tokens * recipe.rounds, swarm.miners), BATCH_LEEWAY * least)
    steps = min(max(1, round(tokens / wanted)), MOST_STEPS)

    def batch(speed: float) -> int:
        return min(max(1, round(speed * busy / steps / recipe.data.sequence_length)), LARGEST_BATCH)

    stale_share = 1 - (schedule.train_blocks - schedule.lead_blocks) / schedule.round_blocks
    return {
        "swarm_batch_tokens": max(1, int(tokens / steps)),
        "inner_steps": steps,
        "overlap_steps": ceil(steps * stale_share),
        "min_batch_size": batch(min(swarm.speeds) / BATCH_LEEWAY),
        "batch_size": batch(median(swarm.speeds)),
        "max_batch_size": max(2, batch(max(swarm.speeds) * BATCH_LEEWAY)),
        **defaults.rate_schedule(recipe.rounds, steps),
    }
