"""An operator's own deny list: one hotkey or coldkey a line, and `#` for comments."""

from pathlib import Path

from node.store.files import write_bytes
from node.text import decode_text


class DenyList:
    """The keys that a node refuses to talk to, as `muster deny` keeps them in a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._version: object = None
        self._keys: frozenset[str] = frozenset()

    def keys(self) -> frozenset[str]:
        """The denied keys. The file is read again when it changes, so no restart is needed."""
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return frozenset()
        if (version := (found.st_ino, found.st_mtime_ns, found.st_size)) != self._version:
            self._keys = frozenset(filter(None, map(_key, self._lines())))
            self._version = version
        return self._keys

    def add(self, key: str) -> None:
        if key not in self.keys():
            self._write([*self._lines(), key])

    def remove(self, key: str) -> None:
        self._write([line for line in self._lines() if _key(line) != key])

    def _lines(self) -> list[str]:
        if not self._path.exists():
            return []
        # Keys are ASCII, so a comment in any encoding must not stop a running node.
        return decode_text(self._path.read_bytes(), self._path, errors="replace").splitlines()

    def _write(self, lines: list[str]) -> None:
        write_bytes(self._path, "".join(f"{line}\n" for line in lines).encode())


def _key(line: str) -> str:
    return line.partition("#")[0].strip()
