"""`muster demo`, and the commands that read what it leaves behind."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest

from node.chain.keys import Key
from node.devnet.repos import Repos
from node.protocol.record import Record
from node.protocol.wire import seal, unseal
from node.store import history
from tests.stored.reopening import muster_json
from tests.support import in_process, muster, processes_mentioning

ROUNDS, ROUND_BLOCKS = 7, 101


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    cheats = ["--adversary", "copier", "--adversary", "bad-reducer"]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_HUB_DISABLE_XET", raising=False)
        done = muster(
            "demo",
            "--dir",
            folder,
            "--rounds",
            ROUNDS,
            "--json",
            *cheats,
            MUSTER_NETWORK="ws://127.0.0.1:1",
        )
    assert (done.returncode, done.stderr) == (0, "")
    outputs = [folder / "genesis.txt", *folder.glob("**/output.txt")]
    assert not [path for path in outputs if "Traceback" in path.read_text()]
    assert json.loads(done.stdout) == json.loads((folder / "summary.json").read_text())
    return folder, json.loads(done.stdout)


@contextmanager
def devnet_again(folder):
    command = [
        sys.executable,
        "-m",
        "node",
        "devnet",
        "--dir",
        folder / "devnet",
        "--on-demand",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0


def test_all_four_statuses_appear_and_honest_miners_always_succeed(demo):
    folder, summary = demo
    assert list(summary["nodes"].values()) == [
        "validator",
        *["miner"] * 3,
        "idle",
        "malformed",
        "copier",
        "bad-reducer",
        "absent",
        "absent",
    ]
    assert [played["round"] for played in summary["rounds"]] == list(range(1, ROUNDS + 1))
    for played in summary["rounds"]:
        statuses = [played["statuses"][uid] for uid in "01234589"]
        assert statuses == [
            "NON_PARTICIPATING",
            *["SUCCESS"] * 3,
            "NON_PARTICIPATING",
            "FAIL",
            *["NOT_ALIVE"] * 2,
        ]
        assert set(played["state"]) == set("01234567") and len(set(played["state"].values())) == 1
    assert summary["rounds"][-1]["loss"] < summary["initial_loss"] - 3
    assert not processes_mentioning(folder)


def test_only_honest_miners_get_weight_on_chain(demo):
    _, summary = demo
    assert summary["weights"] == pytest.approx(dict.fromkeys("123", 1 / 3), abs=0.08)
    assert summary["incentives"] == pytest.approx(summary["weights"], abs=1e-4)
    assert summary["rounds"][-1]["reasons"]["7"] == "banned"
    assert summary["rounds"][-1]["statuses"]["6"] != "SUCCESS"


def test_watch_shows_the_same_rounds_from_the_folder_and_from_the_hub(demo, capsys):
    folder, summary = demo
    local = json.loads(in_process(capsys, "watch", "--dir", folder, "--json")[1])
    with devnet_again(folder) as address:
        source = "--repo", "uid-0/model", "--network", address
        published = json.loads(in_process(capsys, "watch", *source, "--json")[1])
    for said in (local, published):
        assert said["final"] and said["decided"] and said["notes"] == []
        assert [each["loss"] for each in said["rounds"]] == [r["loss"] for r in summary["rounds"]]
        assert {row["uid"] for row in said["miners"] if row["emission_per_day"]} == {1, 2, 3}
        assert sum(r["credit"] for r in said["rounds"]) == sum(m["credit"] for m in said["miners"])


def test_both_checkpoints_carry_the_metadata_and_pass_the_audit(demo):
    _, summary = demo
    for name, played in (("checkpoint", -1), ("miner_checkpoint", -2)):
        config = json.loads(Path(summary[name], "config.json").read_text())
        assert config["all_reduce_scores"] == summary["rounds"][played]["statuses"]
        assert config["last_allreduce_block"] == 1 + ROUND_BLOCKS * (ROUNDS + 1 + played)
        # The overlapped steps use blocks of the round before, and the rest that round's last one.
        *overlapped, own = config["block_list"]
        assert (config["inner_step"], own) == (15, ROUND_BLOCKS * (ROUNDS - 1))
        assert overlapped and all(own - ROUND_BLOCKS < block < own for block in overlapped)
        done = muster("audit", summary[name])
        assert done.returncode == 0 and "not checked: the chain's votes" in done.stdout


def test_stock_transformers_loads_a_tag_from_the_devnet_and_generates(demo, tmp_path):
    folder, summary = demo
    program = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
repo, tag = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(repo, revision=tag)
model = AutoModelForCausalLM.from_pretrained(repo, revision=tag)
prompt = tokenizer("        return self.value", return_tensors="pt")
print(model(**prompt, labels=prompt.input_ids).loss.item(), model.config.inner_step)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=9, do_sample=False)[0]))
"""
    with devnet_again(folder) as address:
        environment = {k: v for k, v in os.environ.items() if k != "HF_HUB_DISABLE_XET"}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", program, *summary["checkpoint_source"].values()]
        figures, text = subprocess.check_output(command, env=environment, text=True).split("\n", 1)
    assert float(figures.split()[0]) < 3 and figures.split()[1] == "15"
    assert text.startswith("        return self.value") and len(text) == 25 + 9 + 1


