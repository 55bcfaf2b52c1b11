"""Opens one source of a run, from local files or from the Hub."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from node.data import hub_files
from node.data.corpus import count_sequences
from node.data.footers import Footers
from node.data.groups import Groups, Source
from node.data.local import MIN_TRAINING_SEQUENCES, LocalCorpus
from node.data.packing import write_tokens
from node.data.slots import SlottedCorpus
from node.data.tally import Tally
from node.data.token_file import TokenFile
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec, SourceSpec

LEAST_MIXED_SEQUENCES = 4
"""The training sequences that a source of a mix must have. A run's only source needs more."""
MOST_HELD_OUT_SHARE = 10
"""A source of a mix holds out at most one in so many sequences, unless it says otherwise."""


@dataclass(frozen=True)
class SourceReader:
    """Reads `source`, which is one of `spec.mix`."""

    spec: DataSpec
    source: SourceSpec
    tokenizer: Tokenizer
    token_cache: Path | None = None
    """Where the tokens of a pinned source are kept, under their digest."""
    tally: Tally = field(default_factory=Tally)

    def kept(self) -> LocalCorpus | None:
        if not (self.token_cache and (digest := self.source.digest)):
            return None
        found = TokenFile.kept(self.token_cache / digest, digest)
        return self._corpus(found, self.source.name) if found else None

    def from_disk(self, path: Path) -> LocalCorpus:
        return self._corpus(self._tokenize(path), str(path))

    def from_hub(self, hub: Source, cache_bytes: int) -> LocalCorpus | SlottedCorpus:
        source, tally = self.source, self.tally
        files, streamed = hub_files.choose(hub, source, tally)
        if streamed:
            tally.files = [file.name for file in files]
            groups = Groups(hub, files, Footers(self.token_cache and self.token_cache / "footers"))
            length, held_out = self.spec.sequence_length, source.held_out or self.spec.held_out
            return SlottedCorpus(groups, source, length, held_out, self.tokenizer, cache_bytes)
        if self.token_cache:
            self.token_cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.token_cache) as folder:
            hub_files.download(hub, files, Path(folder))
            try:
                return self._corpus(self._tokenize(Path(folder)), str(source.repo))
            except ConfigError as error:
                raise ConfigError(str(error).replace(folder, str(source.repo))) from None

    def _tokenize(self, path: Path) -> TokenFile:
        with ExitStack() as stack:
            if cache := self.token_cache:
                cache.mkdir(parents=True, exist_ok=True)
                # One name for each source, so that a node that is killed leaves no pile of them.
                partial = cache / f"{self.source.digest}.partial"
                partial.unlink(missing_ok=True)
                stack.callback(partial.unlink, missing_ok=True)
                out: IO[bytes] = stack.enter_context(partial.open("w+b"))
            else:
                out = stack.enter_context(tempfile.TemporaryFile())
            length = self.spec.sequence_length
            made = write_tokens(path, self.source, length, self.tokenizer, out, self.tally)
            if cache and made.digest == self.source.digest:
                partial.replace(cache / made.digest)
            return made

    def _corpus(self, file: TokenFile, where: str) -> LocalCorpus:
        spec, least = self.spec, MIN_TRAINING_SEQUENCES
        self.tally.sequences = count = count_sequences(file.tokens, spec.sequence_length)
        if spec.sources:
            usual = min(spec.held_out, max(1, count // MOST_HELD_OUT_SHARE))
            spec = spec.model_copy(update={"held_out": self.source.held_out or usual})
            least = LEAST_MIXED_SEQUENCES if self.source.weight else 0
        return LocalCorpus(file.tokens, spec, f"the data set {where}", file.digest, least)
