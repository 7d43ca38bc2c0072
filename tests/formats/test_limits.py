"""A body past a limit is refused in bounded memory, however small it is on the wire."""

import base64
import bz2
import gzip
import io
import lzma
import tracemalloc
import zipfile
from compression import zstd

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant import formats
from calibrant.errors import Invalid, TooLarge
from calibrant.formats import limits
from tests.support.saved_files import ANY, write_tar, write_workbook, write_zip
from tests.support.tables import (
    ARROW,
    CSV,
    JSON,
    PARQUET,
    WRITERS,
    decode_body,
    write_arrow,
    write_parquet,
)

MEBIBYTE = b" " * 2**20


@pytest.mark.parametrize("suffix", WRITERS)
def test_row_limit_is_enforced(suffix):
    content_type, write = WRITERS[suffix]
    table = pa.table({"prob": np.zeros(200_001, np.int8), "outcome": np.ones(200_001, np.int8)})
    assert len(decode_body(write(table[1:]), content_type).rows) == 200_000
    with pytest.raises(TooLarge, match="200,000 rows"):
        decode_body(write(table), content_type)


def test_number_and_class_limits_are_enforced():
    with pytest.raises(TooLarge, match="2,000,000 numbers"):
        decode_body([{"logits": [0] * 1000}] * 2001)
    for row in ({"logits": [0] * 1001}, {f"logit_{k}": 0 for k in range(1001)}):
        with pytest.raises(Invalid, match="1,000 classes"):
            decode_body(row)


def _build_repeated_id_table(text, rows):
    ids = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])
    return pa.table({"prob": np.zeros(rows), "id": ids})


def _build_wide_table():
    return pa.table({"logits": pa.FixedSizeListArray.from_arrays(np.zeros(10_000_000), 1000)})


def _write_understated_parquet(table, field):
    """Return Parquet whose footer gives 10 for the first column's `field`."""
    body = write_parquet(table, compression="zstd", use_dictionary=False)
    metadata = pq.read_metadata(io.BytesIO(body))
    zigzag = 2 * getattr(metadata.row_group(0).column(0), field)
    digits = [zigzag >> shift & 0x7F | 0x80 for shift in range(0, zigzag.bit_length(), 7)]
    actual = bytes([*digits[:-1], digits[-1] & 0x7F])
    forged = bytes([20 | 0x80, *[0x80] * (len(digits) - 2), 0])
    start = len(body) - 8 - metadata.serialized_size
    body = body[:start] + body[start:].replace(actual, forged)
    assert getattr(pq.read_metadata(io.BytesIO(body)).row_group(0).column(0), field) == 10
    return body


def _build_long_list_table():
    return pa.table({"logits": pa.ListArray.from_arrays([0, 5_000_000], np.zeros(5_000_000, "i1"))})


def _write_null_vectors():
    """Return Parquet that stores one null for each row, to be read as 2,000 numbers."""
    table = pa.table({"logits": pa.nulls(100_000, pa.list_(pa.float64()))})
    schema = pa.schema({"logits": pa.list_(pa.float64(), 2_000)}).serialize()
    sink = io.BytesIO()
    with pq.ParquetWriter(sink, table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(schema)})
    return sink.getvalue()


