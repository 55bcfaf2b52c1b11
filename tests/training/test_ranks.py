import subprocess
from pathlib import Path

import numpy as np
import torch

from node.rehearsal.reference import MODEL
from node.training import fresh
from node.training.devices import device_summary
from node.training.model import LanguageModel
from node.training.trainer import Trainer
from tests.support import torchrun
from tests.training import sharded

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def save_model(folder):
    torch.manual_seed(0)
    config = MODEL | {"vocab_size": 257, "tie_word_embeddings": True}  # Ranks get unequal shares.
    fresh.skeleton(config, "cpu").save_pretrained(folder)


def test_two_ranks_take_the_same_steps_as_one_process(tmp_path):
    save_model(tmp_path)
    subprocess.run([*torchrun(2), "-m", "tests.training.sharded", tmp_path], cwd=ROOT, check=True)
    for case, lora in sharded.CASES.items():
        model = LanguageModel.load(tmp_path, CPU, lora)
        alone = sharded.exercise(Trainer(model, *sharded.settings(case)))
        found = dict(np.load(tmp_path / f"{case}.npz"))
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
