"""The devnet Hub's storage. Files lie under their SHA-256, so no client names a path on disk."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Mapping
from pathlib import Path

from node.protocol import formats
from node.protocol.wire import canonical
from node.store.files import write_bytes

Tree = dict[str, str]
"""Path in the repo -> SHA-256 of the file."""


class Repos:
    """Every repo's commits and tags in SQLite, and their files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.blobs = folder / "blobs"
        self.blobs.mkdir(parents=True, exist_ok=True)
        self._db = db = sqlite3.connect(folder / "repos.sqlite")
        version = db.execute("PRAGMA user_version").fetchone()[0] or 1
        formats.DEVNET_HUB.require(version, str(folder))
        db.executescript(
            f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            PRAGMA user_version = {formats.DEVNET_HUB.newest};
            CREATE TABLE IF NOT EXISTS commits (repo, id, tree, PRIMARY KEY (repo, id));
            CREATE TABLE IF NOT EXISTS refs (repo, name, id, PRIMARY KEY (repo, name));"""
        )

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

    def refs(self, repo: str) -> dict[str, str]:
        """The commit that `main` and each tag names. Empty if there is no such repo."""
        return dict(self._db.execute("SELECT name, id FROM refs WHERE repo = ?", (repo,)))

    def resolve(self, repo: str, revision: str) -> tuple[str, Tree] | None:
        commit = self.refs(repo).get(revision, revision)
        query = "SELECT tree FROM commits WHERE repo = ? AND id = ?"
        row = self._db.execute(query, (repo, commit)).fetchone()
        return (commit, json.loads(row[0])) if row else None

    def commit(self, repo: str, tree: Mapping[str, str]) -> str:
        name = hashlib.sha1(canonical([repo, self.refs(repo).get("main"), tree])).hexdigest()
        with self._db:
            self._db.execute("INSERT INTO commits VALUES (?, ?, ?)", (repo, name, json.dumps(tree)))
            self.set_ref(repo, "main", name)
        return name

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
                "DELETE FROM commits WHERE repo = ? "
                "AND id NOT IN (SELECT id FROM refs WHERE repo = ?)",
                (repo, repo),
            )
        for name in before - self._blobs_in_use():
            self.blob(name).unlink(missing_ok=True)

    def _blobs_in_use(self) -> set[str]:
        trees = self._db.execute("SELECT tree FROM commits")
        return {name for (tree,) in trees for name in json.loads(tree).values()}