def _write_workbook_with_sheet(xml):
    with zipfile.ZipFile(io.BytesIO(write_workbook({"A": [["prob"]]}))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet1.xml"
    members[name] = members[name].replace(b"</sheetData>", xml + b"</sheetData>")
    return write_zip(members)


def _write_arrow_column(name, cells):
    return write_arrow(pa.table({"prob": np.zeros(len(cells))} | {name: cells}))


@pytest.mark.parametrize(
    ("content_type", "write"),
    [
        (PARQUET, _write_null_vectors),
        (JSON, lambda: gzip.compress(MEBIBYTE) * 1_000),
        (CSV, lambda: bz2.compress(MEBIBYTE) * 1_000),
        (CSV, lambda: lzma.compress(MEBIBYTE, preset=0) * 1_000),
        (PARQUET, lambda: zstd.compress(b"PAR1\0") + zstd.compress(MEBIBYTE) * 1_000),
        (ANY, lambda: write_zip({"log.csv": MEBIBYTE * 50})),
        (ANY, lambda: write_zip(dict.fromkeys(map(str, range(1_025)), "prob\n1\n"))),
        (ANY, lambda: write_tar({"log.gz": gzip.compress(MEBIBYTE) * 1_000})),
        (ANY, lambda: _write_workbook_with_sheet(MEBIBYTE * 50)),
        (ANY, lambda: _write_workbook_with_sheet(b"<row>" + b"<c/>" * 2_000_000 + b"</row>")),
        (ANY, lambda: write_workbook({"A": {"A1": "prob", "XFD1": "x", "A1048576": 1}})),
        (
            ARROW,
            lambda: _write_arrow_column(
                "id", pa.RunEndEncodedArray.from_arrays([10_000], ["x" * 100_000])
            ),
        ),
        (
            ARROW,
            lambda: _write_arrow_column(
                "logits",
                pa.ListViewArray.from_arrays([0] * 50_000, [1_000] * 50_000, np.zeros(1_000)),
            ),
        ),
        (
            PARQUET,
            lambda: _write_understated_parquet(
                pa.table({"prob": ["0" * 50_000_000]}), "total_uncompressed_size"
            ),
        ),
        (PARQUET, lambda: _write_understated_parquet(_build_long_list_table(), "num_values")),
        (PARQUET, lambda: b"PAR1" + bytes(3 * 2**20) + (3 * 2**20).to_bytes(4, "little") + b"PAR1"),
        (JSON, lambda: b"[" + b"{}," * 5_000_000 + b"{}]"),
        (JSON, lambda: b'{"prob": 0.5}\n' + b"0\n" * 8_000_000),
        (CSV, lambda: b"prob\n" + b"1\n" * 3_000_000),
        (ARROW, lambda: write_arrow(_build_wide_table(), compression="zstd")),
        (ARROW, lambda: write_arrow(_build_wide_table(), pa.ipc.new_file, "lz4")),
        (ARROW, lambda: write_arrow(_build_repeated_id_table("x" * 100_000, 10_000))),
        (PARQUET, lambda: write_parquet(_build_wide_table())),
        (
            PARQUET,
            lambda: write_parquet(
                _build_repeated_id_table("x" * 100_000, 10_000), store_schema=False
            ),
        ),
    ],
)
def test_oversized_content_is_rejected_in_bounded_memory(content_type, write):
    body, default = write(), pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            decode_body(body, content_type)
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < 40 * 2**20
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
        _POOLS.append(pool)


#: Keeps each memory pool alive, since it must outlive its allocations.
_POOLS = []


def test_parquet_vectors_up_to_the_number_limit_are_accepted():
    table = pa.table({"logits": pa.FixedSizeListArray.from_arrays(np.zeros(2_000_000), 1_000)})
    assert len(decode_body(write_parquet(table, row_group_size=300), PARQUET).rows) == 2_000


def test_rows_are_counted_across_an_archive():
    with pytest.raises(TooLarge, match="200,000 rows"):
        decode_body(write_zip(dict.fromkeys("ab", "prob\n" + "1\n" * 100_001)), ANY)


def test_nested_objects_are_not_counted_as_rows():
    row = b'{"prob":1,"a":{"b":{"c":{}}}}\n'
    assert len(decode_body(row * 150_000).rows) == 150_000


def test_repeated_compression_is_rejected():
    body = b"prob\n1\n"
    for _ in range(10):
        body = gzip.compress(body)
    with pytest.raises(Invalid, match="more than 4 times"):
        decode_body(body, CSV)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, lambda x: write_zip({"a": x})])
def test_estimate_covers_compression_under_any_content_type(compress):
    for format_name in ("json", "csv", "arrow", "any"):
        size = formats.estimate_decompressed_size(compress(MEBIBYTE), format_name)
        assert size == limits.MAX_BODY_BYTES


def test_distant_workbook_cell_allocates_no_grid():
    body = write_workbook({"A": {"A1": "prob", "A2": 0.5, "XFD100000": "note"}})
    assert len(decode_body(body, ANY).rows) == 1
