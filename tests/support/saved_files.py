"""One simulated log, in each form in which people and their programs save it."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import uuid
import warnings
import zipfile
from compression import zstd
from typing import NamedTuple

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa

from tests.support.tables import ARROW, CSV, JSON, PARQUET, write_arrow, write_parquet

ANY = "application/octet-stream"
ROW_COUNT = 12
FRAME = pd.DataFrame(
    {
        "ts": pd.date_range("2024-03-14 10:00", periods=ROW_COUNT, freq="min", tz="UTC"),
        "id": [str(uuid.UUID(int=n * 0x1234567 << 90)) for n in range(ROW_COUNT)],
        "source": ["Köln"] * 6 + ["average"] * 6,
        "prob": [n / 16 for n in range(1, ROW_COUNT + 1)],
        "outcome": [0, 0, 1, 0, 1, 0, 0, 1, 1, 0, 1, 1],
    }
)
TABLE = pa.Table.from_pandas(FRAME, preserve_index=False).replace_schema_metadata()
CLEAN_CSV = FRAME.to_csv(index=False)
NDJSON = FRAME.to_json(orient="records", lines=True, date_format="iso", force_ascii=False)
NESTED_COLUMNS = {"prob": "output.ml.score", "outcome": "event.truth.label", "ts": "event.at"}
NESTED_ROWS = [
    {
        "id": row.id,
        "source": row.source,
        "output": {"ml.score": row.prob, "version": "v2"},
        "event": {"at": row.ts.to_pydatetime(), "truth": {"label": row.outcome}},
    }
    for row in FRAME.itertuples()
]


class SavedFile(NamedTuple):
    content: bytes
    content_type: str = ANY
    settings: dict = {}  # noqa: RUF012


def write_zip(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def write_tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def write_workbook(sheets, hidden=()):
    """Write each sheet from its list of rows, or from its dict of cells by coordinate."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, content in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        if isinstance(content, dict):
            for coordinate, value in content.items():
                sheet[coordinate] = value
        else:
            for row in content:
                sheet.append(row)
    sink = io.BytesIO()
    workbook.save(sink)
    return sink.getvalue()


def build_spark_parts(write):
    """Return the files of `partitionBy("source")`, with `write` giving each part's bytes."""
    rest = FRAME.drop(columns="source")
    return {
        "_SUCCESS": b"",
        "._SUCCESS.crc": b"crc\0\0\0\2\0",
        "_temporary/0/part-0": write(rest),
        "source=K%C3%B6ln/.part-2.crc": b"crc\0\0\0\2\0",
        "source=K%C3%B6ln/part-10": write(rest[3:6][rest.columns[::-1]]),
        "source=K%C3%B6ln/part-2": write(rest[:3]),
        "source=average/part-0": write(rest[6:]),
        "source=average/part-1": b"",
    }


def _write_json(frame, **options):
    return frame.to_json(date_format="iso", **options).encode()


def _write_default_json(frame):
    with warnings.catch_warnings(action="ignore"):  # pandas 4 will not default to epoch times
        return frame.to_json().encode()


PART_WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False).encode(),
    "json.gz": lambda frame: gzip.compress(_write_json(frame, orient="records", lines=True)),
    "parquet": lambda frame: frame.to_parquet(index=False),
}


def _replace_columns(**columns):
    table = TABLE.drop_columns(["prob"] if "probs" in columns else [])
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def build_arrow_tables():
    """Return the log with each of Arrow's less usual types, and the settings that it needs."""
    probs = np.column_stack([1 - FRAME.prob, FRAME.prob])
    lists, sources = probs.tolist(), FRAME.source.tolist()
    ids = pa.array([uuid.UUID(text).bytes for text in FRAME.id], pa.binary(16))
    runs = pa.RunEndEncodedArray.from_arrays([8, 15], ["Köln", "average"])
    columns = {
        "uuid": {"id": ids.cast(pa.uuid())},
        "binary-uuid": {"id": pa.concat_arrays([ids, ids])[ROW_COUNT:]},
        "tensor": {"probs": pa.FixedShapeTensorArray.from_numpy_ndarray(probs)},
        "batch-tensor": {"probs": pa.FixedShapeTensorArray.from_numpy_ndarray(probs[:, None])},
        "list-view": {"probs": pa.array(lists, pa.list_view(pa.float32()))},
        "large-list-view": {"probs": pa.array(lists, pa.large_list_view(pa.float64()))},
        "run-end": {"source": runs[2:14]},
        "string-view": {"source": pa.array(sources, pa.string_view())},
        "view-dictionary": {"source": pa.array(sources, pa.string_view()).dictionary_encode()},
        "bool8": {"outcome": pa.array(FRAME.outcome, pa.int8()).cast(pa.bool8())},
    }
    tables = {name: (_replace_columns(**changes), {}) for name, changes in columns.items()}
    return tables | {"struct": (pa.Table.from_pylist(NESTED_ROWS), {"columns": NESTED_COLUMNS})}


