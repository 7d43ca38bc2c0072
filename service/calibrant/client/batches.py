"""Encodes rows as request bodies, and merges the small ones."""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from calibrant.frames import encode_input, join_json_rows

JSON_CONTENT_TYPE = "application/json"
ARROW_CONTENT_TYPE = "application/vnd.apache.arrow.stream"

#: Well below the server's limits, and small enough not to delay its other clients.
MAX_REQUEST_ROWS, MAX_REQUEST_BYTES = 50_000, 4 * 2**20
#: A table of up to this many cells is smaller as JSON, which also merges with any other columns.
_MAX_JSON_TABLE_CELLS = 32
#: The server reads these types from JSON as it does from Arrow.
_JSON_TYPE_IDS = {
    data_type().id
    for data_type in (pa.null, pa.bool_, pa.int32, pa.int64, pa.float64, pa.string, pa.large_string)
}
_DICTIONARY_ID, _STRING_VIEW_ID = pa.dictionary(pa.int8(), pa.string()).id, pa.string_view().id
#: Bounds the memory of a merge: a decoded table takes several kilobytes for each column.
_MAX_MERGED_COLUMNS = 2_048
#: An unnamed index is `ts` only if there is no other, and class columns may count by position.
_CONTEXTUAL_PREFIXES = ("__index_level_", "probs.", "logits.", "prob_", "logit_", "q_")

#: JSON-encoded objects, or an Arrow table.
type EncodedRows = list[bytes] | pa.Table


class RequestBody(NamedTuple):
    """Rows for the endpoint at `path`. It shares no memory with the caller's arrays."""

    path: str
    content_type: str
    content: bytes
    row_count: int

    @property
    def memory_bytes(self) -> int:
        """The size of both objects, with the allocator's padding and the pointer in a queue."""
        return sys.getsizeof(self) + sys.getsizeof(self.content) + 32


def encode_bodies(path: str, rows: EncodedRows) -> list[RequestBody]:
    """Encode `rows` as bodies that are each within the size limits, or a single row."""
    if not isinstance(rows, list):
        type_ids = {data_type.id for data_type in rows.schema.types}
        if (
            len(rows) * rows.num_columns <= _MAX_JSON_TABLE_CELLS
            and type_ids <= _JSON_TYPE_IDS
            and not _has_contextual_name(rows.column_names)
        ):
            rows = encode_input(rows.to_pylist(), {})
        elif _DICTIONARY_ID in type_ids or _STRING_VIEW_ID in type_ids:
            rows = _drop_shared_buffers(rows)
    return [encode_body(path, part) for part in _split_rows(rows)]


def encode_body(path: str, rows: EncodedRows) -> RequestBody:
    """Encode `rows` as one body, whatever its size."""
    if isinstance(rows, list):
        return RequestBody(path, JSON_CONTENT_TYPE, join_json_rows(rows), len(rows))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_table(rows.combine_chunks())
    return RequestBody(path, ARROW_CONTENT_TYPE, sink.getvalue().to_pybytes(), len(rows))


def merge_bodies(bodies: list[RequestBody]) -> Iterator[RequestBody]:
    """Merge adjacent `bodies` of one path and format, which together are within the size limits.

    Predictions are ordered before outcomes; within each, the order of rows is preserved.
    """
    ordered = sorted(bodies, key=lambda body: body.path == "/outcomes")
    for (path, content_type), run in groupby(ordered, lambda body: (body.path, body.content_type)):
        group = list(run)
        if len(group) == 1:
            yield group[0]
        elif content_type == JSON_CONTENT_TYPE:
            content = join_json_rows([body.content[1:-1] for body in group])
            yield RequestBody(path, content_type, content, sum(body.row_count for body in group))
        else:
            for table in _merge_tables(pa.ipc.open_stream(b.content).read_all() for b in group):
                yield from (encode_body(path, part) for part in _split_rows(table))


def _merge_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Concatenate adjacent tables in which no column has two types. A missing column is null."""
    run: list[pa.Table] = []
    types: dict[str, pa.DataType] = {}
    for table in tables:
        new_types = dict(zip(table.column_names, table.schema.types, strict=True))
        if run and (
            len(run) * len(types) >= _MAX_MERGED_COLUMNS
            or any(types.get(name, data_type) != data_type for name, data_type in new_types.items())
            or (list(types) != list(new_types) and _has_contextual_name([*types, *new_types]))
        ):
            yield pa.concat_tables(run, promote_options="default")
            run, types = [], {}
        run.append(table)
        types |= new_types
    yield pa.concat_tables(run, promote_options="default")


def _has_contextual_name(column_names: list[str]) -> bool:
    """Whether the meaning of a column may depend on which others are present."""
    return any(name.startswith(_CONTEXTUAL_PREFIXES) for name in column_names)


def _drop_shared_buffers(table: pa.Table) -> pa.Table:
    """Decode dictionaries and string views, of which a slice is encoded with all their values."""
    for index, field in enumerate(table.schema):
        cells = table[index]
        if pa.types.is_dictionary(field.type):
            value_type = field.type.value_type
            value_type = pa.large_string() if value_type == pa.string_view() else value_type
            cells = cells.cast(pa.dictionary(field.type.index_type, value_type)).cast(value_type)
        elif field.type == pa.string_view():
            cells = cells.cast(pa.large_string())
        else:
            continue
        table = table.set_column(index, field.name, cells)
    return table


def _exceeds_byte_limit(rows: EncodedRows) -> bool:
    if isinstance(rows, list):
        return sum(map(len, rows)) > MAX_REQUEST_BYTES
    # The first size is an upper bound, and is far quicker to get.
    return bool(
        rows.get_total_buffer_size() > MAX_REQUEST_BYTES and rows.nbytes > MAX_REQUEST_BYTES
    )


def _split_rows(rows: EncodedRows) -> Iterator[EncodedRows]:
    """Halve `rows` recursively until each part is within the limits or is a single row."""
    if len(rows) > MAX_REQUEST_ROWS or (len(rows) > 1 and _exceeds_byte_limit(rows)):
        middle = len(rows) // 2
        yield from _split_rows(rows[:middle])
        yield from _split_rows(rows[middle:])
    elif len(rows):
        yield rows
