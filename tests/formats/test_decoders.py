"""Encodings, containers and layouts give the clean rows, or an error that names the cause."""

import bz2
import gzip
import json
import lzma
from compression import zstd

import pyarrow as pa
import pytest

from calibrant import formats
from calibrant.engine.rows import Layout
from calibrant.errors import Invalid, Refusal, Unsupported
from calibrant.formats import files
from calibrant.formats.batches import concatenate_rows
from calibrant.formats.validation import TableValidator
from calibrant.settings import Settings
from tests.support.saved_files import (
    ANY,
    CLEAN_CSV,
    PART_WRITERS,
    build_saved_files,
    build_spark_parts,
    write_workbook,
    write_zip,
)
from tests.support.tables import ARROW, CSV, decode_body, rows_to_dict, write_arrow

SAVED_FILES = build_saved_files()
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd.compress]


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 301)


def read_columns(path, settings=None):
    settings = Settings.parse_mapping(settings or {})
    validator = TableValidator("predictions", settings, None)
    chunks = [validator.validate_table(table).rows for table, _ in files.read_file(path, settings)]
    return rows_to_dict(concatenate_rows(chunks))


def write_tree(root, members):
    for name, content in members.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return root


@pytest.fixture(params=["file", "body"])
def decode_content(request, tmp_path):
    """A function from bytes and settings to columns, by each input path."""
    if request.param == "body":
        return lambda content, **settings: rows_to_dict(
            decode_body(content, ANY, settings=settings).rows
        )
    return lambda content, **settings: read_columns(
        write_tree(tmp_path, {"log": content}) / "log", settings
    )


@pytest.mark.parametrize("name", SAVED_FILES)
def test_saved_file_gives_the_clean_rows(decode_content, name):
    content, _, settings = SAVED_FILES[name]
    assert decode_content(content, **settings) == decode_content(CLEAN_CSV.encode())


@pytest.mark.parametrize("part_format", PART_WRITERS)
def test_directory_gives_the_clean_rows(tmp_path, part_format):
    write_tree(tmp_path, build_spark_parts(PART_WRITERS[part_format]))
    assert read_columns(tmp_path) == rows_to_dict(decode_body(CLEAN_CSV, CSV).rows)
    for path in ("source=average", "source=average/part-0"):
        assert read_columns(tmp_path / path)["source"] == ["average"] * 6


def test_partition_may_be_null_and_yields_to_a_column(tmp_path):
    members = {
        "segment=__HIVE_DEFAULT_PARTITION__/source=a/0.csv": b"prob\n0.5\n",
        "segment=x/source=a/0.csv": b"Source,prob\nb,0.5\n",
    }
    columns = read_columns(write_tree(tmp_path, members))
    assert (columns["segment"], columns["source"]) == ([None, "x"], ["a", "b"])


@pytest.mark.parametrize(
    ("members", "expected_message"),
    [
        ({"a.csv": b"prob\n0.5\n", "b.csv": b"prob\n0.5\n7\n"}, r"row 2.*\('b.csv', line 3\)"),
        ({"a.csv": b"prob\n0.5\n", "b.json": b"{"}, "'b.json'.*not valid JSON"),
        ({"a.csv": b"prob\n0.5\n", "b.pdf": b"%PDF-1.7\n\0"}, "b.pdf.*application/pdf"),
        ({"a.csv": b"prob\n0.5\n", "_delta_log/0.json": b"{}"}, "Delta Lake"),
        ({"_SUCCESS": b""}, "no data files|empty"),
    ],
)
def test_error_in_a_directory_or_archive_names_the_part(tmp_path, members, expected_message):
    with pytest.raises(Invalid, match=expected_message):
        read_columns(write_tree(tmp_path, members))
    with pytest.raises(Invalid, match=expected_message):
        decode_body(write_zip(members), ANY)


def test_skipped_rows_are_indexed_across_an_archive():
    body = write_zip({"a": "prob,x\n7,1\n0.1,1\n", "b": "prob\n", "c": "y,prob\n1,0.2\n1,7\n"})
    rows, request = decode_body(body, ANY, skip_invalid=True)
    assert (rows.values.tolist(), request.skipped) == ([[0.1], [0.2]], (0, 3))
    assert request.ignored_columns == ("x", "y")


