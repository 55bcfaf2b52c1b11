from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from node.chain.keys import verify
from node.proof.judge import Judge
from node.protocol.errors import Malformed
from node.protocol.record import Outcome
from node.rehearsal import reference
from node.rehearsal.cheats import Cheat
from node.rehearsal.in_process import Rehearsal
from node.rehearsal.kinds import CHEATS
from node.training.gradients import GradientMeter
from node.training.row_gradients import RowGradients
from tests.support import STDLIB, key

SMALL = {"hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = SMALL | {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
FAMILIES = {
    "llama": ATTENTION,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "mixtral": ATTENTION | {"num_local_experts": 3},
    "gemma2": ATTENTION | {"head_dim": 16},
    "mamba": SMALL | {"state_size": 4},
}
QUICK = {
    "data": {"include": ["*.py"], "held_out": 8, "sequence_length": 16},
    "training": {"inner_steps": 4, "batch_size": 6, "warmup_steps": 0},
    "scoring": {"samples": 24},
}

LARGER = {
    "data": {"sequence_length": 32},
    "training": {"batch_size": 12},
    "scoring": {"samples": 48},
}


def rehearsal(folder, *honest, **changes):
    changes = reference.amended(QUICK, changes)
    recipe = reference.recipe(STDLIB / "email", [key("v").hotkey], 30, 0, **changes)
    game = Rehearsal(recipe, folder, seed=0)
    for name in honest:
        game.join(name)
    return game


def family(name):
    return {"config": {"model_type": name, **FAMILIES[name]}}


def credits(game, rounds):
    records = [game.play() for _ in range(rounds)]
    paid = np.sum([[entry.verdict.credit for entry in r.entries] for r in records], axis=0)
    offered = rounds * game.run.spec.training.inner_steps * game.run.spec.step_tokens
    return dict(zip(game.players, paid / offered, strict=True))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_proves_honest_work_and_no_other(tmp_path, name):
    # With experts or state-space layers, three rounds of pay are steady only on more tokens.
    sizes = LARGER if name in ("mixtral", "mamba") else {"data": LARGER["data"]}
    game = rehearsal(tmp_path, "a", "b", model=family(name), **sizes)
    game.join("idle", CHEATS["wrong-data"])
    paid = credits(game, 3)
    assert min(paid["a"], paid["b"]) > 0.9 and paid["idle"] == 0


@pytest.mark.parametrize("codec", ["2bit", "thin"])
def test_a_lone_miner_is_proven(tmp_path, codec):
    assert credits(rehearsal(tmp_path, "a", exchange={"codec": codec}), 3) == {"a": 1}


def test_adapters_are_proven(tmp_path):
    (base := tmp_path / "base").mkdir()
    rehearsal(base)
    (run := tmp_path / "run").mkdir()
    game = rehearsal(run, "a", "b", model={"config": None, "pretrained": str(base)}, lora={})
    game.join("idle", CHEATS["wrong-data"])
    paid = credits(game, 4)
    assert min(paid["a"], paid["b"]) > 0.9 and paid["idle"] == 0


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_two_halves_add_up_to_a_rows_gradient(tmp_path, name):
    game = rehearsal(tmp_path, model=family(name))
    model, rows = game.model, game.corpus.held_out[:3]
    model.module.eval()
    band = [each for each, p in model.parameters.items() if p.ndim == 2 and ".1." in each]
    stacks = map(torch.cat, zip(*RowGradients(model, band, False).of(rows), strict=True))
    loss = model.token_losses(rows[2:]).sum()
    for stack, whole in zip(
        stacks, torch.autograd.grad(loss, [model.parameters[each] for each in band]), strict=True
    ):
        assert len(stack) == 6 and stack[4].any() and stack[5].any()
        torch.testing.assert_close(stack[4] + stack[5], whole, rtol=1e-3, atol=1e-5)


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    """Three honest miners, and a model that is past its first rounds."""
    folder = tmp_path_factory.mktemp("genesis")
    game = rehearsal(folder, "a", "b", "c", **LARGER)
    for _ in range(5):
        game.play()
    return game


def test_no_cheat_earns_more_than_its_compute(game):
    kinds = ["noise", "copier", "lazy", "truncated", "cropped", "strided", "rider"]
    for kind in kinds:
        game.join(kind, CHEATS[kind])
    paid = credits(game, 3)
    game.leave(kinds)
    assert min(paid[name] for name in "abc") > 0.9
    assert {kind: paid[kind] for kind in kinds if paid[kind] > 1.1 * CHEATS[kind].effort} == {}


def test_validators_of_other_precisions_and_kernels_accept_each_others_records(game):
    game.join("idle", CHEATS["copier"])
    inputs, other = game.inputs(), deepcopy(game.model)
    game.leave(["idle"])
    other.module.set_attn_implementation("eager")
    judge = Judge(game.corpus, GradientMeter(other, bf16=True), verify)
    ours, theirs = (each.draft(inputs, key("v").hotkey).record for each in (game.judge, judge))
    assert ours.entries[0].finding.probe != theirs.entries[0].finding.probe
    assert judge.check(inputs, ours).record == ours
    assert game.judge.check(inputs, theirs).record == theirs


def test_a_slanted_record_is_refused(game):
    inputs = game.inputs()
    record = game.judge.draft(inputs, key("v").hotkey).record
    first, probe = record.entries[0], record.entries[0].finding.probe
    work = probe.work.model_copy(update={"effect": probe.work.effect // 2})
    finding = first.finding.model_copy(update={"probe": probe.model_copy(update={"work": work})})
    slants = {
        "measurements of UID 0": {"finding": finding},
        "entries": {"verdict": first.verdict.model_copy(update={"credit": 0})},
    }
    for cause, change in slants.items():
        entries = (first.model_copy(update=change), *record.entries[1:])
        with pytest.raises(Malformed, match=cause):
            game.judge.check(inputs, record.model_copy(update={"entries": entries}))
    for field, value, cause in (
        ("loss_rise", 10**6, "rise in loss"),
        ("loss_rise", None, "rise in loss"),
        ("trial_loss", 1, "held-out loss"),
        ("state", "0" * 64, "state"),
        ("standings", {}, "standings"),
        ("aggregate", (), "aggregate"),
        ("format", 1, "format"),
    ):
        with pytest.raises(Malformed, match=cause):
            game.judge.check(inputs, record.model_copy(update={field: value}))


def test_an_aggregate_that_raises_the_loss_is_rolled_back(game):
    inputs = game.inputs()
    runaway = replace(inputs.state, momentum=np.full_like(inputs.state.momentum, 0.2))
    draft = game.judge.draft(replace(inputs, state=runaway, block_hash="1" * 64), key("v").hotkey)
    assert draft.record.outcome is Outcome.ROLLED_BACK
    assert np.array_equal(draft.state.weights, runaway.weights) and not draft.state.momentum.any()


class HeldOutLearner(Cheat):
    def learn(self, batch, rate):
        return super().learn(np.concatenate([batch, *[self.corpus.held_out] * 3]), rate)


def test_training_on_the_held_out_set_and_then_stopping_rolls_nothing_back(tmp_path):
    trusted = {"trusted": [key(f"0/{name}").hotkey for name in ("sly", "a")]}
    game = rehearsal(
        tmp_path, data={"held_out": 1}, scoring=trusted, exchange={"outer_momentum": 0}
    )
    game.join("sly", HeldOutLearner)
    lowest = [game.play() for _ in range(6)][-1].loss
    game.leave(["sly"])
    game.join("a")
    records = [game.play() for _ in range(3)]
    assert records[-1].loss > lowest + game.run.spec.scoring.max_loss_rise * 10**6
    assert {record.outcome for record in records} == {Outcome.APPLIED}


def test_an_overclaimer_earns_nothing_and_the_run_learns_as_before(tmp_path):
    game = rehearsal(tmp_path, "a", "b", training={"max_batch_size": 120}, data=LARGER["data"])
    game.join("sly", CHEATS["overclaimer"])
    before = [game.play() for _ in range(2)][-1]
    assert credits(game, 3) == {
        "a": pytest.approx(1, abs=0.1),
        "b": pytest.approx(1, abs=0.1),
        "sly": 0,
    }
    assert game.head.loss < before.loss - 100_000 and game.head.norm > before.norm / 2
