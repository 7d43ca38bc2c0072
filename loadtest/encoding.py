"""Encodes columns as request bodies."""

import io

import msgspec
import pyarrow as pa
import pyarrow.csv

JSON = "application/json"
CSV = "text/csv"
ARROW = "application/vnd.apache.arrow.stream"


def encode_columns(columns, content_type, *, unwrap_single_row=False):
    """Return the body for `columns`, a dict of equally long arrays.

    JSON is an array of row objects. With `unwrap_single_row`, one row is a bare object.
    """
    if content_type == JSON:
        values_by_row = zip(*(column.tolist() for column in columns.values()), strict=True)
        rows = [dict(zip(columns, values, strict=True)) for values in values_by_row]
        return msgspec.json.encode(rows[0] if unwrap_single_row and len(rows) == 1 else rows)
    table, sink = pa.table(columns), io.BytesIO()
    if content_type == CSV:
        pyarrow.csv.write_csv(table, sink)
    else:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    return sink.getvalue()
