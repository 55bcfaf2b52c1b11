"""`muster plan` for a whole run."""

import json
import tomllib
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import tomli_w

from node.config.files import load_recipe
from node.planning.goodput import averaged_updates, goodput, round_tokens
from node.planning.problems import problems
from node.planning.scenario import Swarm
from node.planning.suggestion import settings, suggest
from node.planning.whole_run import scenario_of
from node.protocol.spec import Recipe
from node.rehearsal.reference import amended
from tests.sim.planned import simulate
from tests.support import in_process

LLAMA = Path(__file__).parents[2] / "configs/runs/llama-1b.toml"
HOTKEY = "5GrwvaEF5zXb26Fz9rcQpDWS57CtERHpNehXCPcNoHGKutQY"
UPDATE = 292_200_352
PHASES = {"train": 400, "deliver": 30, "share": 20, "judge": 45, "slot": 15, "lead": 7}
SPEC = {
    "name": "llama",
    "netuid": 1,
    "rounds": 100,
    "checkpoint_every": 10,
    "model": tomllib.loads(LLAMA.read_text())["model"],
    "data": {"path": "books", "sequence_length": 1024, "held_out": 256},
    "training": {
        "inner_steps": 100,
        "batch_size": 1024,
        "min_batch_size": 256,
        "max_batch_size": 16_384,
    },
    "scoring": {"samples": 48},
    "schedule": {f"{name}_blocks": blocks for name, blocks in PHASES.items()} | {"slots": 2},
    "validators": {"first": [HOTKEY]},
}
ROUND = 540 * 12
SWARM = Swarm(miners=64, validators=3, speeds=(10_000, 200_000))


def write_spec(folder, **changes):
    (path := folder / "run.toml").write_text(tomli_w.dumps(amended(SPEC, changes)))
    return path


def recipe(fields):
    return Recipe.model_validate_json(json.dumps(fields))


@cache
def usual():
    return scenario_of(recipe(SPEC), SWARM)[0]


def scenario(swarm=None, **changes):
    spec = recipe(amended(SPEC, changes))
    return replace(usual(), recipe=spec, swarm=replace(SWARM, **swarm or {}))


def test_the_figures_of_a_run_that_fits_its_machines(tmp_path, capsys):
    swarm = "--miners", 64, "--validators", 4, "--tokens-per-second", 24_000
    arguments = "plan", "--spec", write_spec(tmp_path), *swarm, "--price-per-hour", 2
    found = json.loads(in_process(capsys, *arguments, "--validator-price", 1, "--json")[1])
    problem = found["problems"][0]
    assert "would teach nothing" in problem and 0.98 < found["goodput"] < 1
    assert found["total_steps"] == 10_000 == round(found["run_tokens"] / found["step_tokens"])
    assert (found["round_seconds"], found["run_hours"]) == (ROUND, 180)
    assert found["cost"] == 180 * (64 * 2 + 4)
    offered = 64 * 24_000 * 100 * ROUND
    assert found["run_tokens"] == pytest.approx(found["goodput"] * offered, 1e-3)
    # Ten checkpoints with momentum, an aggregate a round, and the starting weights.
    assert found["hub_storage_gb"] == pytest.approx(10 * 8.8 + 100 * 0.2922 + 4.4, 1e-3)

    def mbit(size, blocks):
        return pytest.approx(size * 8 / 1e6 / 0.9 / (blocks * 12), 1e-3)

    assert found["miner_upload_mbit"] == mbit(UPDATE, 20)
    assert found["miner_download_mbit"] == mbit(UPDATE * 63 / 64, 110)
    assert found["validator_download_mbit"] == mbit(1.2 * 64 * UPDATE, 40)
    assert found["validator_upload_mbit"] == mbit(1.2 * 48 * UPDATE, 40)
    # A tag holds on to the aggregates of the two intervals before the oldest kept checkpoint's.
    assert found["hub_bounded_storage_gb"] == pytest.approx(3 * 8.8 + 50 * 0.2922 + 4.4, 1e-3)
    assert found["commitment_bytes_per_epoch"] == 512 and found["hub_commits_per_hour"] == 0.7
    updates_a_day = 64 * UPDATE / 1e9 * 86_400 / ROUND
    assert updates_a_day < found["validator_written_gb_per_day"] < 1.2 * updates_a_day
    text = in_process(capsys, *arguments)[1]
    assert f"Problem: {problem}" in text and "7.5 days" in text
    assert tomllib.loads(text[text.index("protocol = ") :]) == found["suggested"]["spec"]


