"""Parses cells to float64. Both empty and rejected cells become NaN."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.formats.missing_values import nullify_missing_words
from calibrant.formats.table import Column, to_mask
from calibrant.kernels.arrays import Bytes, Floats

#: Sums of squares of larger values would overflow.
MAX_MAGNITUDE = 1e100
NO_BREAK_SPACE_REGEX = "[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"

_NUMERIC_ARRAYS = (pa.FloatingPointArray, pa.IntegerArray)
_BUFFER_DTYPES = {
    pa.DoubleArray: np.dtype(np.float64),
    pa.Int64Array: np.dtype(np.int64),
}
#: Prebuilt, because converting a Python value takes longer than a kernel does on a small column.
_EMPTY_STRING, _NULL_STRING = pa.scalar(""), pa.scalar(None, pa.string())
_EXPONENT = r"([eE][+-]?\d+)?"
_DECIMAL_POINT = rf"^[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf|infinity))$"  # 1234.5
_DECIMAL_COMMA = rf"^[+-]?(\d*|[1-9]\d{{0,2}}(\.\d{{3}})+),\d+{_EXPONENT}$"  # 1.234,5
_COMMA_GROUPED = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"  # 1,234.5
_INTEGER = r"^\s*[+-]?\d+\s*$"
_POINT_GROUPED = r"^\s*[+-]?[1-9]\d{0,2}(\.\d{3})+(,|\s*$)"  # 1.250 or 1.250,5
_ONE_GROUP = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 or 1.234: thousands or a decimal


def is_numeric(cells: pa.Array) -> bool:
    return isinstance(cells, _NUMERIC_ARRAYS)


def is_text(cells: pa.Array) -> bool:
    return isinstance(cells, pa.StringArray)


def to_floats(cells: pa.Array) -> Floats:
    """Copy a numeric or boolean array to writable float64, with NaN for null."""
    dtype, count = _BUFFER_DTYPES.get(type(cells)), len(cells)
    if dtype and count and not cells.null_count:  # less call overhead than `to_numpy`
        values = np.frombuffer(cells.buffers()[1], dtype, count, 8 * cells.offset)
    else:
        values = cells.to_numpy(zero_copy_only=False)
    return values.astype(np.float64)


def is_within_bounds(values: Floats | Bytes, low: float, high: float) -> bool:
    """Whether every value is in [`low`, `high`]; false if any is NaN."""
    if values.size <= 1:
        return not values.size or low <= values.item() <= high
    # `argmin` has less call overhead than `min`.
    return low <= values.item(values.argmin()) <= values.item(values.argmax()) <= high


def trim_whitespace(cells: pa.Array) -> pa.Array:
    """Strip surrounding whitespace, and replace empty strings with null."""
    text = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(text, _EMPTY_STRING), _NULL_STRING, text)


def parse_union(column: Column, parse: Callable[[Column], Floats]) -> Floats:
    """Apply `parse` to each child of a union column, and merge the non-NaN results."""
    return reduce(np.fmax, map(parse, column.split_by_type()))


def parse_numbers(
    column: Column,
    message: str = "{} is not a number",
    *,
    allowed_infinity: float | None = None,
    is_optional: bool = False,
) -> Floats:
    """Return numbers that are finite or `allowed_infinity`. Reject other cells with `message`.

    If `is_optional`, NaN and the missing-value words are read as empty cells.
    """
    cells = column.cells
    if not is_numeric(cells):
        if isinstance(cells, pa.UnionArray):
            parse = partial(
                parse_numbers, allowed_infinity=allowed_infinity, is_optional=is_optional
            )
            return parse_union(column, lambda child: parse(child, message))
        if not is_text(cells):
            return column.reject_non_null_rows(message)
        if is_optional:
            column = column.replace_cells(nullify_missing_words(cells))
        cells = _parse_strings(column, message)
    values = to_floats(cells)
    if not is_within_bounds(values, -MAX_MAGNITUDE, MAX_MAGNITUDE):
        is_nan = np.isnan(values)
        if not is_optional and np.count_nonzero(is_nan) > cells.null_count:
            is_nan &= to_mask(cells.is_valid())
            column.reject_rows(is_nan, "{} is not a number; omit a value that is unknown")
        is_too_large = (np.abs(values) > MAX_MAGNITUDE) & (values != (allowed_infinity or 0))
        column.reject_rows(is_too_large, f"{{}} is too large; the limit is {MAX_MAGNITUDE:g}")
        values[is_too_large] = np.nan
    return values


def enforce_bounds(
    column: Column, values: Floats, bounds: tuple[float, float], message: str
) -> Floats:
    """Reject the rows whose `values` are outside `bounds`, and set those to NaN in place."""
    if not is_within_bounds(values, *bounds):
        is_outside = (values < bounds[0]) | (values > bounds[1])
        column.reject_rows(is_outside, message)
        values[is_outside] = np.nan
    return values


def _may_have_point_grouping(column: Column) -> bool:
    """Whether the input has integers such as 950, and no number that shows a decimal point.

    Only for the delimiters of the locales that write 1250 as 1.250. Every locale uses tabs, so
    there the integer must be in the same column, which a format such as %.3f never gives.
    """
    cells, locale = column.cells, column.locale
    if column.delimiter in (None, ",") or locale.has_decimal_point:
        return False
    has_point = to_mask(pc.match_substring(cells, "."))
    if (has_point & ~to_mask(pc.match_substring_regex(cells, _POINT_GROUPED))).any():
        locale.has_decimal_point = True
        return False
    scope = "" if column.delimiter == ";" else column.name
    if to_mask(pc.match_substring_regex(cells, _INTEGER)).any():
        locale.integer_columns |= {scope}
    locale.needs_later_rows |= bool(has_point.any())
    return scope in locale.integer_columns and bool(has_point.any())


def _parse_strings(column: Column, message: str) -> pa.Array:
    """Parse numbers with either decimal separator and digit grouping; reject ambiguous ones."""
    locale = column.locale
    is_point_ambiguous = locale.has_decimal_comma or _may_have_point_grouping(column)
    if not is_point_ambiguous:
        with suppress(pa.ArrowInvalid):
            return column.cells.cast(pa.float64())
    text = pc.replace_substring(trim_whitespace(column.cells), "\N{MINUS SIGN}", "-")
    text = pc.replace_substring_regex(text, NO_BREAK_SPACE_REGEX, "")
    is_decimal_point, is_decimal_comma, is_comma_grouped, has_one_group = (
        to_mask(pc.match_substring_regex(text, pattern))
        for pattern in (_DECIMAL_POINT, _DECIMAL_COMMA, _COMMA_GROUPED, _ONE_GROUP)
    )
    locale.has_decimal_comma |= bool((is_decimal_comma & ~has_one_group).any())
    is_ambiguous = has_one_group & (
        (is_decimal_point & is_point_ambiguous)
        | (is_decimal_comma & (not locale.has_decimal_comma))
    )
    locale.needs_later_rows |= bool(is_ambiguous.any())
    column.reject_rows(
        is_ambiguous, "{} could be thousands or a decimal; write it without grouping"
    )
    is_number = is_decimal_point | is_decimal_comma | is_comma_grouped
    column.reject_rows(to_mask(text.is_valid()) & ~is_number, message)
    comma_as_point = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    text = pc.if_else(is_decimal_comma, comma_as_point, pc.replace_substring(text, ",", ""))
    return pc.if_else(is_number & ~is_ambiguous, text, None).cast(pa.float64())
