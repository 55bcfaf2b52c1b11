"""What crosses each node's link in a round, and how much time it has."""

from dataclasses import dataclass
from typing import Literal

from node.data.slots import SAMPLED_GROUPS
from node.planning.scenario import Scenario

PAYLOAD_SHARE = 0.9
"""Of a link's rate. The rest goes to headers and to pauses between calls."""
REPEATED = 1.2
"""On a link with little time to spare, some pieces come both from their miner and from a peer."""
GROUP_BYTES, BYTES_PER_TOKEN = 3e6, 9
"""Of data on the Hub, by FineWeb-Edu: a miner downloads whole groups, and trains on a third."""

Node = Literal["miner", "validator"]
BOTH_WAYS = ("upload", "download")


@dataclass(frozen=True)
class Transfer:
    """One job of one node's link. Jobs of the same link fall into different parts of a round."""

    node: Node
    directions: tuple[str, ...]
    what: str
    size: float
    seconds: float
    """The time that the schedule allows."""
    key: str
    """The setting that gives it more, if there is one."""

    @property
    def mbit(self) -> float:
        return self.size * 8 / 1e6 / PAYLOAD_SHARE / self.seconds


def seconds_to_carry(scenario: Scenario, node: Node, size: float) -> float:
    mbit = scenario.swarm.miner_mbit if node == "miner" else scenario.swarm.validator_mbit
    return size * 8 / 1e6 / PAYLOAD_SHARE / mbit


def scattered_bytes(scenario: Scenario) -> float:
    """A miner sends each piece of its update to that piece's owner, and receives as much."""
    return scenario.update_bytes * (1 - 1 / scenario.judged)


def bytes_after_tally(scenario: Scenario) -> float:
    """A miner collects the pieces of the aggregate that it does not own."""
    return scenario.aggregate_bytes * (1 - 1 / scenario.judged)


def published_bytes(scenario: Scenario) -> float:
    """What a validator pushes to the Hub in the whole run."""
    spec = scenario.spec
    checkpoints = -(-spec.rounds // spec.checkpoint_every)
    return spec.rounds * scenario.aggregate_bytes + checkpoints * scenario.checkpoint_bytes


def transfers(scenario: Scenario) -> list[Transfer]:
    return [*_of_miners(scenario), *_of_validators(scenario), *_of_data(scenario)]


def _of_miners(scenario: Scenario) -> list[Transfer]:
    now, seconds = scenario.round, scenario.seconds
    return [
        Transfer(
            "miner",
            ("upload",),
            "its update",
            scenario.update_bytes,
            seconds(now.confirm - now.commit),
            "schedule.deliver_blocks",
        ),
        Transfer(
            "miner",
            BOTH_WAYS,
            "its part of the all-reduce",
            bytes_after_tally(scenario),
            seconds(now.mid_training - now.opens),
            "schedule.train_blocks",
        ),
        Transfer(
            "miner",
            BOTH_WAYS,
            "the pieces that owners reduce",
            scattered_bytes(scenario),
            seconds(now.tally - now.deliver),
            "schedule.judge_blocks",
        ),
    ]


def _of_validators(scenario: Scenario) -> list[Transfer]:
    now, seconds, spec = scenario.round, scenario.seconds, scenario.spec
    count, others = scenario.delivered, scenario.swarm.validators - 1
    repeated = REPEATED if others else 1.0
    updates, what = repeated * count * scenario.update_bytes, f"{count} updates"
    # Miners are spread over the validators, who share updates until they sign their reports.
    time = seconds((now.offered if others else now.deliver) - now.commit)
    sent, key = updates * others / (others + 1), "schedule.deliver_blocks"
    return [
        Transfer("validator", ("download",), what, updates, time, key),
        Transfer("validator", ("upload",), "updates for other validators", sent, time, key),
        Transfer(
            "validator",
            ("upload",),
            "a round's files and checkpoints for the Hub",
            published_bytes(scenario) / spec.rounds,
            seconds(spec.schedule.train_blocks),
            "schedule.train_blocks",
        ),
    ]


def _of_data(scenario: Scenario) -> list[Transfer]:
    """A validator's samples must leave its link free for the next round's updates."""
    training = scenario.seconds(scenario.spec.schedule.train_blocks)
    text, samples = (GROUP_BYTES * groups for groups in groups_downloaded(scenario))
    return [
        Transfer("miner", ("download",), "its training data", text, scenario.round_seconds, ""),
        Transfer(
            "validator",
            ("download",),
            "samples of data",
            samples,
            training,
            "schedule.train_blocks",
        ),
    ]


def groups_downloaded(scenario: Scenario) -> tuple[float, float]:
    """Of data on the Hub in one round, by the fastest miner and by a validator."""
    spec, mix = scenario.spec, scenario.spec.data.mix
    remote = sum(source.weight for source in mix if source.repo) / sum(s.weight for s in mix)
    most = spec.training.inner_steps * spec.training.batch_sizes[-1] * spec.data.sequence_length
    tokens = min(most, max(scenario.swarm.speeds) * scenario.round_seconds)
    samples = scenario.probed * min(spec.scoring.samples, SAMPLED_GROUPS)
    return remote * tokens * BYTES_PER_TOKEN / GROUP_BYTES, remote * samples


def needed_mbit(scenario: Scenario) -> dict[str, float]:
    """The slowest links that would do, by node and direction."""
    found = transfers(scenario)
    return {
        f"{node}_{way}_mbit": round(
            max(each.mbit for each in found if each.node == node and way in each.directions), 3
        )
        for node in ("miner", "validator")
        for way in BOTH_WAYS
    }
