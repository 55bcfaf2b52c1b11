"""Runs `muster` commands as processes that do not outlive the process that asked for them.

A command either gets a new Python, as it does when an operator types it, or is forked from a fork
server that has already imported the heavy libraries. Either way it has its own pid, session and
command line, and can be signalled by hand.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

from node.rehearsal.forking import ForkedProcess, ForkServer, Request

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
"""The environment of a node that shares the machine's cores with the rest of a swarm."""

_FORK_SERVER_ENVIRONMENT = ONE_THREAD | {
    # huggingface_hub reads this on import, which in the fork server comes before `main` sets it.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # torch's usual check for a GPU starts CUDA, after which no forked child could use one.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # A child writes its command line over the environment's memory, so that must be long enough.
    "ROOM_FOR_COMMAND_LINE": " " * 4096,
}
_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_GRACE_SECONDS = 15

Process = subprocess.Popen[bytes] | ForkedProcess


def command_line(arguments: Sequence[object]) -> list[str]:
    """The command that runs `muster ARGUMENTS` with this Python."""
    return [sys.executable, "-P", "-m", "node", *map(str, arguments)]


def end_with_parent(parent_pid: int) -> None:
    """Have Linux send this process SIGTERM when its parent ends, even if that is by SIGKILL."""
    if _PRCTL:
        _PRCTL(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent_pid:  # The parent ended before the kernel was asked to watch it.
        os._exit(1)


class Children:
    """The processes of one swarm, which starts them here and stops them all when it ends."""

    def __init__(self) -> None:
        self._all: list[Process] = []
        self._fork_server: ForkServer | None = None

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

    async def start_fork_server(self, output: Path) -> None:
        """Start the server that `fork` needs, and wait until it has imported the libraries."""
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", "node.cli.fork_server", str(theirs.fileno())]
            process = _spawn(command, output, _FORK_SERVER_ENVIRONMENT, [theirs.fileno()])
        self._fork_server = ForkServer(process, ours, output)
        await self._fork_server.ready()

    def fork(
        self, arguments: Sequence[object], output: Path, settings: Mapping[str, str] | None = None
    ) -> ForkedProcess:
        """Run `muster ARGUMENTS` in a fork of the fork server, which computes on one thread.

        `settings` are MUSTER_* variables. Those that Python or a library reads as it loads, such
        as PYTHONPATH or ATEN_CPU_CAPABILITY, would come too late here and need `start`.
        """
        assert self._fork_server, "start_fork_server comes first"
        output.parent.mkdir(parents=True, exist_ok=True)
        request = Request(list(map(str, arguments)), output, dict(settings or {}))
        child = self._fork_server.fork(request)
        self._keep(child)
        return child

    def _keep(self, child: Process) -> None:
        self._all = [*(other for other in self._all if other.poll() is None), child]

    async def stop(self) -> None:
        """End every process. The oldest is the devnet, which stays until its nodes have gone."""
        await _stop(self._all[1:])
        await _stop(self._all[:1])
        if self._fork_server:
            await _stop([self._fork_server.process])


def _spawn(
    command: Sequence[str],
    output: Path,
    environment: Mapping[str, str],
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Start a command in a session of its own, so that Ctrl-C reaches only this process."""
    # The user's own MUSTER_* settings would point these nodes at other wallets and networks.
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("MUSTER_")}
    inherited["MUSTER_STOP_TIMEOUT"] = "0"  # A swarm stops as a whole, so no vote is worth a wait.
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("ab") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=inherited | dict(environment),
            pass_fds=pass_fds,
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
