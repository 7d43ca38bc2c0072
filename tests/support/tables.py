"""Writers for every input format, and helpers to decode bodies and compare their rows."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from calibrant import formats
from calibrant.formats.keys import KEY_COLUMNS
from calibrant.settings import Settings

JSON = "application/json"
CSV = "text/csv"
ARROW = "application/vnd.apache.arrow.stream"
PARQUET = "application/vnd.apache.parquet"


def decode_body(
    body, content_type=JSON, *, kind="predictions", layout=None, settings=None, **options
):
    """Decode `body`, which is first encoded as JSON unless it is bytes or a string."""
    if not isinstance(body, bytes | str):
        body = json.dumps(body)
    return formats.decode_request(
        body.encode() if isinstance(body, str) else body,
        content_type=content_type,
        kind=kind,
        settings=Settings.parse_mapping(settings or {}),
        layout=layout,
        **options,
    )


def rows_to_dict(rows):
    """Return each column as a list, with None for absent values."""
    columns = {
        name: np.where(np.isnan(array := getattr(rows, name)), None, array).tolist()
        for name in ("values", "is_logit", "outcome", "ts", "end")
    }
    for name in KEY_COLUMNS:
        text = getattr(rows, name)
        columns[name] = [(text and text[row]) or None for row in range(len(rows))]
    return columns


def write_arrow(table, open_writer=pa.ipc.new_stream, compression=None):
    sink = io.BytesIO()
    with open_writer(
        sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as writer:
        writer.write_table(table)
    return sink.getvalue()


def write_parquet(table, **options):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(table, sink, **options)
    return sink.getvalue()


def write_csv(table):
    sink = io.BytesIO()
    pyarrow.csv.write_csv(table, sink)
    return sink.getvalue()


#: The media type and the writer for each file suffix.
WRITERS = {
    "json": (JSON, lambda table: json.dumps(table.to_pylist()).encode()),
    "columns.json": (JSON, lambda table: json.dumps(table.to_pydict()).encode()),
    "ndjson": (
        "application/x-ndjson",
        lambda table: "".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode(),
    ),
    "csv": (CSV, write_csv),
    "parquet": (PARQUET, write_parquet),
    "arrows": (ARROW, write_arrow),
    "feather": (
        "application/vnd.apache.arrow.file",
        lambda table: write_arrow(table, pa.ipc.new_file, "lz4"),
    ),
}
