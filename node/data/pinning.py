"""Turns the data that an owner describes into a spec from which every node gets the same tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from node.data.corpus import Corpus, Stream
from node.data.opening import DataAccess, combined, own_place
from node.data.slots import SlottedCorpus
from node.data.sources import SourceReader
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec, SourceSpec

NO_DATA = "the run spec needs data.path, for local files, or data.repo, or [[data.sources]]"


class PinnedSource(NamedTuple):
    spec: SourceSpec
    corpus: Corpus
    tally: Tally
    path: Path | None
    """Where its files are on this machine, if it is local."""

    @property
    def files(self) -> dict[str, Path]:
        """The local files that were read, by a place in a node's `data` where they are found."""
        if not (path := self.path):
            return {}
        place = own_place(self.spec)
        return {
            f"{place}/{name}": path / name if path.is_dir() else path for name in self.tally.files
        }


@dataclass(frozen=True)
class Pinned:
    spec: DataSpec
    """To be published: with commits and digests, and without the paths of this machine."""
    corpus: Corpus
    sources: list[PinnedSource]


def pin(
    spec: DataSpec, tokenizer: Tokenizer, access: DataAccess, previous: DataSpec | None = None
) -> Pinned:
    """Read every source from the paths in `spec`.

    A repo that names no revision stays at the commit that the `previous` spec pinned.
    """
    commits = {source.repo: source.revision for source in previous.mix} if previous else {}
    sources, corpora = [], []
    for source in spec.mix:
        reader = SourceReader(spec, source, tokenizer)
        pins: dict[str, Any] = {"path": source.path and Path(source.path).name}
        corpus: Corpus
        if source.repo:
            revision = source.revision or commits.get(source.repo) or "main"
            pins["revision"] = commit = access.hub(source.repo, revision).commit()
            corpus = reader.from_hub(access.hub(source.repo, commit), access.cache_bytes(spec))
        elif source.path:
            corpus = reader.from_disk(Path(source.path))
        else:
            raise ConfigError(NO_DATA)
        if isinstance(corpus, SlottedCorpus):
            corpus.assigned(Stream("", "", ""), range(1))  # It fails here if no group is usable.
            corpus.estimate(reader.tally)
            pins["group_sequences"] = corpus.group_sequences
        pinned = source.model_copy(update=pins | {"digest": corpus.digest})
        path = Path(source.path) if source.path else None
        sources.append(PinnedSource(pinned, corpus, reader.tally, path))
        corpora.append(corpus)
    if spec.sources:
        published = spec.model_copy(update={"sources": tuple(each.spec for each in sources)})
    else:
        published = spec.model_copy(update=pins | {"path": None, "digest": corpus.digest})
    return Pinned(published, combined(published, corpora), sources)
