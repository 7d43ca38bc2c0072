"""Parses key columns to normalized `Text`."""

from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.engine.rows import Text
from calibrant.formats.missing_values import (
    MAX_WORD_LENGTH,
    find_missing_words,
    may_have_missing_words,
)
from calibrant.formats.numbers import (
    NO_BREAK_SPACE_REGEX,
    is_numeric,
    is_text,
    is_within_bounds,
    to_floats,
    trim_whitespace,
)
from calibrant.formats.table import Column, to_mask
from calibrant.kernels.arrays import Int64s
from calibrant.settings import MAX_TEXT_BYTES

KEY_COLUMNS = ("id", "source", "event", "segment", "horizon")

#: Prebuilt, because `cast` takes longer to build its options than to convert a small column.
_TO_STRING = pc.CastOptions.safe(pa.string())
_NOT_A_KEY = "{} must be a string or an integer"
#: How R (1e+05), Excel (1.2E+11) and Java (1.0E7) write a large integer that is stored as a float.
_SCIENTIFIC_NOTATION = r"^[1-9]((\.\d+)?[eE]\+|\.\d+E)\d\d?$"
#: C's %g, and so awk and many others, round to this many digits.
_ROUNDED_DIGIT_COUNT = 6
#: A code of a country or a region, such as EU, APAC or US-East, or the name of a continent.
_CODE = r"^([A-Z]{2,5}([-_ ][A-Za-z]+)?|(?i:africa|asia|europe|oceania|apac|emea|latam))$"


def parse_keys(column: Column, name: str, is_verbatim: bool = False) -> Text | None:
    """Return the keys of the canonical column `name`, such that equal keys have equal bytes.

    Keys are trimmed and in Unicode NFC. Unless `is_verbatim`, a missing-value word is no key, and
    a number has one notation.
    """
    cells = _convert_to_strings(column, name)
    text = arrow_to_text(cells)
    if text is None or is_numeric(column.cells):
        return text
    # Printable ASCII without spaces needs no normalization.
    if not is_within_bounds(text.data, ord("!"), ord("~")):
        cells = pc.replace_substring_regex(trim_whitespace(cells), NO_BREAK_SPACE_REGEX, " ")
        text = arrow_to_text(cells := pc.utf8_normalize(cells, "NFC"))
    if text is not None and not is_verbatim:
        data = text.data.tobytes()
        keys = _normalize_numbers(column, cells, data, name)
        if _may_have_exponents(text, data):
            keys = _expand_exponents(column, keys)
        if name in column.locale.is_na_a_name or _may_have_missing_keys(text, data):
            keys = _nullify_missing_keys(column, keys, name)
        if keys is not cells:
            text = arrow_to_text(keys)
    if text is not None and len(text.data) > MAX_TEXT_BYTES:
        is_too_long = text.offsets[1:] - text.offsets[:-1] > MAX_TEXT_BYTES
        column.reject_rows(is_too_long, f"{{}} is longer than the limit of {MAX_TEXT_BYTES} bytes")
    return text


def _may_have_missing_keys(text: Text, data: bytes) -> bool:
    """A prefilter, which no column of UUIDs or ULIDs passes. `data` is `text.data`."""
    if not may_have_missing_words(data):
        return False
    return bool((text.offsets[1:] - text.offsets[:-1]).min() <= MAX_WORD_LENGTH)


def _may_have_exponents(text: Text, data: bytes) -> bool:
    """A prefilter for `_SCIENTIFIC_NOTATION`. `data` is `text.data`."""
    if b"+" not in data and not (b"E" in data and b"." in data):
        return False
    return bool(text.data.take(text.offsets[:-1], mode="clip").min() <= ord("9"))


def _normalize_numbers(column: Column, cells: pa.Array, data: bytes, name: str) -> pa.Array:
    """Rewrite numbers as their typed cells are written. `data` is the concatenation of `cells`."""
    if column.delimiter and name == "horizon" and b"," in data:
        cells = pc.replace_substring_regex(cells, r"^(-?\d+),(\d\d?)$", r"\1.\2")
        data += b"."
    if column.delimiter and b"." in data:
        # pandas writes the integer 7 to CSV as 7.0 if its column has a missing value.
        cells = pc.replace_substring_regex(cells, r"^(0|-?[1-9]\d*)\.0$", r"\1")
    return cells


def _expand_exponents(column: Column, cells: pa.Array) -> pa.Array:
    is_scientific = to_mask(pc.match_substring_regex(cells, _SCIENTIFIC_NOTATION))
    if not is_scientific.any():
        return cells
    integers = list(map(_expand_scientific_notation, cells.filter(is_scientific).to_pylist()))
    cells = pc.replace_with_mask(cells, is_scientific, pa.array(integers, pa.string()))
    message = "{} may have lost digits to rounding; write the key in full, or as text"
    column.reject_rows(is_scientific & ~to_mask(cells.is_valid()), message)
    return cells


