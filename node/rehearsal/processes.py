"""Runs `muster` commands as processes that do not outlive the process that asked for them.

A command either gets a new Python, as it does when an operator types it, or is forked from a fork
server that has already imported the heavy libraries. Either way it has its own pid, session and
command line, and can be signalled by hand.
"""

import asyncio
import ctypes
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import forkserver
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from typing import Any

from setproctitle import setproctitle, setthreadtitle

from node.protocol.errors import ConfigError, MusterError

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
"""The environment of a node that shares the machine's cores with the rest of a swarm."""

_FORK_SERVER_ENVIRONMENT = ONE_THREAD | {
    # huggingface_hub reads this on import, which in the fork server comes before `main` sets it.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # torch's usual check for a GPU starts CUDA, after which no forked child could use one.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # A child writes its command line over the environment's memory, so that must be long enough.
    "ROOM_FOR_COMMAND_LINE": " " * 4096,
    # A folder named `node` in the working directory must not take the place of this package.
    "PYTHONSAFEPATH": "1",
}
_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_GRACE_SECONDS = 15


def command_line(arguments: Sequence[object]) -> list[str]:
    """The command that runs `muster ARGUMENTS` with this Python."""
    return [sys.executable, "-P", "-m", "node", *map(str, arguments)]


def last_line(output: Path) -> str:
    return (output.read_text(errors="replace").strip().splitlines() or ["no output"])[-1]


def failure_of(status: int, name: str, output: Path) -> MusterError:
    """The last line of a command that has exited, as the kind of error that it had."""
    if status < 0:
        return MusterError(f"{name} was ended by signal {-status}, as when memory runs out")
    cause = last_line(output).removeprefix("muster: ")
    return (
        ConfigError(cause) if status == 78 else MusterError(f"{name} exited with {status}: {cause}")
    )


def read_events(log: Path, offset: int) -> tuple[list[dict[str, Any]], int]:
    """The events that a node has logged beyond this many bytes, and the offset for next time."""
    events = []
    if log.exists() and (size := log.stat().st_size) != offset:
        with log.open("rb") as file:
            # A log that has become shorter was rotated, and is read from its start.
            offset = file.seek(offset if size > offset else 0)
            for line in file:
                if line.endswith(b"}\n"):
                    events.append(json.loads(line[line.rindex(b'{"time"') :]))
                offset += len(line) * line.endswith(b"\n")
    return events, offset


def end_with_parent(parent_pid: int) -> None:
    """Have Linux send this process SIGTERM when its parent ends, even if that is by SIGKILL."""
    if _PRCTL:
        _PRCTL(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent_pid:  # The parent ended before the kernel was asked to watch it.
        os._exit(1)


class Fork(ForkServerProcess):
    """A command that the fork server runs, with the methods of `subprocess.Popen`."""

    def __init__(
        self, arguments: Sequence[object], output: Path, environment: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._command = list(map(str, arguments)), output, dict(environment)

    def run(self) -> None:
        """Turn the child into what `Children.start` would have started, and run its command."""
        sys.argv[1:], output, environment = self._command
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        end_with_parent(os.getppid())
        threading.Thread(target=_end_with_the_swarm, daemon=True).start()
        with output.open("ab") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        # `ps` and `pgrep` would otherwise show every node with the fork server's command line.
        setproctitle(" ".join(command_line(sys.argv[1:])))
        setthreadtitle(Path(sys.executable).name)
        _replace_environment(environment)
        runpy.run_module("node", run_name="__main__")

    def poll(self) -> int | None:
        return self.exitcode

    returncode = property(poll)

    def wait(self, timeout: float | None = None) -> int:
        self.join(timeout)
        if (status := self.exitcode) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout or 0)
        return status

    def send_signal(self, number: int) -> None:
        if self.pid and self.is_alive():
            with suppress(ProcessLookupError):  # It has ended, and the server will soon say so.
                os.kill(self.pid, number)


Process = subprocess.Popen[bytes] | Fork


def _end_with_the_swarm() -> None:
    """The fork server is this process's parent, and outlives the swarm while it has children."""
    if swarm := multiprocessing.parent_process():
        swarm.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _replace_environment(environment: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


def _inherited_environment() -> dict[str, str]:
    # The user's own MUSTER_* settings would point these nodes at other wallets and networks.
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("MUSTER_")}
    return inherited | {"MUSTER_STOP_TIMEOUT": "0"}  # A swarm stops as a whole: no vote is awaited.


def _ensure_fork_server() -> None:
    """It inherits this process's environment, and libraries read theirs as they load."""
    own = dict(os.environ)
    os.environ.update(_FORK_SERVER_ENVIRONMENT)
    try:
        forkserver.set_forkserver_preload(["node.rehearsal.preload"])
        forkserver.ensure_running()
    finally:
        _replace_environment(own)


class Children:
    """The processes of one swarm, which starts them here and stops them all when it ends."""

    def __init__(self) -> None:
        self._all: list[Process] = []

    def start(
        self,
        arguments: Sequence[object],
        output: Path,
        environment: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> subprocess.Popen[bytes]:
        """Run `muster ARGUMENTS` in a new Python, under the command `prefix` if there is one."""
        child = _spawn([*prefix, *command_line(arguments)], output, environment or {})
        self._keep(child)
        return child

    async def start_fork_server(self) -> None:
        """Wait until it has imported the libraries, which the first `fork` would block for."""
        _ensure_fork_server()
        await asyncio.to_thread((idle := ForkServerProcess()).start)
        await asyncio.to_thread(idle.join)

    def fork(
        self, arguments: Sequence[object], output: Path, settings: Mapping[str, str] | None = None
    ) -> Fork:
        """Run `muster ARGUMENTS` in a fork of the fork server, which computes on one thread.

        `settings` are MUSTER_* variables. Those that Python or a library reads as it loads, such
        as PYTHONPATH or ATEN_CPU_CAPABILITY, would come too late here and need `start`.
        """
        _ensure_fork_server()
        output.parent.mkdir(parents=True, exist_ok=True)
        child = Fork(
            arguments, output, _inherited_environment() | ONE_THREAD | dict(settings or {})
        )
        child.start()
        self._keep(child)
        return child

    def _keep(self, child: Process) -> None:
        self._all = [*(other for other in self._all if other.poll() is None), child]

    async def stop(self) -> None:
        """End every process. The oldest is the devnet, which stays until its nodes have gone."""
        await _stop(self._all[1:])
        await _stop(self._all[:1])


def _spawn(
    command: Sequence[str],
    output: Path,
    environment: Mapping[str, str],
) -> subprocess.Popen[bytes]:
    """Start a command in a session of its own, so that Ctrl-C reaches only this process."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("ab") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_inherited_environment() | dict(environment),
            start_new_session=True,
            preexec_fn=partial(end_with_parent, os.getpid()),
        )


async def _stop(processes: Sequence[Process]) -> None:
    """Ask the processes to end, and kill those that have not done so after a grace period."""
    for process in processes:
        process.terminate()
        process.send_signal(signal.SIGCONT)  # A stopped process cannot act on SIGTERM.
    for process in processes:
        try:
            await asyncio.to_thread(process.wait, _GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
