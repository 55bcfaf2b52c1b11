"""A stopped node's folder gives its last decided state, with no chain and no Hub."""

import csv
import os
import sqlite3
from contextlib import closing

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from node.config.files import load_recipe
from node.exchange.layout import Layout
from node.protocol.head import Head
from node.results.node_folder import NodeFolder
from node.runs.genesis import create
from node.store import checkpoint
from tests.stored.reopening import (
    NAMES,
    failure,
    muster,
    muster_json,
    reopened,
    said_by_release_2,
    unpack,
)
from tests.support import key, last_state


def saved_weights(folder):
    return load_file(folder / "state.safetensors")["weights"]


def flat(model_folder):
    tensors = load_file(model_folder / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name, _ in Layout.of(tensors).shapes])


def set_back(folder, last_round):
    """Make a node's folder that of one which knows no later record, and has lost its state."""
    (folder / "state.safetensors").unlink()
    with closing(sqlite3.connect(folder / "store.sqlite")) as db, db:
        for table in ("decided", "documents"):
            db.execute(f"DELETE FROM {table} WHERE round > ?", (last_round,))


@pytest.mark.parametrize("name", [name for name in NAMES if "lora" not in name])
def test_export_gives_the_last_decided_weights(name, tmp_path):
    nodes = unpack(name, tmp_path) / "nodes"
    for number, source in enumerate([[nodes / "1"], ["--config", nodes / "0/config.toml"]]):
        out = tmp_path / f"model-{number}"
        assert muster_json("export", *source, "--out", out)["round"] == 10
        assert np.array_equal(flat(out), saved_weights(nodes / "0"))


@pytest.mark.parametrize("name", [name for name in NAMES if "lora" in name])
def test_export_merges_the_last_decided_adapters(name, tmp_path):
    folder = unpack(name, tmp_path) / "nodes/1"
    assert muster_json("export", folder, "--out", tmp_path / "model")["round"] == 10
    head = NodeFolder.find(folder).write_checkpoint(adapters := tmp_path / "adapters")
    assert checkpoint.read_state(adapters, head).digest == last_state(folder)
    base = AutoModelForCausalLM.from_pretrained(folder / "genesis/base")
    models = (
        peft.PeftModel.from_pretrained(base, adapters),
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
    )
    torch.testing.assert_close(
        *(model(torch.arange(16)[None]).logits for model in models), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["release_1/between", "release_2/2bit"])
def test_genesis_starts_from_the_last_decided_weights(name, tmp_path):
    folder = unpack(name, tmp_path) / "nodes/0"
    (tmp_path / "text.txt").write_text("Words, and more words.\n" * 500)
    (spec := tmp_path / "next.toml").write_text(
        'name = "next"\nnetuid = 1\nrounds = 1\nmodel.pretrained = "nodes/0"\n'
        'data = {path = "text.txt", sequence_length = 16, held_out = 8}\n'
        f'validators.first = ["{key("v").hotkey}"]\n'
    )
    (start := tmp_path / "start").mkdir()
    made = create(load_recipe(spec), "a/b", start)
    assert np.array_equal(made.state.weights, saved_weights(folder))
    assert made.run.spec.model.revision.endswith(".10.0")


def test_a_node_that_was_killed_before_it_saved_replays_its_newest_record(tmp_path):
    node = NodeFolder.find(folder := unpack("release_2/thin", tmp_path) / "nodes/0")
    with node.database() as database:
        (record,) = database.decided(8, 1)
    head = Head(node.run, record)
    node.folder.save_state(head, checkpoint.read_state(tmp_path / "checkpoint", head))
    head, state = node.last_state()
    assert (head.round, state.digest) == (10, last_state(folder))


def test_a_tampered_state_is_not_exported(tmp_path):
    file = unpack("release_1/between", tmp_path) / "nodes/0/state.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"evil")
    status, message = failure("export", file.parent, "--out", tmp_path / "model")
    assert status == 1 and "does not match its record" in message


def test_a_node_that_stopped_early_does_not_pass_its_part_for_the_whole_run(tmp_path):
    with reopened(name := "release_2/thin", tmp_path) as stored:
        set_back(stored.swarm.home(1), 6)
        config = "--config", stored.config(1)
        assert muster_json("ledger", *config)["round"] == 6
        status, message = failure("ledger", *config, "--csv")
        assert status == 1 and "stopped after round 6" in message
        # Nor does one whose process lives, as it may be catching up, or be another with its pid.
        (stored.swarm.home(1) / "pid").write_text(f"{os.getpid()}\n")
        assert failure("ledger", *config, "--csv") == (status, message)

        rows = csv.DictReader(muster("ledger", *config, *stored.network, "--csv").splitlines())
        assert (
            sum(int(row["credit"]) for row in rows)
            == said_by_release_2(name)["hub"]["ledger"]["credit"]
        )
        assert (
            muster_json("export", *config, *stored.network, "--out", tmp_path / "model")["round"]
            == 9
        )
