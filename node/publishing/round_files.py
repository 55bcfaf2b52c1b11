"""Writes a decided round's files for the Hub: its record, its aggregate and perhaps its updates."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from node.exchange.exchange import exchange_for
from node.protocol.messages import Manifest
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.wire import Signed
from node.store import history
from node.store.database import Database
from node.store.files import write_blobs, write_bytes

MEGABYTE = 10**6


def write_round(
    folder: Path, run: Run, database: Database, record: Signed[Record], with_updates: bool
) -> bool:
    """Returns False if the round has an aggregate, and not all of it is held."""
    body = record.body
    place = partial(history.path, run.id, body.round)
    write_bytes(folder / place(history.RECORD), record.raw)
    if with_updates:
        _write_updates(folder, run, database, body)
    if sizes := _sizes(database, body.aggregate):
        write_blobs(folder / place(history.AGGREGATE), sizes, database.piece)
    return sizes is not None


def _write_updates(folder: Path, run: Run, database: Database, body: Record) -> None:
    """The judged updates' manifests and pieces, if all are held."""
    judged = [e.finding.manifest or "" for e in body.entries if e.finding.examined]
    found = list(filter(None, (database.document(Manifest, digest) for digest in judged)))
    needed = exchange_for(run, body.round).needed
    sizes = _sizes(database, [d for manifest in found for d in needed(manifest.body.pieces)])
    if sizes is None or len(found) < len(judged):
        return
    manifests = {manifest.digest: manifest.raw for manifest in found}
    sizes |= {digest: len(raw) for digest, raw in manifests.items()}
    for number, shard in enumerate(_shards(sizes, run)):
        path = folder / history.path(run.id, body.round, history.updates_shard(number))
        write_blobs(path, shard, lambda digest: manifests.get(digest) or database.piece(digest))


def _sizes(database: Database, pieces: Sequence[str]) -> dict[str, int] | None:
    """None unless all pieces are held."""
    sizes = {d: size for d in pieces if (size := database.piece_size(d)) is not None}
    return sizes if sizes.keys() == set(pieces) else None


def _shards(sizes: dict[str, int], run: Run) -> list[dict[str, int]]:
    """The Hub's client cannot download a file of over 50 GB, and a round's updates may be more."""
    shards: list[dict[str, int]] = []
    room = 0
    for digest, size in sizes.items():
        if size > room or not shards:
            shards.append({})
            room = run.spec.shard_mb * MEGABYTE
        shards[-1][digest] = size
        room -= size
    return shards
