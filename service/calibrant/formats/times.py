"""Parses the `ts` column to Unix seconds."""

import re
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.formats import dates
from calibrant.formats.missing_values import nullify_missing_words
from calibrant.formats.numbers import (
    enforce_bounds,
    is_numeric,
    is_text,
    is_within_bounds,
    parse_numbers,
    parse_union,
    to_floats,
    trim_whitespace,
)
from calibrant.formats.table import Column, to_mask
from calibrant.kernels.arrays import Floats
from calibrant.settings import UNITS_PER_SECOND, find_pattern_error

#: 1973 to 2286. This excludes row numbers, spreadsheet serial dates and 20240314.
_PLAUSIBLE_RANGE = (1e8, 1e10 - 1)
#: The years 1000 to 9000.
_SUPPORTED_RANGE = (-3.06e10, 2.2e11)
#: A smaller unit is inferred only from 2001 on, which excludes 202403141000 as milliseconds.
_MIN_INFERRED_SECONDS = 1e9
#: Ten digits that are a date and time: YYYYMMDDHH or YYMMDDHHMM.
_DATE_AND_HOUR = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-4])"
_CALENDAR_DIGITS = rf"^((19|20)\d\d{_DATE_AND_HOUR}|\d\d{_DATE_AND_HOUR}[0-5]\d)$"
_YEAR_SECONDS = 365 * 86_400
_NUMBER_REGEX = r"^[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?$"
_UTC_OFFSET_SUFFIX = re.compile(r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$")
_NANOSECONDS = re.compile(r"\.\d{7}")
#: Prebuilt, because `Array.cast` takes longer to build these than to convert a small column.
_CAST = pc.get_function("cast")
_TIMESTAMP_OPTIONS = {
    (unit, timezone): pc.CastOptions.safe(pa.timestamp(unit, timezone))
    for unit in ("us", "ns")
    for timezone in ("UTC", None)
}
_NOT_A_TIME = "{} is not a time; write it as 2024-03-14T10:00:00Z, or set `ts_format`"


class TimestampParser:
    """Parses `ts` columns.

    Args:
        ts_format: The setting of that name.
        convert_to_utc: Converts a column's wall-clock seconds to Unix seconds.
    """

    def __init__(
        self, ts_format: str | None, convert_to_utc: Callable[[Column, Floats], Floats]
    ) -> None:
        self._convert_to_utc = convert_to_utc
        self._unit = ts_format if ts_format in UNITS_PER_SECOND else None
        self._pattern = None if self._unit else ts_format
        self._message = _NOT_A_TIME
        # Only a monitor from an earlier release can have an invalid pattern.
        if self._pattern and (error := find_pattern_error(self._pattern)):
            self._message = f"{{}} is not a time, and `ts_format` {ts_format!r} is invalid: {error}"
            self._pattern = None
        elif self._pattern:
            self._message = (
                f"{{}} is not a time; write it as `ts_format` {ts_format!r} specifies, "
                "or as 2024-03-14T10:00:00Z"
            )

    def parse_column(self, column: Column) -> Floats:
        cells = column.cells
        if is_text(cells):
            return self._parse_strings(column)
        if self._pattern and (is_numeric(cells) or isinstance(cells, pa.UnionArray)):
            texts = pc.coalesce(*map(self._convert_to_strings, column.split_by_type()))
            return self.parse_column(column.replace_cells(texts))
        if is_numeric(cells):
            return self._parse_unix_times(column)
        if isinstance(cells, pa.UnionArray):
            return parse_union(column, self.parse_column)
        if pa.types.is_date(cells.type):
            return self._convert_timestamps(column.replace_cells(cells.cast(pa.timestamp("ms"))))
        if pa.types.is_timestamp(cells.type):
            return self._convert_timestamps(column)
        return column.reject_non_null_rows(self._message)

    def _convert_to_strings(self, column: Column) -> pa.Array:
        cells = column.cells
        if pa.types.is_floating(cells.type):
            with suppress(pa.ArrowInvalid):  # As text, a large float would have an exponent.
                cells = pa.array(to_floats(cells), from_pandas=True).cast(pa.int64())
        if is_text(cells) or is_numeric(cells):
            return cells.cast(pa.string())
        column.reject_non_null_rows(self._message)
        return pa.nulls(len(cells), pa.string())

    def _parse_unix_times(self, column: Column) -> Floats:
        if not self._unit:
            return _parse_unitless_times(column)
        seconds = _convert_to_seconds(column, UNITS_PER_SECOND[self._unit])
        if self._unit == "s":
            return enforce_bounds(column, seconds, _SUPPORTED_RANGE, _NOT_A_TIME)
        message = f"{{}} is not plausibly Unix time in {self._unit}, the unit that `ts_format` sets"
        return enforce_bounds(column, seconds, _PLAUSIBLE_RANGE, message)

    def _convert_timestamps(self, column: Column) -> Floats:
        timestamp_type = column.cells.type
        integers = column.cells.view(pa.int64())
        seconds = _convert_integers(integers, UNITS_PER_SECOND[timestamp_type.unit])
        seconds = enforce_bounds(column, seconds, _SUPPORTED_RANGE, _NOT_A_TIME)
        return seconds if timestamp_type.tz else self._convert_to_utc(column, seconds)

    def _parse_strings(self, column: Column) -> Floats:
        """Try one Arrow cast, chosen by the first cell, before the other notations."""
        cells = column.cells
        non_null = cells.drop_null() if cells.null_count else cells
        if not len(non_null):
            return np.full(len(cells), np.nan)
        first = non_null[0].as_py()
        if not (self._pattern and dates.matches_pattern(first.strip(), self._pattern)):
            with suppress(pa.ArrowInvalid):
                if first[4:5] == "-":
                    return self._parse_iso_times(column, first[:64])
                if re.match(_NUMBER_REGEX, first):
                    number_type = pa.int64() if len(first) == 19 else pa.float64()  # nanoseconds
                    return self._parse_unix_times(column.replace_cells(cells.cast(number_type)))
        if (present := nullify_missing_words(cells)).null_count > cells.null_count:
            return self._parse_strings(column.replace_cells(present))
        return self._parse_other_notations(column.replace_cells(trim_whitespace(cells)))

    def _parse_iso_times(self, column: Column, first_cell: str) -> Floats:
        """Raise `ArrowInvalid` unless every cell is ISO 8601, with an offset if the first has."""
        unit = "ns" if _NANOSECONDS.search(first_cell) else "us"
        timezone = "UTC" if _UTC_OFFSET_SUFFIX.search(first_cell) else None
        timestamps = _CAST.call([column.cells], _TIMESTAMP_OPTIONS[unit, timezone])
        return self._convert_timestamps(column.replace_cells(timestamps))

    def _parse_other_notations(self, column: Column) -> Floats:
        """Parse each cell as a date and time, or else as a number."""
        parsed = dates.parse_dates(column.cells, self._pattern, column.locale)
        if np.count_nonzero(parsed.is_ambiguous):
            column.locale.needs_later_rows = True
            message = "{} could have the day or the month first; set `ts_format`"
            column.reject_rows(parsed.is_ambiguous, message)
        is_unparsed = np.isnan(parsed.seconds) & column.get_non_null_mask()
        seconds = enforce_bounds(column, parsed.seconds, _SUPPORTED_RANGE, _NOT_A_TIME)
        localized = self._convert_to_utc(column, np.where(parsed.is_local, seconds, np.nan))
        seconds = np.where(parsed.is_local, localized, seconds)
        if not np.count_nonzero(is_unparsed):
            return seconds

        is_number = ~parsed.is_matched & to_mask(
            pc.match_substring_regex(column.cells, _NUMBER_REGEX)
        )
        column.reject_rows(is_unparsed & ~is_number, self._message)
        numbers = column.replace_cells(pc.if_else(is_number, column.cells, None))
        return np.where(is_number, self._parse_unix_times(numbers), seconds)


def _convert_integers(cells: pa.Array, units_per_second: int) -> Floats:
    if units_per_second > 10**6:
        # Nanoseconds since 1970 exceed float64 precision, so truncate them to microseconds first.
        return to_floats(pc.divide(cells, 1000)) / 1e6
    return to_floats(cells) / units_per_second


def _convert_to_seconds(column: Column, units_per_second: int) -> Floats:
    if isinstance(column.cells, pa.Int64Array):
        return _convert_integers(column.cells, units_per_second)
    values = parse_numbers(column, _NOT_A_TIME, is_optional=True)
    return values if units_per_second == 1 else values / units_per_second


def _parse_unitless_times(column: Column) -> Floats:
    """Infer each number's unit from its magnitude, which is plausible in at most one unit."""
    seconds = _convert_to_seconds(column, 1)
    near_future = time.time() + _YEAR_SECONDS
    if is_within_bounds(seconds, _PLAUSIBLE_RANGE[0], near_future):
        return seconds
    for units_per_second in UNITS_PER_SECOND.values():
        has_unit = seconds >= _MIN_INFERRED_SECONDS * units_per_second
        has_unit &= seconds <= _PLAUSIBLE_RANGE[1] * units_per_second
        if units_per_second > 1 and np.count_nonzero(has_unit):
            seconds = np.where(has_unit, _convert_to_seconds(column, units_per_second), seconds)
    message = "{} is not plausibly Unix time; set `ts_format` to s, ms, us, ns or a pattern"
    seconds = enforce_bounds(column, seconds, _PLAUSIBLE_RANGE, message)
    if np.count_nonzero(is_future := seconds > near_future):
        _reject_calendar_digits(column, np.where(is_future, seconds, 0))
    return seconds


def _reject_calendar_digits(column: Column, seconds: Floats) -> None:
    """Reject numbers such as 2024030110, unless most of the non-zero `seconds` are unlike them."""
    digits = pa.array(seconds.astype(np.int64)).cast(pa.string())
    is_calendar = to_mask(pc.match_substring_regex(digits, _CALENDAR_DIGITS))
    column.locale.depends_on_other_rows |= bool(is_calendar.any())
    if 2 * np.count_nonzero(is_calendar) > np.count_nonzero(seconds):
        message = (
            "{} could be a date or Unix time; set `ts_format` to a pattern such as %Y%m%d%H, "
            "or to the unit: s, ms, us or ns"
        )
        column.reject_rows(seconds > 0, message)
