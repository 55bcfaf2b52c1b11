from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from node.chain.keys import verify
from node.exchange.exchange import exchange_stepping
from node.proof.judge import Judge
from node.protocol.errors import Malformed
from node.protocol.head import Head
from node.protocol.record import Outcome
from node.protocol.reports import Report, Reports, Sighting
from node.rehearsal import reference
from node.rehearsal.cheats import Cheat
from node.rehearsal.in_process import Rehearsal
from node.rehearsal.kinds import CHEATS
from node.results.audit_record import check_aggregate, check_derivation
from node.results.audit_tolerances import check_probes
from node.training.gradients import GradientMeter
from node.training.row_gradients import RowGradients
from tests.support import STDLIB, decide, key, make_run, probed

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
    "scoring": {"samples": 24, "test_work": True},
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
    """For the updates of this many rounds. One round more is played, to review the last of them."""
    records = [game.play() for _ in range(rounds + 1)][1:]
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
    kinds = ["noise", "copier", "lazy", "truncated", "cropped", "strided", "rider", "thinned"]
    for kind in kinds:
        game.join(kind, CHEATS[kind])
    paid = credits(game, 8)
    game.leave(kinds)
    assert min(paid[name] for name in "abc") == 1
    assert {kind: paid[kind] for kind in kinds if paid[kind] > 1.1 * CHEATS[kind].effort} == {}


@pytest.mark.parametrize("bf16", [False, True])
def test_validators_that_measure_differently_make_one_record(tmp_path, bf16):
    """LayerNorm cancels the null update, so its scores are each device's own rounding errors."""
    game = rehearsal(tmp_path, "a", "b", model=family("gpt2"), data=LARGER["data"])
    game.join("null", CHEATS["null"])
    other = deepcopy(game.model)
    other.module.set_attn_implementation("eager")
    judges = {"a": game.judge, "b": Judge(game.corpus, GradientMeter(other, bf16), verify)}
    stakes = {key(name).hotkey: 1 for name in judges}
    stamp = {"run": game.run.id, "round": 1, "parent": game.run.id}
    game.play()
    for _ in range(3):
        probes = {
            name: judge.prober(game.head, game.state, game.decided, game.head.round).probe_all()
            for name, judge in judges.items()
        }
        assert probes["a"] != probes["b"]
        said = [
            Report(
                **stamp,
                signer=key(name).hotkey,
                sightings=tuple(Sighting(uid=uid, probe=probe) for uid, probe in found.items()),
            )
            for name, found in probes.items()
        ]
        inputs = game.inputs(probes={uid: Reports(stakes, said).probe(uid) for uid in range(3)})
        ours, theirs = (judge.draft(inputs) for judge in judges.values())
        trial = game.judge.trial(ours)
        assert ours.conclude(trial)[0] == theirs.conclude(trial)[0]
        game.decide(inputs)
    paid = [game.head.standing(p.model.signer.hotkey, 0).credit for p in game.players.values()]
    assert paid[0] == paid[1] > 0 == paid[2]


def test_the_probe_works_out_the_weights_that_the_updates_were_trained_on(game):
    before, record = game.state, game.play()
    stepping = exchange_stepping(game.run, record.round, record.entries)
    weights, momentum = stepping.undone(
        game.state, lambda i: game.decided.read(record.aggregate[i])
    )
    whole = slice(0, before.layout.size)
    np.testing.assert_allclose(weights[whole], before.weights, atol=1e-6)
    decay = game.run.spec.exchange.outer_momentum
    np.testing.assert_allclose(momentum[whole], decay * before.momentum, atol=1e-6)


def test_an_audit_refuses_a_slanted_record(game):
    parent, state, probes = game.head, game.state, game.probe()
    record = game.decide(game.inputs(probes=probes))

    def audit(record):
        check_probes(record, probes)
        check_aggregate(game.judge, parent, state, record, game.decided)
        check_derivation(parent, record)

    audit(record)
    first, probe = record.entries[0], record.entries[0].finding.probe
    work = probe.work.model_copy(update={"effect": probe.work.effect // 2})
    finding = first.finding.model_copy(update={"probe": probe.model_copy(update={"work": work})})
    slants = {
        "measurements of UID 0": {"finding": finding},
        "wrong norm for UID 0": {"finding": first.finding.model_copy(update={"norm": 5})},
        "verdict on UID 0": {"verdict": first.verdict.model_copy(update={"credit": 0})},
    }
    for cause, change in slants.items():
        entries = (first.model_copy(update=change), *record.entries[1:])
        with pytest.raises(Malformed, match=cause):
            audit(record.model_copy(update={"entries": entries}))
    for field, value, cause in (
        ("loss_rise", 10**6, "rise in loss"),
        ("loss_rise", None, "rise in loss"),
        ("trial_loss", 1, "held-out loss"),
        ("standings", {}, "running totals"),
        ("aggregate", (), "aggregate"),
        ("format", 1, "format"),
    ):
        with pytest.raises(Malformed, match=cause):
            audit(record.model_copy(update={field: value}))


def test_an_audit_allows_figures_to_differ_a_little_but_not_by_a_slant():
    def audit(*findings):
        record = decide(decide(Head(make_run()), findings), findings).record.body
        check_probes(record, {uid: probed(uid, 1.0).probe for uid in range(8)})

    audit(*(probed(uid, 1.0 + 0.1 * (-1) ** uid) for uid in range(8)))
    for slant in ({"effect": 1.2}, {"gain": 0.0}, {"curvature": 0.03}, {"effect": None}):
        with pytest.raises(Malformed, match="UID 0"):
            audit(probed(0, **{"effect": 1.0} | slant))
    with pytest.raises(Malformed, match="lean one way"):
        audit(*(probed(uid, 1.1) for uid in range(8)))


def test_an_aggregate_that_raises_the_loss_is_rolled_back(game):
    inputs = game.inputs()
    runaway = replace(inputs.state, momentum=np.full_like(inputs.state.momentum, 0.2))
    draft = game.judge.draft(replace(inputs, state=runaway))
    record, state = draft.conclude(game.judge.trial(draft))
    assert record.outcome is Outcome.ROLLED_BACK
    assert np.array_equal(state.weights, runaway.weights) and not state.momentum.any()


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


@pytest.mark.parametrize("kind", ["overclaimer", "bluffer"])
def test_an_overclaimer_earns_nothing_and_the_run_learns_as_before(tmp_path, kind):
    game = rehearsal(tmp_path, "a", "b", training={"max_batch_size": 120}, data=LARGER["data"])
    game.join("sly", CHEATS[kind])
    before = [game.play() for _ in range(2)][-1]
    assert credits(game, 3) == {"a": 1, "b": 1, "sly": 0}
    assert game.head.loss < before.loss - 100_000 and game.head.norm > before.norm / 2


@pytest.mark.parametrize("kind", ["swollen", "scaled"])
def test_a_run_learns_beside_a_majority_that_scales_its_updates_up(tmp_path, kind):
    game = rehearsal(tmp_path, "a", data=LARGER["data"])
    for name in "XY":
        game.join(name, CHEATS[kind])
    records = [game.play() for _ in range(8)]
    assert sum(record.outcome is Outcome.ROLLED_BACK for record in records) <= 2
    assert records[-1].loss < records[3].loss - 100_000
