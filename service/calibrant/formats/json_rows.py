"""Decodes JSON and NDJSON to tables.

The first body of a given shape is decoded to dicts. Its column names and types are then cached as
a typed msgspec decoder, which cuts the CPU time of later large bodies of that shape by about a
third.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import pyarrow as pa

from calibrant.errors import Invalid
from calibrant.formats import limits
from calibrant.formats.header import validate_column_names
from calibrant.formats.json_cells import build_cells, build_nested_cells, infer_common_type
from calibrant.formats.json_frames import JsonObject, extract_columns
from calibrant.formats.table import RowError, Table
from calibrant.settings import Settings

_FIRST_ROW_OF_LIST = re.compile(rb"\s*\[\s*(\{[^{}]*\})")
_NDJSON_START = re.compile(rb"\s*\{[^\n]*\}[ \t\r]*\n\s*\S")
#: Limit on rows times columns for a typed decoder, which allocates every column in every row.
_MAX_TYPED_CELLS = 2 * limits.MAX_NUMBERS
#: A new decoder keeps the columns of the one it replaces unless that has this many more.
_MAX_EXTRA_COLUMNS = 8
#: In a body of `MAX_ROWS` rows, counting the row itself.
_MAX_OBJECTS_PER_ROW = 5

type _ColumnGetter = Callable[[list[Any]], list[Any]]

_decode_object = msgspec.json.Decoder(dict).decode


def decode_json(
    body: bytes, settings: Settings | None = None, *, enforce_limits: bool = False
) -> Table:
    """Decode UTF-8: a row, a list of rows, an object that holds a table, or NDJSON.

    Raises:
        UnicodeError: If `body` is in another encoding.
    """
    # Decoding allocates about 30 bytes a value, so the limits are checked on estimates first. These
    # are divided, because a row may nest objects, have keys beside its numbers, or an empty line.
    may_exceed_limits = enforce_limits and len(body) > limits.MAX_NUMBERS // 2
    if may_exceed_limits:
        limits.enforce_row_limit(body.count(b"{") // _MAX_OBJECTS_PER_ROW)
        limits.enforce_number_limit((body.count(b",") + body.count(b"[")) // 2)
    if first_row := _FIRST_ROW_OF_LIST.match(body):
        return _decode_rows(body, first_row[1], is_line_delimited=False)
    if is_ndjson(body):
        if may_exceed_limits:
            limits.enforce_row_limit(body.count(b"\n") // 2)
        return decode_ndjson(body)
    document = _parse_json(body)
    if isinstance(document, dict):
        if columns := extract_columns(document, settings):
            names, cells = zip(*columns, strict=True)
            return _build_table(names, len(cells[0]), cells.__getitem__)
        values = list(document.values())
        return _build_table(tuple(document), 1, lambda index: [values[index]])
    if isinstance(document, list):
        return build_table_from_rows(document)
    raise Invalid("the JSON must be a row, a list of rows or an object of columns")


def is_ndjson(body: bytes) -> bool:
    return b"\n" in body and bool(_NDJSON_START.match(body))


def decode_ndjson(body: bytes, line_offset: int = 0) -> Table:
    """Decode complete lines, which follow `line_offset` lines of the input."""

    def get_line_number(row: int) -> int:
        return [line_number for line_number, _ in _iter_lines(body, line_offset)][row]

    first_row = body.lstrip().partition(b"\n")[0]
    table = _decode_rows(body, first_row, is_line_delimited=True)
    return table._replace(get_line_number=get_line_number)


def build_table_from_rows(rows: list[Any]) -> Table:
    if not {dict}.issuperset(map(type, rows)):
        index = next(index for index, row in enumerate(rows) if not isinstance(row, dict))
        raise Invalid('a row must be an object, such as {"prob": 0.9, "outcome": 1}', row=index)
    names = tuple(dict.fromkeys(chain.from_iterable(rows)))

    def get_values(index: int) -> list[Any]:
        name = names[index]
        return [row.get(name) for row in rows]

    return _build_table(names, len(rows), get_values)


def _build_table(
    names: tuple[str, ...],
    row_count: int,
    get_values: Callable[[int], list[Any]],
    cell_types: list[type] | None = None,
) -> Table:
    """Build a table. A column's type is inferred if `cell_types` is None or gives `object`."""

    def get_cells(index: int) -> pa.Array:
        values, cell_type = get_values(index), cell_types[index] if cell_types else object
        return build_cells(values, infer_common_type(values) if cell_type is object else cell_type)

    def get_nested_cells(index: int, path: str) -> pa.Array | None:
        return build_nested_cells(get_values(index), path)

    return Table(names, row_count, get_cells, get_nested_cells=get_nested_cells)


def _parse_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError, RecursionError:
        document = text.decode()
    try:
        # Unlike msgspec, `json` accepts NaN and 1e999, so validation can name their row and column.
        return json.loads(document)
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, character {error.colno}"
        raise Invalid(f"the input is not valid JSON: {error.msg} ({location})") from None
    except ValueError, RecursionError:
        raise Invalid(
            "the input is JSON that is nested too deeply, or has a number too long"
        ) from None


