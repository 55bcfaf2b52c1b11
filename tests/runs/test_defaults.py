"""A run's settings follow from its model, its data and its swarm, and the owner's own hold."""

import pytest
import tomli_w
import torch

from node.config.files import load_recipe
from node.protocol.errors import ConfigError
from node.rehearsal.reference import MODEL, amended
from node.runs import defaults
from node.runs.defaults import Expected
from node.runs.genesis import create
from node.runs.learning import obstacles_to_learning
from node.training import fresh
from tests.support import STDLIB

SMOLLM2, LLAMA = 135_000_000, 1_100_000_000
FRESH = {"name": "x", "rounds": 100, "model": {"config": MODEL}}
TRAINED = FRESH | {"model": {"pretrained": "base", "tokenizer": "bytes"}}


@pytest.fixture
def recipe(tmp_path):
    def written(spec=FRESH, **tables):
        spec = amended(spec | {"data": {"path": str(STDLIB / "argparse.py")}}, tables)
        (path := tmp_path / "run.toml").write_text(tomli_w.dumps(spec))
        return load_recipe(path, for_chain=False)

    return written


def derived(recipe, parameters, miners=4, sequences=None, width=2048, chat=0, is_timed=True):
    recipe = defaults.with_sequences(recipe, 4096, width, chat)
    recipe = defaults.with_lengths(recipe, parameters, sequences, Expected(miners, is_timed))
    return defaults.with_step_sizes(recipe, parameters, parameters, miners)


def test_genesis_pins_a_fine_tunes_own_settings(tmp_path, recipe):
    torch.manual_seed(0)
    fresh.skeleton(MODEL | {"vocab_size": 256}, "cpu").save_pretrained(tmp_path / "base")
    (folder := tmp_path / "genesis").mkdir()
    spec = create(
        recipe(TRAINED, data={"held_out": 8}, training={"batch_size": 4}), "a/b", folder
    ).run.spec
    assert (spec.training.optimizer, spec.training.learning_rate) == ("adamw", 3e-3)
    assert (spec.training.weight_decay, spec.exchange.outer_momentum) == (0, 0.3)
    assert (spec.data.sequence_length, spec.data.held_out) == (128, 8)


@pytest.mark.parametrize(
    ("tables", "optimizer", "rate"),
    [
        ({}, "adamw", 2e-4),
        ({"lora": {}}, "adamw", 1.6e-3),
        ({"training": {"optimizer": "muon"}}, "muon", 2e-4),
        ({"training": {"learning_rate": 1e-3}}, "adamw", 1e-3),
    ],
)
def test_the_rate_follows_the_model_and_the_owners_keys_hold(recipe, tables, optimizer, rate):
    training = derived(recipe(TRAINED, **tables), SMOLLM2).training
    assert (training.optimizer, training.learning_rate) == (optimizer, rate)


def test_a_full_fine_tune_with_tiny_batches_takes_smaller_steps(recipe):
    tiny = recipe(TRAINED, data={"sequence_length": 128}, training={"batch_size": 1})
    assert derived(tiny, SMOLLM2).training.learning_rate == 1e-4


def test_many_miners_in_short_rounds_get_a_higher_rate_and_less_momentum(recipe):
    short, long = (derived(recipe(training={"inner_steps": n}), 250_000, 16) for n in (6, 600))
    assert (short.training.learning_rate, short.exchange.outer_momentum) == (0.026, 0.4)
    assert (long.training.learning_rate, long.exchange.outer_momentum) == (0.009, 0.6)
    abrupt = recipe(training={"inner_steps": 6, "warmup_steps": 0})
    assert derived(abrupt, 250_000, 16).training.learning_rate == 0.006


def test_every_key_that_is_derived_holds_if_the_owner_sets_it(recipe):
    own = {"sequence_length": 96, "held_out": 9, "optimizer": "adamw", "piece_size": 512}
    own |= {"inner_steps": 77, "batch_size": 77, "min_batch_size": 77, "max_batch_size": 2}
    own |= {"swarm_batch_tokens": 77_777, "warmup_steps": 7, "decay_rounds": 7}
    for table, keys in defaults.DERIVED.items():
        for key in keys:
            given = {key: (value := own.get(key, 0.123))}
            given |= {"min_batch_size": 1} if key == "swarm_batch_tokens" else {}
            spec = derived(recipe(**{table: given}), LLAMA)
            assert getattr(getattr(spec, table), key) == value


@pytest.mark.parametrize("parameters", [250_000, SMOLLM2, LLAMA])
@pytest.mark.parametrize("miners", [1, 16, 256])
@pytest.mark.parametrize("spec", [FRESH, TRAINED])
def test_a_derived_spec_can_learn_and_be_extended(recipe, spec, parameters, miners):
    found = derived(recipe(spec), parameters, miners, width=128)
    training = found.training
    assert not list(obstacles_to_learning(found, parameters, miners * found.step_tokens))
    midway = 49 * training.inner_steps
    assert training.rate(midway, 100) == training.rate(midway, 1000) == training.learning_rate
    assert parameters / found.exchange.piece_size >= min(miners, 60)


def test_the_swarms_batch_is_held_while_miners_come_and_go(recipe):
    training = (spec := derived(recipe(), LLAMA, miners=16)).training
    assert training.swarm_batch_tokens == 16 * spec.step_tokens
    assert training.batch_sizes == range(1, 16 * training.batch_size + 1)
    assert len(derived(recipe(), LLAMA, is_timed=False).training.batch_sizes) == 1


def test_little_data_is_not_worn_out_even_by_fast_miners(recipe):
    training = derived(recipe(TRAINED), SMOLLM2, sequences=20_000).training
    most = 100 * 4 * training.inner_steps * training.batch_sizes[-1]
    assert 20_000 < most <= defaults.MOST_EPOCHS * 20_000 and not training.swarm_batch_tokens


def test_a_sequence_holds_a_whole_chat(recipe):
    assert derived(recipe(TRAINED), SMOLLM2, chat=1500).data.sequence_length == 1504


def test_an_amendment_that_names_no_key_keeps_what_was_derived(recipe):
    published = derived(recipe(TRAINED), SMOLLM2)
    assert defaults.as_published(recipe(TRAINED), published).model_dump() == published.model_dump()


def test_bad_steps_are_named_and_nothing_else_is(recipe):
    with pytest.raises(ConfigError) as raised:
        recipe(training={"inner_steps": 0})
    assert "inner_steps" in str(raised.value) and "overlap_steps" not in str(raised.value)
