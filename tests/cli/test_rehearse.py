import json

import pytest

from node.cli.main import run as run_command
from tests.support import STDLIB, key

SPEC = """
name = "trial"
rounds = 20

[model.config]
model_type = "llama"
hidden_size = 32
intermediate_size = 64
num_hidden_layers = 2
num_attention_heads = 2

[data]
path = "{data}"
include = ["*.py"]
sequence_length = 16
held_out = 16

[training]
inner_steps = 4
batch_size = {batch}
warmup_steps = 0
learning_rate = {rate}

[scoring]
samples = 24
{scoring}
"""


@pytest.fixture
def rehearse(tmp_path, capsys):
    def run(*arguments, data=STDLIB / "email", rate=0.006, batch=6, scoring=""):
        (spec := tmp_path / "run.toml").write_text(
            SPEC.format(data=data, rate=rate, batch=batch, scoring=scoring)
        )
        status = run_command(["rehearse", *map(str, (spec, "--miners", 2, *arguments))])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture
def one_page(tmp_path):
    (page := tmp_path / "page.py").write_text((STDLIB / "abc.py").read_text()[:1400])
    return page


def test_a_sound_spec_needs_no_wallet_and_has_no_problems(rehearse):
    summary = rehearse("--rounds", 4, "--adversary", "noise", "--json")
    assert summary["nodes"] == {"0": "miner", "1": "miner", "2": "noise"}
    last = summary["rounds"][-1]
    assert last["round"] == 4 and last["loss"] < summary["initial_loss"]
    assert last["statuses"] == {"0": "SUCCESS", "1": "SUCCESS", "2": "FAIL"}
    assert len(set(last["state"].values())) == 1
    assert summary["pay"]["2"] == 0 and summary["proof"]["round"] <= 3
    assert summary["problems"] == []


def test_the_report_shows_progress_and_says_what_it_found(rehearse):
    text = rehearse("--rounds", 3)
    for part in ("round 3  loss", "is proven and paid by round", "s an update", "No problems"):
        assert part in text


def test_too_high_a_rate_is_named(rehearse):
    problems = rehearse("--rounds", 3, "--json", rate=3)["problems"]
    assert any("Lower training.learning_rate" in problem for problem in problems)


def test_too_little_data_is_named_and_trust_mends_it(rehearse, one_page):
    small = {"data": one_page, "rate": 0.001, "batch": 100}
    (problem,) = rehearse("--rounds", 4, "--json", **small)["problems"]
    assert "The data has only" in problem and "scoring.trusted" in problem
    trusting = f'trusted = ["{key("partner").hotkey}"]'
    summary = rehearse("--rounds", 2, "--json", scoring=trusting, **small)
    assert summary["problems"] == [] and summary["pay"] == {"0": 1, "1": 1}


def test_a_run_that_would_wait_for_more_miners_says_so(rehearse):
    (problem,) = rehearse("--rounds", 1, "--json", scoring="min_miners = 3")["problems"]
    assert "--miners 3" in problem


def test_other_rates_and_a_lone_miner_are_shown_and_a_better_rate_is_named(rehearse):
    summary = rehearse("--rounds", 5, "--json", rate=0.001)
    lower, own, higher, alone = summary["trials"].values()
    assert lower["loss"] > own["loss"] > higher["loss"] and higher["learning_rate"] == 0.003
    assert (own["miners"], alone["miners"], alone["learning_rate"]) == (2, 1, 0.003)
    assert any("0.003 learned clearly more" in problem for problem in summary["problems"])
    assert rehearse("--rounds", 1, "--json", "--no-trials")["trials"] is None
