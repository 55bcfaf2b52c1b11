"""Goodput: the tokens in the aggregates, over those that the miners could have trained meanwhile.

This is the steady state of a run of honest miners, once its records have sized the round.
"""

from statistics import fmean

import numpy as np

from node.miner.pacing import SPARE_STEPS
from node.planning.links import bytes_after_tally, seconds_to_carry
from node.planning.scenario import WRITE_BLOCKS, Scenario
from node.protocol.relay import step_ends
from node.protocol.schedule import STEP_BLOCKS

_ARRIVING = (0.65, 1.05), (0, 1)
"""The share of updates that arrive whole, by the share that a validator's link could carry. They
come side by side, so few are complete if time runs out. This is fitted to simulated rounds."""


def own_seconds(scenario: Scenario) -> float:
    """From when a miner has the newest state on its device, until it must stop and commit."""
    schedule = scenario.spec.schedule
    reducing = seconds_to_carry(scenario, "miner", bytes_after_tally(scenario))
    waiting = max(reducing, scenario.applying) + scenario.loading
    return max(0.0, scenario.seconds(schedule.train_blocks - schedule.lead_blocks) - waiting)


def busy_seconds(scenario: Scenario) -> float:
    """The most that a device can train in a round, even with overlap."""
    return max(0.0, scenario.round_seconds - scenario.submitting - scenario.loading)


def work(scenario: Scenario, speed: float, overlaps: bool = True) -> tuple[int, float]:
    """The steps and the tokens of a miner's update."""
    training, length = scenario.spec.training, scenario.spec.data.sequence_length
    steps, sizes = training.inner_steps, training.batch_sizes
    overlap_steps = training.overlap_steps if overlaps else 0
    # Times are turned into the sequences that this miner trains in them.
    own, busy = (time(scenario) * speed / length for time in (own_seconds, busy_seconds))
    if len(sizes) == 1:
        steps = min(steps, int(busy / sizes[0]), overlap_steps + int(own / sizes[0]))
        return steps, steps * sizes[0] * length
    room = busy if overlap_steps else own
    if room < (steps + SPARE_STEPS) * sizes[0]:
        steps = min(steps, int(room / sizes[0]))
        return steps, steps * sizes[0] * length
    # With overlap, the time that is kept spare goes to the next update.
    filled = room if overlap_steps else room * steps / (steps + SPARE_STEPS)
    return steps, min(filled, steps * sizes[-1]) * length


def _trial_is_due(scenario: Scenario) -> int:
    """The block after which a round is void. A lone validator need not pass its trial on."""
    now, validators = scenario.round, scenario.swarm.validators
    if validators == 1:
        return now.tally - WRITE_BLOCKS
    return step_ends(range(now.judged, now.agreed), [1] * validators)[0] - STEP_BLOCKS


def averaged_updates(scenario: Scenario) -> int:
    """Those that arrive in time and are under the cap, unless the round is decided too late."""
    now, swarm = scenario.round, scenario.swarm
    uploading = scenario.seconds(now.deliver - now.commit)
    if seconds_to_carry(scenario, "miner", scenario.update_bytes) > uploading:
        return 0
    receiving = scenario.seconds(now.offered - now.commit) if swarm.validators > 1 else uploading
    updates = scenario.delivered * scenario.update_bytes
    room = receiving / seconds_to_carry(scenario, "validator", updates)
    arrived = round(scenario.delivered * float(np.interp(room, *_ARRIVING)))
    if (count := min(scenario.judged, arrived)) < scenario.spec.scoring.min_miners:
        return 0
    in_time = scenario.judging.deciding <= scenario.seconds(_trial_is_due(scenario) - now.shared)
    return count if in_time else 0


def averaged_tokens(scenario: Scenario, speed: float) -> float:
    """Of one miner in one round. One that was left out of a round has lost its overlapped steps."""
    chance = averaged_updates(scenario) / scenario.swarm.miners
    with_overlap, without = (work(scenario, speed, overlaps)[1] for overlaps in (True, False))
    return chance * (chance * with_overlap + (1 - chance) * without)


def round_tokens(scenario: Scenario) -> float:
    swarm = scenario.swarm
    return swarm.miners * fmean(averaged_tokens(scenario, speed) for speed in swarm.speeds)


def goodput(scenario: Scenario) -> float:
    offered = scenario.swarm.miners * fmean(scenario.swarm.speeds) * scenario.round_seconds
    return round_tokens(scenario) / offered
