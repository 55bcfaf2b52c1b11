import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from node.config.files import load_recipe
from node.rehearsal.reference import MODEL
from node.training import fresh, optimizers
from node.training.devices import device_summary
from node.training.model import LanguageModel
from node.training.team import Team
from node.training.trainer import Trainer
from tests.support import torchrun
from tests.training import sharded

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def save_model(folder):
    torch.manual_seed(0)
    config = MODEL | {"vocab_size": 257, "tie_word_embeddings": True}  # Ranks get unequal shares.
    fresh.skeleton(config, "cpu").save_pretrained(folder)


@pytest.mark.parametrize("machines", [1, 2])
def test_ranks_back_off_together_and_take_the_same_steps_as_one_process(tmp_path, machines):
    save_model(tmp_path)
    start, agents = torchrun(2), []
    for machine in range(machines):
        where = "--nnodes", str(machines), "--node-rank", str(machine)
        holds = "hotkey" if machine == machines - 1 else "none"
        command = [*start, *where, "-m", "tests.training.sharded", tmp_path, holds]
        agents.append(subprocess.Popen(command, cwd=ROOT))
    assert [agent.wait() for agent in agents] == [0] * machines
    for case, lora in sharded.CASES.items():
        model = LanguageModel.load(tmp_path, CPU, lora)
        alone = sharded.exercise(Trainer(model, *sharded.settings(case)))
        found = dict(np.load(tmp_path / f"hotkey-{case}.npz"))
        assert found.pop("micro_batch") == 1
        one_pass, three_passes = found.pop("collectives")
        assert one_pass and (
            three_passes > one_pass if case == "adamw" else three_passes == one_pass
        )
        for name, values in found.items():
            np.testing.assert_allclose(values, alone[name], 1e-4, 2e-5, err_msg=f"{case} {name}")


def test_a_model_placed_by_a_device_map_measures_the_same(tmp_path):
    save_model(tmp_path)
    plain = LanguageModel.load(tmp_path, CPU)
    mapped = LanguageModel.load(tmp_path, CPU, device_map={"model": "cpu", "lm_head": "cpu"})
    weights, batch = plain.weights() * np.float32(1.1), sharded.BATCHES[0]
    assert np.array_equal(mapped.measure(weights, batch), plain.measure(weights, batch))
    assert device_summary(mapped.module)["parameter_counts_by_device"] == {"cpu": len(weights)}


@pytest.mark.parametrize("hangs_in", ["_accumulate", "_descend"])
def test_a_rank_that_hangs_ends_the_miner_and_a_rest_does_not(tmp_path, hangs_in):
    save_model(tmp_path)
    command = [*torchrun(2), "-m", "tests.training.hanging", tmp_path, hangs_in]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "rested" in done.stdout and "Timed out" in done.stderr


@pytest.mark.parametrize(("rank", "per_machine"), [(0, 8), (7, 8), (0, 4), (7, 2)])
def test_each_of_eight_ranks_does_at_most_a_sixth_of_muons_arithmetic(
    monkeypatch, rank, per_machine
):
    config = load_recipe(ROOT / "configs/runs/llama-1b.toml").model.config
    shapes = [p.shape for p in fresh.skeleton(config).model.layers.parameters() if p.ndim == 2]
    flops = []

    def counted(wide):
        count, short, long = wide.shape
        flops.append(count * short * short * (2 * long + short))
        return wide

    def step(place):
        flops.clear()
        with FakeTensorMode(allow_non_fake_inputs=True):
            matrices = [place(torch.empty(shape)) for shape in shapes]
            for matrix in matrices:
                matrix.grad = torch.empty_like(matrix)
            optimizers.Muon(matrices, 0.1, torch.bfloat16).step()
        return sum(flops)

    monkeypatch.setattr(optimizers, "orthogonalize", counted)
    dist.init_process_group("fake", rank=rank, world_size=8, store=FakeStore())
    try:
        mesh = Team(CPU, per_machine).shards
        share = step(lambda matrix: distribute_tensor(matrix, mesh, [Shard(0)]))
    finally:
        dist.destroy_process_group()
    assert 1 / 10 < share / step(lambda matrix: matrix) <= 1 / 6
