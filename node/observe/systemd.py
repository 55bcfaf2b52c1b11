"""The sd_notify protocol: datagrams to the socket that systemd names, if it names one."""

import asyncio
import os
import socket
from contextlib import suppress

from node.observe.board import Board
from node.observe.events import Entered, Event, Finishing, Serving, Stopped, Trouble

_EXIT_SECONDS = 30
"""What systemd is asked to allow for closing down, after a validator's last vote."""


class Notifier:
    """An event sink that tells systemd when the node is ready, what it does, and that it lives."""

    def __init__(self, board: Board) -> None:
        self._board = board
        name = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + name[1:] if name.startswith("@") else name

    def __call__(self, event: Event) -> None:
        match event:
            case Serving():  # Before joining, or an outage would count as a failed start.
                self._send("READY=1\nSTATUS=starting")
            case Entered():
                self._send(f"STATUS=round {event.round}: {event.phase}")
            case Trouble() if not self._board.in_sync:
                self._send(f"STATUS={event.text()}")
            case Finishing():
                micros = round((event.seconds + _EXIT_SECONDS) * 1e6)
                self._send(f"EXTEND_TIMEOUT_USEC={micros}\nSTATUS={event.text()}")
            case Stopped():
                self._send("STOPPING=1")

    async def keep_alive(self) -> None:
        """Feed systemd's watchdog from the event loop, while the main loop makes progress."""
        limit, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
        while limit.isdecimal() and int(limit) and os.environ.get("WATCHDOG_PID", pid) == pid:
            if self._board.healthy():
                self._send("WATCHDOG=1")
            await asyncio.sleep(int(limit) / 4e6)

    def _send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
                link.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
