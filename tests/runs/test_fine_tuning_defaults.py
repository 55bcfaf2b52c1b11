"""A trained model is not given the settings that suit a tiny new one."""

import pytest
import tomli_w
import torch

from node.config.files import load_recipe
from node.rehearsal.reference import MODEL
from node.runs.defaults import for_fine_tuning
from node.runs.genesis import create
from node.training import fresh
from tests.support import STDLIB

SMOLLM2 = 135_000_000


def recipe_of(folder, **tables):
    spec = {"name": "x", "rounds": 1, "model": {"pretrained": "base", "tokenizer": "bytes"}}
    spec["data"] = {"path": str(STDLIB / "bisect.py"), "sequence_length": 16, "held_out": 8}
    (path := folder / "run.toml").write_text(tomli_w.dumps(spec | tables))
    return load_recipe(path, for_chain=False)


def test_genesis_pins_a_fine_tunes_own_settings(tmp_path):
    torch.manual_seed(0)
    fresh.skeleton(MODEL | {"vocab_size": 256}, "cpu").save_pretrained(tmp_path / "base")
    (folder := tmp_path / "genesis").mkdir()
    spec = create(recipe_of(tmp_path), "a/b", folder).run.spec
    assert (spec.training.optimizer, spec.training.learning_rate) == ("adamw", 3e-3)
    assert (spec.training.weight_decay, spec.exchange.outer_momentum) == (0, 0.3)


@pytest.mark.parametrize(
    ("tables", "optimizer", "rate"),
    [
        ({}, "adamw", 2e-4),
        ({"lora": {}}, "adamw", 2e-3),
        ({"training": {"optimizer": "muon"}}, "muon", 2e-4),
        ({"training": {"learning_rate": 1e-3}}, "muon", 1e-3),
    ],
)
def test_the_rate_follows_the_model_and_the_owners_keys_hold(tmp_path, tables, optimizer, rate):
    training = for_fine_tuning(recipe_of(tmp_path, **tables), SMOLLM2).training
    assert (training.optimizer, training.learning_rate) == (optimizer, rate)


def test_an_amendment_that_names_no_rate_keeps_the_runs(tmp_path):
    published = recipe_of(tmp_path, training={"learning_rate": 7e-4})
    amended = for_fine_tuning(recipe_of(tmp_path), SMOLLM2, published)
    assert amended.model_dump() == published.model_dump()
