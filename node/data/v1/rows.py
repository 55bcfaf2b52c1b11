"""Texts out of JSON Lines and Parquet. Anything wrong with them is a ValueError."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

JSON_LINES = (".jsonl", ".ndjson")
PARQUET = ".parquet"


def json_texts(lines: Iterable[str], column: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise ValueError(f"line {number} is not a JSON object")
            if row and column not in row:
                raise ValueError(f"line {number} {_lacks(column, row)}")
            yield _text(row.get(column), column)


def open_parquet(source: Any, column: str) -> Any:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(source)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is not Parquet: {error}") from None
    return with_column(file, column)


def with_column(file: Any, column: str) -> Any:
    if column not in (names := file.schema_arrow.names):
        raise ValueError(f"it {_lacks(column, names)}")
    return file


def parquet_texts(file: Any, group: int, column: str) -> Iterator[str]:
    import pyarrow

    try:
        for rows in file.iter_batches(256, [group], [column], use_threads=False):
            yield from (_text(value, column) for value in rows.column(0).to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"row group {group} is not readable: {error}") from None


def _lacks(column: str, names: Iterable[str]) -> str:
    return f"has no {column!r}, but {', '.join(names)}: set data.column"


def _text(value: object, column: str) -> str:
    if not isinstance(value, str | None):
        raise ValueError(f"{column!r} holds {type(value).__name__}, not text")
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return (value or "").encode(errors="replace").decode()
