"""Today's code opens, explains, audits and resumes the runs that release 1 stored."""

import json

import pytest

from tests.stored.pinned import PINNED
from tests.stored.reopening import (
    LAST_ROUND,
    MINER,
    PUBLISHED_REPO,
    UNDECIDED_ROUND,
    VALIDATOR,
    muster_json,
    reopened,
    unpack,
)

pytestmark = pytest.mark.parametrize("name", PINNED)


def verdicts(uid, *source):
    told = muster_json("explain", uid, *source, "--last", LAST_ROUND)
    return {each["round"]: (each["reason"], each["credit"]) for each in told}


def audit(*arguments):
    report = muster_json("audit", *arguments)
    assert report["holds"]
    return "\n".join(report["checked"])


def published(stored):
    return "--repo", PUBLISHED_REPO, "--network", stored.swarm.address


def test_both_nodes_folders_explain_every_verdict(name, tmp_path):
    unpack(f"release_1/{name}", tmp_path)
    for holder in (VALIDATOR, MINER):
        config = tmp_path / f"nodes/{holder}/config.toml"
        for uid, expected in PINNED[name].verdicts().items():
            assert verdicts(uid, "--config", config) == expected


def test_both_checkpoints_open_and_pass_the_audit(name, tmp_path):
    pinned = PINNED[name]
    unpack(f"release_1/{name}", tmp_path)
    for checkpoint in ("checkpoint", "miner_checkpoint"):
        found = muster_json("inspect", tmp_path / checkpoint)
        assert (found["run"], found["trained_parameters"]) == (pinned.run, pinned.parameters)
        assert found["inner_step"] == 60
    agreed = audit(tmp_path / "checkpoint", "--run", pinned.run)
    assert f"{pinned.run[:12]}.10.0" in agreed and pinned.state[:12] in agreed
    assert f"{pinned.run[:12]}.9.60" in audit(tmp_path / "miner_checkpoint", "--run", pinned.run)


def test_the_published_run_is_explained_and_judged_the_same_again(name, tmp_path):
    pinned = PINNED[name]
    with reopened(f"release_1/{name}", tmp_path) as stored:
        for uid, expected in pinned.verdicts().items():
            assert verdicts(uid, *published(stored)) == expected
        report = audit(*published(stored), "--data", tmp_path / "data.txt")
    count = len(pinned.rounds)
    assert "not checked" not in report and f"{count} of {count} rounds" in report
    assert pinned.run in report and pinned.state[:12] in report


def test_daemons_carry_the_run_on_and_the_undecided_update_is_accepted(name, tmp_path):
    pinned = PINNED[name]
    with reopened(f"release_1/{name}", tmp_path) as stored:
        stored.start_daemons()
        assert stored.finish() == [0, 0]
        report = audit(*published(stored), "--data", tmp_path / "data.txt")

    # The miner trained only for the last round. For the one before, it sent what it had stored.
    assert {event["round"] for event in stored.new_events(MINER, "trained")} == {LAST_ROUND}
    receipt = json.loads(stored.new_events(MINER, "delivered")[0]["receipt"])
    assert receipt["body"]["manifest"] == pinned.undecided_manifest
    verdict = stored.new_events(MINER, "judged")[0]
    assert (verdict["round"], verdict["reason"]) == (UNDECIDED_ROUND, "accepted")
    assert verdict["credit"] > 0

    states = stored.swarm.states()
    assert states[UNDECIDED_ROUND] == dict.fromkeys((VALIDATOR, MINER), pinned.next_state)
    assert states[LAST_ROUND][VALIDATOR] == states[LAST_ROUND][MINER]
    for uid in (VALIDATOR, MINER):
        # A node that could not read its folder would apply the earlier rounds again.
        applied = [event["round"] for event in stored.new_events(uid, "applied")]
        assert applied == [UNDECIDED_ROUND, LAST_ROUND]
        remembered = verdicts(MINER, "--config", stored.config(uid))
        assert list(remembered) == [*pinned.rounds, UNDECIDED_ROUND, LAST_ROUND]

    count = len(pinned.rounds) + 2
    assert "not checked" not in report and f"{count} of {count} rounds" in report