def _expand_scientific_notation(text: str) -> str | None:
    """Return the integer's digits, or None if the program that wrote `text` may have rounded it."""
    number = Decimal(text)
    digits, written_count = str(int(number)), len(number.as_tuple().digits)
    is_exact = (
        written_count >= len(digits)
        or "+" not in text
        or ("e" in text and written_count < _ROUNDED_DIGIT_COUNT)
    )
    return digits if is_exact and number == int(number) and number < 2**53 else None


def _nullify_missing_keys(column: Column, cells: pa.Array, name: str) -> pa.Array:
    is_word = find_missing_words(cells)
    if not is_word.true_count and name not in column.locale.is_na_a_name:
        return cells
    is_missing, is_na = to_mask(is_word), to_mask(pc.equal(cells, "NA"))
    if name in column.locale.is_na_a_name or is_na.any():
        other_keys = cells.filter(~is_missing).drop_null()
        if _is_na_a_name(column, other_keys, name):
            is_missing &= ~is_na
    return pc.if_else(is_missing, None, cells) if is_missing.any() else cells


def _is_na_a_name(column: Column, other_keys: pa.Array, name: str) -> bool:
    """Whether `NA` is North America or Namibia, as it is if most `other_keys` are such codes."""
    locale = column.locale
    is_name = locale.is_na_a_name.get(name)
    if is_name is None and len(other_keys):
        is_code = to_mask(pc.match_substring_regex(other_keys.unique(), _CODE))
        is_name = bool(is_code.mean() >= 0.5)
    locale.is_na_a_name[name] = is_name
    if is_name is not None:
        return is_name
    locale.needs_later_rows = True
    # A region that posts its own rows has no other key to show. It would use null for missing.
    return not column.delimiter and name in ("source", "segment")


def _convert_to_strings(column: Column, name: str) -> pa.Array:
    cells = column.cells
    if is_text(cells):
        return cells
    if isinstance(cells, pa.UnionArray):
        return pc.coalesce(*(_convert_to_strings(child, name) for child in column.split_by_type()))
    if isinstance(cells, pa.IntegerArray):
        return pc.call_function("cast", [cells], _TO_STRING)
    if pa.types.is_floating(cells.type):
        return _convert_floats(column, allows_fractions=name == "horizon")
    if name == "horizon" and pa.types.is_duration(cells.type):
        with suppress(OverflowError, pa.ArrowInvalid):
            encoded = cells.cast(pa.duration("us")).dictionary_encode()
            # ISO 8601, as a `timedelta` in a row is encoded.
            durations = msgspec.to_builtins(encoded.dictionary.to_pylist())
            return pa.array(durations, pa.string()).take(encoded.indices)
    column.reject_non_null_rows(_NOT_A_KEY)
    return pa.nulls(len(cells), pa.string())


def _convert_floats(column: Column, allows_fractions: bool) -> pa.Array:
    """Write floats as integers if their type represents every integer up to them. NaN is absent."""
    cells, values = column.cells, to_floats(column.cells)
    is_exact = np.abs(values) < (2.0**24 if pa.types.is_float32(cells.type) else 2.0**53)
    is_integer = is_exact & (values == np.floor(values))
    is_valid = is_exact if allows_fractions else is_integer
    column.reject_rows(~is_valid & ~np.isnan(values), _NOT_A_KEY)
    integers = np.where(is_integer, values, 0).astype(np.int64)
    texts = pa.array(integers, mask=~is_integer).cast(pa.string())
    if allows_fractions and np.count_nonzero(is_fraction := is_valid & ~is_integer):
        return pc.if_else(is_fraction, cells.cast(pa.string()), texts)
    return texts


def join_keys(columns: Iterable[Text | None], indexes: Int64s) -> pa.Array:
    """Return one string for each row at `indexes`, equal where the keys in all `columns` are."""
    absent = pa.repeat("", len(indexes))
    keys = (absent if text is None else text_to_arrow(text).take(indexes) for text in columns)
    return pc.binary_join_element_wise(*keys, "\0")


def arrow_to_text(cells: pa.Array) -> Text | None:
    """Copy Arrow strings to `Text`, or return None if all are empty or null."""
    if cells.null_count:
        cells = cells.fill_null("")
    _, offsets, data = cells.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    start, end = offsets.item(0), offsets.item(-1)
    if start == end:
        return None
    return Text(
        offsets - start if start else offsets.copy(),
        np.frombuffer(data, np.uint8, end - start, start).copy(),
    )


def text_to_arrow(text: Text) -> pa.Array:
    """Return Arrow strings that share the buffers of `text`."""
    buffers = [None, pa.py_buffer(text.offsets), pa.py_buffer(text.data)]
    return pa.Array.from_buffers(pa.string(), len(text.offsets) - 1, buffers)
