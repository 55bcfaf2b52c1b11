"""Turns the data that an owner describes into a spec from which every node gets the same tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from node.data.corpus import Corpus, Stream
from node.data.holding_out import Division
from node.data.opening import DataAccess, combined
from node.data.slots import SlottedCorpus
from node.data.sources import SourceReader
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec, Origin, SourceSpec

NO_DATA = "the run spec needs data.path, for local files, or data.repo, or [[data.sources]]"


class PinnedSource(NamedTuple):
    spec: SourceSpec
    corpus: Corpus
    tally: Tally
    path: Path | None
    """Where its files are on this machine, if it is local."""


@dataclass(frozen=True)
class Pinned:
    spec: DataSpec
    """To be published: with commits and digests, and without the paths of this machine."""
    corpus: Corpus
    sources: list[PinnedSource]

    @property
    def sequences(self) -> int:
        """Those that can be trained on. For a source that stays on the Hub, an estimate."""
        used = (each for each in self.sources if each.spec.weight)
        return sum(each.tally.sequences - len(each.corpus.held_out) for each in used)


def pin(
    spec: DataSpec, tokenizer: Tokenizer, access: DataAccess, previous: DataSpec | None = None
) -> Pinned:
    """Read every source from the paths in `spec`.

    A repo that names no revision stays at the commit that the `previous` spec pinned.
    """
    commits = {source.repo: source.revision for source in previous.mix} if previous else {}
    read = []
    for source in spec.mix:
        pins: dict[str, Any] = {"path": source.path and Path(source.path).name}
        reader = SourceReader(spec, source, tokenizer)
        if source.repo:
            revision = source.revision or commits.get(source.repo) or "main"
            pins["revision"] = commit = access.hub(source.repo, revision).commit()
            hub = access.hub(source.repo, commit)
            read.append((reader, reader.divided_or_streamed(hub, access.cache_bytes(spec)), pins))
        elif source.path:
            read.append((reader, reader.divided(Path(source.path)), pins))
        else:
            raise ConfigError(NO_DATA)
    held_out = [_not_for_training(found) if len(read) > 1 else set() for _, found, _ in read]
    sources = [
        _pinned(reader, found, pins, set().union(*held_out[:index], *held_out[index + 1 :]))
        for index, (reader, found, pins) in enumerate(read)
    ]
    if spec.sources:
        published = spec.model_copy(update={"sources": tuple(each.spec for each in sources)})
    else:
        own = {key: getattr(sources[0].spec, key) for key in Origin.model_fields}
        published = spec.model_copy(update=own | {"path": None})
    return Pinned(published, combined(published, [each.corpus for each in sources]), sources)


def _not_for_training(found: Division | SlottedCorpus) -> set[int]:
    return found.held_out_keys | (found.reserved_keys if isinstance(found, Division) else set())


def _pinned(
    reader: SourceReader, found: Division | SlottedCorpus, pins: dict[str, Any], others: set[int]
) -> PinnedSource:
    """`others` are the keys of what the mix's other sources hold out."""
    source = reader.source
    corpus: Corpus
    if isinstance(found, Division):
        pins["withheld"] = tuple(found.among(others))
        corpus = reader.packed(found, pins["withheld"])
    else:
        found.assigned(Stream("", "", ""), range(1))  # It fails here if no group is usable.
        found.estimate(reader.tally)
        corpus, pins["group_sequences"] = found, found.group_sequences
    pinned = source.model_copy(update=pins | {"digest": corpus.digest})
    return PinnedSource(pinned, corpus, reader.tally, Path(source.path) if source.path else None)
