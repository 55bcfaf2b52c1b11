"""Documents and pieces, by digest. SQLite holds the documents, and says where each piece lies."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from node.old_formats.reading import read_record
from node.protocol import formats
from node.protocol.errors import Malformed, Unavailable
from node.protocol.record import Record
from node.protocol.voids import Cause, VoidRound
from node.protocol.wire import Signed, Statement, digest_of, unseal
from node.store.spool import Shelf, Spool

D = TypeVar("D", bound=Statement)

KEPT_RECORDS = 1000
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 4194304;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS documents (digest TEXT PRIMARY KEY, round INTEGER, raw BLOB);
CREATE TABLE IF NOT EXISTS decided (round INTEGER PRIMARY KEY, raw BLOB);
CREATE TABLE IF NOT EXISTS pieces (
    digest TEXT PRIMARY KEY, round INTEGER, aggregate INTEGER, start INTEGER, size INTEGER);
CREATE INDEX IF NOT EXISTS pieces_by_round ON pieces (round, aggregate);
CREATE TABLE IF NOT EXISTS numbers (name TEXT PRIMARY KEY, value INTEGER);
CREATE TABLE IF NOT EXISTS voids (round INTEGER PRIMARY KEY, cause TEXT, detail TEXT);
PRAGMA user_version = {formats.DATABASE.newest};
"""