def test_the_shipped_run_has_no_problem_and_steps_of_at_most_16m_tokens(capsys):
    swarm = "plan", "--spec", LLAMA, "--miners", 64, "--tokens-per-second", 24_000
    code, text, _ = in_process(capsys, *swarm)
    assert code == 0 and "No problems" in text
    assert json.loads(in_process(capsys, *swarm, "--json")[1])["step_tokens"] <= 16e6


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"training": {"learning_rate": 5}}, "would wreck"),
        ({"training": {"learning_rate": 1e-6}}, "would hardly move"),
        (
            {"rounds": 40, "training": {"inner_steps": 5, "max_batch_size": 100_000}},
            "takes 200 steps",
        ),
    ],
)
def test_a_spec_that_cannot_learn_is_a_problem(tmp_path, capsys, changes, words):
    swarm = "--miners", 64, "--tokens-per-second", 24_000, "--json"
    code, out, _ = in_process(capsys, "plan", "--spec", write_spec(tmp_path, **changes), *swarm)
    found = json.loads(out)
    assert code == 1 and words in " ".join(found["problems"])
    assert "teach nothing" not in " ".join(found["suggested"]["problems"])


def test_a_measured_time_to_judge_replaces_the_estimate(tmp_path, capsys):
    arguments = "--spec", write_spec(tmp_path), "--miners", 10, "--tokens-per-second", 24_000
    found = json.loads(in_process(capsys, "plan", *arguments, "--judge-seconds", 20, "--json")[1])
    assert found["judge_seconds_per_update"] == 20 and found["judging_seconds"] > 200
    assert found["cost"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "--tokens-per-second or --table"),
        (("--tokens-per-second", 1, "--validator-price", 1), "needs --price-per-hour"),
        (("--gpu", "A100", "--budget", 5), "--budget needs --price-per-hour"),
        (("--gpu", "A1000"), "none of A100"),
        (("--gpu", "A100", "--repo", "a/b"), "either --spec"),
    ],
)
def test_a_question_that_lacks_a_part_says_which(tmp_path, capsys, arguments, cause):
    code, _, error = in_process(capsys, "plan", "--spec", write_spec(tmp_path), *arguments)
    assert code == 78 and cause in error


def planned(capsys, *arguments, spec=LLAMA):
    return json.loads(in_process(capsys, "plan", "--spec", spec, *arguments, "--json")[1])


def test_gpus_can_be_named_as_people_write_them(capsys):
    names = "A100", "8xH100", "NVIDIA GeForce RTX 4090", "2 x 4090"
    a100, eight, one, two = planned(capsys, "--gpu", *names)["tokens_per_second"]
    assert 15_000 < a100 < 25_000 and eight / a100 == pytest.approx(8 * 989 / 312, 1e-3)
    assert two == pytest.approx(2 * one, abs=1)


def test_a_plan_counts_the_gpus_memory_as_doctor_does(capsys):
    found = planned(capsys, "--miners", 64, "--gpu", "RTX-4090")
    assert (found["miner_gpu_gb"], found["validator_gpu_gb"]) == (16.0, 19.4)
    assert "cannot hold" not in str(found["problems"])


