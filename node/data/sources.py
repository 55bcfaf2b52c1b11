"""Opens one source of a run, from local files or from the Hub."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from node.data import hub_files
from node.data.footers import Footers
from node.data.groups import File, Groups, Source
from node.data.holding_out import Division, TooAlike
from node.data.local import MIN_TRAINING_SEQUENCES, LocalCorpus
from node.data.reading import read
from node.data.slots import SlottedCorpus
from node.data.tally import Tally
from node.data.token_file import TokenFile
from node.data.tokens import Tokenizer
from node.data.units import units_of
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec, SourceSpec

LEAST_MIXED_SEQUENCES = 4
"""The training sequences that a source of a mix must have. A run's only source needs more."""


@dataclass(frozen=True)
class SourceReader:
    """Reads `source`, which is one of `spec.mix`."""

    spec: DataSpec
    source: SourceSpec
    tokenizer: Tokenizer
    token_cache: Path | None = None
    """Where the tokens of a pinned source are kept, under their digest."""
    tally: Tally = field(default_factory=Tally)

    def kept(self, folder: Path | None) -> LocalCorpus | None:
        """From a folder that may hold the pinned tokens, under their digest."""
        if not (folder and (digest := self.source.digest)):
            return None
        found = TokenFile.kept(folder / digest, digest)
        return self._corpus(found, self.source.name) if found else None

    def from_disk(self, path: Path) -> LocalCorpus:
        if (shared := self.kept(path)) is not None:
            return shared
        return self.packed(self.divided(path), self.source.withheld)

    def from_hub(self, hub: Source, cache_bytes: int) -> LocalCorpus | SlottedCorpus:
        found = self.divided_or_streamed(hub, cache_bytes)
        return self.packed(found, self.source.withheld) if isinstance(found, Division) else found

    def divided_or_streamed(self, hub: Source, cache_bytes: int) -> Division | SlottedCorpus:
        source, tally = self.source, self.tally
        files, streamed = hub_files.choose(hub, source, tally)
        if not streamed:
            with self.downloaded(hub, files) as folder:
                return self.divided(folder)
        tally.files = [file.name for file in files]
        groups = Groups(hub, files, Footers(self.token_cache and self.token_cache / "footers"))
        length, held_out = self.spec.sequence_length, source.held_out or self.spec.held_out
        return SlottedCorpus(groups, source, length, held_out, self.tokenizer, cache_bytes)

    @contextmanager
    def downloaded(self, hub: Source, files: list[File]) -> Iterator[Path]:
        """A temporary folder with these files. Errors name the repo in its place."""
        with tempfile.TemporaryDirectory(dir=self._scratch()) as folder:
            hub_files.download(hub, files, Path(folder))
            try:
                yield Path(folder)
            except ConfigError as error:
                raise ConfigError(str(error).replace(folder, str(self.source.repo))) from None

    def _scratch(self) -> Path | None:
        if self.token_cache:
            self.token_cache.mkdir(parents=True, exist_ok=True)
        return self.token_cache

    def divided(self, path: Path) -> Division:
        source, length = self.source, self.spec.sequence_length
        parts = read(path, source, self.tally)
        units = units_of(parts, self.tokenizer, length, source.loss == "all", self.tally)
        wanted = source.held_out or self.spec.held_out
        try:
            return Division(units, length, wanted, not source.held_out, self._scratch())
        except TooAlike as error:
            raise ConfigError(f"the data set {path} {error}") from None

    def packed(self, division: Division, withheld: Collection[int]) -> LocalCorpus:
        with ExitStack() as stack:
            if cache := self._scratch():
                # One name for each source, so that a node that is killed leaves no pile of them.
                partial = cache / f"{self.source.digest}.partial"
                partial.unlink(missing_ok=True)
                stack.callback(partial.unlink, missing_ok=True)
                out: IO[bytes] = stack.enter_context(partial.open("w+b"))
            else:
                out = stack.enter_context(tempfile.TemporaryFile())
            made = division.write(out, withheld, self.tally)
            if cache and made.digest == self.source.digest:
                partial.replace(cache / made.digest)
        return self._corpus(made, self.source.path or self.source.repo or self.source.name)

    def _corpus(self, file: TokenFile, where: str) -> LocalCorpus:
        length, least = self.spec.sequence_length, MIN_TRAINING_SEQUENCES
        if self.spec.sources:
            least = LEAST_MIXED_SEQUENCES if self.source.weight else 0
        corpus = LocalCorpus(file.tokens, length, file.digest)
        self.tally.sequences = len(corpus) + len(corpus.held_out)
        if len(corpus) < least or not len(corpus.held_out):
            raise ConfigError(
                f"the data set {where} is too small: it has {len(corpus)} sequences of {length} "
                f"tokens besides the {len(corpus.held_out)} held out, and the run needs {least}"
            )
        return corpus
