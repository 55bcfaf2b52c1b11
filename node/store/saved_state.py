"""Keeping the agreed state on disk, without writing all of it every round.

A state is some 30 times as large as the aggregate that leads to it, and the outer step gives the
same bits whenever it is taken. So a large state is written only every few rounds. In between, the
records and their aggregates stand for it, and a node that starts takes their outer steps again.
"""

from contextlib import suppress

from node.exchange.layout import Vector
from node.exchange.state import State
from node.exchange.vectors import file_of
from node.old_formats.reading import exchange_of
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.record import Outcome, Record
from node.store.database import Database
from node.store.folder import Folder

SAVED_BYTES_A_ROUND = 256_000_000
"""Saves are spaced so that each vector adds about so much to the disk's wear."""
MOST_ROUNDS_BETWEEN_SAVES = 8
"""It bounds the outer steps that a start has to take, and the aggregates that are kept for that."""
_SECURED = "secured_round"


def rounds_between_saves(vector: Vector) -> int:
    return min(MOST_ROUNDS_BETWEEN_SAVES, 1 + vector.nbytes // SAVED_BYTES_A_ROUND)


def state_spacing(state: State) -> int:
    """A state that lives in files is written to the disk anyway, so saving it costs nothing."""
    in_files = file_of(state.weights) and file_of(state.momentum)
    return 1 if in_files else rounds_between_saves(state.weights)


class SavedState:
    """The state in the folder's file, and the records in the database that lead on from it."""

    def __init__(self, folder: Folder, database: Database) -> None:
        self._folder, self._database = folder, database
        self.round = 0
        """That of the state in the file. The later aggregates and records must not be pruned."""
        self._since: list[Record] = []
        self._newest = ""
        """The digest of the newest head that a restart would come back to."""

    def replayed(self, head: Head, state: State) -> tuple[Head, State]:
        """The newest head and state that were saved, given those of the file or of genesis.

        If an aggregate is lost or damaged, it stops short, and the node then catches up.
        """
        self.round, database = head.round, self._database
        with suppress(Unavailable, Malformed):
            last = database.number(_SECURED)
            for record in database.decided(head.round, MOST_ROUNDS_BETWEEN_SAVES):
                if (body := record.body).round > last or body.parent != head.digest:
                    break
                following = exchange_of(head.run, body).apply(state, body, database.piece)
                if following.digest != body.state:
                    break
                head, state = Head(head.run, record), following
                self._since.append(body)
        self._newest = head.digest
        return head, state

    def save(self, head: Head, state: State) -> None:
        """Make this state outlast a power cut. Its record must be in the database."""
        assert head.record
        since = [*self._since, head.record.body]
        if self._can_replay(head, state, since):
            self._database.keep_as_aggregate(head.record.body.aggregate, head.round)
            self._database.set_number(_SECURED, head.round)
            self._database.flush(head.round, aggregate=True)
            self._since = since
        else:
            self._folder.save_state(head, state)
            self.round, self._since = head.round, []
        self._newest = head.digest

    def _can_replay(self, head: Head, state: State, since: list[Record]) -> bool:
        """A run's last state is always written. So is one whose aggregates are not compressed."""
        if head.final or since[-1].rewind or head.run.spec_in(head.round).exchange.codec == "fp32":
            return False
        pieces = [d for each in since if each.outcome is Outcome.APPLIED for d in each.aggregate]
        return (
            since[-1].parent == self._newest
            and len(since) < state_spacing(state)
            and not self._database.lacking(pieces)
        )
