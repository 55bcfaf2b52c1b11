"""Converts a devnet's two databases from format 1, as they are opened."""

import json
import sqlite3
from collections.abc import Callable, Mapping
from pathlib import Path

from node.protocol import formats
from node.protocol.schedule import EPOCH_BLOCKS

_SETTINGS_OF_FORMAT_1 = {"finality_lag": 0, "commit_reveal": False}
"""That chain had no settings, and behaved like one with these."""


def _has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone())


def convert_chain(db: sqlite3.Connection, path: Path | str) -> None:
    """Format 1 knew no epochs. Release 2 added them only to the states that it wrote itself."""
    formats.DEVNET_CHAIN.require(db.execute("PRAGMA user_version").fetchone()[0] or 1, str(path))
    if not (_has_table(db, "chain") and (row := db.execute("SELECT head FROM chain").fetchone())):
        return
    index = row[0] // EPOCH_BLOCKS
    blank = {"epoch": {"index": index, "block": index * EPOCH_BLOCKS}, "hidden": []}
    with db:
        db.execute("BEGIN")
        db.execute(
            "CREATE TABLE IF NOT EXISTS settings (id PRIMARY KEY, settings TEXT, final INTEGER)"
        )
        db.execute(
            "INSERT OR IGNORE INTO settings VALUES (0, ?, 0)", (json.dumps(_SETTINGS_OF_FORMAT_1),)
        )
        for block, text in db.execute("SELECT block, state FROM states").fetchall():
            state = blank | json.loads(text)
            for slot in state["commitments"].values():
                slot.setdefault("epoch", slot["block"] // EPOCH_BLOCKS)
            if state != json.loads(text):
                db.execute(
                    "UPDATE states SET state = ? WHERE block = ?", (json.dumps(state), block)
                )


def convert_hub(
    db: sqlite3.Connection, add_commit: Callable[[str, str, Mapping[str, str | None]], None]
) -> None:
    """Format 1 kept the whole tree with each commit. The commits keep their names."""
    if not _has_table(db, "commits"):
        return
    newest: dict[str, dict[str, str]] = {}
    with db:
        for repo, name, text in db.execute("SELECT * FROM commits ORDER BY rowid"):
            old, new = newest.get(repo, {}), json.loads(text)
            add_commit(repo, name, {path: new.get(path) for path, _ in old.items() ^ new.items()})
            newest[repo] = new
        db.execute("DROP TABLE commits")
    db.execute("VACUUM")
