"""Tables of training throughput, as `muster bench` writes them and as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, fields
from itertools import islice
from math import isfinite
from pathlib import Path

from node.config.files import read_at_most
from node.protocol.errors import ConfigError, printable
from node.store.files import write_bytes
from node.text import decode_text

MAX_BYTES = 16 << 20
MAX_ROWS = 100_000
_SHAPE = ("number_gpus", "tokens_per_sample", "batch_size")
_SPEED = "dataset_tokens_per_second"
_EMPTY = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "oom"}


@dataclass(frozen=True)
class Row:
    """One measurement of training speed, or one question about it."""

    method: str
    model_name: str
    gpu_model: str
    number_gpus: float
    tokens_per_sample: float
    batch_size: float
    """The sequences in one step, over all GPUs."""
    version: str = ""
    dataset_tokens_per_second: float | None = None
    """None if the step ran out of memory."""
    train_runtime: float | None = None


def write_table(path: Path, rows: Sequence[Row]) -> None:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["", *(field.name for field in fields(Row))])
    writer.writerows([index, *astuple(row)] for index, row in enumerate(rows))
    write_bytes(path, text.getvalue().encode())


def read_table(
    path: Path, measured: bool = True, say: Callable[[str], None] = lambda line: None
) -> list[Row]:
    """Columns are found by name. `say` is told how many rows cannot be used, and why."""
    # Excel's plain CSV is not UTF-8, but its numbers and the columns' names are ASCII.
    text = decode_text(read_at_most(path, "table", MAX_BYTES), path, errors="replace")
    lines = list(
        islice(_lines(path, text, (*_SHAPE, _SPEED) if measured else _SHAPE), MAX_ROWS + 1)
    )
    if len(lines) > MAX_ROWS:
        raise ConfigError(f"{path} is too large: the limit for a table is {MAX_ROWS:,} rows")
    numeric = (*_SHAPE, _SPEED, "train_runtime")
    mark = _decimal_mark([cells.get(name, "") for _, cells in lines for name in numeric])
    rows, shapeless, speedless = [], [], []
    for line, cells in lines:
        numbers = {
            name: _number(cells.get(name, ""), mark, f"{path}, line {line}: {name}")
            for name in numeric
        }
        gpus, length, batch = (numbers[name] for name in _SHAPE)
        if gpus and length and batch:
            if gpus % 1 or length % 1 or batch % 1:
                raise ConfigError(f"{path}, line {line}: {', '.join(_SHAPE)} must be whole numbers")
            names = (cells.get(name, "") for name in ("method", "model_name", "gpu_model"))
            method, model, gpu = map(printable, names)
            speed, runtime = numbers[_SPEED] or None, numbers["train_runtime"]
            version = cells.get("version", "")
            rows.append(Row(method, model, gpu, gpus, length, batch, version, speed, runtime))
            if measured and not speed:
                speedless.append(line)
        elif not measured and any(numbers[name] for name in _SHAPE):
            raise ConfigError(f"{path}, line {line}: {', '.join(_SHAPE)} are all needed")
        else:
            shapeless.append(line)
    for lacking, dropped in ((" or ".join(_SHAPE), shapeless), (_SPEED, speedless)):
        if dropped:
            say(
                f"{path}: {len(dropped):,} of {len(lines):,} rows are not used, as they have no "
                f"{lacking}; the first is line {dropped[0]}"
            )
    return rows


def _lines(path: Path, text: str, needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, whichever line that is on and whichever delimiter it uses."""
    nearest = set(needed)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                header = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
                nearest = min(nearest, set(needed) - set(header), key=len)
                if nearest:
                    continue
                for row in reader:
                    if len(row) > len(header) and any(map(str.strip, row[len(header) :])):
                        raise ConfigError(f"{path}, line {reader.line_num}: too many cells")
                    filled = sum(bool(cell.strip()) for cell in row)
                    if row != cells and filled > 1:  # Skip repeated headers, and notes.
                        yield reader.line_num, dict(zip(header, map(str.strip, row), strict=False))
                return
        except csv.Error as error:
            raise ConfigError(f"{path} is not CSV: {error}") from None
    raise ConfigError(f"{path} has no column {', '.join(sorted(nearest))}")


def _decimal_mark(cells: Sequence[str]) -> str:
    """The whole table's decimal mark. A cell such as 1,024 could have either, and has no say."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        if (last := re.search(r"([.,])\d+(e[-+]?\d+)?$", cell.lower())) and not re.fullmatch(
            r"[1-9]\d{0,2}(\.\d{3})+|[1-9]\d{0,2}(,\d{3})+", cell
        ):
            votes[last[1]] += 1
    return max(votes, key=votes.__getitem__)


def _number(cell: str, mark: str, where: str) -> float | None:
    if cell.lower() in _EMPTY:
        return None
    grouping = re.escape("," if mark == "." else ".")
    plain = re.sub(rf"[\s'\u2019]|{grouping}(?=\d{{3}}(\D|$))", "", cell).replace(",", ".")
    try:
        if isfinite(value := float(plain)) and 0 <= value < 1e15:
            return value
    except ValueError:
        pass
    raise ConfigError(f"{where} is {printable(cell, 40)!r}, not a positive number")
