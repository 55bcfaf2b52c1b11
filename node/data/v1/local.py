"""Tokenizes a protocol 1 run's local data, and keeps the tokens between starts."""

import tempfile
from pathlib import Path
from typing import IO

from node.data.local import LocalCorpus
from node.data.token_file import TokenFile
from node.data.tokens import Tokenizer
from node.data.v1.documents import data_files, documents, require_text
from node.protocol.spec import DataSpec
from node.protocol.wire import canonical, digest_of


def read(path: Path, spec: DataSpec, tokenizer: Tokenizer) -> LocalCorpus:
    require_text(path, spec.include, spec.column)
    with tempfile.TemporaryFile() as file:
        return _corpus(_tokenize(path, spec, tokenizer, file), path, spec)


def cached(
    path: Path, spec: DataSpec, tokenizer: Tokenizer, cache: Path, expected: str
) -> LocalCorpus:
    """The tokens are kept while the files stay as they are, and have the expected digest."""
    stats = [
        (str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in data_files(path, spec.include)
    ]
    kept = cache / digest_of(canonical(stats))
    if found := TokenFile.kept(kept, expected):
        return _corpus(found, path, spec)
    require_text(path, spec.include, spec.column)
    cache.mkdir(parents=True, exist_ok=True)
    for old in cache.iterdir():
        old.unlink()
    with kept.open("w+b") as file:
        return _corpus(_tokenize(path, spec, tokenizer, file), path, spec)


def _tokenize(path: Path, spec: DataSpec, tokenizer: Tokenizer, file: IO[bytes]) -> TokenFile:
    file.writelines(t.data for t in tokenizer.tokens(documents(path, spec.include, spec.column)))
    return TokenFile.of(file)


def _corpus(file: TokenFile, path: Path, spec: DataSpec) -> LocalCorpus:
    return LocalCorpus(file.tokens, spec, f"the data set {path}", file.digest)
