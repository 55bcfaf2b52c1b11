"""CSV and TSV, as spreadsheets save them.

The header is the first line that names a wanted column, and the delimiter is the one with which it
does. So titles above it, and semicolons in place of commas, need no setting.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from node.data.formats.columns import MAX_ROW_CHARACTERS, Row, find, lacks, plain_name

DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
"""For a table of one column, whose text may hold any of the others without quotes."""
_FENCE = "```"
"""A table that was copied from a chat or a web page often stands between two of these."""
HEADER_LINES = 32
_MAX_HEADER_CHARACTERS = 1 << 16


def header_in(line: str, columns: Sequence[str]) -> tuple[str, list[str]] | None:
    """The delimiter and the names, if this line names one of the columns."""
    for delimiter in DELIMITERS:
        names = _cells(line, delimiter)
        if any(find(column, names) for column in columns):
            return delimiter if len(names) > 1 else _NO_DELIMITER, names
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    start = line[:_MAX_HEADER_CHARACTERS].lstrip("\ufeff")
    return next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])


def rows(
    lines: Iterable[str], columns: Sequence[str], quoted: bool, skipped: Counter[str]
) -> Iterator[Row]:
    """`skipped` counts the lines that are no rows, by the reason."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines, titles = iter(lines), list[str]()
    for line in islice(lines, HEADER_LINES):
        if header := header_in(line, columns):
            break
        titles.append(line[:_MAX_HEADER_CHARACTERS])
    else:
        candidates = [_cells(line, each) for line in titles for each in DELIMITERS]
        if not any(map(any, candidates)):
            return
        widest = max(candidates, key=len)
        raise ValueError(f"its header {lacks('text' if 'text' in columns else columns[0], widest)}")
    skipped["above the header"] += sum(bool(title.strip()) for title in titles)
    (delimiter, names), fenced = header, any(title.startswith(_FENCE) for title in titles)
    # Where the header has a space after each delimiter, the rows have one before their quotes.
    padded = f"{delimiter} " in line
    reader = csv.reader(
        chain([line], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=padded,
        strict=True,
    )
    width = max(index for index, name in enumerate(names, 1) if name.strip())
    plain, where = [plain_name(name) for name in names[:width]], f"line {len(titles) + 1}"
    try:
        for number, cells in enumerate(reader):
            if number and any(map(str.strip, cells)):
                if [plain_name(cell[:100]) for cell in cells[:width]] == plain:
                    skipped["the header again"] += 1
                elif fenced and cells == [_FENCE]:
                    skipped["a Markdown fence"] += 1
                else:
                    _check_width(cells, width, where)
                    yield Row(where, dict(zip(names[:width], cells, strict=False)))
            where = f"line {len(titles) + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(
            f"the row at {where} is not readable ({error}): close its quotes, or set "
            "data.quoted = false if quotes are part of the text"
        ) from None


def _check_width(cells: Sequence[str], width: int, where: str) -> None:
    """In a row of another width, the text may be cut short or stand in another column."""
    if len(cells) < width or any(map(str.strip, cells[width:])):
        raise ValueError(
            f"{where} has {len(cells)} cells, but the header has {width}: put quotes around text "
            "that holds the delimiter or a line break, and remove notes below the table"
        )