def test_a_gpu_that_cannot_hold_the_run_is_a_problem_that_no_schedule_mends(tmp_path, capsys):
    config = load_recipe(LLAMA).model.config | {"num_hidden_layers": 100}
    spec = write_spec(tmp_path, model={"config": config})
    found = planned(capsys, "--gpu", "RTX-4090", "2x4090", "8x4090", "A100", spec=spec)
    for plan in (found, found["suggested"]):
        small = [problem.split()[0] for problem in plan["problems"] if "cannot hold" in problem]
        assert small == ["RTX-4090", "2x4090"]


def test_a_swarm_is_set_beside_one_machine(capsys):
    found = planned(capsys, "--miners", 64, "--gpu", "A100", "--price", 2, "--validator-price", 0)
    (low, high), alone = found["efficiency_range"], found["one_machine"]
    assert low < (share := found["efficiency"]) < high and "bench" in found["efficiency_source"]
    assert alone["hours"] == pytest.approx(found["run_hours"] * 8 * share, 0.02)
    assert alone["cost"] == pytest.approx(found["cost"] * share, 0.02)
    assert 16 <= found["most_useful_miners"] <= 1024


def test_a_swarm_that_loses_to_one_machine_is_a_problem_that_the_suggestion_mends(tmp_path, capsys):
    spec = write_spec(tmp_path, rounds=20, schedule={"train_blocks": 4000})
    found = planned(capsys, "--miners", 64, "--gpu", "A100", spec=spec)
    assert any("One machine with eight GPUs" in problem for problem in found["problems"])
    better = found["suggested"]
    assert not better["problems"] and better["useful_tokens"] > 2 * found["useful_tokens"]
    assert 0.99 < better["run_hours"] / found["run_hours"] <= 1


def test_a_budget_sizes_the_suggestion(capsys):
    found = planned(capsys, "--miners", 64, "--gpu", "A100", "--price", 2, "--budget", 5000)
    (problem,), better = found["problems"], found["suggested"]
    assert "the budget buys 115 of its 720 rounds" in problem
    assert 4900 < better["cost"] <= 5000 and "budget" not in str(better["problems"])


FAST = {"swarm": {"speeds": (1e7,)}, "training": {"inner_steps": 10_000}}
FAULTS = {
    "scoring.max_updates": {"scoring": {"max_updates": 32}},
    "scoring.min_miners": {"scoring": {"min_miners": 65}},
    "schedule.judge_blocks": {"schedule": {"judge_blocks": 5}},
    "schedule.slot_blocks": {"schedule": {"slot_blocks": 3}},
    "schedule.lead_blocks": {"schedule": {"lead_blocks": 3}},
    "schedule.miners": {"schedule": {"miners": 4}},
    "scoring.samples": {"scoring": {"samples": 4096}, "schedule": {"train_blocks": 150}},
    "schedule.deliver_blocks": {"swarm": {"miner_mbit": 8}},
    "training.min_batch_size": {"swarm": {"speeds": (50,)}},
    "training.max_batch_size": {"training": {"max_batch_size": 4096}},
    "training.overlap_steps": {"training": {"overlap_steps": 0}, "schedule": {"train_blocks": 99}},
}


@pytest.mark.parametrize("key", FAULTS)
def test_each_fault_is_one_problem_that_names_its_key(key):
    assert not problems(scenario())
    (problem,) = problems(faulty := scenario(**FAULTS[key]))
    assert key in problem
    if key != "scoring.min_miners":
        assert not problems(better := suggest(faulty)) and goodput(better) > 0.9


def test_slow_probes_cost_no_goodput_and_a_late_trial_costs_all():
    slow = scenario(scoring={"samples": 4096})
    assert 16 <= slow.probed < 64 and not problems(slow) and goodput(slow) == goodput(scenario())
    assert goodput(scenario(schedule={"judge_blocks": 2, "slots": 1, "slot_blocks": 5})) == 0


