"""Which files of a data set on the Hub are data, and whether nodes fetch them whole or by group."""

from pathlib import Path
from typing import NamedTuple

from node.data import listing
from node.data.groups import File, Source
from node.data.splits import RESERVED, reserved_files
from node.data.tally import Tally
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import Origin

STREAMED_FROM_BYTES = 256 << 20
"""A smaller data set is downloaded whole, and then is like a local one."""
MAX_WHOLE_BYTES = 20 * 10**9
_CHUNK_BYTES = 16 << 20
_TEXT = (".txt", ".text", ".md")
_BY_GROUP = (".parquet", ".jsonl", ".ndjson")


class HubFiles(NamedTuple):
    files: list[File]
    streamed: bool


def choose(source: Source, origin: Origin, tally: Tally) -> HubFiles:
    """Setting `group_sequences` asks for groups, whatever the size."""
    usable = []
    for file in sorted(source.files()):
        if reason := listing.passed_over(file.name, origin) or _not_data(file, origin):
            tally.skipped_files[file.name] = reason
        else:
            usable.append(file)
    grouped = [file for file in usable if file.name.lower().endswith(_BY_GROUP)]
    if grouped and (origin.group_sequences or _size(grouped) >= STREAMED_FROM_BYTES):
        for file in sorted(set(usable) - set(grouped)):
            tally.skipped_files[file.name] = "not readable by group: make it a source of its own"
        reserved = reserved_files([file.name for file in grouped], origin)
        tally.skipped_files |= dict.fromkeys(sorted(reserved), RESERVED)
        return HubFiles([file for file in grouped if file.name not in reserved], True)
    if not usable:
        raise ConfigError(f"{origin.repo} has no data file that fits data.include")
    if _size(usable) > MAX_WHOLE_BYTES:
        raise ConfigError(
            f"every node would download {_size(usable) / 1e9:,.0f} GB of {origin.repo}, and the "
            f"limit is {MAX_WHOLE_BYTES // 10**9}: narrow data.include, or use a Parquet copy"
        )
    return HubFiles(usable, False)


def _size(files: list[File]) -> int:
    return sum(file.size for file in files)


def _not_data(file: File, origin: Origin) -> str | None:
    """A repo also holds scripts and pictures, so there only some names count as text."""
    if not file.size:
        return "holds nothing to learn"
    if Path(file.name).is_absolute():
        return "has no valid name"
    known = listing.format_of(file.name, origin) != "text" or listing.suffix_of(file.name) in _TEXT
    return None if known or origin.format else "not a data format"


def download(source: Source, files: list[File], folder: Path) -> None:
    for file in files:
        try:
            (target := folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise ConfigError(printable(f"cannot download {file.name}: {error}")) from None
        with target.open("wb") as out:
            for start in range(0, file.size, _CHUNK_BYTES):
                out.write(source.read(file.name, start, min(_CHUNK_BYTES, file.size - start)))
