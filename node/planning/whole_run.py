"""The figures of a plan, as `muster plan --json` prints them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from node.planning import efficiency, gpus, links, upkeep
from node.planning.goodput import (
    averaged_updates,
    busy_seconds,
    goodput,
    own_seconds,
)
from node.planning.hardware import hardware, machines
from node.planning.problems import figure, problems
from node.planning.scenario import Scenario, Swarm
from node.planning.speed import name_with_size
from node.planning.suggestion import settings, suggest
from node.planning.throughput import Row
from node.protocol.spec import Recipe, RunSpec
from node.runs import defaults, surveying
from node.runs.learning import obstacles_to_learning
from node.training import fresh
from node.training.flops import forward_flops
from node.training.model import LanguageModel, with_adapters
from node.training.needs import Needs

KEPT_ROUNDS = 4
"""The default of `storage.keep_rounds`."""


@dataclass(frozen=True)
class Money:
    """In any one currency. Prices are for an hour."""

    miner: float
    validator: float
    budget: float | None = None

    def hourly(self, swarm: Swarm) -> float:
        return swarm.miners * self.miner + swarm.validators * self.validator


def scenario_of(
    spec: Recipe, swarm: Swarm, config: dict[str, Any] | None = None
) -> tuple[Scenario, Needs]:
    """The model is built without weights, only to count them. A published run has its `config`."""
    module = fresh.skeleton(config := config or fresh.described(spec.model))
    facts = surveying.facts_of(module, config)
    is_open, size = not isinstance(spec, RunSpec), facts.parameters
    if is_open:  # As `muster genesis` would derive it, if the data were ample and held no chats.
        spec = defaults.with_sequences(spec, facts.positions, facts.width, longest_chat=0)
        spec = defaults.with_lengths(spec, size, None, defaults.expected_by(spec, swarm.miners))
    fresh.require_positions(module, spec.data.sequence_length)
    flops = forward_flops(module, spec.data.sequence_length)
    trained = LanguageModel(with_adapters(module, spec.lora) if spec.lora else module).layout
    if is_open:
        spec = defaults.with_step_sizes(spec, size, trained.size, swarm.miners)
    needs = Needs(spec, config, trained.size, size if spec.lora else 0)
    return Scenario(spec, trained, flops, swarm), needs


def plan_run(
    scenario: Scenario,
    needs: Needs,
    table: Sequence[Row],
    named_gpus: Sequence[str],
    money: Money | None,
) -> dict[str, Any]:
    """A swarm without speeds gets those of the named GPUs, or else of the table's machines."""
    spec, swarm, parameters = scenario.recipe, scenario.swarm, needs.parameters
    known = machines(spec, name_with_size(needs.config, parameters), table) if table else {}
    named = (gpus.tokens_per_second(name, scenario.forward_flops) for name in named_gpus)
    speeds = (*swarm.speeds, *map(round, named))
    speeds = speeds or tuple(each.dataset_tokens_per_second for each in known.values())
    scenario = replace(scenario, swarm=replace(swarm, speeds=speeds))
    hours, judging = _hours(scenario), scenario.judging
    if money and money.budget and money.hourly(swarm):
        hours = money.budget / money.hourly(swarm)
    better = suggest(scenario, 3600 * hours)
    probing = judging.preparing + scenario.judged * judging.probe
    genesis, steps = 4 * (needs.trained + needs.frozen), scenario.spec.training.inner_steps
    miner_writes, validator_writes = upkeep.written_per_day(scenario)
    return {
        "run": spec.name,
        "parameters": parameters,
        "miners": swarm.miners,
        "validators": swarm.validators,
        "tokens_per_second": speeds,
        **_verdict(scenario, needs, named_gpus, money),
        "averaged_updates": averaged_updates(scenario),
        "probed_updates": scenario.probed,
        "inner_steps": steps,
        "needed_tokens_per_second": _speed_for_all_steps(scenario),
        "efficiency_source": efficiency.SOURCE,
        "judge_seconds_per_update": round(judging.probe, 4),
        "judging_seconds": round(judging.deciding + probing, 3),
        "deciding_seconds": round(judging.deciding, 3),
        "judging_measured": swarm.judge_seconds is not None,
        "update_bytes": scenario.update_bytes,
        "aggregate_bytes": scenario.aggregate_bytes,
        **links.needed_mbit(scenario),
        "miner_gpu_gb": needs.gpu_gb(True, False),
        "validator_gpu_gb": needs.gpu_gb(False, True),
        "miner_disk_gb": round(needs.disk(True, False, 1, KEPT_ROUNDS) / 1e9, 1),
        "validator_disk_gb": round(
            needs.disk(False, True, scenario.delivered, KEPT_ROUNDS) / 1e9, 1
        ),
        "miner_written_gb_per_day": round(miner_writes / 1e9, 1),
        "validator_written_gb_per_day": round(validator_writes / 1e9, 1),
        "commitment_bytes_per_epoch": upkeep.commitment_bytes(scenario),
        "hub_storage_gb": round((links.published_bytes(scenario) + genesis) / 1e9, 3),
        "hub_bounded_storage_gb": round((upkeep.bounded_hub_bytes(scenario) + genesis) / 1e9, 3),
        "hub_largest_file_gb": round(upkeep.largest_file_bytes(scenario) / 1e9, 3),
        "hub_commits_per_hour": round(upkeep.hub_commits_per_hour(scenario), 1),
        "hub_api_calls_per_5_minutes": upkeep.hub_api_calls(scenario),
        "hub_downloads_per_5_minutes": max(upkeep.hub_downloads(scenario)),
        "hardware": [asdict(each) for each in hardware(scenario, needs, known)],
        "suggested": {"spec": settings(better), **_verdict(better, needs, named_gpus, money)},
    }


