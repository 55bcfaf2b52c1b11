"""Commands that are forked from the fork server behave like those that get a new Python."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from node.rehearsal.processes import Children, command_line
from node.store.folder import Folder
from tests.support import muster, processes_mentioning


@asynccontextmanager
async def forking():
    children = Children()
    try:
        await children.start_fork_server()
        yield children
    finally:
        await children.stop()


def devnet_command(folder):
    return ["devnet", "--dir", folder, "--port", 0, "--on-demand"]


async def fork_devnet(children, folder):
    """A devnet is the simplest command that runs until it is told to end."""
    output = folder / "output.txt"
    child = children.fork(devnet_command(folder), output)
    while not (output.exists() and "The chain and the Hub" in output.read_text()):
        assert child.poll() is None, output.read_text()
        await asyncio.sleep(0.02)
    return child


async def until_ended(*processes):
    """An orphan stays a zombie where the first process of a container reaps none."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.02)


async def test_a_forked_command_is_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_CONFIG", str(tmp_path / "the-users-own.toml"))
    async with forking() as children:
        first, second, frozen = [await fork_devnet(children, tmp_path / name) for name in "abc"]
        server = psutil.Process(first.pid).parent()
        assert server.num_threads() == 1, "forking a process that has threads is not safe"

        assert int(Folder(tmp_path / "a").pid.read_text()) == first.pid == os.getsid(first.pid)
        title = " ".join(command_line(devnet_command(tmp_path / "a")))
        listed = [line.split(None, 1) for line in processes_mentioning(tmp_path / "a")]
        assert listed == [[str(first.pid), title]]

        first.kill()
        assert first.wait() == -signal.SIGKILL
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(0)
        second.terminate()
        assert second.wait() == 0

        # Settings reach the one command that they are given to, and the user's own reach none.
        settings = {"MUSTER_CONFIG": str(tmp_path / "missing.toml")}
        assert children.fork(["miner"], tmp_path / "with.txt", settings).wait() == 78
        assert "missing.toml" in (tmp_path / "with.txt").read_text()
        assert children.fork(["miner"], tmp_path / "without.txt").wait() == 2
        assert "required: --config" in (tmp_path / "without.txt").read_text()

        frozen.send_signal(signal.SIGSTOP)
    assert frozen.returncode == 0


async def test_killing_the_fork_server_ends_its_children_and_another_is_started(tmp_path):
    async with forking() as children:
        child = await fork_devnet(children, tmp_path / "a")
        process = psutil.Process(child.pid)
        process.parent().kill()
        assert child.wait() != 0
        await until_ended(process)
        assert children.fork(["--version"], tmp_path / "version.txt").wait() == 0


def test_a_library_that_fails_to_import_is_reported(tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('a broken install')")
    done = muster("demo", "--dir", tmp_path / "demo", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1 and "a broken install" in done.stderr


async def test_nothing_outlives_a_demo_that_is_killed(tmp_path):
    command = [sys.executable, "-m", "node", "demo", "--dir", tmp_path, "--miners", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            assert any(line.startswith("round 0 ") for line in demo.stdout)
            descendants = psutil.Process(demo.pid).children(recursive=True)
            for uid, words in enumerate(["validator", "miner", "miner", "adversary malformed"]):
                home = tmp_path / "nodes" / str(uid)
                (line,) = processes_mentioning(f"{words} --config {home / 'config.toml'}")
                assert int(line.split()[0]) == int(Folder(home).pid.read_text())
        finally:
            demo.kill()
    assert len(descendants) == 11  # The devnet, multiprocessing's 2, 4 nodes and their 4 p2pd.
    await until_ended(*descendants)
