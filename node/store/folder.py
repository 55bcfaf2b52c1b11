"""A node's folder."""

import fcntl
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from node.protocol.errors import ConfigError, Malformed
from node.protocol.record import Head, Record
from node.protocol.spec import Run
from node.protocol.wire import FORMAT, Verify, require_format, unseal
from node.reduce.layout import Layout
from node.reduce.state import State, digest_tensors
from node.reduce.vectors import TENSOR, spill, strides
from node.store.files import Tensors, read_tensors, write_bytes, write_tensors, write_vector


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "store.sqlite"
        self.genesis = path / "genesis"
        self.identity = path / "peer.key"
        self.deny = path / "deny.txt"
        self.log = path / "log.jsonl"
        self.pid = path / "pid"
        self.role = path / "role"
        self.tokens = path / "tokens"
        self.devices = path / "model_device_summary.json"
        self.http = path / "http"
        self.paused = path / "paused"
        self.state = path / "state.safetensors"
        self.work = path / "work.safetensors"
        self._scratch = path / "scratch"
        self.vectors = self._scratch / "vectors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuses a second process. The kernel releases the lock however this one ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("w")
        except OSError as error:
            raise ConfigError(f"cannot use the folder {self.path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"the folder {self.path} is in use by another process") from None
            shutil.rmtree(self._scratch, ignore_errors=True)
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            try:
                yield
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def in_use(self) -> bool:
        """Whether the pid file's process lives. Trying the lock could turn a starting node away."""
        try:
            pid = int(self.pid.read_text())
            os.kill(pid, 0)
            stat = Path(f"/proc/{pid}/stat")
            return not (stat.exists() and stat.read_text().rpartition(") ")[2].startswith("Z"))
        except (OSError, ValueError):
            return False

    def write_pid(self) -> None:
        write_bytes(self.pid, f"{os.getpid()}\n".encode())

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def size_without_database(self) -> int:
        files = (*self.path.glob("*.safetensors"), *self.genesis.rglob("*"), *self.tokens.glob("*"))
        return sum(file.stat().st_size for file in files)

    def save_state(self, head: Head, state: State) -> None:
        """The record and its state share a file, so they can never be out of step."""
        assert head.record
        tensors = {"weights": state.weights, "momentum": state.momentum}
        _save(self.state, tensors, {"record": head.record.raw.decode()})

    def load_state(self, run: Run, layout: Layout, verify: Verify) -> tuple[Head, State]:
        tensors, notes = _load(self.state)
        head = Head(run, unseal(Record, notes.get("record", "").encode(), verify))
        vectors = [t for t in map(tensors.get, ("weights", "momentum")) if t is not None]
        whole = [(v.shape, v.dtype.name) for v in vectors] == [((layout.size,), "float32")] * 2
        if whole and (state := State(layout, *vectors)).digest == head.state:
            return head, state
        raise Malformed(f"{self.state} does not match its record")

    def save_work(self, tensors: Tensors, manifest: bytes) -> None:
        _save(
            self.work, tensors, {"manifest": manifest.decode(), "digest": digest_tensors(tensors)}
        )

    def load_work(self) -> tuple[Tensors, bytes]:
        tensors, notes = _load(self.work)
        if notes.get("digest") != digest_tensors(tensors):
            raise Malformed(f"{self.work} does not match its digest")
        return tensors, notes.get("manifest", "").encode()


def _save(path: Path, tensors: Tensors, notes: dict[str, str]) -> None:
    """Long vectors are files of their own, which count once this one names them."""
    long = {n: t for n, t in tensors.items() if t.ndim == 1 and t.nbytes > spill.above_bytes}
    outside: dict[str, str | int] = {}
    written = []
    try:
        for name, vector in long.items():
            if any(vector[where].view(np.uint32).any() for where in strides(len(vector))):
                written.append(path.with_name(f"{path.stem}-{secrets.token_hex(8)}{path.suffix}"))
                write_vector(written[-1], vector)
                outside[name] = written[-1].name
            else:
                outside[name] = len(vector)
        inside = {name: tensor for name, tensor in tensors.items() if name not in long}
        write_tensors(path, inside, notes | {"muster": str(FORMAT), "vectors": json.dumps(outside)})
        written = [f for f in path.parent.glob(f"{path.stem}-*{path.suffix}") if f not in written]
    finally:
        for file in written:
            file.unlink(missing_ok=True)


def _load(path: Path) -> tuple[Tensors, dict[str, str]]:
    tensors, notes = read_tensors(path)
    version = notes.get("muster", "")
    require_format(int(version) if version.isdecimal() else None, str(path))
    try:
        for name, where in json.loads(notes["vectors"]).items():
            if isinstance(where, int):
                tensors[name] = np.zeros(where, np.float32)
            else:
                tensors[name] = read_tensors(path.with_name(where))[0][TENSOR]
    except (ValueError, KeyError, MemoryError):
        raise Malformed(f"{path} does not name its vectors") from None
    return tensors, notes
