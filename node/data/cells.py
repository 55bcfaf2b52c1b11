"""The values in a row's cells, read alike whichever file format has held them."""

import json
from typing import Any


def is_empty(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value in (None, "", [], {}) or value != value


def clean(text: str) -> str:
    """With one kind of line ending, and without a byte order mark."""
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def unpacked(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON. Other text gives None."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def as_list(value: Any, what: str) -> list[Any]:
    if is_empty(value) or value == "null":
        return []
    if not isinstance(found := unpacked(value), list):
        raise ValueError(f"its {what} are not a JSON list")
    return found


def as_json(value: Any) -> str:
    """Parquet can also hold values that JSON lacks, such as dates."""
    return json.dumps(value, ensure_ascii=False, default=str)