def build_saved_files():
    """Return the files by name. Each must give the same rows as `CLEAN_CSV`."""
    clean, tabs = CLEAN_CSV.encode(), CLEAN_CSV.replace(",", "\t").replace("\n", "\r\n")
    naive = FRAME.assign(ts=FRAME.ts.dt.tz_localize(None))
    sheet = [list(naive.columns), *naive.itertuples(index=False)]
    halves = [part.to_csv(index=False) for part in (FRAME[:5], FRAME[5:])]
    indexed = FRAME.set_index("ts").rename_axis(None)
    nested, berlin = {"columns": NESTED_COLUMNS}, {"timezone": "Europe/Berlin"}
    nested_lines = [json.dumps(row, default=str) for row in NESTED_ROWS]
    int96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    files = {
        "windows-1252.csv": SavedFile(CLEAN_CSV.encode("cp1252"), CSV),
        "windows-1252.ndjson": SavedFile(NDJSON.encode("cp1252"), JSON),
        "utf-16.txt": SavedFile(tabs.encode("utf-16"), "text/tab-separated-values"),
        "utf-16-be.txt": SavedFile(tabs.encode("utf-16-be"), CSV),
        "utf-16.ndjson": SavedFile(NDJSON.encode("utf-16"), JSON),
        "utf-16-le.ndjson": SavedFile(NDJSON.encode("utf-16-le"), JSON),
        "byte-order-mark.ndjson": SavedFile(NDJSON.encode("utf-8-sig"), JSON),
        "cr.ndjson": SavedFile(NDJSON.replace("\n", "\r").encode(), JSON),
        "lines.log": SavedFile(NDJSON.encode()),
        "log.csv.gz": SavedFile(gzip.compress(clean), CSV),
        "log.csv.bz2": SavedFile(bz2.compress(clean), "application/x-bzip2"),
        "log.ndjson.xz": SavedFile(lzma.compress(NDJSON.encode()), JSON),
        "log.parquet.zst": SavedFile(zstd.compress(write_parquet(TABLE)), PARQUET),
        "misnamed.gz": SavedFile(bz2.compress(clean)),
        "log.zip": SavedFile(write_zip({"log.csv": clean, "__MACOSX/._log.csv": b"\0\5"})),
        "cat.csv": SavedFile(b"".join(half.encode("utf-8-sig") for half in halves), CSV),
        "cat.csv.gz": SavedFile(b"".join(gzip.compress(half.encode()) for half in halves)),
        "log.xlsx": SavedFile(write_workbook({"Sheet1": sheet})),
        "report.xlsx": SavedFile(
            write_workbook(
                {
                    "Notes": [["mean"], ["Exported on Monday"]],
                    "Old": sheet[:3],
                    "Data": [["Line 4"], [], *([None, *row] for row in sheet)],
                },
                hidden=["Old"],
            )
        ),
        "pandas.json": SavedFile(_write_default_json(FRAME), JSON),
        "time-index.json": SavedFile(_write_default_json(indexed), JSON),
        "time-index.csv": SavedFile(indexed.to_csv().encode(), CSV),
        "time-index.parquet": SavedFile(indexed.to_parquet(), PARQUET),
        "id-index.json": SavedFile(
            _write_json(FRAME.set_index("id")), JSON, {"columns": {"id": "index"}}
        ),
        "nested.ndjson": SavedFile("\n".join(nested_lines).encode(), JSON, nested),
        "nested.json": SavedFile(f"[{','.join(nested_lines)}]".encode(), JSON, nested),
        "nested-pandas.json": SavedFile(_write_json(pd.DataFrame(NESTED_ROWS)), JSON, nested),
        "uuid.parquet": SavedFile(FRAME.assign(id=FRAME.id.map(uuid.UUID)).to_parquet(), PARQUET),
        "int96.parquet": SavedFile(write_parquet(TABLE, **int96), PARQUET, berlin),
        "nested-int96.parquet": SavedFile(
            write_parquet(pa.Table.from_pylist(NESTED_ROWS), row_group_size=5, **int96),
            PARQUET,
            nested | berlin,
        ),
        "parts.tar.gz": SavedFile(write_tar(build_spark_parts(PART_WRITERS["parquet"]))),
        "parts.zip": SavedFile(write_zip(build_spark_parts(PART_WRITERS["json.gz"]))),
    }
    for orient in ("index", "split", "table"):
        files[f"{orient}.json"] = SavedFile(_write_json(FRAME, orient=orient), JSON)
        files[f"time-index-{orient}.json"] = SavedFile(_write_json(indexed, orient=orient), JSON)
    for name, (table, settings) in build_arrow_tables().items():
        files[f"{name}.arrows"] = SavedFile(write_arrow(table), ARROW, settings)
        if name in ("tensor", "string-view", "struct"):
            files[f"{name}.parquet"] = SavedFile(write_parquet(table), PARQUET, settings)
    return files
