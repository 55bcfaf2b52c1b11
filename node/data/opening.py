"""Opens the data that a run spec names, and checks it against what the run pinned."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from node.data.corpus import Corpus
from node.data.groups import Source
from node.data.local import LocalCorpus
from node.data.remote import RemoteCorpus
from node.data.slots import SlottedCorpus
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from node.protocol.run import Run
from node.protocol.spec import NEWEST_PROTOCOL, DataSpec

CACHE_MB = 256


def hub_corpus_type(protocol: int) -> type[RemoteCorpus]:
    return RemoteCorpus if protocol == 1 else SlottedCorpus


@dataclass(frozen=True)
class DataAccess:
    """How one machine gets at data."""

    path: Path | None
    hub: Callable[[str, str], Source]
    """Opens a data set on the Hub, given its repo and revision."""
    token_cache: Path | None = None
    cache_mb: int = CACHE_MB

    def open(
        self,
        spec: DataSpec,
        tokenizer: Tokenizer,
        expected: str = "",
        protocol: int = NEWEST_PROTOCOL,
    ) -> Corpus:
        if spec.repo:
            source = self.hub(spec.repo, spec.revision or "main")
            return hub_corpus_type(protocol)(source, spec, tokenizer, self.cache_mb * 10**6)
        if not self.path:
            raise ConfigError("data is not set: name your copy of the run's data")
        if self.token_cache:
            return LocalCorpus.cached(self.path, spec, tokenizer, self.token_cache, expected)
        return LocalCorpus.read(self.path, spec, tokenizer)

    def for_run(self, run: Run, genesis: Path) -> Corpus:
        spec, pinned = run.spec.data, run.spec.genesis
        tokenizer = Tokenizer.of(None if pinned.byte_tokens else genesis, pinned.separator)
        if (
            corpus := self.open(spec, tokenizer, pinned.data, run.spec.protocol)
        ).digest == pinned.data:
            return corpus
        if spec.repo:
            raise ConfigError(
                f"the data set {spec.repo} differs from the run's, or gives other tokens here: "
                "check hub.data_endpoint, and the version of tokenizers"
            )
        raise ConfigError(f"the data set {self.path} differs from the run's: get its owner's copy")
