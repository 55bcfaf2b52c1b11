"""Opens the data that a run names, and checks it against what the run pinned."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from node.data.corpus import Corpus
from node.data.groups import Source
from node.data.mix import Ingredient, MixedCorpus
from node.data.sources import SourceReader
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from node.protocol.run import Run
from node.protocol.spec import DataSpec, RunSpec, SourceSpec
from node.protocol.wire import canonical, digest_of

CACHE_MB = 256


def own_place(source: SourceSpec) -> str:
    """A name in a node's `data` folder for exactly this version of a pinned source's files."""
    return f"{source.name}-{(source.digest or '')[:12]}"


def combined(spec: DataSpec, corpora: Sequence[Corpus]) -> Corpus:
    """The run's corpus, from a pinned spec. Its digest covers all that decides the sequences."""
    pairs = zip(spec.sources, corpora, strict=False)
    sources = [Ingredient(source.name, source.weight, corpus) for source, corpus in pairs]
    whole = MixedCorpus(sources) if sources else copy(corpora[0])
    facts = [[s.name, s.digest, repr(s.weight), s.held_out, s.group_sequences] for s in spec.mix]
    whole.digest = digest_of(canonical([spec.held_out, facts]))
    return whole


@dataclass(frozen=True)
class DataAccess:
    """How one machine gets at data."""

    path: Path | None
    hub: Callable[[str, str], Source]
    """Opens a data set on the Hub, given its repo and revision."""
    token_cache: Path | None = None
    cache_mb: int = CACHE_MB

    def cache_bytes(self, spec: DataSpec) -> int:
        """Each source on the Hub gets an equal part of the memory."""
        return self.cache_mb * 10**6 // max(1, sum(bool(source.repo) for source in spec.mix))

    def for_run(self, run: Run, genesis: Path, round_number: int = 1) -> Corpus:
        """The data of this round. `genesis` is a folder with the run's tokenizer."""
        return self.for_spec(run.spec_in(round_number), Tokenizer.of_run(run.spec.genesis, genesis))

    def for_spec(self, spec: RunSpec, tokenizer: Tokenizer) -> Corpus:
        return combined(
            spec.data, [self.for_source(spec.data, s, tokenizer) for s in spec.data.mix]
        )

    def for_source(self, spec: DataSpec, source: SourceSpec, tokenizer: Tokenizer) -> Corpus:
        def reader() -> SourceReader:
            return SourceReader(spec, source, tokenizer, self.token_cache)

        corpus: Corpus | None
        if (corpus := reader().kept(self.token_cache)) is not None:
            return corpus
        if source.repo:
            hub = self.hub(source.repo, source.revision or "main")
            if (corpus := reader().from_hub(hub, self.cache_bytes(spec))).digest != source.digest:
                raise differs(source.repo, None)
            return corpus
        failures = []
        for place in self.places(spec, source):
            try:
                if (corpus := reader().from_disk(place)).digest == source.digest:
                    return corpus
                failures.append(differs(None, place))
            except ConfigError as error:
                failures.append(error)
        raise failures[0]

    def places(self, spec: DataSpec, source: SourceSpec) -> list[Path]:
        """Where this node may hold a local source, in the order in which they are tried."""
        if not self.path:
            raise ConfigError("data is not set: name your copy of the run's data")
        # The owner's name for it comes from the run spec, and must not lead out of the folder.
        original = Path(source.path or "").name.removeprefix("..")
        # `muster migrate` gives the same files another digest, so any version may be the right one.
        versions = sorted(each.name for each in self.path.glob(f"{source.name}-{'[0-9a-f]' * 12}"))
        names = dict.fromkeys(filter(None, (own_place(source), original, source.name, *versions)))
        found = [self.path / name for name in names if (self.path / name).exists()]
        if sum(not each.repo for each in spec.mix) == 1 or self.path.name in names:
            found.append(self.path)
        if not found:
            raise ConfigError(
                f"the source {source.name} is missing: put the owner's copy at "
                f"{self.path / (original or source.name)}"
            )
        return found


def differs(repo: str | None, path: Path | None) -> ConfigError:
    if repo:
        return ConfigError(
            f"the data set {repo} differs from the run's, or gives other tokens here: "
            "check hub.data_endpoint, and the version of tokenizers"
        )
    return ConfigError(f"the data set {path} differs from the run's: get its owner's copy")
