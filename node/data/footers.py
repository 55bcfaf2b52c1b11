"""Parquet footers of remote files, kept so that each is downloaded once.

A footer says where a file's row groups are. Those of a large data set take a megabyte each, and
several times that once parsed, so all are kept on disk and only the last few in memory.
"""

import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from node.data.formats import parquet
from node.protocol.wire import digest_of

PARSED = 16
MAX_DISK_BYTES = 2 << 30
_DIGEST_CHARACTERS = 64


class Footers:
    """May be used from several threads."""

    def __init__(self, folder: Path | None) -> None:
        """With no folder, they are kept only as long as this object."""
        if folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="muster-footers-")
            folder = Path(self._temporary.name)
        self._folder, self._lock = folder, threading.Lock()
        self._parsed: LRUCache[str, Any] = LRUCache(PARSED)
        self._used = sum(file.stat().st_size for file in folder.glob("*"))

    def get(self, key: str, stream: Any) -> Any:
        """The footer of the file that `key` names, which is read from `stream` if need be."""
        with self._lock:
            footer = self._parsed.get(key)
        if footer is None and (footer := self._read(key)) is None:
            footer = parquet.Table(stream).footer
            self._write(key, footer)
        with self._lock:
            self._parsed[key] = footer
        return footer

    def _read(self, key: str) -> Any:
        """A damaged copy counts as none. It would give this node other data than its peers."""
        with suppress(OSError):
            kept = (self._folder / key).read_bytes()
            digest, raw = kept[:_DIGEST_CHARACTERS], kept[_DIGEST_CHARACTERS:]
            if digest == digest_of(raw).encode():
                return parquet.footer_from_bytes(raw)
        return None

    def _write(self, key: str, footer: Any) -> None:
        raw = parquet.footer_to_bytes(footer)
        with self._lock, suppress(OSError):  # On a full disk, it is just downloaded again.
            if self._used + len(raw) <= MAX_DISK_BYTES:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._used += (self._folder / key).write_bytes(digest_of(raw).encode() + raw)
