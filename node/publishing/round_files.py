"""Writes a decided round's files for the Hub: its record, its aggregate and perhaps its updates."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from node.protocol.messages import Manifest
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.wire import Signed
from node.reduce.exchange import exchange_for
from node.store import history
from node.store.database import Database
from node.store.files import write_blobs, write_bytes


def write_round(
    folder: Path, run: Run, database: Database, record: Signed[Record], with_updates: bool
) -> None:
    body = record.body
    place = partial(history.path, run.id, body.round)
    write_bytes(folder / place(history.RECORD), record.raw)
    _write_bundle(folder / place(history.AGGREGATE), database, body.aggregate, {})
    if not with_updates:
        return
    judged = [e.finding.manifest or "" for e in body.entries if e.finding.examined]
    found = list(filter(None, (database.document(Manifest, digest) for digest in judged)))
    if len(found) == len(judged):
        needed = exchange_for(run, body.round).needed
        pieces = [digest for manifest in found for digest in needed(manifest.body.pieces)]
        manifests = {manifest.digest: manifest.raw for manifest in found}
        _write_bundle(folder / place(history.UPDATES), database, pieces, manifests)


def _write_bundle(
    path: Path, database: Database, pieces: Sequence[str], documents: dict[str, bytes]
) -> None:
    """Nothing is written unless all pieces are held. A node that jumped over a round has none."""
    sizes = {d: size for d in pieces if (size := database.piece_size(d)) is not None}
    if sizes.keys() == set(pieces) and (sizes or documents):
        sizes |= {digest: len(raw) for digest, raw in documents.items()}
        write_blobs(path, sizes, lambda digest: documents.get(digest) or database.piece(digest))