def _parse_lines(body: bytes) -> tuple[list[JsonObject], tuple[RowError, ...]]:
    """Return a row for each non-empty line, and an error for those that are not objects."""
    values = []
    for _, line in _iter_lines(body, 0):
        try:
            values.append(_parse_json(line))
        except Invalid:
            values.append(None)
    is_invalid = np.array([not isinstance(value, dict) for value in values], bool)
    if not is_invalid.any():
        return values, ()
    rows = [value if isinstance(value, dict) else {} for value in values]
    return rows, (RowError(is_invalid, None, "the line is not a valid JSON object"),)


def _iter_lines(body: bytes, line_offset: int) -> Iterable[tuple[int, bytes]]:
    """Yield the line number and the content of each non-empty line."""
    numbered_lines = enumerate(body.split(b"\n"), line_offset + 1)
    return ((line_number, line) for line_number, line in numbered_lines if line.strip())


class _TypedDecoder(NamedTuple):
    """Decodes a body to structs. Raises ValueError for any other column name or type."""

    column_types: dict[str, type]
    decode: Callable[[bytes], list[Any]]


@dataclass(slots=True)
class _CacheEntry:
    decoder: _TypedDecoder | None = None


@lru_cache(256)
def _get_cached_decoder(
    names: tuple[str, ...], types: tuple[type, ...], is_line_delimited: bool
) -> _CacheEntry:
    """Return the entry for bodies whose first row has these column `names` and value `types`."""
    validate_column_names(names)  # bounds the size of the cache key
    return _CacheEntry()


def _decode_rows(body: bytes, first_row: bytes, *, is_line_delimited: bool) -> Table:
    """Decode with the cached typed decoder. If that fails, decode to dicts and replace it."""
    sample: JsonObject = {}
    with suppress(ValueError, RecursionError):
        sample = _decode_object(first_row)
    entry = _get_cached_decoder(tuple(sample), tuple(map(type, sample.values())), is_line_delimited)
    if decoder := entry.decoder:
        width = len(decoder.column_types)
        # A row takes at least 3 bytes, so the rows of a small body need not be counted.
        if width * len(body) < 3 * _MAX_TYPED_CELLS or width * body.count(b"{") < _MAX_TYPED_CELLS:
            with suppress(ValueError, RecursionError):
                structs = decoder.decode(body)
                return _build_table_from_structs(structs, decoder.column_types, len(sample))
    rows, errors = _parse_lines(body) if is_line_delimited else (_parse_json(body), ())
    table = build_table_from_rows(rows)._replace(errors=errors)
    if sample and len(table.column_names) * len(rows) < _MAX_TYPED_CELLS:
        validate_column_names(table.column_names)
        with suppress(ValueError):  # msgspec rejects field names with a quote or a backslash
            entry.decoder = _build_decoder(rows, table.column_names, decoder, is_line_delimited)
    return table


def _build_decoder(
    rows: list[JsonObject],
    names: tuple[str, ...],
    previous: _TypedDecoder | None,
    is_line_delimited: bool,
) -> _TypedDecoder:
    """Build a decoder for the columns of `rows`, and for those that only `previous` has typed."""
    types = {name: infer_common_type([row.get(name) for row in rows]) for name in names}
    if previous and len(previous.column_types) < len(names) + _MAX_EXTRA_COLUMNS:
        for name, cell_type in previous.column_types.items():
            if types.get(name, NoneType) is NoneType:
                types[name] = cell_type
    annotations: dict[type, Any] = {list: list[float] | None, NoneType: None, object: Any}
    row_type = msgspec.defstruct(
        "Row",
        [(f"c{i}", annotations.get(t, t | None), None) for i, t in enumerate(types.values())],
        rename={f"c{i}": name for i, name in enumerate(types)},
        forbid_unknown_fields=True,
        gc=False,
    )
    if is_line_delimited:
        return _TypedDecoder(types, msgspec.json.Decoder(row_type).decode_lines)
    return _TypedDecoder(types, msgspec.json.Decoder(list[row_type]).decode)  # type: ignore[valid-type]


@cache
def _compile_column_getter(index: int) -> _ColumnGetter:
    """Bytecode reads a struct's field twice as fast as `attrgetter` or `astuple` does."""
    return cast(_ColumnGetter, eval(f"lambda rows: [row.c{index:d} for row in rows]"))


def _build_table_from_structs(
    rows: list[Any], column_types: dict[str, type], first_row_width: int
) -> Table:
    """Build a table, omitting the decoder's columns that this body does not have."""
    names, cell_types = tuple(column_types), list(column_types.values())
    indexes = [
        index
        for index in range(len(names))
        if index < first_row_width or _compile_column_getter(index)(rows).count(None) < len(rows)
    ]
    return _build_table(
        tuple([names[index] for index in indexes]),
        len(rows),
        lambda position: _compile_column_getter(indexes[position])(rows),
        [cell_types[index] for index in indexes],
    )