@pytest.mark.parametrize(
    ("limit", "changes"),
    [
        ("commits an hour", {"swarm": {"block_seconds": 0.05}}),
        ("private repo", {"checkpoint_every": 100, "rounds": 1000}),
        ("asks the Hub for data", {"data": {"path": None, "repo": "a/b"}} | FAST),
    ],
)
def test_a_limit_of_the_hub_is_a_problem(limit, changes):
    assert sum(limit in problem for problem in problems(scenario(**changes))) == 1


def test_a_miner_that_cannot_upload_in_time_adds_nothing():
    assert goodput(scenario({"miner_mbit": 5})) == 0


def test_a_suggestion_is_a_valid_spec_that_works():
    for miners, validators, speed in product((1, 64, 256), (1, 12), (10_000, 200_000)):
        swarm = {"miners": miners, "validators": validators, "speeds": (speed,)}
        keys = settings(suggest(scenario(swarm, schedule={"train_blocks": 20})))
        better = scenario(swarm, **keys)
        assert not problems(better) and goodput(better) > 0.95
        assert better.spec.schedule.round_blocks <= (100 if miners + validators < 70 else 250)


def test_where_no_schedule_can_help_the_suggestion_says_so():
    assert "Mbit/s" in problems(suggest(scenario({"validator_mbit": 10})))[0]


def test_a_spec_that_keeps_an_a100_idle_is_named_and_mended():
    """Of 64 updates 32 are averaged, and each takes 36 steps of 512 sequences in 480 blocks."""
    phases = {"train_blocks": 230, "deliver_blocks": 25, "slots": 2, "slot_blocks": 40}
    phases |= {"share_blocks": 30, "judge_blocks": 75}
    training = {"inner_steps": 36, "batch_size": 512, "overlap_steps": 0}
    changes = {"scoring": {"max_updates": 32, "samples": 16}}
    spec = recipe(SPEC | changes | {"training": training, "schedule": phases})
    old = replace(usual(), recipe=spec, swarm=replace(SWARM, speeds=(24_000,)))
    assert goodput(old) == pytest.approx(32 * 36 * 512 * 1024 / (64 * 24_000 * 480 * 12))
    assert any("14% of the time" in problem for problem in problems(old))
    assert goodput(suggest(old)) > 0.95


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"training": {"overlap_steps": 0}},
        {"schedule": {"miners": 2}},
    ],
    ids=["overlap", "none", "resized"],
)
def test_the_simulator_bears_out_the_plan(tmp_path, changes):
    few = {"inner_steps": 25, "min_batch_size": 1024, "max_batch_size": 65_536}
    planned = scenario({"miners": 4}, **amended({"training": few}, changes))
    played = simulate(tmp_path, planned)
    assert played.goodput == pytest.approx(goodput(planned), abs=0.02)
    assert (played.round_blocks, played.probed_updates) == (planned.spec.schedule.round_blocks, 4)


def shipped(miners, validators, speed):
    swarm = Swarm(miners, validators, (speed,))
    return replace(usual(), recipe=load_recipe(LLAMA), swarm=swarm)


@pytest.mark.parametrize("validators", [3, 12])
@pytest.mark.parametrize(("miners", "blocks"), [(64, 100), (256, 200)])
def test_the_shipped_llama_keeps_every_gpu_busy_in_short_rounds(miners, validators, blocks):
    for speed in (10_000, 24_000, 50_000, 200_000):
        planned = shipped(miners, validators, speed)
        assert not problems(planned) and goodput(planned) >= 0.95
        assert planned.spec.schedule.round_blocks <= blocks and averaged_updates(planned) == miners


@pytest.mark.parametrize(("miners", "most"), [(8, 9e6), (64, 9e6), (256, 16e6)])
def test_the_shipped_llamas_steps_follow_a_swarm_of_a100s(miners, most):
    planned = shipped(miners, 3, 24_000)
    assert 7e6 < round_tokens(planned) / planned.spec.training.inner_steps < most
