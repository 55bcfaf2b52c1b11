"""`scripts/bench-efficiency`, on a few tokens."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import STDLIB

SCRIPT = Path(__file__).parents[2] / "scripts" / "bench-efficiency"


def test_every_method_learns_from_equal_tokens_and_at_most_musters_bytes(tmp_path):
    (tmp_path / "book.txt").write_text((STDLIB / "argparse.py").read_text())
    size = "--model", "small", "--miners", "2", "--tokens", "12288", "--rounds", "8"
    rivals = "--rivals", "--equal-bytes", "--lengths", "0.125", "1"
    command = sys.executable, SCRIPT, "--data", tmp_path, *size, *rivals, "--jobs", "1", "--json"
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    short, whole = found["central"]
    assert whole["loss"] < found["loss"] < short["loss"] and 0.125 < found["efficiency"] < 1
    assert len(found["rivals"]) == 4 and found["tokens"] == 12288
    for rival in found["rivals"].values():
        assert rival["loss"] < rival["curve"][0][1] and rival["tokens"] >= found["tokens"]
        assert rival["uploaded_bytes"] <= found["uploaded_bytes"]
