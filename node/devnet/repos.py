"""The devnet Hub's storage. Files lie under their SHA-256, so no client names a path on disk.

A repo's history is one line of numbered commits. Each version of a file is stored once, with the
span of commits that hold it, so a commit costs only as much as it changes.
"""

import hashlib
import re
import sqlite3
from collections.abc import Mapping
from pathlib import Path

from node.old_formats.devnet import convert_hub
from node.protocol import formats
from node.protocol.wire import canonical
from node.store.files import write_bytes

Tree = dict[str, str]
"""Path in the repo -> SHA-256 of the file."""
Changes = Mapping[str, str | None]
"""Like a tree, but None deletes the path."""

_FOREVER = 2**62
_IN_COMMIT = """FROM versions JOIN history USING (repo)
    WHERE repo = ? AND id = ? AND since <= number AND number < until"""


class Repos:
    """Every repo's commits and tags in SQLite, and their files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.blobs = folder / "blobs"
        self.blobs.mkdir(parents=True, exist_ok=True)
        self._db = db = sqlite3.connect(folder / "repos.sqlite")
        formats.DEVNET_HUB.require(
            db.execute("PRAGMA user_version").fetchone()[0] or 1, str(folder)
        )
        db.executescript(
            f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            PRAGMA user_version = {formats.DEVNET_HUB.newest};
            CREATE TABLE IF NOT EXISTS history (repo, id, number, PRIMARY KEY (repo, id));
            CREATE INDEX IF NOT EXISTS history_by_number ON history (repo, number);
            CREATE TABLE IF NOT EXISTS versions
                (repo, path, until, since, blob, PRIMARY KEY (repo, path, until)) WITHOUT ROWID;
            CREATE TABLE IF NOT EXISTS public (repo PRIMARY KEY);
            CREATE TABLE IF NOT EXISTS refs (repo, name, id, PRIMARY KEY (repo, name));"""
        )
        convert_hub(db, self._add_commit)

    def close(self) -> None:
        self._db.close()

    def blob(self, sha256: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise ValueError("not a SHA-256")
        return self.blobs / sha256

    def add_blob(self, data: bytes) -> str:
        if not self.blob(name := hashlib.sha256(data).hexdigest()).exists():
            write_bytes(self.blob(name), data)
        return name

    def is_private(self, repo: str) -> bool:
        return not self._one("SELECT repo FROM public WHERE repo = ?", repo)

    def set_private(self, repo: str, private: bool) -> None:
        with self._db:
            self._db.execute("DELETE FROM public WHERE repo = ?", (repo,))
            if not private:
                self._db.execute("INSERT INTO public VALUES (?)", (repo,))

    def refs(self, repo: str) -> dict[str, str]:
        """The commit that `main` and each tag names. Empty if there is no such repo."""
        return dict(self._db.execute("SELECT name, id FROM refs WHERE repo = ?", (repo,)))

    def resolve(self, repo: str, revision: str) -> str | None:
        """The commit that a tag, `main` or a commit's own name stands for."""
        named = self._one("SELECT id FROM refs WHERE repo = ? AND name = ?", repo, revision)
        return named or self._one(
            "SELECT id FROM history WHERE repo = ? AND id = ?", repo, revision
        )

    def tree(self, repo: str, commit: str) -> Tree:
        return dict(self._db.execute(f"SELECT path, blob {_IN_COMMIT}", (repo, commit)))

    def file(self, repo: str, commit: str, path: str) -> str | None:
        return self._one(f"SELECT blob {_IN_COMMIT} AND path = ?", repo, commit, path)

    def _one(self, query: str, *values: str) -> str | None:
        row = self._db.execute(query, values).fetchone()
        return str(row[0]) if row else None

    def commit(self, repo: str, changes: Changes) -> str:
        name = hashlib.sha1(canonical([repo, self.resolve(repo, "main"), changes])).hexdigest()
        with self._db:
            self._add_commit(repo, name, changes)
            self.set_ref(repo, "main", name)
        return name

    def _add_commit(self, repo: str, name: str, changes: Changes) -> None:
        db, newest = self._db, "SELECT max(number) FROM history WHERE repo = ?"
        number = (db.execute(newest, (repo,)).fetchone()[0] or 0) + 1
        db.execute("INSERT INTO history VALUES (?, ?, ?)", (repo, name, number))
        db.executemany(
            "UPDATE versions SET until = ? WHERE repo = ? AND path = ? AND until = ?",
            [(number, repo, path, _FOREVER) for path in changes],
        )
        db.executemany(
            "INSERT INTO versions VALUES (?, ?, ?, ?, ?)",
            [(repo, path, _FOREVER, number, blob) for path, blob in changes.items() if blob],
        )

    def set_ref(self, repo: str, name: str, commit: str | None) -> None:
        with self._db:
            self._db.execute("DELETE FROM refs WHERE repo = ? AND name = ?", (repo, name))
            if commit:
                self._db.execute("INSERT INTO refs VALUES (?, ?, ?)", (repo, name, commit))

    def squash(self, repo: str) -> None:
        """Drop the commits that no ref names, and the files that only they held."""
        before = self._blobs_in_use()
        with self._db:
            self._db.execute(
                "DELETE FROM history WHERE repo = ? "
                "AND id NOT IN (SELECT id FROM refs WHERE repo = ?)",
                (repo, repo),
            )
            self._db.execute(
                "DELETE FROM versions WHERE repo = ? AND NOT EXISTS (SELECT 1 FROM history "
                "WHERE history.repo = versions.repo AND since <= number AND number < until)",
                (repo,),
            )
        for name in before - self._blobs_in_use():
            self.blob(name).unlink(missing_ok=True)

    def _blobs_in_use(self) -> set[str]:
        return {name for (name,) in self._db.execute("SELECT blob FROM versions")}
