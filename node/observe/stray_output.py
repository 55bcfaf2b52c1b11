"""Turns what libraries print to standard error into events, so that a JSON log stays JSON."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import TextIO

from node.observe.events import Emit, Printed
from node.observe.secrecy import masked
from node.protocol.errors import printable


class _Relay(io.TextIOBase):
    """Stands in for standard error. A warning or a log record is one write, and so one event."""

    def __init__(self, real: TextIO, emit: Emit) -> None:
        self._real = real
        self.emit: Emit | None = emit

    def write(self, text: str) -> int:
        if self.emit is None:  # A library has kept hold of this stream for longer than the log.
            return self._real.write(text)
        if text.strip():
            self.emit(Printed(printable(masked(text), 2000)))
        return len(text)

    def fileno(self) -> int:
        return self._real.fileno()


@contextmanager
def captured(emit: Emit) -> Iterator[None]:
    """`emit` may be called from any thread, and must not itself write to `sys.stderr`."""
    relay = _Relay(real := sys.stderr, emit)
    # A handler that a library made on import holds the stream of that moment.
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is real:
                handler.setStream(relay)
    try:
        with redirect_stderr(relay):
            yield
    finally:
        relay.emit = None