def flip(path, marker=b"", offset=-9):
    raw = bytearray(path.read_bytes())
    raw[raw.index(marker) + offset] ^= 1
    path.write_bytes(raw)


@pytest.mark.parametrize(
    ("name", "marker", "offset", "cause"),
    [
        ("model.safetensors", b"", -9, "not the state of round 7"),
        ("model.safetensors", b'"pt"', 1, "model.safetensors is not the file"),
        ("muster/momentum.safetensors", b"", -9, "not the state of round 7"),
        ("muster/record.json", b'"credit":', 9, "record of round 7 is not valid"),
        ("muster/run.json", b'"demo"', 1, "run.json is not the run spec"),
        ("config.json", b"FAIL", 0, "all_reduce_scores[5] is GAIL, but the record says FAIL"),
        ("config.json", b'"inner_step": ', 15, "inner_step is 14"),
        ("config.json", b'"silu"', 1, "another model"),
        ("tokenizer.json", b"BPE", 0, "tokenizer.json differs"),
    ],
)
def test_one_changed_byte_fails_the_audit_of_a_checkpoint(
    demo, tmp_path, name, marker, offset, cause
):
    copy = shutil.copytree(demo[1]["checkpoint"], tmp_path / "copy")
    flip(copy / name, marker, offset)
    done = muster("audit", copy)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1


def test_the_audit_replays_and_rejudges_the_whole_run_without_a_wallet(demo):
    folder, summary = demo
    with devnet_again(folder) as address:
        full = muster(
            "audit",
            "--repo",
            "owner/genesis",
            "--network",
            address,
            "--data",
            folder / "stdlib.txt",
        )
        blind = muster(
            "audit", "--repo", "uid-0/model", "--hub", address, "--network", "http://127.0.0.1:1"
        )
        last = muster_json("audit", summary["checkpoint"], "--network", address)
    assert last["checked"][-1] == "the chain's votes decided this record of round 7"
    assert (full.returncode, blind.returncode) == (0, 0), full.stderr + blind.stderr
    assert "7 of 7 rounds" in full.stdout and "not checked" not in full.stdout
    assert (
        "votes decided this record of round 8" in full.stdout
        and "are those of round 8" in full.stdout
    )
    assert "the last only judges and pays round 7" in full.stdout
    assert "not checked: the chain's votes" in blind.stdout


def resign(path, change):
    """What a validator could do: it holds the key."""
    body = unseal(Record, path.read_bytes(), None).body
    path.write_bytes(
        seal(body.model_copy(update=change(body)), Key.from_phrase("muster demo 0 0")).raw
    )


def more_credit(record):
    entry = record.entries[1]
    paid = entry.model_copy(update={"verdict": entry.verdict.model_copy(update={"credit": 10**6})})
    return {"entries": (record.entries[0], paid, *record.entries[2:])}


