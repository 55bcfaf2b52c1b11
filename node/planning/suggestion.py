"""Settings under which a swarm's rounds fit, and its miners are kept busy."""

from dataclasses import replace
from math import ceil
from statistics import median
from typing import Any

from node.planning.goodput import busy_seconds
from node.planning.links import seconds_to_carry, transfers
from node.planning.scenario import WRITE_BLOCKS, Scenario
from node.protocol.schedule import KEPT_BLOCKS, LEAST_SHARE_BLOCKS, STEP_BLOCKS, Schedule

MARGIN = 1.25
"""Each phase gets this much more than its estimate."""
SETTLING_SHARE, PAUSE_SHARE = 1 / 5, 1 / 50
"""The most of a round that may go to deciding it, and to a device's pauses."""
BATCH_LEEWAY = 2
"""The bounds also suit miners that are this many times slower or faster than any expected."""
LARGEST_BATCH = 100_000


def suggest(scenario: Scenario) -> Scenario:
    """The rounds keep their steps, and are not made shorter."""
    spec = scenario.spec
    cap = max(spec.scoring.max_updates, scenario.swarm.miners)
    scoring = spec.scoring.model_copy(update={"max_updates": cap})
    scenario = _with(scenario, scoring=scoring)
    scenario = _with(scenario, schedule=_schedule(scenario, spec.schedule.round_blocks))
    return _with(scenario, training=spec.training.model_copy(update=_training(scenario)))


def settings(scenario: Scenario) -> dict[str, Any]:
    """The keys that `suggest` sets, as a run spec has them."""
    spec = scenario.spec
    return {
        "protocol": spec.protocol,
        "training": {key: getattr(spec.training, key) for key in _training(scenario)},
        "scoring": {"max_updates": spec.scoring.max_updates},
        "schedule": spec.schedule.model_dump(exclude={"start_block"}),
    }


def _with(scenario: Scenario, **changes: Any) -> Scenario:
    return replace(scenario, spec=scenario.spec.model_copy(update=changes))


def _schedule(scenario: Scenario, least_round_blocks: int) -> Schedule:
    swarm, usual, slots = scenario.swarm, Schedule(), scenario.spec.schedule.slots

    def blocks(seconds: float) -> int:
        return ceil(MARGIN * seconds / swarm.block_seconds)

    def carrying(key: str) -> int:
        found = (each for each in transfers(scenario) if each.key == f"schedule.{key}")
        return max(blocks(seconds_to_carry(scenario, each.node, each.size)) for each in found)

    # After two thirds of delivery, a miner whose update has not spread uploads it again.
    upload = seconds_to_carry(scenario, "miner", scenario.update_bytes)
    spread = seconds_to_carry(scenario, "validator", swarm.miners * scenario.update_bytes)
    deliver = max(usual.deliver_blocks, ceil(3 / 2 * blocks(max(upload, spread))))
    # In the second half of sharing, validators agree in one step more than there can be liars.
    agreeing = 2 * STEP_BLOCKS * ((swarm.validators + 1) // 2)
    share = min(max(LEAST_SHARE_BLOCKS, agreeing, 2 * deliver // 3), KEPT_BLOCKS // 4)
    deliver = min(deliver, KEPT_BLOCKS - 1 - share)
    judge = max(usual.slot_blocks, blocks(scenario.probing), carrying("judge_blocks"))
    slot = max(usual.slot_blocks, blocks(scenario.judging.after) + WRITE_BLOCKS)
    lead = max(usual.lead_blocks, blocks(scenario.submitting) + WRITE_BLOCKS)

    settling = deliver + share + judge + (slots + 1) * slot
    pauses = (scenario.submitting + scenario.loading) / swarm.block_seconds
    whole = max(least_round_blocks, ceil(settling / SETTLING_SHARE), ceil(pauses / PAUSE_SHARE))
    return Schedule(
        train_blocks=max(whole - settling, 2 * carrying("train_blocks")),
        deliver_blocks=deliver,
        share_blocks=share,
        judge_blocks=judge,
        slot_blocks=slot,
        slots=slots,
        lead_blocks=lead,
    )


def _training(scenario: Scenario) -> dict[str, int]:
    spec, speeds = scenario.spec, scenario.swarm.speeds
    steps = spec.training.inner_steps

    def batch(speed: float) -> int:
        filling = speed * busy_seconds(scenario) / steps / spec.data.sequence_length
        return min(max(1, round(filling)), LARGEST_BATCH)

    return {
        "min_batch_size": batch(min(speeds) / BATCH_LEEWAY),
        "batch_size": batch(median(speeds)),
        "max_batch_size": max(2, batch(max(speeds) * BATCH_LEEWAY)),
        "overlap_steps": spec.training.overlap_steps or ceil(steps * SETTLING_SHARE),
    }
