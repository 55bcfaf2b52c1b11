"""Keeps p2pd from dialling any address but those that it was given.

Each peer tells p2pd its addresses through libp2p's identify, and p2pd tries them all whenever it
dials that peer again. So a peer could point it at this node's own network. p2pd has no setting
against that, and so the kernel is made to ask before each of its connections: see `confine.py`.
"""

import asyncio
import errno
import fcntl
import logging
import os
import select
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory

from node.protocol.commitment import Address

# These are from the kernel's <linux/seccomp.h>.
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_QUESTION = struct.Struct("Q32xQQ24x")
"""Its id, and the second and third argument of `connect`: where the address is, and its length."""
_ANSWER = struct.Struct("QqiI")


class DialGuard:
    """For one process: start it under `command`, then call `watch`, and `close` once it is gone."""

    def __init__(self, allows: Callable[[Address], bool]) -> None:
        self._allows, self._opened = allows, ExitStack()
        self._folder = TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(path := f"{self._folder.name}/guard")
        self._memory: int | None = None
        script = Path(__file__).with_name("confine.py")
        self.command = [sys.executable, "-I", "-S", str(script), path]

    def watch(self, pid: int) -> None:
        """Where the system cannot guard it, the process dials freely: a node must reach peers."""
        said, listeners, *_ = socket.recv_fds(self._socket, 1024, 1)
        self._close_socket()
        if not listeners:
            return _warn(said.decode())
        self._opened.callback(os.close, listeners[0])
        try:
            self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
            self._opened.callback(os.close, self._memory)
        except OSError as error:
            _warn(f"its memory cannot be read: {error.strerror}")
        loop = asyncio.get_running_loop()
        loop.add_reader(listeners[0], self._answer, listeners[0])
        self._opened.callback(loop.remove_reader, listeners[0])

    def close(self) -> None:
        self._close_socket()
        self._opened.close()

    def _close_socket(self) -> None:
        self._socket.close()
        self._folder.cleanup()

    def _answer(self, listener: int) -> None:
        (poll := select.poll()).register(listener)
        events = dict(poll.poll(0)).get(listener, 0)
        if events & select.POLLHUP:  # The process is gone, and receiving could wait for ever.
            self.close()
        elif events & select.POLLIN:
            with suppress(OSError):  # A signal has interrupted the call, which will be made again.
                fcntl.ioctl(listener, _RECEIVE, question := bytearray(_QUESTION.size))
                number, where, length = _QUESTION.unpack(question)
                verdict = (0, _CONTINUE) if self._approves(where, length) else (-errno.EACCES, 0)
                fcntl.ioctl(listener, _SEND, _ANSWER.pack(number, 0, *verdict))

    def _approves(self, where: int, length: int) -> bool:
        if self._memory is None:
            return True
        raw = os.pread(self._memory, length, where)
        by_family: dict[int, bytes] = {socket.AF_INET: raw[4:8], socket.AF_INET6: raw[8:24]}
        ip = by_family.get(int.from_bytes(raw[:2], sys.byteorder))
        return not ip or self._allows(Address(ip_address(ip), int.from_bytes(raw[2:4])))


def _warn(cause: str) -> None:
    logging.getLogger(__name__).warning(
        "p2pd cannot be confined here (%s), so a peer could have it dial this machine's network. "
        "Allow the seccomp system call, or keep the node from that network with a firewall.",
        cause,
    )
