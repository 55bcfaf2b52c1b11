"""`scripts/bench-efficiency`, on a few tokens."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

from tests.support import STDLIB

SCRIPT = Path(__file__).parents[2] / "scripts" / "bench-efficiency"


def test_efficiency_is_read_off_the_central_runs_and_never_beyond_them(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    efficiency = runpy.run_path(str(SCRIPT))["efficiency"]
    central = [{"tokens": 2**n, "loss": 5 - n / 10} for n in (10, 11, 12)]
    assert efficiency({"tokens": 4096, "loss": 3.85}, central) == 0.707
    assert efficiency({"tokens": 4096, "loss": 4.01}, central) is None


def test_every_method_learns_from_equal_tokens_and_at_most_musters_bytes(tmp_path):
    (tmp_path / "book.txt").write_text((STDLIB / "argparse.py").read_text())
    size = "--model", "small", "--miners", "2", "--tokens", "12288", "--rounds", "8"
    rivals = "--rivals", "--equal-bytes", "--lengths", "0.125", "1"
    command = sys.executable, SCRIPT, "--data", tmp_path, *size, *rivals, "--jobs", "1", "--json"
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    short, whole = found["central"]
    assert whole["tokens"] == 8 * short["tokens"] and whole["loss"] < short["loss"]
    assert found["loss"] < found["curve"][0][1]
    assert len(found["rivals"]) == 4 and found["tokens"] == 12288
    for rival in found["rivals"].values():
        assert rival["loss"] < rival["curve"][0][1] and rival["tokens"] >= found["tokens"]
        assert rival["uploaded_bytes"] <= found["uploaded_bytes"]
