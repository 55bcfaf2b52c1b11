"""A node's folder, which holds all that it needs to resume after a restart."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from node.exchange.layout import Layout
from node.exchange.state import State
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator
from node.old_formats.reading import read_record
from node.protocol.errors import ConfigError, Malformed
from node.protocol.head import Head
from node.protocol.run import Run
from node.protocol.wire import Verify
from node.store.files import Tensors, write_bytes
from node.store.snapshot import Snapshot


class Folder:
    """Names every file in the folder, locks it, and saves the state and a miner's work."""

    def __init__(
        self,
        path: Path,
        vector_bytes: int = DEFAULT_ALLOCATOR.above_bytes,
        memory: Callable[[], tuple[int, int]] | None = None,
    ) -> None:
        """Vectors above `vector_bytes` are kept in files here, unless `memory` shows plenty."""
        self.path = path
        self.database = path / "store.sqlite"
        self.genesis = path / "genesis"
        self.identity = path / "peer.key"
        self.deny = path / "deny.txt"
        self.log = path / "log.jsonl"
        self.pid = path / "pid"
        self.role = path / "role"
        self.tokens = path / "tokens"
        self.shared_data = path / "shared-data"
        self.earlier_runs = path / "earlier-runs"
        self.devices = path / "model_device_summary.json"
        self.http = path / "http"
        self.paused = path / "paused"
        self.state = path / "state.safetensors"
        self.work = path / "work.safetensors"
        self.steps = path / "steps.safetensors"
        self.manifest = path / "manifest.json"
        self._scratch = path / "scratch"
        self.vectors = self._scratch / "vectors"
        self.allocator = Allocator(self.vectors, vector_bytes, memory)
        self._state = Snapshot(self.state, self.allocator)
        self._work = Snapshot(self.work, self.allocator)
        self._steps = Snapshot(self.steps, self.allocator)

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
            except OSError as error:
                raise ConfigError(
                    f"the volume of {self.path} has no file locks ({error.strerror}), which keep "
                    "two processes from damaging the folder. Put `folder` on a local disk."
                ) from None
            shutil.rmtree(self._scratch, ignore_errors=True)
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            for snapshot in (self._state, self._work, self._steps):
                snapshot.sweep()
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

    def is_ours(self) -> bool:
        """False if it is another user's, whose node could not change the files that we made."""
        return not self.path.exists() or self.path.stat().st_uid == os.geteuid()

    def write_pid(self) -> None:
        write_bytes(self.pid, f"{os.getpid()}\n".encode())

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def put_away(self, run_id: str) -> None:
        """Move the files of the run that this folder holds into a subfolder. Nothing is deleted."""
        (shelf := self.earlier_runs / run_id[:12]).mkdir(parents=True, exist_ok=True)
        files = (*self.path.glob(f"{self.database.stem}.*"), *self.path.glob("*.safetensors"))
        for file in (*files, self.genesis):  # The last one marks the work as done.
            file.replace(shelf / file.name)

    def size_without_database(self) -> int:
        files = (*self.path.glob("*.safetensors"), *self.genesis.rglob("*"), *self.tokens.glob("*"))
        total = 0
        for file in files:
            with suppress(FileNotFoundError):  # A save may be replacing it.
                total += file.stat().st_size
        return total

    def save_state(self, head: Head, state: State) -> None:
        """The record and its state share a file, so they can never be out of step."""
        assert head.record
        tensors = {"weights": state.weights, "momentum": state.momentum}
        self._state.save(tensors, {"record": head.record.raw.decode()})

    def load_state(self, run: Run, layout: Layout, verify: Verify) -> tuple[Head, State]:
        tensors, notes = self._state.load()
        head = Head(run, read_record(notes.get("record", "").encode(), verify))
        vectors = [t for t in map(tensors.get, ("weights", "momentum")) if t is not None]
        whole = [(v.shape, v.dtype.name) for v in vectors] == [((layout.size,), "float32")] * 2
        if whole:
            state = State(layout, vectors[0], vectors[1], self.allocator)
            if state.digest == head.state:
                return head, state
        raise Malformed(f"{self.state} does not match its record")

    def save_work(self, tensors: Tensors, manifest: bytes) -> None:
        self._work.save_with_digest(tensors, {"manifest": manifest.decode()})

    def load_work(self) -> tuple[Tensors, bytes]:
        tensors, notes = self._work.load_checked()
        return tensors, notes.get("manifest", "").encode()

    def save_steps(self, tensors: Tensors, steps: bytes) -> None:
        self._steps.save_with_digest(tensors, {"steps": steps.decode()})

    def load_steps(self) -> tuple[Tensors, bytes]:
        tensors, notes = self._steps.load_checked()
        return tensors, notes.get("steps", "").encode()

    def drop_steps(self) -> None:
        if self.steps.exists():
            self.steps.unlink()
            self._steps.sweep()
