"""What a run's many rounds use up: the chain's budget, the Hub's allowances, and disks."""

from math import ceil

from node.planning.links import groups_downloaded, published_bytes, scattered_bytes
from node.planning.scenario import Scenario
from node.protocol.commitment import MAX_BYTES
from node.protocol.schedule import EPOCH_BLOCKS, WRITES_PER_ROUND
from node.store.saved_state import MOST_ROUNDS_BETWEEN_SAVES, SAVED_BYTES_A_ROUND

# The Hub's limits for a free account.
HUB_COMMITS_PER_HOUR = 128
HUB_WINDOW_SECONDS = 300
HUB_API_CALLS, HUB_DOWNLOADS = 1000, 5000
"""In one such window."""
HUB_PRIVATE_BYTES, HUB_FILE_BYTES = 100e9, 50e9

CALLS_PER_PUSH = 8
"""At most, for a push that holds a checkpoint and tags it."""
KEPT_CHECKPOINTS = 2
"""The `hub.keep_checkpoints` that a plan recommends."""


def commitment_bytes(scenario: Scenario) -> int:
    """The most that a hotkey writes in an epoch of the usual length."""
    return ceil(EPOCH_BLOCKS / scenario.spec.schedule.round_blocks) * WRITES_PER_ROUND * MAX_BYTES


def hub_commits_per_hour(scenario: Scenario) -> float:
    """One for each round, and two more after a checkpoint if old ones are deleted."""
    return (1 + 2 / scenario.spec.checkpoint_every) * 3600 / scenario.round_seconds


def hub_api_calls(scenario: Scenario) -> int:
    return CALLS_PER_PUSH * ceil(HUB_WINDOW_SECONDS / scenario.round_seconds)


def hub_downloads(scenario: Scenario) -> tuple[int, int]:
    """Requests for data in a window, by the fastest miner and by a validator while it probes."""
    miner, validator = groups_downloaded(scenario)
    probing = max(HUB_WINDOW_SECONDS, scenario.probed * scenario.judging.probe)
    return (
        ceil(miner * HUB_WINDOW_SECONDS / scenario.round_seconds),
        ceil(validator * HUB_WINDOW_SECONDS / min(probing, scenario.round_seconds)),
    )


def largest_file_bytes(scenario: Scenario) -> int:
    """A checkpoint's momentum, which unlike its weights is not cut into shards."""
    return 4 * scenario.trained.size


def bounded_hub_bytes(scenario: Scenario) -> float:
    """The peak with `hub.keep_aggregates = false`, just before the oldest checkpoint is deleted.

    A checkpoint's tag holds on to the aggregates that the repo had when the tag was made.
    """
    aggregates = (2 * KEPT_CHECKPOINTS + 1) * scenario.spec.checkpoint_every
    size = (
        aggregates * scenario.aggregate_bytes + (KEPT_CHECKPOINTS + 1) * scenario.checkpoint_bytes
    )
    return min(size, published_bytes(scenario))


def written_per_day(scenario: Scenario) -> tuple[float, float]:
    """To the disks of a miner and of a validator, if they have the memory to hold the state."""
    vector = 4 * scenario.trained.size
    spacing = min(MOST_ROUNDS_BETWEEN_SAVES, 1 + vector // SAVED_BYTES_A_ROUND)
    shared = scenario.aggregate_bytes + scenario.checkpoint_bytes / spacing
    optimizer = vector * (1.25 if scenario.spec.training.optimizer == "muon" else 2)
    work = optimizer / spacing if spacing > 1 else optimizer + 2 * vector
    miner = shared + scenario.update_bytes + scattered_bytes(scenario) + work
    pushed = published_bytes(scenario) / scenario.spec.rounds
    validator = shared + scenario.delivered * scenario.update_bytes + pushed
    rounds = 86_400 / scenario.round_seconds
    return miner * rounds, validator * rounds
