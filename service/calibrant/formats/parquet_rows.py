"""Decodes Parquet: a file in chunks, and a body one column at a time within its limits."""

from collections.abc import Iterator
from functools import cache
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.formats import limits
from calibrant.formats.arrow_rows import (
    choose_chunk_row_count,
    translate_arrow_errors,
    wrap_arrow_columns,
    wrap_arrow_table,
)
from calibrant.formats.parquet_size import measure_column_chunk
from calibrant.formats.table import Table

_READ_BUFFER_SIZE = 2**20
#: For a list in a body's footer, which pyarrow allocates by its declared length.
_MAX_LIST_LENGTH = 2**15


def _open_parquet(source: pa.NativeFile | IO[bytes], **options: object) -> pq.ParquetFile:
    # Nanoseconds would overflow silently on an INT96 time after 2262.
    return pq.ParquetFile(source, pre_buffer=False, coerce_int96_timestamp_unit="us", **options)


def iter_parquet_tables(file: IO[bytes]) -> Iterator[Table]:
    with translate_arrow_errors("Parquet"):
        parquet = _open_parquet(file, buffer_size=_READ_BUFFER_SIZE)
        row_count, int96_paths = choose_chunk_row_count(parquet.schema_arrow), _list_int96(parquet)
        for batch in parquet.iter_batches(row_count, use_threads=False):
            yield _assume_utc(wrap_arrow_table(batch), int96_paths)


def decode_parquet(body: bytes, budget: limits.Budget) -> Table:
    """Return a table that reads only the columns that are used."""
    with translate_arrow_errors("Parquet"):
        reader = _ColumnReader(body, budget)
        table = wrap_arrow_columns(
            reader.names, reader.row_count, cache(reader.read_column), budget
        )
        return _assume_utc(table, _list_int96(reader.file))


def _list_int96(file: pq.ParquetFile) -> set[str]:
    return {leaf.path for leaf in file.schema if leaf.physical_type == "INT96"}


def _assume_utc(table: Table, paths: set[str]) -> Table:
    """Mark the times at `paths` as UTC. Spark and Hive store instants as INT96, with no zone."""

    def mark_cells(cells: pa.Array | None, path: str) -> pa.Array:
        if path in paths and isinstance(cells, pa.TimestampArray):
            return cells.view(pa.timestamp(cells.type.unit, "UTC"))
        return cells

    if not paths:
        return table
    names = table.column_names
    return table._replace(
        get_cells=lambda index: mark_cells(table.get_cells(index), names[index]),
        get_nested_cells=lambda index, path: mark_cells(
            table.get_nested_cells(index, path), f"{names[index]}.{path}"
        ),
    )


def _compute_max_size(cell_type: pa.DataType, cell_count: int, value_count: int) -> int:
    """Bound the bytes of nested cells. A fixed-size list takes its full size even if it is null."""
    cell_type = getattr(cell_type, "storage_type", cell_type)
    if pa.types.is_fixed_size_list(cell_type):
        cell_count *= max(cell_type.list_size, 0)
    elif not cell_type.num_fields:
        return cell_count * (
            cell_type.byte_width if pa.types.is_fixed_size_binary(cell_type) else 8
        )
    elif not pa.types.is_struct(cell_type):
        cell_count = max(cell_count, value_count)
    fields = map(cell_type.field, range(cell_type.num_fields))
    return sum(_compute_max_size(field.type, cell_count, value_count) for field in fields)


class _ColumnReader:
    """Reads a body's columns in bounded memory, even if every row repeats one long string.

    Strings are read as dictionaries. Where the encoding does not allow that, they are read in
    batches that cannot exceed `MAX_EXPANDED_BYTES`. A *leaf* is a primitive column in the file.
    """

    def __init__(self, body: bytes, budget: limits.Budget) -> None:
        self._body = body
        self._budget = budget
        if body.endswith(b"PAR1"):  # which follows the footer's length
            limits.enforce_footer_limit(int.from_bytes(body[-8:-4], "little"))
        file = _open_parquet(pa.BufferReader(body), thrift_container_size_limit=_MAX_LIST_LENGTH)
        self._schema = file.schema_arrow
        self.names = tuple(self._schema.names)
        limits.enforce_column_limit(len(self.names))
        self._row_groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        self.row_count = sum(max(group.num_rows, 0) for group in self._row_groups)
        limits.enforce_row_limit(self.row_count)
        self._leaves_by_name: dict[str, list[int]] = {}
        for leaf, path in enumerate(file.reader.column_paths):
            self._leaves_by_name.setdefault(path[0], []).append(leaf)
        strings = {i for i, leaf in enumerate(file.schema) if leaf.physical_type == "BYTE_ARRAY"}
        self._delta_leaves = {
            leaf
            for group in self._row_groups
            for leaf in strings
            if any(name.startswith("DELTA") for name in group.column(leaf).encodings)
        }
        self.file = _open_parquet(
            pa.BufferReader(body),
            metadata=file.metadata,
            read_dictionary=strings - self._delta_leaves,
        )

    def read_column(self, index: int) -> pa.ChunkedArray:
        leaves = self._leaves_by_name.get(self.names[index], [])
        batch_sizes = {
            group_index: self._measure_row_group(group, leaves, self._schema.field(index).type)
            for group_index, group in enumerate(self._row_groups)
            if group.num_rows > 0
        }
        chunks = []
        for group_index, batch_size in batch_sizes.items():
            for batch in self.file.reader.iter_batches(
                batch_size, [group_index], leaves, use_threads=False
            ):
                chunks.append(batch.column(0))
                if not self._delta_leaves.isdisjoint(leaves):
                    self._budget.add_expanded_bytes(batch.get_total_buffer_size())
        column = pa.chunked_array(chunks or [pa.nulls(0)])
        if len(column) != self.row_count:
            raise pa.ArrowInvalid(f"a column has {len(column)} of {self.row_count} rows")
        return column

    def _measure_row_group(
        self, group: pq.RowGroupMetaData, leaves: list[int], cell_type: pa.DataType
    ) -> int:
        """Add `leaves` to the budget, and return how many rows of `group` may be read at once."""
        max_row_size, max_value_count = 1, 0
        for leaf in leaves:
            schema = self.file.schema.column(leaf)
            size, value_count = measure_column_chunk(self._body, group.column(leaf), self._budget)
            max_value_count = max(value_count, max_value_count)
            if schema.physical_type == "FIXED_LEN_BYTE_ARRAY":
                self._budget.add_expanded_bytes(value_count * schema.length)
            elif leaf in self._delta_leaves:
                # Each value may have the one before as its prefix, and so be as long as the chunk.
                max_row_size += size * (value_count if schema.max_repetition_level else 1)
        if cell_type.num_fields or isinstance(cell_type, pa.BaseExtensionType):
            size = _compute_max_size(cell_type, group.num_rows, max_value_count)
            self._budget.add_expanded_bytes(size)
        if max_row_size > limits.MAX_EXPANDED_BYTES:
            self._budget.add_expanded_bytes(max_row_size)
        return min(limits.MAX_EXPANDED_BYTES // max_row_size, limits.MAX_ROWS)