@pytest.mark.parametrize("source", ["ä", "é", "€5", "São", "Œuf", "25°"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ascii_row_count", [0, 2_000])
def test_one_non_ascii_letter_is_decoded(decode_content, source, encoding, ascii_row_count):
    text = "prob,source\r\n" + "0.5,a\r\n" * ascii_row_count + f"0.5,{source}"
    assert decode_content(text.encode(encoding))["source"] == ["a"] * ascii_row_count + [source]


def test_declared_charset_replaces_windows_1252():
    body = "prob,source\n0.5,Москва\n".encode("cp1251")
    assert decode_body(body, "text/csv; charset=Windows-1251").rows.source[0] == "Москва"
    with pytest.raises(Unsupported, match="charset 'klingon'"):
        decode_body(body, "text/csv; charset=klingon")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        *((compress(CLEAN_CSV.encode())[:-9], "truncated") for compress in COMPRESSORS),
        (write_zip({"log.csv": CLEAN_CSV})[:-9], "truncated"),
        (write_zip({"xl/workbook.xml": "<"}), "not a valid xlsx"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", "save it as CSV, JSON, xlsx"),
        (write_workbook({"A": [["id", "prob"]], "B": [["id", "outcome"]]}), r"\['A', 'B'\]"),
        (write_workbook({"A": [["prob"], [], [0.5], ["#DIV/0!"]]}), r"#DIV/0!.*line 4"),
        (write_workbook({"A": []}), "empty"),
        (("prob,source\n" + "0.5,ä\n" * 200).encode() + b"0.5,\xe4\n", "save .* as UTF-8"),
        (b'Starting\n{"prob": 0.5}\n', "other text before its JSON"),
        (b'{"prob": {"cat": 0.2, "dog": 0.8}}', "column 'prob'"),
        (b'{"columns": ["prob", "id"], "data": [[0.5]]}', "list of 2 cells"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_input_error_names_the_cause(decode_content, content, expected_message):
    with pytest.raises(Invalid, match=expected_message):
        decode_content(content)


@pytest.mark.parametrize(
    "name", ["log.xlsx", "parts.zip", "log.parquet.zst", "struct.parquet", "run-end.arrows"]
)
def test_corrupt_input_raises_only_refusal(decode_content, name):
    content, _, settings = SAVED_FILES[name]
    refusal_count = 0
    for index in range(0, len(content), len(content) // 30):
        try:
            decode_content(content[:index] + b"\xf7" + content[index + 1 :], **settings)
        except Refusal:
            refusal_count += 1
    assert refusal_count > 5


def test_workbook_numbers_are_not_ambiguous(decode_content):
    content = write_workbook({"A": [["id", "point"], ["007", 1.234], [8, 950], [9.0, 1e-7]]})
    columns = decode_content(content)
    assert (columns["id"], columns["values"]) == (["007", "8", "9"], [[1.234], [950], [1e-7]])


def test_header_before_every_row_is_skipped(decode_content):
    text = "".join(f'id,prob\n{n},0.5\n"id","prob"\n' for n in range(100))
    assert decode_content(text.encode())["id"] == list(map(str, range(100)))


def test_single_nested_row_is_not_a_frame():
    row = {"output": {"value": 0.25}, "truth": {"value": 1}}
    settings = {"columns": {"prob": "output.value", "outcome": "truth.value"}}
    rows, request = decode_body(row, settings=settings)
    assert (rows.values.tolist(), rows.outcome.tolist()) == ([[0.25]], [1])
    assert request.ignored_columns == ()


def test_absent_nested_field_is_null_or_reports_its_parent():
    body = [{"prob": 0.5, "truth": truth} for truth in ({"label": 1}, {}, None, 3)]
    for _ in range(2):  # the second time with the cached decoder
        rows, _ = decode_body(body, settings={"columns": {"outcome": "truth.label"}})
        assert rows_to_dict(rows)["outcome"] == [1, None, None, None]
    _, request = decode_body(body, settings={"columns": {"outcome": "truth.class"}})
    assert request.ignored_columns == ("truth",)


def test_bodies_with_nested_fields_are_decoded_separately():
    bodies = [{"prob": 0.1, "output": {"score": 0.2}}, {"prob": 0.3}]
    assert not formats.decode_requests(
        [json.dumps(body).encode() for body in bodies],
        kind="predictions",
        settings=Settings.parse_mapping({"columns": {"prob": "output.score"}}),
        layout=Layout("binary", 1),
    )


def test_null_uuids_lists_and_structs_stay_null():
    table = pa.table(
        {
            "id": pa.array([None, b"\xab" * 16], pa.binary(16)),
            "logits": pa.array([None, [1, 2]], pa.list_view(pa.int8())),
            "probs": pa.array([[0.5, 0.5], None], pa.list_(pa.float32(), 2)),
            "truth": pa.StructArray.from_arrays([[1, 1]], ["y"], mask=pa.array([True, False])),
        }
    )
    rows, _ = decode_body(write_arrow(table), ARROW, settings={"columns": {"outcome": "truth.y"}})
    columns = rows_to_dict(rows)
    assert columns["id"] == [None, "abababab-abab-abab-abab-abababababab"]
    assert (columns["is_logit"], columns["outcome"]) == ([False, True], [None, 1])


def test_dictionary_may_change_between_batches(decode_content):
    tables = [pa.table({"prob": [0.5], "id": pa.array([x]).dictionary_encode()}) for x in "abcab"]
    assert decode_content(write_arrow(pa.concat_tables(tables)))["id"] == list("abcab")


def test_matrix_tensor_is_not_flattened():
    storage = pa.array([[1, 2, 3, 4]], pa.list_(pa.float32(), 4))
    logits = storage.cast(pa.fixed_shape_tensor(pa.float32(), [2, 2]))
    with pytest.raises(Invalid, match="column 'logits'"):
        decode_body(write_arrow(pa.table({"logits": logits})), ARROW)
