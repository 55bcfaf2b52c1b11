"""Parquet, a few rows at a time however large its row groups are.

A file can store a long value once and name it in every row, so its size says little about theirs.
Such values are left in their dictionary until the size of the rows is known. pyarrow then adds all
other values to it too, so a large group is only measured that way, and then read plainly.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from node.data.formats.columns import MAX_ROW_CHARACTERS, Row, too_long

_BATCH_ROWS = 128
_BATCH_BYTES = 8 << 20
_MAX_PACKED_BYTES = 16 << 20
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS
_MAX_LISTED_VALUES = 1 << 24
"""In one list column of one row group. They may all be in one row, which is read at once."""
_MAX_GROWTH, _ALWAYS_ALLOWED = 1000, 256 << 20
"""A row group may unpack to so many times its size in the file, and so many bytes more."""


class Table:
    """A Parquet file. Anything wrong with it is a ValueError."""

    def __init__(self, source: Any, footer: Any = None, **options: Any) -> None:
        import pyarrow.parquet

        try:
            self._plain = pyarrow.parquet.ParquetFile(source, metadata=footer, **options)
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"it is not Parquet: {error}") from None
        self.footer, self.names = self._plain.metadata, self._plain.schema_arrow.names
        self._open = partial(pyarrow.parquet.ParquetFile, source, metadata=self.footer, **options)

    def rows(self, group: int, columns: Sequence[str]) -> Iterator[Row]:
        """One row group's rows, with only these columns."""
        import pyarrow

        try:
            for number, value in enumerate(self._values(group, columns), 1):
                cells = {name: _without_nulls(cell) for name, cell in value.items()}
                yield Row(f"row {number} of group {group}", cells)
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"row group {group} is not readable: {error}") from None

    def _values(self, group: int, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        facts, prefixes = self.footer.row_group(group), tuple(f"{name}." for name in columns)
        chunks = [facts.column(index) for index in range(facts.num_columns)]
        chunks = [each for each in chunks if f"{each.path_in_schema}.".startswith(prefixes)]
        room = _ALWAYS_ALLOWED + _MAX_GROWTH * sum(each.total_compressed_size for each in chunks)
        size = _batch_rows(chunks, facts.num_rows, room, group)
        texts = [each.path_in_schema for each in chunks if _is_kept_packed(each)]
        file = self._open(read_dictionary=texts)
        if sum(each.total_uncompressed_size for each in chunks) > _MAX_PACKED_BYTES:
            largest = (_largest_batch(file, group, path, size, room) for path in texts)
            file, size = self._plain, size if sum(largest) <= 8 * _BATCH_BYTES else 1
        batches = file.iter_batches(size, [group], columns, use_threads=False)
        for batch, unpacked in _measured(batches, room, group):
            singly = (batch.slice(row, 1) for row in range(len(batch)))
            for part in singly if unpacked > 2 * _BATCH_BYTES else [batch]:
                yield from part.to_pylist(maps_as_pydicts="lossy")


def _measured(batches: Iterator[Any], room: int, group: int) -> Iterator[tuple[Any, int]]:
    """Each with its size, unless that or one of its rows' is over a limit."""
    for batch in batches:
        if (room := room - (size := _bytes_of(batch))) < 0:
            raise _grows_too_much(group)
        rows = (batch.slice(row, 1) for row in range(len(batch)) if size > _MAX_ROW_BYTES)
        if any(_bytes_of(row) > _MAX_ROW_BYTES for row in rows):
            raise too_long(f"a row of group {group}")
        yield batch, size


def _largest_batch(packed: Any, group: int, path: str, rows: int, room: int) -> int:
    """Of one column's batches that use its dictionary. Once that grows, the others have begun."""
    batches = packed.iter_batches(rows, [group], [path], use_threads=False)
    largest, first = 0, 0
    for batch, size in _measured(batches, room, group):
        largest, first = max(largest, size), first or batch.get_total_buffer_size()
        if batch.get_total_buffer_size() > first + _BATCH_BYTES // 4:
            break
    return largest


def _is_kept_packed(column: Any) -> bool:
    """pyarrow cannot read the delta encodings into a dictionary."""
    return column.physical_type == "BYTE_ARRAY" and "DELTA" not in "".join(column.encodings)


def footer_to_bytes(footer: Any) -> bytes:
    import pyarrow

    footer.write_metadata_file(out := pyarrow.BufferOutputStream())
    return bytes(out.getvalue())


def footer_from_bytes(raw: bytes) -> Any:
    import pyarrow

    return Table(pyarrow.BufferReader(raw)).footer


def _batch_rows(chunks: Sequence[Any], count: int, room: int, group: int) -> int:
    """How many rows to read at once. What the footer shows to be too large is refused here."""
    stored = sum(each.total_uncompressed_size for each in chunks)
    if stored > room:
        raise _grows_too_much(group)
    if (row_bytes := stored // max(1, count)) > _MAX_ROW_BYTES:
        raise ValueError(
            f"the rows of group {group} are over the limit of {_MAX_ROW_BYTES:,} bytes"
        )
    if any(each.num_values > max(count, _MAX_LISTED_VALUES) for each in chunks):
        raise ValueError(
            f"the lists of group {group} are over the limit of {_MAX_LISTED_VALUES:,} items: "
            "save it with smaller row groups"
        )
    if any("DELTA_BYTE_ARRAY" in each.encodings for each in chunks):
        return 1  # Each value may repeat the one before it, whatever its size.
    return int(min(_BATCH_ROWS, 1 + _BATCH_BYTES // max(1, row_bytes)))


def _grows_too_much(group: int) -> ValueError:
    return ValueError(
        f"row group {group} is over the limit, as it unpacks to more than {_MAX_GROWTH:,} times "
        "its size: remove the repeated text"
    )


def _bytes_of(values: Any) -> int:
    """The size of a batch or an array, once each row has its own copy of its values."""
    import pyarrow
    from pyarrow import compute, types

    if isinstance(values, pyarrow.RecordBatch):
        return sum(map(_bytes_of, values.columns))
    if isinstance(values, pyarrow.ExtensionArray):
        return _bytes_of(values.storage)
    if types.is_struct(values.type):
        return sum(map(_bytes_of, values.flatten()))
    if types.is_map(values.type):
        return _bytes_of(values.keys) + _bytes_of(values.items)
    if types.is_nested(values.type):
        return _bytes_of(values.flatten())
    if types.is_dictionary(values.type) and not types.is_primitive(values.type.value_type):
        lengths = compute.binary_length(values.dictionary).take(values.indices)
        return int(compute.sum(lengths, min_count=0).as_py()) + 8 * len(values)
    return int(values.nbytes)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, with null where it lacked them."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
