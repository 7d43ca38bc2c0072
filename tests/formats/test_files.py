"""Files are read in chunks, and the result is invariant to chunk boundaries."""

import gzip

import pyarrow as pa
import pytest

from calibrant.errors import Invalid
from calibrant.formats import arrow_rows, files
from calibrant.formats.batches import concatenate_rows
from calibrant.offline.log import LogFile
from calibrant.settings import Settings
from tests.support.tables import WRITERS, decode_body, rows_to_dict

ROW_COUNT = 3_000
TABLE = pa.table(
    {
        "id": [f'"{n}",\nsplit' if n % 7 else f"{n:05}" for n in range(ROW_COUNT)],
        "prob": [n / ROW_COUNT for n in range(ROW_COUNT)],
    }
)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 500)
    monkeypatch.setattr(arrow_rows, "CHUNK_CELLS", 1)


def read_log(path, **options):
    return concatenate_rows(list(LogFile(path, **options).read_chunks(Settings(), None)))


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("suffix", WRITERS)
def test_file_and_body_decode_to_the_same_rows(tmp_path, suffix, is_gzipped):
    content_type, write = WRITERS[suffix]
    path = tmp_path / f"log.{suffix.upper()}{'.gz' * is_gzipped}"
    path.write_bytes(gzip.compress(write(TABLE)) if is_gzipped else write(TABLE))
    assert rows_to_dict(read_log(path)) == rows_to_dict(
        decode_body(write(TABLE), content_type).rows
    )


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("log.csv", "Title\r\n\r\nprob\r\n" + "0.5\r\n\r\n" * 900 + "7\r\n", 1804),
        ("log.jsonl", '{"prob": 0.5}\n\n' * 900 + '{"prob": 7}\n', 1801),
    ],
    ids=["csv", "ndjson"],
)
def test_error_reports_file_row_and_line(tmp_path, name, text, line):
    path = tmp_path / name
    path.write_bytes(text.encode())
    with pytest.raises(Invalid, match=rf"{name}: row 900, column 'prob'.*\(line {line}\)"):
        read_log(path)
    assert len(read_log(path, skip_invalid=True)) == 900


def test_inferred_locale_and_classes_apply_to_later_chunks(tmp_path):
    path = tmp_path / "log.csv"
    first = "ts;logit_a;logit_b;outcome\n13/01/2024;0;0,5;a\n"
    path.write_text(first + "01/02/2024;0;1,234;b\n" * 200)
    rows = read_log(path)
    assert (rows.ts[-1], rows.values[-1, 0], rows.outcome[-1]) == (1706745600, 1.234, 1)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "empty"),
        (b"prob\n", "no rows"),
        (b"PK\x03\x04\0\0", "zip archive"),
        (b"PAR1\0\0", "Parquet"),
        (b"\x89PNG\r\n\x1a\n\0", "image/png"),
        (gzip.compress(b"prob\n" + b"0.5\n" * 1000, mtime=0)[:-9], "truncated"),
    ],
)
def test_unreadable_file_error_reports_cause(tmp_path, content, expected_message):
    path = tmp_path / "log.csv"
    path.write_bytes(content)
    with pytest.raises(Invalid, match=expected_message):
        read_log(path)
