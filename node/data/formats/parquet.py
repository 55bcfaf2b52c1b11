"""Parquet, a few rows at a time however large its row groups are."""

from collections.abc import Iterator, Sequence
from typing import Any

from node.data.formats.columns import Row, find, lacks

_BATCH_ROWS = 128
_BATCH_BYTES = 8 << 20
_MAX_MEAN_ROW_BYTES = 128 << 20


def open_file(source: Any, footer: Any = None, **options: Any) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(source, metadata=footer, **options)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is not Parquet: {error}") from None


def footer_to_bytes(footer: Any) -> bytes:
    import pyarrow

    footer.write_metadata_file(out := pyarrow.BufferOutputStream())
    return bytes(out.getvalue())


def footer_from_bytes(raw: bytes) -> Any:
    import pyarrow

    return open_file(pyarrow.BufferReader(raw)).metadata


def rows(file: Any, group: int, columns: Sequence[str]) -> Iterator[Row]:
    """One row group's rows. Only those of `columns` that the file has are read."""
    import pyarrow

    names, facts = file.schema_arrow.names, file.metadata.row_group(group)
    if not (chosen := [name for column in columns if (name := find(column, names))]):
        raise ValueError(f"it {lacks(columns[0], names)}")
    if (row_bytes := facts.total_byte_size // max(1, facts.num_rows)) > _MAX_MEAN_ROW_BYTES:
        raise ValueError(
            f"the rows of group {group} are over the limit of {_MAX_MEAN_ROW_BYTES:,} bytes"
        )
    size, number = min(_BATCH_ROWS, 1 + _BATCH_BYTES // max(1, row_bytes)), 0
    try:
        for batch in file.iter_batches(size, [group], chosen, use_threads=False):
            for value in batch.to_pylist():
                yield Row(f"row {(number := number + 1)} of group {group}", value)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"row group {group} is not readable: {error}") from None
