import math
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from calibrant.errors import Invalid
from calibrant.formats.json_rows import build_table_from_rows
from calibrant.formats.validation import TableValidator
from calibrant.settings import Settings
from tests.support.tables import ARROW, decode_body, write_arrow

INSTANT = datetime(2024, 3, 14, 13, 5, tzinfo=UTC)


def parse_times(*cells, **settings):
    return decode_body(
        [{"prob": 0.5, "ts": cell} for cell in cells], settings=settings
    ).rows.ts.tolist()


NOTATIONS = [
    1710421500,
    "1710421500.0",
    "2024-03-14T13:05:00Z",
    "2024-03-14T13:05:00.000000000Z",
    "2024-03-14 13:05",
    "2024-03-14T18:35:00+05:30",
    "2024-03-14 14:05:00 +0100",
    " 2024-03-14 13:05:00 UTC ",
    "2024/3/14 13:05:00",
    "14.03.2024 13:05",
    "14/03/2024 1:05 PM",
    "14-Mar-2024 13:05",
    "March 14, 2024, 1:05:00 pm",
    "Thu, 14 Mar 2024 13:05:00 GMT",
    "Mar 14, 2024, 1:05:00\N{NARROW NO-BREAK SPACE}PM",
    "14/Mar/2024:14:05:00 +0100",
    "2024-03-14 14:05:00 +0100 CET",
    "2024-03-14T14:05+01:00[Europe/Berlin]",
    "2024-03-14 13:05:00,000",
    "20240314T130500Z",
    "20240314_1305",
    1710421500000,
    "1710421500000000",
    1710421500 * 10**9,
]


@pytest.mark.parametrize("cell", [*NOTATIONS, "3/14/2024 13:05"])
def test_unambiguous_notation_is_parsed(cell):
    assert parse_times(cell) == [INSTANT.timestamp()]


def test_hour_24_is_the_end_of_its_day():
    assert parse_times("2024-02-29T24:00:00Z") == parse_times("2024-03-01")
    with pytest.raises(Invalid, match="is not a time"):
        parse_times("2024-02-29T24:00:01Z")


def test_notations_may_be_mixed_in_one_column():
    assert set(parse_times(*NOTATIONS)) == {INSTANT.timestamp()}


def test_ambiguous_day_month_order_is_rejected_unless_inferred():
    with pytest.raises(Invalid, match=r"day or the month.*`ts_format`"):
        parse_times("01/02/2024")
    february = datetime(2024, 2, 1, tzinfo=UTC).timestamp()
    assert parse_times("01/02/2024", ts_format="%d/%m/%Y") == [february]
    assert parse_times("01/02/2024", "13/02/2024")[0] == february
    assert parse_times("02/01/2024", "02/13/2024")[0] == february
    with pytest.raises(Invalid, match="row 1"):
        parse_times("13/02/2024", "02/13/2024")


@pytest.mark.parametrize("cell", [202403141305, 20240314130500, 45365.5, 20240314, 3, -1])
def test_implausible_unix_time_suggests_ts_format(cell):
    with pytest.raises(Invalid, match="`ts_format`"):
        parse_times(cell)


@pytest.mark.parametrize("cell", ["2024-02-30", "13:05", "14/03/24", True, "0001-01-01T00:00:00Z"])
def test_invalid_time_is_rejected(cell):
    with pytest.raises(Invalid, match="row 1, column 'ts'"):
        parse_times("2024-03-14", cell)


@pytest.mark.parametrize(
    ("ts_format", "cell"),
    [
        ("ms", 1710421500000),
        ("ns", 1710421500 * 10**9),
        ("%Y%m%d%H%M", 202403141305),
        ("%d/%m/%y %H.%M", "14/03/24 13.05"),
        ("%d%b%Y %I:%M%p", "14MAR2024 1:5PM"),
        ("%d/%m/%y %H.%M", "2024-03-14T13:05:00Z"),
        ("%d/%m/%y %H.%M", 1710421500),
    ],
)
def test_ts_format_takes_precedence_and_falls_back_to_defaults(ts_format, cell):
    assert parse_times(cell, ts_format=ts_format) == [INSTANT.timestamp()]


