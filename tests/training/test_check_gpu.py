"""`scripts/check-gpu`, at its tiny size on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-gpu"


def check(folder, *arguments):
    for library in ("bittensor", "hivemind"):
        (folder / f"{library}.py").write_text("raise ImportError('a rented GPU lacks this')")
    done = subprocess.run(
        [sys.executable, SCRIPT, "--device", "cpu", "--json", *arguments],
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    return done, json.loads(done.stdout)


def test_every_part_runs_without_a_chain_or_p2p_library(tmp_path):
    done, found = check(tmp_path, "--peak-tflops", "0.01", "--minutes", "60")
    assert (done.returncode, found["problems"]) == (0, []), done.stderr
    assert (found["one_digest"], found["cuda_tests_passed"]) == (True, 0)
    assert found["recompilations"] == 0 and found["losses_seconds"] > 0
    assert found["judge_seconds"] > 0 and found["ratio_to_plain"] > 0
    # 227,328 weights are multiplied by each token, and two layers of width 96 attend to 32 tokens.
    flops = 3 * (2 * 227_328 + 4 * 2 * 96 * 32)
    for loop in ("plain", "muster", "packed", "chats", "eager"):
        expected = found[f"{loop}_tokens_per_second"] * flops / 1e10
        assert abs(found[f"{loop}_mfu"] - expected) < 1e-3


def test_a_part_that_runs_out_of_time_is_ended_and_named(tmp_path):
    done, found = check(tmp_path, "--minutes", "0")
    assert done.returncode == 1 and "judging ran out of time" in found["problems"]