@pytest.mark.parametrize(
    ("number", "part", "tamper", "cause"),
    [
        (3, history.RECORD, lambda path: flip(path, b"FAIL", 0), "record of round 3 is not valid"),
        (3, history.AGGREGATE, flip, "round 3: piece"),
        (
            3,
            history.RECORD,
            lambda path: resign(path, more_credit),
            "round 3: the verdict on UID 1",
        ),
        (
            3,
            history.RECORD,
            lambda path: resign(path, lambda r: {"block_hash": "0" * 64}),
            "round 4 does not follow",
        ),
    ],
)
def test_a_tampered_history_fails_the_audit(demo, tmp_path, number, part, tamper, cause):
    folder, summary = demo
    shutil.copytree(folder / "devnet", tmp_path / "devnet")
    repos = Repos(tmp_path / "devnet" / "hub")
    tree = repos.tree("uid-0/model", repos.resolve("uid-0/model", "main"))
    tamper(repos.blob(tree[history.path(summary["run"], number, part)]))
    repos.close()
    with devnet_again(tmp_path) as address:
        done = muster("audit", "--repo", "uid-0/model", "--network", address)
    assert done.returncode == 1 and cause in done.stderr


def test_explain_and_the_miners_own_log_say_the_same(demo):
    folder, summary = demo
    config = folder / "nodes/0/config.toml"
    told = json.loads(muster("explain", 5, "--config", config, "--json").stdout)
    assert [each["reason"] for each in told] == [
        played["reasons"]["5"] for played in summary["rounds"]
    ]
    with devnet_again(folder) as address:
        assert (
            json.loads(
                muster("explain", 5, "--repo", "uid-0/model", "--hub", address, "--json").stdout
            )
            == told
        )
    own = muster_json("explain", 1, "--dir", folder)
    events = map(json.loads, (folder / "nodes/1/log.jsonl").read_text().splitlines())
    logged = [event for event in events if event["event"] == "judged"]
    assert [event["closing"] for event in logged] == [False] * ROUNDS + [True]
    for each, (now, later) in zip(own, pairwise(logged), strict=True):
        assert f"round {each['round']}: {each['status']} ({each['reason']})." in now["message"]
        assert "Still to judge" in now["message"] and not each["to_judge"]
        assert (each["credit"], each["weight"]) == (later["credit"], later["weight"])
        assert each["evidence"].rpartition("; norm")[0] in later["message"]
    assert "Still to judge" not in logged[-1]["message"] and "rests" not in logged[-1]["message"]
    assert "UID 99 is in no record" in muster("explain", 99, "--config", config).stderr


def test_the_last_round_is_paid_and_the_closing_record_is_no_round(demo, tmp_path):
    folder, summary = demo
    ledger = muster_json("ledger", "--dir", folder)
    assert (ledger["round"], ledger["final"], ledger["to_judge"]) == (ROUNDS, True, 0)
    paid = {str(line["uid"]): line["credit"] for line in ledger["hotkeys"]}
    for uid in "123":
        credits = [played["credit"][uid] for played in summary["rounds"]]
        assert [each["credit"] for each in muster_json("explain", uid, "--dir", folder)] == credits
        assert credits[-1] > 0 and paid[uid] == sum(credits)
    # The banned reducer keeps its credit in the ledger, and has lost its weight.
    shares = {uid: paid[uid] / sum(map(paid.get, "123")) for uid in "123"}
    assert summary["weights"] == pytest.approx(shares, abs=1e-4)
    (last,) = muster_json("explain", 1, "--dir", folder, "--last", 1)
    assert (last["round"], last["status"]) == (ROUNDS, "SUCCESS")
    for name, flags in ("newest", ()), ("named", ("--round", ROUNDS)):
        written = muster_json("export", "--dir", folder, "--out", tmp_path / name, *flags)
        assert written["round"] == ROUNDS
        assert summary["checkpoint_source"]["tag"] in (tmp_path / name / "README.md").read_text()


def test_no_secret_reaches_a_log_or_the_hub(demo):
    folder, _ = demo
    import tomllib

    secrets = [(folder / "devnet/token").read_text().strip()]
    secrets += [
        tomllib.loads(path.read_text())["hub"]["token"]
        for path in folder.glob("nodes/*/config.toml")
    ]
    files = [
        *folder.glob("nodes/*/log.jsonl"),
        *folder.glob("nodes/*/output.txt"),
        *folder.glob("devnet/hub/blobs/*"),
    ]
    assert len(files) > 50 and not [
        f for f in files if any(s.encode() in f.read_bytes() for s in secrets)
    ]