class Database:
    """A node's store of recent documents and pieces, which any thread may use."""

    def __init__(self, path: Path, read_only: bool = False) -> None:
        self._lock = threading.Lock()
        # The spool has its own lock, so that the event loop's queries never wait for a large file.
        self._spool, self._spooling = Spool(path.with_suffix(".pieces")), threading.RLock()
        self._path = path
        target = path.resolve().as_uri() + "?mode=ro" if read_only else path
        self._db = sqlite3.connect(target, check_same_thread=False, uri=read_only)
        try:
            formats.DATABASE.require(
                self._db.execute("PRAGMA user_version").fetchone()[0] or 1, str(path)
            )
            if not read_only:
                if self._db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                    raise sqlite3.DatabaseError("it fails its integrity check")
                self._db.executescript(_SCHEMA)
                self._forget_unwritten()
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot open {path}: {error}") from None
        except sqlite3.DatabaseError as error:
            self._db.close()
            raise Malformed(f"{path} is damaged: {error}") from None

    def _shelves(self) -> list[Shelf]:
        with self._transaction() as db:
            return [
                Shelf(*row) for row in db.execute("SELECT DISTINCT round, aggregate FROM pieces")
            ]

    def _forget_unwritten(self) -> None:
        """Drop the rows of pieces whose bytes were lost in a power cut."""
        query = "DELETE FROM pieces WHERE round = ? AND aggregate = ? AND start + size > ?"
        for shelf in self._shelves():
            self._one(query, *shelf, self._spool.length(shelf))

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.DatabaseError as error:
            raise OSError(f"{self._path}: {error}") from None

    def _one(self, query: str, *values: object) -> Any:
        with self._transaction() as db:
            row = db.execute(query, values).fetchone()
        return row[0] if row else None

    def add_document(self, signed: Signed[Any], round_number: int) -> None:
        row = signed.digest, round_number, signed.raw
        self._one("INSERT OR REPLACE INTO documents VALUES (?, ?, ?)", *row)

    def raw_document(self, digest: str) -> bytes | None:
        raw: bytes | None = self._one("SELECT raw FROM documents WHERE digest = ?", digest)
        return raw

    def document(self, model: type[D], digest: str) -> Signed[D] | None:
        try:
            return unseal(model, self.raw_document(digest) or b"", None, digest)
        except Malformed:
            return None

    def add_decided(self, record: Signed[Record]) -> None:
        self.add_document(record, record.body.round)
        self._one("INSERT OR REPLACE INTO decided VALUES (?, ?)", record.body.round, record.raw)

    def decided(self, after: int, limit: int, newest: bool = False) -> list[Signed[Record]]:
        """The oldest, or the newest, decided records after a round, in ascending order."""
        order = "DESC" if newest else "ASC"
        query = f"SELECT round, raw FROM decided WHERE round > ? ORDER BY round {order} LIMIT ?"
        with self._transaction() as db:
            rows = db.execute(query, (after, limit)).fetchall()
        return [read_record(raw, None) for _, raw in sorted(rows)]

    def add_void(self, void: VoidRound) -> None:
        self._one(
            "INSERT OR IGNORE INTO voids VALUES (?, ?, ?)", void.round, void.cause, void.detail
        )
        self._one("DELETE FROM voids WHERE round <= ?", void.round - KEPT_RECORDS)

    def voids(self) -> list[VoidRound]:
        """The void rounds that this node has seen, oldest first."""
        # The table is made when a node opens the file, and a reader may come first.
        if not self._one("SELECT 1 FROM sqlite_master WHERE name = 'voids'"):
            return []
        with self._transaction() as db:
            rows = db.execute("SELECT round, cause, detail FROM voids ORDER BY round").fetchall()
        return [VoidRound(number, Cause(cause), detail) for number, cause, detail in rows]

    def add_pieces(
        self, pieces: Iterable[bytes], round_number: int, aggregate: bool = False
    ) -> None:
        for data in pieces:
            self.add_piece(digest_of(data), data, round_number, aggregate)

    def add_piece(
        self, digest: str, data: bytes, round_number: int, aggregate: bool = False
    ) -> None:
        """For a caller that has just checked the digest."""
        shelf = Shelf(round_number, aggregate)
        with self._spooling:
            if held := self._place(digest):  # It is kept for the longer of its two uses.
                shelf = Shelf(max(held[0].round, round_number), held[0].aggregate or aggregate)
            if not held or shelf != held[0] or self._spool.read(*held) != data:
                row = digest, *shelf, self._spool.append(shelf, data), len(data)
                self._one("INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?, ?)", *row)

    def keep_as_aggregate(self, digests: Iterable[str], round_number: int) -> None:
        """Some may be held only as an update's, or as an older aggregate's, which go sooner."""
        for digest in digests:
            held = self._place(digest)
            if held and held[0] != Shelf(round_number, True) and (data := self.find_piece(digest)):
                self.add_piece(digest, data, round_number, aggregate=True)

    def flush(self, round_number: int, aggregate: bool = False) -> None:
        """Make a round's updates or its aggregate, and all rows, outlast a power cut."""
        self._spool.flush(Shelf(round_number, aggregate))
        self._one("PRAGMA wal_checkpoint")

    def _place(self, digest: str) -> tuple[Shelf, int, int] | None:
        query = "SELECT round, aggregate, start, size FROM pieces WHERE digest = ?"
        with self._transaction() as db:
            row = db.execute(query, (digest,)).fetchone()
        return (Shelf(row[0], row[1]), row[2], row[3]) if row else None

    def has_piece(self, digest: str) -> bool:
        return bool(self._one("SELECT 1 FROM pieces WHERE digest = ?", digest))

    def lacking(self, digests: Sequence[str]) -> list[str]:
        """Those of these pieces that are not held, in order. It takes one query."""
        query = (
            "SELECT value FROM json_each(?) "
            "WHERE NOT EXISTS (SELECT 1 FROM pieces WHERE digest = value) ORDER BY key"
        )
        with self._transaction() as db:
            return [digest for (digest,) in db.execute(query, (json.dumps(digests),))]

    def pieces_of(self, round_number: int, max_bytes: int) -> set[str]:
        """The digests of the pieces that are kept for this round, up to this size."""
        query = "SELECT digest FROM pieces WHERE round = ? AND size <= ?"
        with self._transaction() as db:
            return {digest for (digest,) in db.execute(query, (round_number, max_bytes))}

    def piece_size(self, digest: str) -> int | None:
        size: int | None = self._one("SELECT size FROM pieces WHERE digest = ?", digest)
        return size

    def find_piece(self, digest: str) -> bytes | None:
        while place := self._place(digest):
            if digest_of(data := self._spool.read(*place)) == digest:
                return data
            # Forget this place. A damaged piece is then fetched again, and a moved one is found.
            query = "DELETE FROM pieces WHERE (digest, round, aggregate, start) = (?, ?, ?, ?)"
            self._one(query, digest, *place[0], place[1])
        return None

    def piece(self, digest: str) -> bytes:
        if (data := self.find_piece(digest)) is None:
            raise Unavailable(f"piece {digest[:12]} is not on disk")
        return data

    def number(self, name: str) -> int:
        return int(self._one("SELECT value FROM numbers WHERE name = ?", name) or 0)

    def set_number(self, name: str, value: int) -> None:
        self._one("INSERT OR REPLACE INTO numbers VALUES (?, ?)", name, value)

    def size(self) -> int:
        pages = self._one("PRAGMA page_count") - self._one("PRAGMA freelist_count")
        with self._spooling:
            return int(pages * self._one("PRAGMA page_size")) + self._spool.size()

    def prune(
        self, newest: int, keep_rounds: int, published: int, max_bytes: int, saved: int = 2**62
    ) -> None:
        """Drop old rounds, but keep a round's aggregate and record until they are published.

        Over the budget it drops more, oldest first: all that the Hub is not waiting for, and only
        then unpublished aggregates. The newest round is never dropped, as peers are fetching it.
        Nor are the aggregates and records after round `saved`, from which a restart gets its state.
        """
        last, older, published = newest - keep_rounds, newest - 1, min(published, saved)
        self._drop(last, min(last, published), min(published, newest - KEPT_RECORDS))
        oldest = self._one("SELECT min(round) FROM pieces") or newest
        steps = [(number, min(number, published), 0) for number in range(oldest, newest)]
        steps.append((older, min(older, published), min(older, published)))
        unpublished = range(max(oldest, published + 1), min(newest, saved + 1))
        steps += [(number, number, 0) for number in unpublished]
        for step in steps:
            if self.size() <= max_bytes:
                break
            self._drop(*step)
        with self._transaction() as db:
            db.executescript("PRAGMA incremental_vacuum")

    def drop_void(self, after: int, before: int) -> None:
        """Drop what was stored for the void rounds between these two."""
        with self._transaction() as db:
            for table in ("pieces", "documents"):
                db.execute(f"DELETE FROM {table} WHERE round > ? AND round < ?", (after, before))
        self._free_files()

    def _drop(self, updates: int, aggregates: int, records: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM pieces WHERE round <= ? AND NOT aggregate", (updates,))
            db.execute("DELETE FROM pieces WHERE round <= ?", (aggregates,))
            db.execute("DELETE FROM documents WHERE round <= ?", (aggregates,))
            db.execute("DELETE FROM decided WHERE round <= ?", (records,))
        self._free_files()

    def _free_files(self) -> None:
        with self._spooling:
            self._spool.keep_only(self._shelves())
