"""Parses dates and times that are not ISO 8601.

A cell's *shape* is its text with every digit replaced by 0. A column has few shapes, so a regular
expression locates the fields once for each shape, and numpy reads their digits from all cells at
once. pyarrow's `strptime` would need a call for each notation, and reads 31 February as 2 March.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from calibrant.formats.table import InferredLocale
from calibrant.kernels.arrays import Bools, Floats, Int64s

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MAX_TEXT_LENGTH = 96
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

_MONTH_NAME = rf"(?P<month_name>{'|'.join(_MONTHS)})[a-z]*\.?"
_OFFSET = r"(?:(?P<utc>z|utc|gmt)|(?P<sign>[+-])(?P<offset_hour>00)(?::?(?P<offset_minute>00))?)"
#: Go appends an abbreviation to the offset, and Java the name of the zone.
_OPTIONAL_ZONE = rf"\s*(?:{_OFFSET}(?:\s[a-z]{{3,5}}|\[[a-z_/]+\])?)?"
_OPTIONAL_TIME = (
    r"(?:,?[\sT_:]+(?P<hour>00?):(?P<minute>00)(?::(?P<second>00)(?:[.,](?P<fraction>0+))?)?"
    rf"\s*(?P<am_pm>[ap]m)?{_OPTIONAL_ZONE})?"
)
_OPTIONAL_WEEKDAY = r"(?:[a-z]{3,9},\s+)?"
_NOTATIONS = [
    re.compile(notation, re.IGNORECASE)
    for notation in (
        rf"(?P<year>0000)[-/.](?P<month>00?)[-/.](?P<day>00?){_OPTIONAL_TIME}",  # 2024/3/14
        # 14.03.2024 or 03/14/2024
        rf"(?P<unordered>)(?P<day>00?)[-/.](?P<month>00?)[-/.](?P<year>0000){_OPTIONAL_TIME}",
        rf"{_OPTIONAL_WEEKDAY}(?P<day>00?)\.?[-/\s]+{_MONTH_NAME}[-/\s]+(?P<year>0000)"
        + _OPTIONAL_TIME,
        rf"{_OPTIONAL_WEEKDAY}{_MONTH_NAME}\s+(?P<day>00?),?\s+(?P<year>0000){_OPTIONAL_TIME}",
        r"(?P<year>0000)(?P<month>00)(?P<day>00)[T_ ](?P<hour>00)(?P<minute>00)"  # 20240314T1000Z
        rf"(?:(?P<second>00)(?:[.,](?P<fraction>0+))?)?{_OPTIONAL_ZONE}",
    )
]
#: The strptime directives that are vectorised.
_DIRECTIVE_REGEXES = {
    "%Y": "(?P<year>0000)",
    "%y": "(?P<year>00)",
    "%m": "(?P<month>00?)",
    "%b": _MONTH_NAME,
    "%B": _MONTH_NAME,
    "%d": "(?P<day>00?)",
    "%H": "(?P<hour>00?)",
    "%I": "(?P<hour>00?)",
    "%p": "(?P<am_pm>[ap]m)",
    "%M": "(?P<minute>00?)",
    "%S": "(?P<second>00?)",
    "%f": "(?P<fraction>0+)",
    "%z": _OFFSET,
    "%Z": "(?:utc|gmt)",
}
_NUMERIC_DIRECTIVES = ("%Y", "%y", "%m", "%d", "%H", "%I", "%M", "%S", "%f")
#: The end of a pattern that states UTC, although `strptime` returns a naive time for it.
_UTC_SUFFIX = re.compile(r"(Z|UTC|GMT|\+00:?00)$")

#: The number of digits that are read of each numeric field.
_FIELD_WIDTHS = {
    "year": 4,
    **dict.fromkeys(("month", "day", "hour", "minute", "second"), 2),
    "fraction": 6,
    **dict.fromkeys(("offset_hour", "offset_minute"), 2),
}
_DIGIT_WEIGHTS = np.array(
    [[10**power] for width in _FIELD_WIDTHS.values() for power in reversed(range(width))], np.int32
)
_FIELD_STARTS = np.cumsum([0, *_FIELD_WIDTHS.values()])[:-1]
_DIGIT_COUNT = len(_DIGIT_WEIGHTS)


class _ShapeConstants(NamedTuple):
    """What a shape says without its digits.

    Attributes:
        month, day: Those of a shape that has no digits for them.
        added_hours: 0 for AM, 12 for PM, and -1 for a 24-hour clock.
        offset_sign: 0 for a local time.
        is_unordered: Whether the fields `day` and `month` may be the other way round.
    """

    is_matched: bool = False
    has_short_year: bool = False
    month: int = 0
    day: int = 0
    added_hours: int = -1
    offset_sign: int = 0
    is_unordered: bool = False


_UNMATCHED_TEMPLATE = (*[-1] * _DIGIT_COUNT, *_ShapeConstants())


class ParsedDates(NamedTuple):
    """The result of `parse_dates`, with one element for each cell.

    Attributes:
        seconds: Unix seconds, or wall-clock seconds where `is_local`. NaN if there is no such time.
        is_matched: Whether the cell is written as a date, even if that is invalid.
        is_ambiguous: Whether the cell depends on the order of day and month, which is unknown.
    """

    seconds: Floats
    is_local: Bools
    is_matched: Bools
    is_ambiguous: Bools


def matches_pattern(text: str, pattern: str) -> bool:
    if regex := _compile_pattern(pattern):
        return bool(regex.fullmatch(text.encode().translate(_DIGITS_TO_ZERO).decode()))
    return _convert_to_iso(text, pattern) != text


def parse_dates(cells: pa.Array, pattern: str | None, locale: InferredLocale) -> ParsedDates:
    """Parse trimmed strings by the valid strptime `pattern`, or else by the built-in notations.

    The order of day and month is that of `pattern`. Without one, the first date that allows only
    one order, such as 14/03/2024, sets `locale.is_day_first`.
    """
    if pattern and not _compile_pattern(pattern):
        encoded = cells.dictionary_encode()
        texts = [_convert_to_iso(text, pattern) for text in encoded.dictionary.to_pylist()]
        cells = pa.array(texts, pa.string()).take(encoded.indices)
    fields, constants = _read_fields(cells, pattern)
    year, month, day, hour, minute, second, microsecond, offset_hour, offset_minute = fields
    is_matched, has_short_year, fixed_month, fixed_day, added_hours, sign, is_unordered = constants
    is_matched, is_unordered = is_matched > 0, is_unordered > 0

    is_ambiguous = np.zeros(len(cells), bool)
    if np.count_nonzero(is_unordered):
        is_day_first = _get_pattern_order(pattern)
        if is_day_first is None:
            is_day_first = _infer_order(day[is_unordered], month[is_unordered], locale)
        if is_day_first is None:
            is_ambiguous = is_unordered & (day != month) & (np.maximum(day, month) <= 12)
        elif not is_day_first:
            day, month = np.where(is_unordered, (month, day), (day, month))
    month, day = month + fixed_month, day + fixed_day
    year = year + has_short_year * np.where(year < 69, 2000, 1900)  # as in POSIX
    hour = np.where((added_hours >= 0) & (hour <= 12), hour % 12 + added_hours, hour)

    months = (year - 1970) * 12 + month - 1
    month_start, month_end = np.array([months, months + 1], "M8[M]").astype("M8[D]").view(np.int64)
    days = month_start + day - 1
    is_valid = is_matched & ~is_ambiguous & (month >= 1) & (month <= 12)
    is_end_of_day = (hour == 24) & (minute + second + microsecond == 0)  # as in ISO 8601
    is_valid &= (day >= 1) & (days < month_end) & ((hour < 24) | is_end_of_day) & (offset_hour < 24)
    is_valid &= np.maximum(np.maximum(minute, second), offset_minute) < 60
    minutes = (days * 24 + hour) * 60 + minute - sign * (offset_hour * 60 + offset_minute)
    seconds = np.where(is_valid, ((minutes * 60 + second) * 10**6 + microsecond) / 1e6, np.nan)
    return ParsedDates(seconds, sign == 0, is_matched, is_ambiguous)


def _read_fields(cells: pa.Array, pattern: str | None) -> tuple[Int64s, Int64s]:
    """Return the numeric fields and the `_ShapeConstants`, each with shape (fields, cells)."""
    validity, offsets, data = cells.buffers()
    text = bytes(data or b"0")
    buffers = [validity, offsets, pa.py_buffer(text.translate(_DIGITS_TO_ZERO))]
    shapes = pa.Array.from_buffers(pa.string(), len(cells), buffers, offset=cells.offset)
    encoded = shapes.dictionary_encode("encode")
    distinct_templates = [
        _build_template(shape, pattern)
        if shape and len(shape) <= _MAX_TEXT_LENGTH
        else _UNMATCHED_TEMPLATE
        for shape in encoded.dictionary.to_pylist()
    ]
    templates = np.array(distinct_templates, np.int16).T.take(encoded.indices.to_numpy(), axis=1)
    digit_offsets = templates[:_DIGIT_COUNT]
    starts = np.frombuffer(offsets, np.int32, len(cells), 4 * cells.offset)
    characters = np.frombuffer(text, np.uint8).take(starts + digit_offsets, mode="clip")
    digits = (characters - ord("0")) * (digit_offsets >= 0)
    fields = np.add.reduceat(digits * _DIGIT_WEIGHTS, _FIELD_STARTS, dtype=np.int32)
    return fields.astype(np.int64), templates[_DIGIT_COUNT:].astype(np.int64)


@lru_cache(1024)
def _build_template(shape: str, pattern: str | None) -> tuple[int, ...]:
    """Return the byte offset of each digit of each field, or -1, and then the `_ShapeConstants`."""
    pattern_regex = _compile_pattern(pattern) if pattern else None
    regexes = [pattern_regex, *_NOTATIONS] if pattern_regex else _NOTATIONS
    match = next(filter(None, (regex.fullmatch(shape) for regex in regexes)), None)
    if match is None:
        return _UNMATCHED_TEMPLATE
    groups = {name: text for name, text in match.groupdict().items() if text is not None}
    digit_offsets: list[int] = []
    for name, width in _FIELD_WIDTHS.items():
        start = len(shape[: match.start(name)].encode()) if name in groups else 0
        present = list(range(start, start + min(len(groups.get(name, "")), width)))
        padding = [-1] * (width - len(present))
        digit_offsets += present + padding if name == "fraction" else padding + present
    month_name = groups.get("month_name", "jan").casefold()
    is_utc = "utc" in groups or (match.re is pattern_regex and _UTC_SUFFIX.search(pattern or ""))
    constants = _ShapeConstants(
        is_matched=True,
        has_short_year=len(groups["year"]) == 2,
        month=0 if "month" in groups else _MONTHS.index(month_name) + 1,
        day=0 if "day" in groups else 1,
        added_hours={"am": 0, "pm": 12}.get(groups.get("am_pm", "").lower(), -1),
        offset_sign={"+": 1, "-": -1}.get(groups.get("sign", ""), 1 if is_utc else 0),
        is_unordered="unordered" in groups,
    )
    return (*digit_offsets, *constants)


@lru_cache(256)
def _compile_pattern(pattern: str) -> re.Pattern[str] | None:
    """Return a regex for the shapes that `pattern` writes, or None if only `strptime` reads it."""
    tokens = re.split("(%.)", pattern.strip())
    parts = tokens.copy()
    literals, directives = parts[::2], parts[1::2]
    if not _DIRECTIVE_REGEXES.keys() >= set(directives) or re.search(r"\d", "".join(literals)):
        return None
    parts[::2] = [r"\s+".join(map(re.escape, re.split(r"\s+", text))) for text in literals]
    for index, directive in enumerate(directives):
        regex = _DIRECTIVE_REGEXES[directive]
        # `strptime` would read 20240314 by %Y%m%d%H as 1 March, 04:00.
        before, after = "".join(tokens[: 2 * index + 1]), "".join(tokens[2 * index + 2 :])
        is_beside_digits = before.endswith(_NUMERIC_DIRECTIVES) or after.startswith(
            _NUMERIC_DIRECTIVES
        )
        parts[2 * index + 1] = regex.replace("00?", "00") if is_beside_digits else regex
    try:
        return re.compile("".join(parts), re.IGNORECASE)
    except re.error:  # two directives for one field, such as %b and %B
        return None


def _convert_to_iso(text: str, pattern: str) -> str:
    """Return `text` in ISO 8601 if it matches `pattern`, and unchanged otherwise."""
    with suppress(ValueError):
        parsed = datetime.strptime(text, pattern)  # noqa: DTZ007 - the caller applies the timezone
        if not parsed.tzinfo and _UTC_SUFFIX.search(pattern):
            parsed = parsed.replace(tzinfo=UTC)
        return parsed.isoformat()
    return text


def _get_pattern_order(pattern: str | None) -> bool | None:
    """Whether `pattern` has the day first, or None unless it starts with both day and month."""
    first_fields = re.findall("%([dmYy])", pattern or "")[:2]
    return first_fields[0] == "d" if sorted(first_fields) == ["d", "m"] else None


def _infer_order(left: Int64s, right: Int64s, locale: InferredLocale) -> bool | None:
    """Return `locale.is_day_first`, setting it by the first pair with one number above 12."""
    if locale.is_day_first is None and (is_decisive := (left > 12) != (right > 12)).any():
        locale.is_day_first = bool(left[is_decisive.argmax()] > 12)
    return locale.is_day_first
