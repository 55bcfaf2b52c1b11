"""`muster demo`, with a user who kills things."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

from tests.support import STDLIB, processes_mentioning

MUSTER = [sys.executable, "-m", "node"]


@contextmanager
def demo(folder, *arguments):
    command = [*MUSTER, "demo", "--dir", folder, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_until(process, start):
    seen = []
    for line in process.stdout:
        if line.startswith(start):
            return
        seen.append(line)
    raise AssertionError("".join(seen))


def test_the_demo_outlives_a_validator_and_a_miner_and_one_started_by_hand_catches_up(tmp_path):
    with demo(tmp_path, "--validators", 3, "--miners", 2, "--rounds", 5) as process:
        read_until(process, "round 1 ")
        for uid in (0, 3):
            os.kill(int((tmp_path / f"nodes/{uid}/pid").read_text()), signal.SIGKILL)
        read_until(process, "round 3 ")
        # The chain stands still while the demo is stopped, so the restart cannot come too late.
        process.send_signal(signal.SIGSTOP)
        command = [*MUSTER, "miner", "--config", tmp_path / "nodes/3/config.toml"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as miner:
            first = miner.stderr.readline()
            process.send_signal(signal.SIGCONT)
            assert json.loads(first)["event"] == "started"
            output = process.communicate()[0]
            miner.communicate()
    assert (process.returncode, miner.returncode) == (0, 0), output
    assert "A sample of the model's text" in output and str(tmp_path / "checkpoint") in output
    rounds = json.loads((tmp_path / "summary.json").read_text())["rounds"]
    assert [played["statuses"]["4"] for played in rounds] == ["SUCCESS"] * 5
    assert [rounds[2]["statuses"]["3"], rounds[4]["statuses"]["3"]] == ["NOT_ALIVE", "SUCCESS"]
    assert all(
        "3" in played["state"] and len(set(played["state"].values())) == 1 for played in rounds
    )
    assert not processes_mentioning(tmp_path)


def test_ctrl_c_leaves_no_process_behind(tmp_path):
    with demo(tmp_path, "--miners", 1, "--data", STDLIB / "argparse.py") as process:
        read_until(process, "round 1 ")
        assert len(processes_mentioning(tmp_path)) == 10  # The demo, the devnet, 4 nodes, 4 p2pd.
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[0]
    assert process.returncode == 130 and not processes_mentioning(tmp_path)
