import json

import numpy as np
import pytest
import transformers

from node.data.masks import ids_of
from node.data.opening import DataAccess
from node.protocol.errors import ConfigError
from node.protocol.head import Head
from node.publishing.archive import read_genesis
from node.rehearsal import reference
from node.runs.genesis import create
from node.store.checkpoint import write_checkpoint
from tests.support import STDLIB, key

DATA = STDLIB / "argparse.py"
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def make(folder, model, length=16):
    recipe = reference.recipe(
        DATA,
        [key("v").hotkey],
        1,
        0,
        data={"held_out": 4, "sequence_length": length},
        model={"config": None} | model,
    )
    folder.mkdir()
    return create(recipe, "a/b", folder)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2},
        {"model_type": "gpt_neox", **SMALL},
        {"model_type": "qwen2", **SMALL, "num_key_value_heads": 1, "tie_word_embeddings": True},
        {"model_type": "mixtral", **SMALL, "num_key_value_heads": 1, "num_local_experts": 2},
    ],
    ids=lambda config: config["model_type"],
)
def test_other_architectures_round_trip_through_a_checkpoint(tmp_path, config):
    made = make(tmp_path / "genesis", {"config": config})
    run, state = read_genesis(tmp_path / "genesis", made.run.id)
    moved = type(state).at_rest(state.layout, state.weights + np.float32(0.5))
    write_checkpoint(tmp_path / "next", tmp_path / "genesis", Head(run), moved, key("v"), None)
    loaded = made.model.load(tmp_path / "next", made.model.device)
    assert np.array_equal(loaded.weights(), moved.weights)


@pytest.mark.downloads
def test_a_pretrained_model_and_its_hub_tokenizer_start_a_run(tmp_path):
    made = make(tmp_path / "genesis", {"pretrained": "distilbert/distilgpt2"}, length=64)
    assert made.run.spec.genesis.parameters == 81_912_576
    assert made.run.spec.genesis.loss < 6e6  # Random weights would give 10.8 nats.
    corpus = DataAccess(DATA, None).for_run(made.run, tmp_path / "genesis")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "genesis")
    assert tokenizer.decode(ids_of(corpus.held_out[0])) in DATA.read_text()


def test_the_published_run_names_no_local_path_and_suits_transformers_4(tmp_path):
    make(tmp_path / "first", {"config": reference.MODEL | {"rope_theta": 500.0}})
    made = make(tmp_path / "second", {"pretrained": str(tmp_path / "first")})
    assert all(
        str(tmp_path).encode() not in p.read_bytes() for p in (tmp_path / "second").rglob("*.*")
    )
    assert str(STDLIB).encode() not in made.run.raw
    config = json.loads((tmp_path / "second" / "config.json").read_text())
    assert (config["rope_theta"], config["torch_dtype"]) == (500.0, "float32")


def test_a_node_whose_data_differs_is_told_so(tmp_path):
    made = make(tmp_path / "genesis", {"config": reference.MODEL})
    with pytest.raises(ConfigError, match="differs from the run's"):
        DataAccess(STDLIB / "typing.py", None).for_run(made.run, tmp_path / "genesis")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"hidden_size": 8}, "model_type"),
        ({"model_type": "lama"}, "lama"),
        (reference.MODEL | {"vocab_size": 100}, "vocab_size is 100"),
        (reference.MODEL | {"max_position_embeddings": 8}, "8 positions"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(tmp_path, config, cause):
    with pytest.raises(ConfigError, match=cause):
        make(tmp_path / "genesis", {"config": config})
