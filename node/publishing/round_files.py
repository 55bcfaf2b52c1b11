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


def write_round(
    folder: Path, run: Run, database: Database, record: Signed[Record], with_updates: bool
) -> bool:
    """Returns False if the round has an aggregate, and not all of it is held."""
    body = record.body
    place = partial(history.path, run.id, body.round)
    write_bytes(folder / place(history.RECORD), record.raw)
    if with_updates:
        _write_updates(folder / place(history.UPDATES), run, database, body)
    return _write_bundle(folder / place(history.AGGREGATE), database, body.aggregate, {})


def _write_updates(path: Path, run: Run, database: Database, body: Record) -> None:
    judged = [e.finding.manifest or "" for e in body.entries if e.finding.examined]
    found = list(filter(None, (database.document(Manifest, digest) for digest in judged)))
    if len(found) == len(judged):
        needed = exchange_for(run, body.round).needed
        pieces = [digest for manifest in found for digest in needed(manifest.body.pieces)]
        manifests = {manifest.digest: manifest.raw for manifest in found}
        _write_bundle(path, database, pieces, manifests)


def _write_bundle(
    path: Path, database: Database, pieces: Sequence[str], documents: dict[str, bytes]
) -> bool:
    """Whether all pieces are held. If they are not, nothing is written."""
    sizes = {d: size for d in pieces if (size := database.piece_size(d)) is not None}
    if sizes.keys() != set(pieces):
        return False
    if sizes or documents:
        sizes |= {digest: len(raw) for digest, raw in documents.items()}
        write_blobs(path, sizes, lambda digest: documents.get(digest) or database.piece(digest))
    return True
