"""Today's commands say of every stored run what release 2 said, and still catch tampering."""

import json
import shutil

import pytest

from node.chain.keys import Key
from node.protocol.wire import canonical, digest_of
from tests.stored import answers
from tests.stored.reopening import (
    MINER,
    NAMES,
    PUBLISHED_REPO,
    data_of,
    failure,
    muster_json,
    reopened,
    said_by_release_2,
    unpack,
)
from tests.support import hub_of_devnet, last_state

every_run = pytest.mark.parametrize("name", NAMES)


def audit(*arguments):
    report = muster_json("audit", *arguments)
    assert report["holds"]
    return "\n".join(report["checked"])


@every_run
def test_the_folders_open_without_a_chain_or_a_hub(name, tmp_path):
    said = said_by_release_2(name)["folders"]
    assert answers.of_folders(unpack(name, tmp_path)) == said
    miner = "--config", tmp_path / "nodes/1/config.toml"
    assert answers.ledger(*miner) == said["ledger"]
    assert answers.explained(tmp_path, *miner) == said["explain"]
    assert "one miner's own weights" in audit(tmp_path / "miner_checkpoint")


@every_run
def test_what_was_published_opens_and_replays_to_the_last_state(name, tmp_path):
    said = said_by_release_2(name)["hub"]
    with reopened(name, tmp_path) as stored:
        found = answers.of_the_hub(tmp_path, stored.swarm.address)
        report = audit(*stored.published, "--data", data_of(tmp_path))
    (losses,), (expected,) = found["eval"].values(), said["eval"].values()
    assert losses == {tag: pytest.approx(loss, abs=1e-4) for tag, loss in expected.items()}
    same = ["explain", "ledger", *["export"] * ("lora" not in name)]  # Merging rounds by the CPU.
    assert {key: found[key] for key in same} == {key: said[key] for key in same}
    assert f"replay to state {last_state(tmp_path / 'nodes/0')[:12]}, bit for bit" in report
    assert "the chain's votes decided this record of round 10" in report
    unchecked = [line for line in report.splitlines() if line.startswith("not checked")]
    release = "38b8d89" if name.startswith("release_1") else "ae60ab5"
    assert len(unchecked) == 1 and "verdicts and the judging" in unchecked[0] and release in report


def flipped(raw):
    return raw[:-1] + bytes([raw[-1] ^ 1])


def with_more_credit(raw, signed_again):
    """The validator could sign another record for a round. Anyone else can only edit the bytes."""
    document = json.loads(raw)
    document["body"]["entries"][MINER]["verdict"]["credit"] += 1
    if signed_again:
        message = f"muster/record/{digest_of(canonical(document['body']))}".encode()
        document["signature"] = Key.from_phrase("muster demo 0 0").sign(message).hex()
    return canonical(document)


@every_run
def test_a_tampered_checkpoint_is_neither_passed_nor_exported(name, tmp_path):
    original = unpack(name, tmp_path / "run") / "checkpoint"
    weights = next(original.glob("*model.safetensors")).name
    for file, change, cause in (
        (weights, flipped, "are not the state of round"),
        ("muster/momentum.safetensors", flipped, "are not the state of round"),
        ("muster/record.json", lambda raw: with_more_credit(raw, False), "is not signed by"),
        ("config.json", lambda raw: raw.replace(b"SUCCESS", b"FAIL"), "the record says SUCCESS"),
        ("muster/run.json", lambda raw: raw.replace(b'"seed":0', b'"seed":1'), "not the run spec"),
    ):
        shutil.copytree(original, copy := tmp_path / file.replace("/", "-"))
        (copy / file).write_bytes(change((copy / file).read_bytes()))
        for command in (["audit", copy], ["export", copy, "--out", tmp_path / "model"]):
            status, message = failure(*command)
            assert status == 1 and cause in message, file


@every_run
def test_a_tampered_history_fails_the_audit(name, tmp_path):
    run = said_by_release_2(name)["hub"]["ledger"]["run"]
    with reopened(name, tmp_path) as stored:
        hub = hub_of_devnet(stored.swarm.address, tmp_path / "devnet")
        for part, change, cause in (
            ("3.aggregate.safetensors", flipped, "aggregate is not the one on record"),
            ("3.record.json", lambda raw: with_more_credit(raw, False), "is not signed by"),
            ("3.record.json", lambda raw: with_more_credit(raw, True), "does not follow"),
        ):
            file = tmp_path / "files" / (path := f"rounds/{run[:12]}/0/{part}")
            stored.wait_for(hub.download(PUBLISHED_REPO, "main", [path], tmp_path / "files", 10**7))
            for content in (change(file.read_bytes()), file.read_bytes()):
                (pushed := tmp_path / "pushed").write_bytes(content)
                stored.wait_for(hub.push(PUBLISHED_REPO, {path: pushed}, "Change"))
                if content != file.read_bytes():
                    status, message = failure("audit", *stored.published)
                    assert status == 1 and cause in message, part


def test_eval_refuses_other_data_than_an_earlier_runs(tmp_path):
    with reopened("release_1/thin", tmp_path) as stored:
        (other := tmp_path / "other.txt").write_text(data_of(tmp_path).read_text().upper())
        arguments = PUBLISHED_REPO, *stored.network, "--out", tmp_path / "results.json"
        status, message = failure("eval", *arguments, "--data", other)
    assert status == 78 and "differs from the run's" in message
