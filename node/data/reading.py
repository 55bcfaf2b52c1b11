"""Reads a source's local files. A fault is a ConfigError that names the file and the cause."""

import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from node.data import listing
from node.data.chats import Chat
from node.data.documents import documents_in, wanted_columns
from node.data.formats import json_rows, parquet, tables
from node.data.formats.columns import Row, bounded_lines
from node.data.lfs import LFS_REMEDY, is_lfs_pointer
from node.data.passages import Passage, passages
from node.data.shapes import content_columns
from node.data.splits import RESERVED, reserved_files
from node.data.tally import Tally
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import Origin
from node.text import as_text

_GZIP = b"\x1f\x8b"
_START_BYTES = 8192
_MAX_CLOSING_LINES = 1000
UNREADABLE = OSError, ValueError, EOFError, zlib.error


class PlacedChat(NamedTuple):
    where: str
    """The file and the line, for the message if the template refuses the chat."""
    chat: Chat
    reserved: bool


def read(path: Path, origin: Origin, tally: Tally) -> Iterator[Passage | PlacedChat]:
    """A text file is one document, and so is a row. The tally is filled in along the way.

    What the publisher has held out comes too, as `reserved`, so that copies of it can be found.
    """
    if not path.exists():
        raise ConfigError(f"the data path {path} does not exist")
    alone = not path.is_dir()
    judge = listing.unreadable if alone else listing.passed_over
    reasons = {
        name: judge(name, origin) for name in ([path.name] if alone else listing.names_in(path))
    }
    reserved = reserved_files([name for name in reasons if not reasons[name]], origin)
    for name, reason in reasons.items():
        file, before = path if alone else path / name, tally.documents
        if not reason:
            try:
                if name in reserved:
                    reason = RESERVED
                    yield from _read_reserved(file, origin)
                else:
                    yield from _read_file(file, origin, tally)
            except _Binary as binary:
                reason = str(binary)
            except UNREADABLE as error:
                cause = getattr(error, "strerror", None) or printable(error, 500)
                raise ConfigError(f"cannot read the data file {file}: {cause}") from None
        if reason and alone:
            raise ConfigError(f"the data file {file} is {reason}")
        if tally.documents > before:
            tally.files.append(name)
        else:
            tally.skipped_files[name] = reason or "holds nothing to learn"
    if not tally.documents:
        raise ConfigError(f"the data set {path} is empty: it holds no text{_passed_over(tally)}")


def characters_in(path: Path) -> int:
    """How much text a file or folder holds, under the default settings."""
    parts = read(path, Origin(), Tally())
    return sum(len(p.text) if isinstance(p, Passage) else p.chat.characters for p in parts)


def _passed_over(tally: Tally) -> str:
    files = [f"{name} ({reason})" for name, reason in tally.skipped_files.items()][:3]
    rows = [f"{count:,} rows ({reason})" for reason, count in tally.skipped_rows.items() if count]
    return printable(f"; passed over: {', '.join(rows + files)}", 500) if files or rows else ""


class _Binary(Exception):
    """The file is no text at all. In a folder it is passed over."""


def _read_reserved(file: Path, origin: Origin) -> Iterator[Passage | PlacedChat]:
    """A test split may lack the answers' column, and then holds no copy of anything."""
    found = False
    try:
        for part in _read_file(file, origin, Tally()):
            found = True
            yield part._replace(reserved=True)
    except ValueError:
        if found:
            raise


def _read_file(file: Path, origin: Origin, tally: Tally) -> Iterator[Passage | PlacedChat]:
    kind, columns = listing.format_of(file.name, origin), content_columns(origin)
    with unpacked(file) as raw:
        if kind == "parquet":
            yield from _from_rows(file, _parquet_rows(raw, origin, tally), origin, tally)
            return
        _refuse_binary(raw, kind == "text" and listing.suffix_of(file.name) != ".txt")
        with as_text(raw) as text:
            if kind == "json":
                yield from _from_rows(file, json_rows.rows(text), origin, tally)
            elif kind == "csv":
                rows = tables.rows(bounded_lines(text), columns, origin.quoted, tally.skipped_rows)
                yield from _from_rows(file, rows, origin, tally)
            else:
                for passage in passages(_lines(text)):
                    if passage.first and not origin.format:
                        _require_prose(passage.text.lstrip().partition("\n")[0], columns)
                    tally.documents += passage.last
                    yield passage


def _lines(text: IO[str]) -> Iterator[str]:
    """Each with its ending, up to the last that is not blank: editors differ in what follows it."""
    blank: list[str] = []
    for line in bounded_lines(text):
        # Files that were joined have a byte order mark where each began.
        blank.append(line := line.lstrip("\ufeff").removesuffix("\n") + "\n")
        if line.strip() or len(blank) > _MAX_CLOSING_LINES or len(line) > _START_BYTES:
            yield from blank
            blank = []


def _from_rows(
    file: Path, rows: Iterable[Row], origin: Origin, tally: Tally
) -> Iterator[Passage | PlacedChat]:
    for where, content, reserved in documents_in(rows, origin, tally):
        if reserved:
            tally.skipped_rows[RESERVED] += 1
        else:
            tally.documents += 1
            tally.chats += isinstance(content, Chat)
        if isinstance(content, str):
            yield from passages([content], reserved)
        else:
            yield PlacedChat(f"{file}: {where}", content, reserved)


@contextmanager
def unpacked(file: Path) -> Iterator[IO[bytes]]:
    """Whether a file is gzipped is told by its bytes, as browsers unpack some and keep the name."""
    if file.exists() and not file.is_file():
        raise _Binary("not a regular file")
    with file.open("rb") as raw:
        start = raw.read(_START_BYTES)
        raw.seek(0)
        if is_lfs_pointer(start):
            raise ValueError(f"it {LFS_REMEDY}")
        yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if start.startswith(_GZIP) else raw


def _refuse_binary(raw: IO[bytes], may_be_binary: bool) -> None:
    with as_text(raw, errors="replace") as text:
        start = text.read(_START_BYTES)
    raw.seek(0)
    if "\0" in start:
        if may_be_binary:
            raise _Binary("binary, not text")
        line = start.count("\n", 0, start.index("\0")) + 1
        raise ValueError(
            f"line {line} holds a NUL byte, so the file is binary, damaged or not UTF-8 text: "
            "remove the byte, or save the file as UTF-8"
        )


def _require_prose(first_line: str, columns: tuple[str, ...]) -> None:
    """Rows under a name such as .txt would be learned whole, with every other column."""
    header = tables.header_in(first_line, columns)
    keyed = any(f'"{column}"' in first_line[:_START_BYTES] for column in columns)
    if keyed and re.match(r'\s*\[?\s*\{\s*"', first_line):
        kind = "json"
    elif header and len(header[1]) > 1 and all(len(name.split()) < 4 for name in header[1]):
        kind = "csv"
    else:
        return
    raise ValueError(
        f'it looks like {kind.upper()}: name it .{kind}, or set data.format to "{kind}" or "text"'
    )


def _parquet_rows(raw: IO[bytes], origin: Origin, tally: Tally) -> Iterator[Row]:
    with ExitStack() as stack:
        if isinstance(raw, gzip.GzipFile):  # Parquet is read from its end, which gzip cannot do.
            shutil.copyfileobj(raw, raw := stack.enter_context(tempfile.TemporaryFile()))
        file = parquet.Table(raw, buffer_size=1 << 20, pre_buffer=False)
        columns = wanted_columns(file.names, origin, tally)
        for group in range(file.footer.num_row_groups):
            yield from file.rows(group, columns)