def _hours(scenario: Scenario) -> float:
    return scenario.recipe.rounds * scenario.round_seconds / 3600


def _verdict(
    scenario: Scenario, needs: Needs, named_gpus: Sequence[str], money: Money | None
) -> dict[str, Any]:
    spec, schedule, hours = scenario.spec, scenario.spec.schedule, _hours(scenario)
    training, useful = efficiency.training_of(scenario), efficiency.useful_tokens(scenario)
    step_tokens, speed = round(training.step_tokens), efficiency.machine_speed(scenario)
    alone = useful / speed / 3600
    # The machine is rented at the miners' price for the same speed.
    machine_cost = money and round(alone * money.miner * speed / fmean(scenario.swarm.speeds), 2)
    doubts = efficiency.DOUBT, 1 / efficiency.DOUBT
    return {
        "goodput": round(goodput(scenario), 3),
        "efficiency": round(training.efficiency(), 3),
        "efficiency_range": [round(training.efficiency(doubt), 3) for doubt in doubts],
        "useful_tokens": round(useful),
        "most_useful_miners": efficiency.most_useful_miners(training),
        "one_machine": {
            "tokens_per_second": round(speed),
            "hours": round(alone, 2),
            "cost": machine_cost,
        },
        "problems": [
            *problems(scenario),
            *gpus.too_small(named_gpus, needs),
            *obstacles_to_learning(spec, needs.parameters, step_tokens),
            *_poor_bargains(scenario, alone, money),
        ],
        "rounds": spec.rounds,
        "run_hours": round(hours, 2),
        "run_tokens": round(training.run_tokens),
        "cost": money and round(hours * money.hourly(scenario.swarm), 2),
        "step_tokens": step_tokens,
        "total_steps": spec.rounds * spec.training.inner_steps,
        "round_blocks": schedule.round_blocks,
        "round_seconds": scenario.round_seconds,
        "settling_share": round(1 - schedule.train_blocks / schedule.round_blocks, 3),
    }


def _poor_bargains(scenario: Scenario, alone: float, money: Money | None) -> Iterator[str]:
    """`alone` is the hours in which one machine learns as much."""
    swarm, hours, rounds = scenario.swarm, _hours(scenario), scenario.recipe.rounds
    # A swarm that is not much faster than that machine is not meant to beat it.
    times = swarm.miners * fmean(swarm.speeds) / efficiency.machine_speed(scenario)
    if times > 2 and 0 < alone < hours:
        yield (
            f"One machine with eight GPUs would learn as much in {figure(alone)} hours as this "
            f"swarm, of {figure(times)} times its speed, does in {figure(hours)}. Take more "
            "and shorter rounds, or fewer and larger miners."
        )
    if money and money.budget and (cost := hours * money.hourly(swarm)) > money.budget + 0.005:
        yield (
            f"The run costs {cost:,.2f}, and the budget buys {int(rounds * money.budget / cost):,} "
            f"of its {rounds:,} rounds. Lower rounds."
        )


def _speed_for_all_steps(scenario: Scenario) -> float:
    """With the smallest batches. A round that leaves no time to train counts as leaving a block."""
    training, block = scenario.spec.training, scenario.swarm.block_seconds
    step = training.batch_sizes[0] * scenario.spec.data.sequence_length
    paced = len(training.batch_sizes) > 1 and training.overlap_steps
    own_steps = 0 if paced else training.inner_steps - training.overlap_steps
    return step * max(
        training.inner_steps / max(block, busy_seconds(scenario)),
        own_steps / max(block, own_seconds(scenario)),
    )
