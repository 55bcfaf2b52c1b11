"""`muster migrate` carries an earlier release's run on, and today's daemons finish it."""

import io
import shutil

import pytest
import torch

from node.config.sources import load_config
from node.data.opening import DataAccess
from node.proof.losses import held_out_loss
from node.protocol.head import Head
from node.publishing import archive
from node.runs import migration
from node.runs.opened_run import OpenedRun
from node.training.model import LanguageModel
from tests.stored import answers
from tests.stored.reopening import (
    MINER,
    data_of,
    failure,
    muster_json,
    reopened,
    said_by_release_2,
    unpack,
)
from tests.stored.test_stopped_nodes import set_back
from tests.support import hub_of_devnet, last_state, muster


def start_of(stored, made, folder):
    """The new run and its starting state, as a node gets them."""
    hub = hub_of_devnet(stored.swarm.address, stored.swarm.folder / "devnet")
    stored.wait_for(archive.download_genesis(hub, made["repo"], made["run"], folder))
    return archive.read_genesis(folder, made["run"])


@pytest.mark.parametrize("name", ["release_1/between", "release_1/lora"])
def test_a_run_of_release_1_goes_on_from_its_last_state_and_is_finished(name, tmp_path):
    before = said_by_release_2(name)["folders"]["ledger"]
    with reopened(name, tmp_path) as stored:
        stopped_at, written = last_state(stored.swarm.home(0)), stored.config(0).read_text()
        made = stored.migrate()
        assert start_of(stored, made, tmp_path / "start")[1].digest == stopped_at
        assert stored.migrate() == made | {"migrated": False}

        stored.name_run(MINER, made)
        stored.start_daemons()
        assert stored.finish() == [0, 0] and stored.config(0).read_text() == written
        report = muster_json("audit", *stored.published, "--data", data_of(tmp_path))
        after = muster_json("ledger", *stored.published)

    assert report["holds"] and "2 of 2 rounds judge the same again" in report["checked"][4]
    assert [event["round"] for event in stored.new_events(MINER, "applied")] == [1, 2, 3]
    assert (after["round"], after["to_judge"]) == (2, 0)
    earned = sum(event["credit"] for event in stored.new_events(MINER, "judged"))
    assert after["final"] and earned > 0 and after["credit"] == before["credit"] + earned
    assert after["tokens"] == before["tokens"] + 2 * 60 * 2 * 16
    config = "--config", stored.config(MINER)
    assert muster_json("ledger", *config) == after
    assert answers.ledger(*config, "--run", before["run"]) == before


def test_the_schedule_the_bans_and_the_pay_are_carried(tmp_path):
    with reopened("release_1/between", tmp_path) as stored:
        old = {uid: muster_json("explain", uid, "--config", stored.config(0))[-1] for uid in (1, 3)}
        run, _ = start_of(stored, stored.migrate(), tmp_path / "start")
    head = Head(run)
    assert (head.progress, run.spec.rounds) == (10, 12)
    assert head.standings[old[3]["hotkey"]].banned_until == old[3]["banned_until"] - 10 > 0
    scores = {hotkey: sum(each.recent) for hotkey, each in head.standings.items()}
    assert scores[old[1]["hotkey"]] / sum(scores.values()) == pytest.approx(old[1]["weight"], 1e-3)


@pytest.mark.parametrize("left", ["the first rounds", "nothing"])
def test_a_node_that_is_behind_loses_the_run_no_round(left, tmp_path):
    with reopened(name := "release_1/between", tmp_path) as stored:
        stopped_at, home = last_state(stored.swarm.home(MINER)), stored.swarm.home(MINER)
        set_back(home, 0 if left == "nothing" else 3)
        if left == "nothing":
            shutil.rmtree(home / "genesis")
        made = stored.migrate(MINER)
        run, state = start_of(stored, made, tmp_path / "start")
    assert (made["earlier"]["round"], state.digest) == (10, stopped_at)
    credit = sum(line.credit for line in run.spec.genesis.carried.ledger)
    assert credit == said_by_release_2(name)["hub"]["ledger"]["credit"]


def test_a_decided_round_that_cannot_be_had_is_not_left_behind(tmp_path):
    with reopened(name := "release_1/between", tmp_path) as stored:
        set_back(stored.swarm.home(MINER), 3)
        run = said_by_release_2(name)["hub"]["ledger"]["run"]
        hub = hub_of_devnet(stored.swarm.address, tmp_path / "devnet")
        files = {"note": tmp_path / "run.toml"}
        stored.wait_for(
            hub.push("uid-0/model", files, "Drop", None, [f"rounds/{run[:12]}/0/10.record.json"])
        )
        status, message = failure(
            "migrate", "--config", stored.config(MINER), *stored.network, "-y"
        )
    assert status == 1 and "round 10 was decided last" in message


