"""The figures of a plan, as `muster plan --json` prints them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from node.planning import links, upkeep
from node.planning.goodput import (
    averaged_updates,
    busy_seconds,
    goodput,
    own_seconds,
    round_tokens,
)
from node.planning.hardware import hardware, machines
from node.planning.problems import problems
from node.planning.scenario import Scenario, Swarm
from node.planning.speed import name_with_size
from node.planning.suggestion import settings, suggest
from node.planning.throughput import Row
from node.protocol.spec import Recipe
from node.runs.defaults import for_fine_tuning
from node.runs.learning import obstacles_to_learning
from node.training import fresh
from node.training.flops import forward_flops
from node.training.model import LanguageModel, with_adapters
from node.training.needs import Needs

KEPT_ROUNDS = 4
"""The default of `storage.keep_rounds`."""


def scenario_of(spec: Recipe, swarm: Swarm) -> tuple[Scenario, Needs]:
    """The model is built without weights, only to count them."""
    module = fresh.skeleton(config := fresh.described(spec.model))
    fresh.require_positions(module, spec.data.sequence_length)
    size, flops = module.num_parameters(), forward_flops(module, spec.data.sequence_length)
    spec = for_fine_tuning(spec, size)
    trained = LanguageModel(with_adapters(module, spec.lora) if spec.lora else module).layout
    needs = Needs(spec, config, trained.size, size if spec.lora else 0)
    return Scenario(spec, trained, flops, swarm), needs


def plan_run(
    spec: Recipe, swarm: Swarm, table: Sequence[Row], prices: tuple[float, float] | None
) -> dict[str, Any]:
    """A swarm without speeds gets those of the table's machines. `prices` are for an hour of a
    miner and of a validator."""
    scenario, needs = scenario_of(spec, swarm)
    parameters = needs.frozen or needs.trained
    known = machines(spec, name_with_size(needs.config, parameters), table) if table else {}
    speeds = swarm.speeds or tuple(each.dataset_tokens_per_second for each in known.values())
    scenario = replace(scenario, swarm=replace(swarm, speeds=speeds))
    better, judging = suggest(scenario), scenario.judging
    probing = judging.preparing + scenario.judged * judging.probe
    hours = spec.rounds * scenario.round_seconds / 3600
    hourly = prices and swarm.miners * prices[0] + swarm.validators * prices[1]
    genesis, steps = 4 * (needs.trained + needs.frozen), scenario.spec.training.inner_steps
    miner_writes, validator_writes = upkeep.written_per_day(scenario)
    return {
        "run": spec.name,
        "parameters": parameters,
        "miners": swarm.miners,
        "validators": swarm.validators,
        "tokens_per_second": speeds,
        **_verdict(scenario, parameters),
        "averaged_updates": averaged_updates(scenario),
        "probed_updates": scenario.probed,
        "inner_steps": steps,
        "needed_tokens_per_second": _speed_for_all_steps(scenario),
        "rounds": spec.rounds,
        "run_hours": round(hours, 2),
        "run_tokens": round(spec.rounds * round_tokens(scenario)),
        "cost": None if hourly is None else round(hours * hourly, 2),
        "judge_seconds_per_update": round(judging.probe, 4),
        "judging_seconds": round(judging.deciding + probing, 3),
        "deciding_seconds": round(judging.deciding, 3),
        "judging_measured": swarm.judge_seconds is not None,
        "update_bytes": scenario.update_bytes,
        "aggregate_bytes": scenario.aggregate_bytes,
        **links.needed_mbit(scenario),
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
        "suggested": {"spec": settings(better), **_verdict(better, parameters)},
    }


def _verdict(scenario: Scenario, parameters: int) -> dict[str, Any]:
    spec, schedule = scenario.spec, scenario.spec.schedule
    step_tokens = round(round_tokens(scenario) / spec.training.inner_steps)
    return {
        "goodput": round(goodput(scenario), 3),
        "problems": [*problems(scenario), *obstacles_to_learning(spec, parameters, step_tokens)],
        "step_tokens": step_tokens,
        "total_steps": spec.rounds * spec.training.inner_steps,
        "round_blocks": schedule.round_blocks,
        "round_seconds": scenario.round_seconds,
        "settling_share": round(1 - schedule.train_blocks / schedule.round_blocks, 3),
    }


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
