"""`muster bench`, and what `muster plan` makes of tables of throughput."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch

from node.config.files import load_recipe
from node.planning.bench_judging import affordable_samples
from node.planning.speed import SpeedModel
from node.planning.throughput import Row, read_table, write_table
from node.protocol.errors import ConfigError
from node.rehearsal import reference
from tests.planning.test_plan import HOTKEY, write_spec
from tests.support import in_process, muster

RUNS = Path(__file__).parents[2] / "configs/runs"
HEADER = ",method,model_name,gpu_model,number_gpus,tokens_per_sample,batch_size,version"
HEADER += ",dataset_tokens_per_second,train_runtime"
CLEAN = f"""{HEADER}
0,lora,m-7b,A,1.0,1024.0,2.0,v1,2874.75,729.507
1,lora,m-7b,A,2.0,512.0,4.0,v1,411.4,
"""


def made_up():
    """By another formula than the one that is fitted, with 1% of noise."""
    noise = np.random.default_rng(0)
    for gpu, gpus, length, batch in product("AB", (1, 2, 4, 8), (512, 1024, 4096), (8, 16, 32, 64)):
        tokens = batch * length / gpus
        compute = tokens**0.97 * (1 + length / 30_000) / (30_000 if gpu == "A" else 9000)
        seconds = max(compute, 0.1 * np.log2(gpus)) + 0.01 * gpus
        speed = batch * length / seconds * noise.normal(1, 0.01)
        yield Row("full", "llama-1.1b", gpu, gpus, length, batch, "v1", speed)


def test_rows_that_were_not_fitted_are_predicted_within_five_percent():
    rows = list(made_up())
    model = SpeedModel([row for index, row in enumerate(rows) if index % 5])
    found = [model.predict(row).dataset_tokens_per_second for row in rows[::5]]
    assert (
        np.abs(np.divide(found, [r.dataset_tokens_per_second for r in rows[::5]]) - 1).mean() < 0.05
    )


def test_plan_predicts_each_row_in_order_and_says_when_it_extrapolates(tmp_path, capsys):
    write_table(table := tmp_path / "t.csv", list(made_up()))
    asked = [
        "llama-1.1b,a,2,512,16",
        "llama-1.1b,A,16,512,16",
        "llama-11b,A,2,512,16",
        "llama-1.1b,C,2,512,16",
    ]
    columns = "model_name,gpu_model,number_gpus,tokens_per_sample,batch_size"
    (questions := tmp_path / "q.csv").write_text("\n".join([columns, *asked]))
    found = json.loads(
        in_process(capsys, "plan", "--table", table, "--predict", questions, "--json")[1]
    )
    assert [each["extrapolated"] for each in found] == [False, True, True, True]
    speeds = [each["dataset_tokens_per_second"] for each in found]
    assert speeds[0] == pytest.approx(10 * speeds[2]) and "number_gpus 16" in found[1]["notes"][0]


def test_plan_says_which_hardware_keeps_up(tmp_path, capsys):
    write_table(table := tmp_path / "t.csv", [row for row in made_up() if row.number_gpus < 3])
    spec = write_spec(tmp_path, training={"min_batch_size": 1024})
    found = json.loads(in_process(capsys, "plan", "--table", table, "--spec", spec, "--json")[1])
    assert (found["parameters"], found["update_bytes"]) == (1_100_048_384, 292_200_352)
    assert [each["keeps_up"] for each in found["hardware"]] == [True, True, False, True]
    speeds = [each["dataset_tokens_per_second"] for each in found["hardware"]]
    assert found["tokens_per_second"] == speeds
    assert speeds[2] < found["needed_tokens_per_second"] < speeds[3]
    text = in_process(capsys, "plan", "--table", table, "--spec", spec)[1]
    assert "1 x B: " in text and "steps a round" in text


@pytest.mark.parametrize("file", sorted(RUNS.glob("*.toml")), ids=lambda file: file.stem)
@pytest.mark.downloads
def test_each_run_spec_loads_and_its_model_builds(file):
    from node.training import fresh

    recipe = load_recipe(file)
    sizes = {"llama-1b": 1_100_048_384, "gpt2-250m": 254_053_376}
    module = fresh.skeleton(fresh.described(recipe.model))
    fresh.require_positions(module, recipe.data.sequence_length)
    assert module.num_parameters() == sizes.get(file.stem, 134_515_008)


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "raw",
    [
        SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
        f"Débit, août;;\n;;\n{SEMICOLONS};;;\n".encode("cp1252"),
        SEMICOLONS.replace("1024,0", "1.024").replace("2874", "2.874").encode(),
        CLEAN.replace("2874.75", '"2,874.75"').replace("1024.0", '"1,024"').encode(),
        CLEAN.replace(",", "\t").replace("batch_size", " Batch Size ").encode("utf-16"),
    ],
    ids=range(5),
)
def test_a_spreadsheets_table_reads_as_the_clean_one(tmp_path, raw):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "saved").write_bytes(raw)
    assert read_table(tmp_path / "saved") == (rows := read_table(tmp_path / "clean"))
    assert [(r.dataset_tokens_per_second, r.train_runtime) for r in rows] == [
        (2874.75, 729.507),
        (411.4, None),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("batch_size", "batch"), "has no column batch_size"),
        (CLEAN.replace("411.4", "fast"), "line 3: dataset_tokens_per_second is 'fast'"),
        (CLEAN.replace("2874.75", "2874,75"), "line 2: too many cells"),
    ],
    ids=range(3),
)
def test_a_broken_table_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "table").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_table(tmp_path / "table")


def test_bench_records_running_out_of_memory_and_goes_on(tmp_path):
    sizes = "--batch-sizes", "1,4000", 2, "--sequence-lengths", 64, "--steps", 1, "--memory-gb", 0.3
    done = muster(
        "bench", *sizes, "--method", "lora", "--device", "cpu", "--out", tmp_path / "t.csv"
    )
    assert done.returncode == 0 and "out of memory" in done.stderr, done.stderr
    assert (tmp_path / "t.csv").read_text().splitlines()[0] == HEADER
    found = [
        (r.method, r.batch_size, bool(r.train_runtime)) for r in read_table(tmp_path / "t.csv")
    ]
    assert found == [("lora", 1, True), ("lora", 4000, False), ("lora", 2, True)]
    assert "s an update" in done.stdout


def test_bench_times_the_judge_on_the_threads_that_it_is_given(tmp_path, capsys):
    short = {"sequence_length": 16, "held_out": 8}
    fields = {"scoring": {"samples": 8}, "data": short}
    recipe = reference.recipe(tmp_path, [HOTKEY], 1, 0, **fields)
    spec = tmp_path / "run.toml"
    spec.write_text(tomli_w.dumps(recipe.model_dump(mode="json", exclude_none=True)))
    arguments = "--spec", spec, "--batch-sizes", 1, "--steps", 1, "--out", tmp_path / "t.csv"
    before = torch.get_num_threads()
    try:
        printed = in_process(
            capsys, "bench", *arguments, "--device", "cpu", "--threads", 3, "--json"
        )
    finally:
        torch.set_num_threads(before)
    (row,) = json.loads(printed[1])
    assert row["gpu_model"] == "CPU-3-threads" and row["judge_seconds"] > 0
    assert len(read_table(tmp_path / "t.csv")) == 1


def test_a_slow_device_times_the_judge_with_fewer_samples():
    recipe = load_recipe(RUNS / "llama-1b.toml")
    counts = [affordable_samples(recipe, speed, 60) for speed in (50, 2000, 24_000)]
    assert 8 == counts[0] < counts[1] < counts[2] == recipe.scoring.samples