def test_nothing_is_published_without_a_yes_or_with_other_data(tmp_path, monkeypatch):
    with reopened("release_1/thin", tmp_path) as stored:
        command = "migrate", "--config", stored.config(0), *stored.network
        monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
        status, message = failure(*command)
        assert status == 1 and "nothing was published" in message
        assert "Claims of 19,200 tokens that were not proven yet stay unpaid" in message

        data_of(tmp_path).write_text(data_of(tmp_path).read_text().upper())
        status, message = failure(*command, "--yes")
        assert status == 78 and "differs from the run's" in message
        assert muster_json("ledger", *stored.published)["round"] == 10


def test_a_run_on_local_data_goes_to_a_public_repo_only_if_it_is_told_to(tmp_path):
    with reopened("release_1/thin", tmp_path) as stored:
        hub = hub_of_devnet(stored.swarm.address, tmp_path / "devnet")
        hub.api.create_repo("uid-0/open", private=False)
        command = "migrate", "--config", stored.config(0), *stored.network, "--repo", "uid-0/open"
        status, message = failure(*command, "--yes")
        assert status == 78 and "--public" in message
        assert stored.wait_for(hub.files("uid-0/open")) == []
        made = muster_json(*command, "--yes", "--public")
        assert start_of(stored, made, tmp_path / "start")[0].spec.public


def test_a_daemon_that_meets_an_old_run_says_what_to_do_and_changes_nothing(tmp_path):
    home = unpack("release_1/between", tmp_path) / "nodes/0"
    state = (home / "state.safetensors").read_bytes()
    done = muster("validator", "--config", home / "config.toml", "--network", "http://127.0.0.1:1")
    assert done.returncode == 78 and "`muster migrate --config FILE`" in done.stderr
    assert (home / "state.safetensors").read_bytes() == state


@pytest.mark.parametrize("name", ["release_2/2bit", "release_2/lora"])
def test_the_nodes_of_release_2_follow_their_owners_migration_and_finish_the_run(name, tmp_path):
    before = said_by_release_2(name)["folders"]["ledger"]
    with reopened(name, tmp_path) as stored:
        stopped_at, written = last_state(stored.swarm.home(0)), stored.config(1).read_text()
        stored.start_daemons(event="alert")
        assert "`muster migrate --config FILE`" in str(stored.new_events(MINER, "alert"))
        made = stored.migrate()
        stored.await_daemons("started")
        assert start_of(stored, made, tmp_path / "start")[1].digest == stopped_at
        assert stored.migrate() == made | {"migrated": False}
        assert stored.finish() == [0, 0] and stored.config(1).read_text() == written
        report = muster_json("audit", *stored.published, "--data", data_of(tmp_path))
        after = muster_json("ledger", *stored.published)

    earned = sum(event["credit"] for event in stored.new_events(MINER, "judged"))
    assert report["holds"] and "rounds judge the same again" in "".join(report["checked"])
    assert after["final"] and after["run"] == made["run"] and after["tokens"] > before["tokens"]
    assert after["credit"] == before["credit"] + earned


def test_an_owners_migration_keeps_the_amendments_and_reads_the_data_anew(tmp_path):
    with reopened("release_2/2bit", tmp_path) as stored:
        config = load_config(
            tmp_path / "owner.toml", {"network": stored.swarm.address, "data": data_of(tmp_path)}
        )
        opened = stored.wait_for(OpenedRun.of_any_protocol(config, tmp_path / "scratch"))
        made = stored.wait_for(
            migration.prepare(opened, config.run.repo, opened.owners_key(), False)
        )

    spec = made.run.spec
    assert spec.genesis.state == last_state(stored.swarm.home(0)) and Head(made.run).progress == 8
    assert spec.exchange.outer_learning_rate == 0.9 and spec.data.sources[0].weight == 1
    rates = [made.run.spec_in(number).training.learning_rate for number in (2, 3)]
    assert rates == [0.005, 0.002]  # The change was planned for round 13, and 10 were decided.
    corpus = DataAccess(data_of(tmp_path), None).for_run(made.run, made.genesis)
    model = LanguageModel.load(made.genesis, torch.device("cpu"))
    loss = held_out_loss(model, corpus, made.earlier.state.weights)
    assert spec.genesis.loss == pytest.approx(loss, abs=10) and spec.genesis.separator == 255


def test_a_migration_withdraws_the_files_that_release_2_shared(tmp_path):
    with reopened(name := "release_2/lora", tmp_path) as stored:
        hub = hub_of_devnet(stored.swarm.address, tmp_path / "devnet")
        repo = f"owner/data-{said_by_release_2(name)['hub']['ledger']['run'][:12]}.private"
        stored.wait_for(hub.push(repo, {"notes/notes.csv": tmp_path / "data/notes.csv"}, "Share"))
        made = stored.migrate()
        assert stored.wait_for(hub.files(repo)) == []
        assert len(stored.wait_for(hub.files(f"owner/data-{made['run'][:12]}.private"))) == 1
    kept = {file.read_bytes() for file in (tmp_path / "devnet/hub").rglob("*") if file.is_file()}
    assert (tmp_path / "data/notes.csv").read_bytes() not in kept
