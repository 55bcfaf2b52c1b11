import sqlite3

import numpy as np
import pytest

from node.chain.keys import verify
from node.daemon.startup import peer_key
from node.exchange.layout import Layout
from node.exchange.state import State
from node.protocol.errors import ConfigError, Malformed, Outdated
from node.protocol.head import Head
from node.protocol.wire import digest_of
from node.store.database import Database
from node.store.deny import DenyList
from node.store.files import read_tensors, replacing, write_tensors
from node.store.folder import Folder
from tests.support import decide, make_run

STATE = State.at_rest(Layout((("w", (50,)),)), np.arange(50, dtype=np.float32))
HEAD = decide(Head(make_run()), [], state=STATE.digest)


def test_a_write_that_fails_leaves_the_old_file_and_no_litter(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError), replacing(path) as partial:
        partial.write_text("half")
        raise OSError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_state_file_with_any_damage_is_refused(tmp_path):
    folder = Folder(tmp_path)
    folder.save_state(HEAD, STATE)
    assert folder.load_state(HEAD.run, STATE.layout, verify)[0] == HEAD
    raw = folder.state.read_bytes()
    for damaged in (
        b"",
        raw[:-1],
        raw[:-1] + b"\1",
        raw.replace(b'\\"round\\":1', b'\\"round\\":2'),
    ):
        folder.state.write_bytes(damaged)
        with pytest.raises(Malformed):
            folder.load_state(HEAD.run, STATE.layout, verify)


def test_files_of_a_newer_muster_are_not_mistaken_for_damaged_ones(tmp_path):
    folder = Folder(tmp_path)
    folder.save_state(HEAD, STATE)
    tensors, notes = read_tensors(folder.state)
    write_tensors(folder.state, tensors, notes | {"muster": "2"})
    sqlite3.connect(folder.database).execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(Outdated):
        folder.load_state(HEAD.run, STATE.layout, verify)
    with pytest.raises(Outdated):
        Database(folder.database)


def test_a_second_user_of_a_folder_is_refused(tmp_path):
    with (
        Folder(tmp_path).locked(),
        pytest.raises(ConfigError, match="in use"),
        Folder(tmp_path).locked(),
    ):
        pass


def test_the_peer_key_is_private_lasts_and_is_replaced_if_damaged(tmp_path):
    folder = Folder(tmp_path)
    first = peer_key(folder)
    assert peer_key(folder) == first and folder.identity.stat().st_mode & 0o077 == 0
    folder.identity.write_bytes(folder.identity.read_bytes()[:-1] + b"")
    assert peer_key(folder) != first


def test_pruning_spares_unpublished_aggregates_until_the_budget_is_hit(tmp_path):
    database = Database(tmp_path / "db")
    blobs = {(n, kind): bytes([n, kind]) * 50_000 for n in range(1, 7) for kind in (0, 1)}
    for (number, kind), data in blobs.items():
        database.add_pieces([data], number, aggregate=bool(kind))

    def held(kind):
        return [
            n for (n, k), data in blobs.items() if k == kind and database.has_piece(digest_of(data))
        ]

    database.prune(6, keep_rounds=2, published=1, max_bytes=10**9)
    assert (held(0), held(1)) == ([5, 6], [2, 3, 4, 5, 6])
    database.prune(6, keep_rounds=1, published=6, max_bytes=0, saved=3)
    assert (held(0), held(1)) == ([6], [4, 5, 6])
    database.prune(6, keep_rounds=2, published=1, max_bytes=0)
    assert (held(0), held(1)) == ([6], [6])


def test_a_piece_that_rots_on_disk_is_dropped(tmp_path):
    database = Database(tmp_path / "db")
    database.add_pieces([b"piece"], 1)
    (tmp_path / "db.pieces" / "1.updates").write_bytes(b"peace")
    assert database.find_piece(digest_of(b"piece")) is None and not database.has_piece(
        digest_of(b"piece")
    )


def test_adding_a_piece_again_mends_it(tmp_path):
    database = Database(tmp_path / "db")
    database.add_pieces([b"piece"], 1)
    (tmp_path / "db.pieces" / "1.updates").write_bytes(bytes(5))
    database.add_pieces([b"piece"], 1)
    assert database.piece(digest_of(b"piece")) == b"piece"


def test_pieces_whose_bytes_a_power_cut_lost_are_not_held(tmp_path):
    Database(tmp_path / "db").add_pieces([b"first", b"second"], 1)
    (tmp_path / "db.pieces" / "1.updates").write_bytes(b"firstsec")
    database = Database(tmp_path / "db")
    assert database.has_piece(digest_of(b"first")) and not database.has_piece(digest_of(b"second"))
    database.add_pieces([b"second"], 1)
    assert database.piece(digest_of(b"second")) == b"second"


def test_a_piece_that_two_rounds_use_outlives_the_first(tmp_path):
    database = Database(tmp_path / "db")
    for number in (1, 3, 2):
        database.add_pieces([b"twice"], number)
    database.prune(3, keep_rounds=1, published=3, max_bytes=10**9)
    assert database.piece(digest_of(b"twice")) == b"twice"
    assert [file.read_bytes() for file in (tmp_path / "db.pieces").iterdir()] == [b"twice"]


def test_a_deny_list_edited_by_hand_keeps_its_comments(tmp_path):
    (path := tmp_path / "deny.txt").write_bytes(b"\xef\xbb\xbf a  # caf\xe9\r\n\r\nb\r\n")
    denied = DenyList(path)
    denied.add("c")
    denied.remove("b")
    assert denied.keys() == {"a", "c"} and "# caf" in path.read_text()


def test_over_the_budget_updates_go_before_any_unpublished_aggregate(tmp_path):
    database = Database(tmp_path / "db")
    updates, aggregates = ([bytes([n, kind]) * 50_000 for n in range(6)] for kind in (0, 1))
    for number in range(6):
        database.add_pieces([updates[number]], number + 1)
        database.add_pieces([aggregates[number]], number + 1, aggregate=True)
    database.prune(6, keep_rounds=9, published=0, max_bytes=800_000)
    assert database.lacking([*map(digest_of, aggregates + updates)]) == [
        *map(digest_of, updates[:5])
    ]
