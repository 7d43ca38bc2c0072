"""What one row shows about another holds across the tables of a file, wherever they are split."""

from datetime import UTC, datetime, timedelta
from itertools import batched
from zoneinfo import ZoneInfo

import pytest

from calibrant.engine.rows import Layout
from calibrant.errors import Invalid
from calibrant.formats import decode_requests
from calibrant.formats.batches import concatenate_rows
from calibrant.formats.csv_rows import iter_csv_tables
from calibrant.formats.missing_values import MISSING_WORDS
from calibrant.formats.validation import TableValidator
from calibrant.settings import Settings
from tests.support.tables import decode_body, rows_to_dict

AUTUMN_CHANGES = {
    "Europe/Berlin": datetime(2024, 10, 27, 1, tzinfo=UTC),
    "Australia/Lord_Howe": datetime(2024, 4, 6, 15, tzinfo=UTC),  # by half an hour
}


def read_in_chunks(header, lines, chunk_size, **settings):
    settings = Settings.parse_mapping(settings)
    texts = ["\n".join(chunk) for chunk in batched(lines, chunk_size, strict=False)]
    texts[0] = f"{header}\n{texts[0]}"
    tables = list(iter_csv_tables(iter(texts), settings, enforce_limits=False))
    validator = TableValidator("predictions", settings, None, read_tables=lambda: tables)
    chunks = [validator.validate_table(table).rows for table in tables]
    return rows_to_dict(concatenate_rows(chunks))


@pytest.mark.parametrize("chunk_size", [1, 2, 9])
def test_later_rows_decide_day_order_decimal_comma_and_na(chunk_size):
    lines = ["01/03/2024;NA;1,250", "02/03/2024;NA;2", "13/03/2024;EU;0,5", "14/03/2024;NA;3"]
    rows = read_in_chunks("ts;source;point", lines, chunk_size)
    assert rows["ts"] == [datetime(2024, 3, day, tzinfo=UTC).timestamp() for day in (1, 2, 13, 14)]
    assert rows["source"] == ["NA", "NA", "EU", "NA"]
    assert rows["values"] == [[1.25], [2], [0.5], [3]]


@pytest.mark.parametrize("chunk_size", [1, 9])
def test_later_rows_decide_whether_a_point_could_group_thousands(chunk_size):
    with pytest.raises(Invalid, match=r"row 0.*thousands"):
        read_in_chunks("id\tpoint", ["1\t1.250", "2\t950"], chunk_size)
    rows = read_in_chunks("id;point", ["1;1.250", "2;950", "3;0.5"], chunk_size)
    assert rows["values"] == [[1.25], [950], [0.5]]


@pytest.mark.parametrize("chunk_size", [5, 999])
@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    ("zone", "minutes"),
    [("Europe/Berlin", 60), ("Europe/Berlin", 25), ("Australia/Lord_Howe", 10)],
)
def test_both_passes_of_a_repeated_hour_are_read(zone, minutes, is_interleaved, chunk_size):
    times = [AUTUMN_CHANGES[zone] + timedelta(minutes=minutes * step) for step in range(-6, 6)]
    times.append(times[0] + timedelta(days=9))  # shows the day to be first
    records = [(time, source) for source in "abc" for time in times]
    if is_interleaved:
        records.sort()
    lines = [f"{time.astimezone(ZoneInfo(zone)):%d.%m.%Y %H:%M},{name},1" for time, name in records]
    rows = read_in_chunks("ts,source,point", lines, chunk_size, timezone=zone)
    assert rows["ts"] == [time.timestamp() for time, _ in records]


def test_a_source_with_one_row_in_the_repeated_hour_follows_the_others():
    lines = [f"2024-10-27 02:{minute},{name},1" for minute, name in ((10, "a"), (50, "a"))]
    lines += ["2024-10-27 02:10,a,1", "2024-10-27 02:20,b,1"]
    rows = read_in_chunks("ts,source,point", lines, 9, timezone="Europe/Berlin")
    assert rows["ts"][-1] == datetime(2024, 10, 27, 1, 20, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "times",
    [
        ["01:30", "02:00", "02:30", "03:00"],  # one pass is missing
        ["02:00", "02:00", "02:30", "02:30"],  # sorted by the wall clock
        ["03:00", "02:00", "02:00", "01:00"],  # newest first
        ["02:30:01", "02:30:00"],  # concurrent writers
        ["02:30", "02:30"],
    ],
)
def test_repeated_hour_is_refused_if_the_order_does_not_decide(times):
    lines = [f"2024-10-27 {time},1" for time in times]
    with pytest.raises(Invalid, match="happens twice"):
        read_in_chunks("ts,point", lines, 9, timezone="Europe/Berlin")


def test_na_alone_is_a_source_in_json_but_no_event():
    rows = rows_to_dict(decode_body({"prob": 0.5, "source": "NA", "event": "NA"}).rows)
    assert (rows["source"], rows["event"]) == (["NA"], [None])


@pytest.mark.parametrize("other", ["EU", "US-East", "Europe", "emea"])
def test_na_beside_a_region_is_a_source(other):
    rows, _ = decode_body([{"prob": 0.5, "source": source} for source in ("NA", other)])
    assert rows.source[0] == "NA"


@pytest.mark.parametrize(
    "body",
    [
        [{"event": "fall", "id": index, "prob": 0.5} for index in range(600)],
        [{"event": "fall", "prob": 0.5, "outcome": index % 2} for index in range(20)],
        [{"id": "a", "prob": index / 20} for index in range(20)],
    ],
)
def test_statistics_of_a_batch_refuse_only_the_first_predictions_of_a_monitor(body):
    with pytest.raises(Invalid, match="to ignore the column"):
        decode_body(body)
    assert len(decode_body(body, layout=Layout("binary", 1)).rows) == len(body)


@pytest.mark.parametrize("word", sorted(MISSING_WORDS))
@pytest.mark.parametrize("row_count", [1, 100])
def test_every_missing_word_passes_the_prefilters(word, row_count):
    body = [{"prob": 0.5, "id": key} for key in [word, *map(str, range(row_count))]]
    assert not decode_body(body).rows.id[0]


def test_reserved_columns_are_taken_verbatim():
    row = {"calibrant:prob": 0.5, "calibrant:id": "NULL", "calibrant:event": "prediction"}
    rows = rows_to_dict(decode_body(row, settings={"columns": {"id": None, "prob": "p"}}).rows)
    assert (rows["values"], rows["id"], rows["event"]) == ([[0.5]], ["NULL"], ["prediction"])


@pytest.mark.parametrize(
    ("kind", "bodies"),
    [
        ("predictions", [b'{"prob": 1, "source": "NA"}', b'{"prob": 1, "source": "s1"}']),
        ("predictions", [b'{"prob": 1, "end": "10:00"}', b'{"prob": 1, "end": true}']),
        ("predictions", [b'{"prob": 1, "ts": "2024-10-27 02:%d"}' % m for m in (50, 10)]),
        ("predictions", [b'{"prob": 1, "event": "e1"}', b'{"prob": 1, "event": "prediction"}']),
        ("outcomes", [b'{"id": 1, "outcome": 1}', b'{"id": 2}']),
    ],
)
def test_requests_that_would_affect_each_other_are_not_decoded_together(kind, bodies):
    settings = Settings(timezone="Europe/Berlin")
    assert decode_requests(bodies, kind=kind, settings=settings, layout=Layout("binary", 1)) is None
