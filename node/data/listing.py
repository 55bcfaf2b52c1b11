"""Which files of a source are data, in what format, and why the others are not."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from node.protocol.errors import ConfigError
from node.protocol.spec import Format, Origin

_FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_REMEDIES = {
    "a spreadsheet: save it as CSV": ".xlsx .xlsm .xls .ods .numbers",
    "a formatted document: save it as text": ".pdf .docx .doc .odt .rtf .epub .pages",
    "an archive: unpack it": ".zip .tar .tgz .7z .rar .zst .xz .bz2 .lz4",
    "an Arrow file: save it as Parquet": ".arrow .feather",
}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|desktop\.ini"
)


def suffix_of(name: str) -> str:
    """In lower case, and of the packed file if this one is gzipped."""
    return PurePosixPath(name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def format_of(name: str, origin: Origin) -> Format:
    return origin.format or _FORMATS.get(suffix_of(name), "text")


def unreadable(name: str, origin: Origin) -> str | None:
    """What this file is, if it is of a well-known kind that muster does not read."""
    known = (what for what, kinds in _REMEDIES.items() if suffix_of(name) in kinds.split())
    return None if origin.format else next(known, None)


def passed_over(name: str, origin: Origin) -> str | None:
    """Why a file at this place in a folder or a repo is not data. None if it is."""
    path = PurePosixPath(name)
    if any(map(_is_hidden, path.parts)):
        return "hidden"
    if not _fits(name, origin.include):
        return "does not fit include"
    if _fits(name, origin.exclude):
        return "fits exclude"
    if _ABOUT_THE_DATA.fullmatch(path.name.lower()) and path.name not in origin.include:
        return "describes the data"
    return unreadable(name, origin)


def _is_hidden(part: str) -> bool:
    """Office keeps its locks in files that begin with ~$, and macOS its attributes in __MACOSX."""
    return part.startswith((".", "~$")) or part == "__MACOSX"


def _fits(name: str, patterns: Iterable[str]) -> bool:
    """A pattern may begin at any depth."""
    plain = (pattern.removeprefix("./").replace("**/", "*").rstrip("/") for pattern in patterns)
    return any(
        fnmatchcase(f"/{name}", f"*/{pattern}") or fnmatchcase(f"/{name}", f"*/{pattern}/*")
        for pattern in plain
    )


def names_in(folder: Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every file, in order and through links. A hidden folder is named and not entered."""
    if (real := os.path.realpath(folder)) in above:
        raise ConfigError(f"the data folder {folder} is a link to a folder that holds it")
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise ConfigError(f"cannot read the data folder {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.is_dir() and not _is_hidden(entry.name):
            yield from (f"{entry.name}/{name}" for name in names_in(entry, (*above, real)))
        else:
            yield entry.name
