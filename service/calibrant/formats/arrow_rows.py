"""Wraps Arrow columns as tables, and decodes Arrow IPC."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.errors import Invalid
from calibrant.formats import limits
from calibrant.formats.arrow_size import ARROW_FILE_MAGIC, compute_decompressed_size
from calibrant.formats.arrow_types import normalize_type
from calibrant.formats.numbers import is_within_bounds
from calibrant.formats.table import Table

#: The target size of a file's chunks.
CHUNK_CELLS = 2**18

_IPC_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


@contextmanager
def translate_arrow_errors(format_name: str) -> Iterator[None]:
    """Raise `Invalid` in place of the exceptions that pyarrow raises for corrupt input."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, IndexError, MemoryError) as error:
        raise Invalid(f"the input is not valid {format_name}: {str(error).strip()[:200]}") from None


def wrap_arrow_table(data: pa.Table | pa.RecordBatch, budget: limits.Budget | None = None) -> Table:
    return wrap_arrow_columns(tuple(data.schema.names), len(data), data.column, budget)


def wrap_arrow_columns(
    names: tuple[str, ...],
    row_count: int,
    get_column: Callable[[int], pa.Array | pa.ChunkedArray],
    budget: limits.Budget | None,
) -> Table:
    """Build a table that validates and normalizes each column when it is first used."""
    normalized: dict[int, pa.Array] = {}  # so that no column is added to `budget` twice

    def get_cells(index: int) -> pa.Array:
        if index not in normalized:
            with translate_arrow_errors("Arrow data"):
                normalized[index] = normalize_chunks(_validate_chunks(get_column(index), budget))
        return normalized[index]

    def get_nested_cells(index: int, path: str) -> pa.Array | None:
        with translate_arrow_errors("Arrow data"):
            column = get_column(index)
            if not (field_indexes := _find_field(column.type, path)):
                return None
            chunks = _validate_chunks(column, budget)
            return normalize_chunks([pc.struct_field(chunk, field_indexes) for chunk in chunks])

    def normalize_chunks(chunks: list[pa.Array]) -> pa.Array:
        chunks = [normalize_type(chunk, budget) for chunk in chunks] or [pa.nulls(0)]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)

    return Table(names, row_count, get_cells, get_nested_cells=get_nested_cells)


def _validate_chunks(
    column: pa.Array | pa.ChunkedArray, budget: limits.Budget | None
) -> list[pa.Array]:
    chunks = [column] if isinstance(column, pa.Array) else column.chunks
    # Validating UTF-8 costs six times more. A file's chunks share a buffer, too large to scan.
    if budget and isinstance(column, pa.StringArray) and _has_ascii_buffer(column):
        column.validate()
        column = column.view(pa.binary())
    if budget and len(chunks) > 1 and pa.types.is_dictionary(column.type):
        # Full validation scans a shared dictionary once for each chunk, so bound that first.
        # `nbytes` would follow unvalidated offsets, and can segfault.
        column.validate()
        budget.add_expanded_bytes(sum(chunk.dictionary.get_total_buffer_size() for chunk in chunks))
    column.validate(full=True)
    return chunks


def _has_ascii_buffer(cells: pa.Array) -> bool:
    return is_within_bounds(np.frombuffer(cells.buffers()[2] or b"", np.uint8), 0, 127)


def _find_field(cell_type: pa.DataType, path: str) -> list[int] | None:
    """Return the field index at each level of a dotted `path`. A name may itself contain dots."""
    if not pa.types.is_struct(cell_type):
        return None
    if (index := cell_type.get_field_index(path)) >= 0:
        return [index]
    for dot in re.finditer(r"\.", path):
        if (index := cell_type.get_field_index(path[: dot.start()])) >= 0:
            inner_indexes = _find_field(cell_type.field(index).type, path[dot.end() :])
            return inner_indexes and [index, *inner_indexes]
    return None


def choose_chunk_row_count(schema: pa.Schema) -> int:
    if any(map(_is_nested, schema.types)):  # the number of cells in a row is unknown
        return 4_096
    return max(CHUNK_CELLS // max(len(schema), 8), 1_024)


def _is_nested(cell_type: pa.DataType) -> bool:
    return bool(pa.types.is_nested(getattr(cell_type, "storage_type", cell_type)))


def decode_arrow(body: bytes, budget: limits.Budget) -> Table:
    """Decode the IPC stream format or file format (Feather), after checking its size."""
    with translate_arrow_errors("Arrow IPC"):
        budget.add_bytes(compute_decompressed_size(body), layer="cells")
        schema, batches = _read_batches(pa.BufferReader(body), body.startswith(ARROW_FILE_MAGIC))
        batches = list(batches)
        # The columns of a single batch are cheaper to access than those of a table.
        data = batches[0] if len(batches) == 1 else pa.Table.from_batches(batches, schema)
        limits.enforce_row_limit(len(data))
        return wrap_arrow_table(data, budget)


def iter_arrow_tables(file: IO[bytes]) -> Iterator[Table]:
    is_file_format = file.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    file.seek(0)
    with translate_arrow_errors("Arrow IPC"):
        schema, batches = _read_batches(file, is_file_format)
        row_count = choose_chunk_row_count(schema)
        names, dictionaries = tuple(schema.names), _DictionaryCache()
        for batch in batches:
            for start in range(0, len(batch), row_count):
                chunk = batch.slice(start, row_count)
                get_column = partial(dictionaries.decode_column, chunk)
                yield wrap_arrow_columns(names, len(chunk), get_column, None)


class _DictionaryCache:
    """Validates a dictionary once for a file, since once for each chunk would be quadratic."""

    def __init__(self) -> None:
        # By column index: the buffers' addresses, the array that keeps them in use, and its values.
        self._entries: dict[int, tuple[list[int], pa.Array, pa.Array]] = {}

    def decode_column(self, chunk: pa.RecordBatch, index: int) -> pa.Array:
        column = chunk.column(index)
        if not isinstance(column, pa.DictionaryArray):
            return column
        column.validate()
        dictionary = column.dictionary
        addresses = [buffer.address for buffer in dictionary.buffers() if buffer]
        if index not in self._entries or self._entries[index][0] != addresses:
            dictionary.validate(full=True)
            self._entries[index] = addresses, dictionary, normalize_type(dictionary, None)
        return self._entries[index][2].take(column.indices)


def _read_batches(
    source: pa.NativeFile | IO[bytes], is_file_format: bool
) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    """Return the schema, and an iterable that reads the record batches on demand."""
    if is_file_format:
        reader = pa.ipc.open_file(source, options=_IPC_READ_OPTIONS)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(source, options=_IPC_READ_OPTIONS)
    return reader.schema, reader
