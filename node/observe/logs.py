"""Events as lines: text for a person at a terminal, and JSON for everything else."""

import json
import logging
import sys
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from node.observe.events import Detail, Event
from node.protocol.errors import printable

FILE_BYTES = 8 << 20


class _QuietFile(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the line, which standard error also has. The default prints a traceback for each."""


class Log:
    """Writes to standard error, and to a file of which one older part is kept."""

    def __init__(self, path: Path) -> None:
        self._file = _QuietFile(path, maxBytes=FILE_BYTES, backupCount=1, encoding="utf-8")
        self._stream, self._terminal = sys.stderr, sys.stderr.isatty()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Detail):
            return
        now, text = datetime.now(UTC), printable(event.text(), 2000)
        head = {"time": now.isoformat(timespec="milliseconds"), "level": event.level}
        line = json.dumps(head | {"event": event.name, "message": text} | asdict(event))
        self._file.handle(logging.makeLogRecord({"msg": line}))
        if self._terminal:
            line = f"{now.astimezone():%H:%M:%S} {event.level:<7} {text}"
        with suppress(OSError):  # A closed pipe or a full disk must not stop the node.
            self._stream.write(f"{line}\n")  # In one piece, since threads log too.
            self._stream.flush()
