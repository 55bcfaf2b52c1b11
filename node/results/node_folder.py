"""What a node's own folder holds of a run, read without a chain or a Hub."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from node.chain.keys import verify
from node.exchange.state import State
from node.exchange.vectors import DEFAULT_ALLOCATOR
from node.protocol.errors import ConfigError
from node.protocol.head import Head
from node.protocol.run import Run
from node.publishing import archive
from node.results import replay
from node.results.ledger import Ledger
from node.results.published import require_parent
from node.store import checkpoint
from node.store.database import Database
from node.store.folder import Folder

_RECORDS_AT_ONCE = 16


@dataclass(frozen=True)
class NodeFolder:
    """The node may be running or stopped. Nothing in its folder is changed."""

    folder: Folder
    run: Run

    @classmethod
    def find(cls, path: Path, wanted: str | None = None) -> "NodeFolder | None":
        """The run whose id begins as `wanted` does: the present one, or one that was put away."""
        for folder in map(Folder, (path, *sorted(Folder(path).earlier_runs.glob("*")))):
            if folder.database.is_file() and (folder.genesis / checkpoint.RUN).is_file():
                run = checkpoint.read_run(folder.genesis)
                if run.id.startswith((wanted or "").strip().lower()):
                    return cls(folder, run)
        return None

    @contextmanager
    def database(self) -> Iterator[Database]:
        with closing(Database(self.folder.database, read_only=True)) as database:
            yield database

    def head(self) -> Head:
        with self.database() as database:
            return Head(self.run, next(iter(database.decided(0, 1, newest=True)), None))

    def ledger(self) -> Ledger | None:
        """None unless the folder holds every record since the start."""
        found = Ledger(self.run)
        with self.database() as database:
            while records := database.decided(found.head.round, _RECORDS_AT_ONCE):
                for record in records:
                    if record.body.parent_round > found.head.round:
                        return None
                    found.add(record)
        return found

    def last_state(self) -> tuple[Head, State]:
        """A node that was stopped while it saved holds a record that is newer than its state."""
        head, state = Head(self.run), archive.read_genesis(self.folder.genesis, self.run.id)[1]
        if self.folder.state.exists():
            head, saved = self.folder.load_state(self.run, state.layout, verify)
            # The folder's own allocator would put a large model's next state into the folder.
            state = State(saved.layout, saved.weights, saved.momentum, DEFAULT_ALLOCATOR)
        with self.database() as database:
            for record in database.decided(head.round, _RECORDS_AT_ONCE):
                if record.body.parent_round > head.round:  # It was catching up from a checkpoint.
                    break
                require_parent(record.body, head.pointer)
                state = replay.apply(head, state, record.body, database.piece)
                head = Head(self.run, record)
        return head, state

    def write_checkpoint(self, out: Path) -> Head:
        """The last decided state as a checkpoint, which nobody signs."""
        head, state = self.last_state()
        if not (head.record or head.carried):
            raise ConfigError(f"the node in {self.folder.path} has seen no round decided yet")
        checkpoint.write_state(out, self.folder.genesis, head, state)
        return head