@pytest.mark.parametrize(
    ("ts_format", "cause"), [("%H:%M", "year"), ("%Y %Q", "directive"), ("%Y %d %d", "group")]
)
def test_stored_invalid_ts_format_is_reported_and_iso_times_still_parse(ts_format, cause):
    settings = Settings.model_validate({"ts_format": ts_format})

    def parse_time(cell):
        table = build_table_from_rows([{"prob": 0.5, "ts": cell}])
        return TableValidator("predictions", settings, None).validate_table(table).rows.ts[0]

    with pytest.raises(Invalid, match=f"`ts_format` '{ts_format}' is invalid: .*{cause}"):
        parse_time("13:05")
    assert parse_time(INSTANT.isoformat()) == INSTANT.timestamp()


@pytest.mark.parametrize("ts_format", ["%d/%m/%Y", "%Y-%j %z", "%d %b %y %I:%M %p %Z"])
def test_mismatch_does_not_report_valid_ts_format_as_invalid(ts_format):
    with pytest.raises(Invalid, match="is not a time; write it as"):
        parse_times("31/02/2024", ts_format=ts_format)


@pytest.mark.parametrize(
    "pattern",
    ["%d.%m.%Y %H:%M:%S.%f", "%m/%d/%y %I:%M %p", "%Y%m%d%H", "%B %Y", "%Y-%j %H", "%d-%b-%Y %H%z"],
)
def test_pattern_agrees_with_strptime(pattern):
    seconds = np.random.default_rng(0).uniform(0, 3e9, 500)
    texts = [datetime.fromtimestamp(second, UTC).strftime(pattern) for second in seconds]
    expected = [datetime.strptime(text, pattern).replace(tzinfo=UTC).timestamp() for text in texts]
    assert parse_times(*texts, ts_format=pattern) == expected


@pytest.mark.parametrize(
    ("ts_format", "cell"),
    [
        (None, "29.02.2023"),
        (None, "31.04.2024 10:00"),
        (None, "14.03.2024 24:01"),
        (None, "14.03.2024 10:60"),
        (None, 2403141305),
        ("%m/%d/%Y", "25/03/2024 10:00"),
        ("%Y-%d-%m", "2024-03-14"),
        ("%Y%m%d%H", 20240314),
        ("%Y%m%d%H", 2024133110),
    ],
)
def test_time_is_not_moved_to_another_day(ts_format, cell):
    with pytest.raises(Invalid, match="column 'ts'"):
        parse_times(cell, ts_format=ts_format)


@pytest.mark.parametrize("suffix", ["Z", " UTC", "+00:00"])
def test_literal_utc_in_a_pattern_overrides_timezone(suffix):
    settings = {"ts_format": f"%d.%m.%Y %H:%M{suffix}", "timezone": "Asia/Tokyo"}
    assert parse_times(f"14.03.2024 13:05{suffix}", **settings) == [INSTANT.timestamp()]


@pytest.mark.parametrize("first", [INSTANT.isoformat(), INSTANT.timestamp()])
def test_missing_value_word_is_no_time(first):
    assert np.isnan(parse_times(first, "NA", "NaT", math.nan)).tolist() == [False, *[True] * 3]


def test_ts_format_s_accepts_small_numbers():
    assert parse_times(0, 1.5, ts_format="s") == [0, 1.5]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Lord_Howe", "America/St_Johns"])
def test_local_times_agree_with_zoneinfo(zone):
    local_times = [datetime(2024, 1, 1, 12, 7) + timedelta(days=9 * n) for n in range(900)]  # noqa: DTZ001
    expected = [local_time.replace(tzinfo=ZoneInfo(zone)).timestamp() for local_time in local_times]
    assert parse_times(*map(str, local_times), timezone=zone) == expected


@pytest.mark.parametrize("cell", ["2024-10-27 02:30", "2024-03-31 02:30", "27.10.2024 02:30"])
def test_repeated_or_skipped_local_time_suggests_timezone(cell):
    with pytest.raises(Invalid, match="`timezone`"):
        parse_times(cell, timezone="Europe/Berlin")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pa.array([INSTANT], pa.timestamp("ns", "Asia/Tokyo")), INSTANT),
        (pa.array([INSTANT], pa.timestamp("s")), INSTANT - timedelta(hours=1)),
        (pa.array([date(2024, 3, 14)]), datetime(2024, 3, 13, 23, tzinfo=UTC)),
    ],
)
def test_arrow_timestamps_and_dates_are_converted(cells, expected):
    body = write_arrow(pa.table({"ts": cells, "prob": [0.5]}))
    rows, _ = decode_body(body, ARROW, settings={"timezone": "Europe/Berlin"})
    assert rows.ts.tolist() == [expected.timestamp()]
