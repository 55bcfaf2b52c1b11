"""Pins the data of a new protocol 1 run, whose spec holds no digest of its own."""

import glob
from pathlib import Path

from node.data import listing
from node.data.corpus import Stream
from node.data.lfs import refuse_lfs_pointers
from node.data.local import LocalCorpus
from node.data.opening import DataAccess
from node.data.pinning import NO_DATA, Pinned, PinnedSource
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.data.v1 import local, rows
from node.data.v1.documents import data_files, documents
from node.data.v1.remote import RemoteCorpus
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec


def pin(spec: DataSpec, tokenizer: Tokenizer, access: DataAccess) -> Pinned:
    corpus: LocalCorpus | RemoteCorpus
    if spec.repo:
        commit = access.hub(spec.repo, spec.revision or "main").commit()
        corpus = RemoteCorpus(
            access.hub(spec.repo, commit), spec, tokenizer, access.cache_bytes(spec)
        )
        corpus.assigned(Stream("", "", ""), range(1))  # It fails here if no group is usable.
        pins = {"revision": commit, "group_sequences": corpus.group_sequences}
        path, tally = None, corpus.estimate()
    elif spec.path is None:
        raise ConfigError(NO_DATA)
    else:
        tally = _survey(path := Path(spec.path), spec)
        corpus, pins = local.read(path, spec, tokenizer), {"path": None}
        tally.sequences = len(corpus) + spec.held_out
        tally.tokens = tally.targets = tally.sequences * spec.sequence_length
    published = spec.model_copy(update=pins)
    return Pinned(published, corpus, [PinnedSource(published.mix[0], corpus, tally, path)])


def _survey(path: Path, spec: DataSpec) -> Tally:
    """Protocol 1 learns a table's raw text, so the owner is told of that."""
    tally, files = Tally(), data_files(path, spec.include)
    for file in files:
        refuse_lfs_pointers(file.parent, glob.escape(file.name))
        name = file.name if file == path else file.relative_to(path).as_posix()
        tally.files.append(name)
        known = name.lower().removesuffix(".gz").endswith((rows.PARQUET, *rows.JSON_LINES))
        if not known and (
            listing.format_of(name, spec) != "text" or listing.passed_over(name, spec)
        ):
            tally.fault = f" (protocol 1 reads {name} as plain text, or not at all)"
    tally.documents = sum(passage.last for passage in documents(path, spec.include, spec.column))
    return tally
