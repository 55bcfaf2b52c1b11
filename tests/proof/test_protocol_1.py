from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from node.proof.ranks import rank_test
from node.proof.v1 import Prober, RoundBasis
from node.protocol.errors import Malformed
from node.protocol.messages import Manifest, Stretch
from node.protocol.record import Outcome
from node.protocol.rewards import weights
from node.protocol.units import NORM_UNIT
from node.rehearsal import reference
from node.rehearsal.cheats import CHEATS
from node.rehearsal.in_process import Rehearsal
from tests.sim import toy
from tests.support import STDLIB, key

NO_WORK = ["noise", "copier", "wrong-data", "head-only", "flipped", "malformed", "nan"]


def test_the_rank_statistic_is_the_mann_whitney_auc_with_ties():
    assigned, decoys = (
        np.random.default_rng(n).integers(0, 5 + n, (20 + n, 1)) * 1.0 for n in (3, 0)
    )
    auc = mannwhitneyu(assigned[:, 0], decoys[:, 0]).statistic / (23 * 20)
    assert rank_test(assigned, decoys)[0] == pytest.approx([2 * auc - 1])


def test_the_stated_error_holds_when_windows_are_correlated():
    random, scores = np.random.default_rng(0), []
    for _ in range(2000):
        gains = random.standard_normal((60, 1)) + random.standard_normal((60, 4))
        ranks, error = rank_test(gains[:12], gains[12:])
        scores.append(np.mean(ranks) / error)
    assert np.std(scores) == pytest.approx(1, abs=0.05) and abs(np.mean(scores)) < 0.07


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    """Two honest miners, and a model that is past its first rounds."""
    data = {"include": ["*.py"], "held_out": 64, "sequence_length": 64}
    recipe = reference.recipe(STDLIB / "email", [key("v").hotkey], 30, 0, data=data, protocol=1)
    game = Rehearsal(recipe, tmp_path_factory.mktemp("genesis"))
    game.join("a")
    game.join("b")
    for _ in range(7):
        game.play()
    return game


def test_work_is_paid_and_cheating_is_not(game):
    for kind in [*NO_WORK, "lazy"]:
        game.join(kind, CHEATS[kind])
    records = [game.play() for _ in range(4)]
    names = list(game.players)
    game.leave([*NO_WORK, "lazy"])
    averaged = [{names[e.finding.uid] for e in record.accepted} for record in records]
    assert all({"a", "b"} <= each <= {"a", "b", "lazy"} for each in averaged)
    assert {names[uid] for uid in weights(records[-1])} == {"a", "b", "lazy"}
    credit = [
        sum(record.entries[names.index(n)].verdict.credit for record in records)
        for n in ("lazy", "a")
    ]
    assert 0.1 < credit[0] / credit[1] < 0.5


def test_a_probe_costs_the_same_whatever_is_claimed_and_spans_all_steps(game, monkeypatch):
    inputs, batches = game.inputs(), []
    measure = game.model.measure
    monkeypatch.setattr(
        game.model, "measure", lambda w, batch: batches.append(batch) or measure(w, batch)
    )
    game.judge.draft(replace(inputs, block_hash="1" * 64), key("v").hotkey)
    assert [len(batch) for batch in batches] == [96, 96, 48] * 2 + [64]
    sampled = {row.tobytes() for batch in (batches[0], batches[3]) for row in batch[:48]}
    data_hash = next(iter(inputs.block_hashes.values()))
    assert all(
        sampled & {row.tobytes() for row in player.model.batch(data_hash, range(at, at + 4))}
        for player in game.players.values()
        for at in range(0, 60, 4)
    )


def test_a_proposal_is_refused_unless_all_of_it_follows(game):
    inputs = game.inputs()
    record = game.judge.draft(inputs, key("v").hotkey).record
    assert game.judge.check(inputs, record).record == record
    first = record.entries[0]
    greedy = first.model_copy(
        update={"verdict": first.verdict.model_copy(update={"credit": 10**9})}
    )
    changes = {
        "entries": (greedy, *record.entries[1:]),
        "state": "0" * 64,
        "standings": {},
        "aggregate": (),
        "trial_loss": 1,
    }
    for field, value in changes.items():
        with pytest.raises(Malformed, match=field.replace("trial_loss", "held-out loss")):
            game.judge.check(inputs, record.model_copy(update={field: value}))


def test_an_aggregate_that_raises_the_loss_is_rolled_back_and_the_credit_stands(game):
    inputs = game.inputs()
    runaway = replace(inputs.state, momentum=np.full_like(inputs.state.momentum, 0.2))
    draft = game.judge.draft(replace(inputs, state=runaway), key("v").hotkey)
    assert (draft.record.outcome, draft.record.loss) == (Outcome.ROLLED_BACK, inputs.parent.loss)
    assert np.array_equal(draft.state.weights, runaway.weights) and not draft.state.momentum.any()
    assert [entry.verdict.credit > 0 for entry in draft.record.accepted] == [True, True]
    assert inputs.exchange.apply(runaway, draft.record, None).digest == draft.record.state


def test_an_update_that_ignores_the_assignment_scores_zero_on_average(tmp_path):
    corpus, hotkey = toy.corpus(), key("v").hotkey
    run, state = toy.create(tmp_path, corpus, [hotkey])
    prober, random, scores = Prober(run, corpus, toy.Bigram()), np.random.default_rng(0), []
    claim = (Stretch(block=1, steps=2),)
    manifest = Manifest(run=run.id, round=1, signer=hotkey, parent=run.id, claim=claim, pieces=())
    for seed in map(str, range(3000)):
        update = random.standard_normal(state.layout.size, np.float32)
        probe = prober.probe(
            RoundBasis(state, seed, {1: seed}, NORM_UNIT), manifest, update, NORM_UNIT
        )
        scores.append(probe.rank / probe.rank_error)
    assert abs(np.mean(scores)) < 0.05 and 0.9 < np.std(scores) < 1.05
