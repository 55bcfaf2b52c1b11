"""The client of the fork server, `node.cli.fork_server`, and the messages between the two.

A forked command is the server's child and not ours, so only the server can learn its exit status.
It reports each one, and `ForkedProcess` presents that with the methods of `subprocess.Popen`.
"""

import asyncio
import math
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from node.protocol.errors import MusterError

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Request:
    """Asks the server to run `muster ARGUMENTS`, with its output appended to a file."""

    arguments: list[str]
    output: Path
    settings: dict[str, str]
    """MUSTER_* variables to add to the environment."""


@dataclass(frozen=True)
class Ready:
    """The server has imported the libraries, and now answers requests at once."""


@dataclass(frozen=True)
class Forked:
    """The server's answer to a request."""

    pid: int


@dataclass(frozen=True)
class Exited:
    """A child of the server has ended. A negative status is the signal that ended it."""

    pid: int
    status: int


class ForkServer:
    """A running fork server, as `Children` sees it. Any thread may ask it about a child."""

    def __init__(self, process: subprocess.Popen[bytes], connection: Connection, log: Path) -> None:
        self.process, self._connection, self._log = process, connection, log
        self._running: dict[int, ForkedProcess] = {}
        self._lock = threading.Lock()

    async def ready(self) -> None:
        """Wait until the server has imported the libraries."""
        while not self._connection.poll():
            await asyncio.sleep(_POLL_SECONDS)
        if not isinstance(self._receive(), Ready):
            raise self._ended()

    def fork(self, request: Request) -> "ForkedProcess":
        with self._lock:
            with suppress(ConnectionError):  # Receiving will find that the server has ended.
                self._connection.send(request)
            while message := self._receive():
                if isinstance(message, Forked):
                    self._running[message.pid] = child = ForkedProcess(message.pid, self)
                    return child
        raise self._ended()

    def collect_exits(self) -> None:
        """Set the `returncode` of each child that has ended, without waiting for any."""
        with self._lock:
            while self._running and self._connection.poll():
                self._receive()

    def _receive(self) -> Ready | Forked | Exited | None:
        """Take the next message, and note an exit. None means that the server has ended."""
        try:
            message: Ready | Forked | Exited = self._connection.recv()
        except (EOFError, ConnectionError):
            # The kernel sends SIGTERM to the server's children, and nobody is left to say more.
            while self._running:
                self._running.popitem()[1].returncode = -signal.SIGTERM
            return None
        if isinstance(message, Exited):
            self._running.pop(message.pid).returncode = message.status
        return message

    def _ended(self) -> MusterError:
        return MusterError(f"the fork server exited with {self.process.wait()}: see {self._log}")


class ForkedProcess:
    """A child of the fork server. Its methods behave as those of `subprocess.Popen` do."""

    def __init__(self, pid: int, server: ForkServer) -> None:
        self.pid, self._server = pid, server
        self.returncode: int | None = None

    def poll(self) -> int | None:
        self._server.collect_exits()
        return self.returncode

    def wait(self, timeout: float = math.inf) -> int:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(_POLL_SECONDS)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):  # It has ended, and the report is on its way.
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
