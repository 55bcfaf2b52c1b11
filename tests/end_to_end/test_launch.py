"""An owner and a partner, each with one command, on a run that is far too long for its data."""

import json
import random
import re
import signal
import string
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import load_file

from node.rehearsal.processes import command_line
from node.results.node_folder import NodeFolder
from tests.data.samples import json_lines
from tests.stored.reopening import failure, muster, muster_json
from tests.tiny_models import LLAMA

ROUNDS = 60


def chats_of_noise():
    """Beyond their form, they can only be learned by heart.

    With so many letters that is quick, and the held-out loss soon rises far beyond its noise.
    """
    draws = random.Random(0)
    for number in range(100):
        answer = "".join(draws.choices(string.ascii_letters, k=12))
        turns = ("user", f"{number}?"), ("assistant", answer)
        yield {"messages": [{"role": role, "content": text} for role, text in turns]}


def until(process, pattern):
    """The first match in what a command prints from here on."""
    seen = []
    for line in process.stdout:
        seen.append(line)
        if match := re.search(pattern, line):
            return match
    pytest.fail(f"no {pattern} in:\n{''.join(seen)}")


@pytest.mark.timeout(400)
def test_both_are_killed_lose_nothing_and_the_best_model_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats.jsonl").write_bytes(json_lines(list(chats_of_noise())))
    config = LLAMA | {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config | {"initializer_range": 0.02}))
    launch = f"launch --model config.json --data chats.jsonl --rounds {ROUNDS} --partners 1".split()

    with ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command_line(arguments), stderr=subprocess.STDOUT, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        owner = start(*launch)
        invite = until(owner, r"muster join (\w+) --start")[1]
        join = "join", invite, "--start", "--wallet-path", "wallets"
        partner = start(*join)
        until(partner, r'"event": "applied"')
        partner.send_signal(signal.SIGKILL)
        partner.wait()
        partner = start(*join)
        until(owner, r"round 3 of")
        owner.send_signal(signal.SIGKILL)
        owner.wait()
        owner = start(*launch)
        assert until(owner, r"muster join (\w+) --start")[1] == invite
        until(owner, "Resuming after round")
        until(partner, "stopped: the run is complete")
        said = owner.stdout.read()
        assert (owner.wait(), partner.wait()) == (0, 0), said

    assert "Ending the run early. The held-out loss keeps rising" in said and " left" in said
    with NodeFolder.find(tmp_path / "muster-run/validator-state").database() as database:
        records = [each.body for each in database.decided(0, 1000)]
    best = min(records, key=lambda record: record.loss)
    assert best.loss < records[-1].loss and records[-1].learned < ROUNDS
    assert f".{best.round}.0`" in (tmp_path / "muster-run/model/README.md").read_text()
    ours, theirs = muster_json("ledger", "--config", "miner.toml")["hotkeys"]
    assert ours["credit"] == theirs["credit"] > 0

    # It is an ordinary run, also with its devnet stopped.
    muster("export", "--round", best.round, "--out", "again")
    kept, again = (load_file(f"{each}/model.safetensors") for each in ("muster-run/model", "again"))
    assert all(np.array_equal(kept[name], again[name]) for name in kept)
    assert muster_json("audit", "--config", "muster-run/validator.toml")["holds"]
    assert "The model is in" in muster(*launch) and "is complete" in muster(*join)
    status, error = failure(*launch, "--rounds", 5)
    assert status == 78 and "was launched with other --rounds" in error
