"""Converts a `Table` of any format to validated `Rows`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from calibrant.engine.records import Request
from calibrant.engine.rows import NO_ROWS, Layout, Rows
from calibrant.errors import Invalid, Refusal
from calibrant.formats import limits
from calibrant.formats.batches import select_rows
from calibrant.formats.derived_columns import derive_columns
from calibrant.formats.header import Header, RowKind, resolve_header
from calibrant.formats.keys import KEY_COLUMNS
from calibrant.formats.local_times import LocalTimeConverter
from calibrant.formats.misnamed_columns import describe_switching_off, find_misnamed_column
from calibrant.formats.table import InferredLocale, RowError, Table
from calibrant.formats.table_parser import ParseContext, TableParser, format_bounded
from calibrant.report import SkippedRow
from calibrant.settings import Settings

_MAX_REPORTED_ERRORS = 10
#: Canonical names that are common words, and so are often the names of unrelated columns.
_COMMON_NAMES = frozenset({*KEY_COLUMNS, "end", "mean", "point"})


class ParsedRequest(NamedTuple):
    """The valid rows of a table, and what the receipt reports about it."""

    rows: Rows
    request: Request


class TableValidator:
    """Validates the tables of one request or file, in order.

    The layout, class names and locale inferred from one table apply to those after it.

    Args:
        layout: The monitor's, or None if the first prediction is to determine it.
        skip_invalid: Drop invalid rows instead of raising `Invalid`.
        enforce_limits: Apply the request limits in `limits`, from which files are exempt.
        read_tables: Reads the same tables again, from the first. It is called only if a table
            cannot be parsed without the later ones, as with dates that start at 01/03/2024.
    """

    def __init__(
        self,
        kind: RowKind,
        settings: Settings,
        layout: Layout | None,
        *,
        skip_invalid: bool = False,
        enforce_limits: bool = False,
        read_tables: Callable[[], Iterable[Table]] | None = None,
    ) -> None:
        self.kind = kind
        self.settings = settings
        self.layout = layout
        self.locale = InferredLocale()
        self.enforce_limits = enforce_limits
        self._skip_invalid = skip_invalid
        self._read_tables = read_tables
        self._local_times = LocalTimeConverter(settings.timezone)
        self._remaining_error_count = _MAX_REPORTED_ERRORS if skip_invalid else 1
        self._row_offset = 0

    def resolve_header(self, column_names: tuple[str, ...]) -> Header:
        return resolve_header(column_names, self.kind, self.settings, self.layout is None)

    def validate_table(self, table: Table) -> ParsedRequest:
        """Return the valid rows. Without `skip_invalid`, the first invalid row raises `Invalid`."""
        table = derive_columns(table, self.settings)
        header = self.resolve_header(table.column_names)
        if self.enforce_limits:
            limits.enforce_row_limit(table.row_count)
        parser = self._parse_in_context(table, header)
        rows = parser.rows
        skipped_indexes: list[int] = []
        reported: list[SkippedRow] = []
        if parser.errors:
            is_invalid = np.logical_or.reduce([error.mask for error in parser.errors])
            invalid_indexes = np.flatnonzero(is_invalid)
            table = table._replace(get_cells=cache(table.get_cells))
            reported = [
                self._describe_error(table, header, parser.errors, row)
                for row in invalid_indexes[: self._remaining_error_count]
            ]
            if not self._skip_invalid:
                first = reported[0]
                raise Invalid(first["detail"], row=first["row"], column=first["column"])
            rows, skipped_indexes = select_rows(rows, ~is_invalid), invalid_indexes.tolist()
            self._remaining_error_count -= len(reported)

        if misnamed := find_misnamed_column(
            rows, header.unmapped_names, self.settings, is_first_table=self.layout is None
        ):
            name, detail = misnamed
            raise Invalid(detail, column=table.column_names[header.field_indexes[name]])

        self._row_offset += table.row_count
        if not len(rows):
            rows = NO_ROWS
        self.layout = self.layout or rows.layout
        if rows.classes:
            self.settings = self.settings.model_copy(update={"classes": rows.classes})
        request = Request(
            row_count=len(rows),
            as_list=parser.is_class_pair,
            ignored_columns=header.ignored_names + parser.ignored_names,
            skipped=tuple(skipped_indexes),
            errors=tuple(reported),
        )
        return ParsedRequest(rows, request)

    def _parse_table(self, table: Table, header: Header, row_offset: int) -> TableParser:
        context = ParseContext(
            self.kind,
            self.settings,
            self.layout,
            self.locale,
            self._local_times,
            row_offset,
            self.enforce_limits,
        )
        return TableParser(context, table, header)

    def _parse_in_context(self, table: Table, header: Header) -> TableParser:
        """Parse `table`, and again if its later columns or the later tables could change that."""
        locale = self.locale
        locale.needs_later_rows = False
        known = (locale.has_decimal_comma, locale.has_decimal_point, locale.integer_columns)
        parser = self._parse_table(table, header, self._row_offset)
        inferred = (locale.has_decimal_comma, locale.has_decimal_point, locale.integer_columns)
        if inferred != known and (locale.needs_later_rows or inferred[0] != known[0]):
            locale.needs_later_rows = False
            parser = self._parse_table(table, header, self._row_offset)
        if locale.needs_later_rows and self._read_tables:
            was_day_first = locale.is_day_first
            self._scan_tables(self._read_tables())
            if locale.is_day_first != was_day_first and self.settings.timezone != "UTC":
                self._scan_tables(self._read_tables())  # for the local times that it could not read
            self._read_tables = None
            parser = self._parse_table(table, header, self._row_offset)
        return parser

    def _scan_tables(self, tables: Iterable[Table]) -> None:
        """Parse `tables` only for what they add to the locale and to the local times."""
        self._local_times.is_collecting = True
        row_offset = 0
        with suppress(Refusal):  # `validate_table` raises it in its turn
            for table in tables:
                table = derive_columns(table, self.settings)
                self._parse_table(table, self.resolve_header(table.column_names), row_offset)
                row_offset += table.row_count
        self._local_times.is_collecting = False

    def _describe_error(
        self, table: Table, header: Header, errors: list[RowError], row: int
    ) -> SkippedRow:
        """Describe the first of `errors` that applies to `row`."""
        mask, column_name, detail = next(error for error in errors if error.mask[row])
        if column_name is not None and detail.startswith("{}"):
            detail = _format_cell(table, column_name, row) + detail.removeprefix("{}")
            name = column_name.strip().lower()
            if name in _COMMON_NAMES and name in header.unmapped_names and mask.mean() > 0.5:
                detail += f"; if `{name}` holds something else, {describe_switching_off(name)}"
        detail += table.format_location(row)
        return {"row": self._row_offset + int(row), "column": column_name, "detail": detail}


def _format_cell(table: Table, column_name: str, row: int) -> str:
    try:
        cell = table.get_cells(table.column_names.index(column_name))[row].as_py()
    except OverflowError, ValueError:  # a timestamp outside the range of `datetime`
        return "the value"
    # Decoders replace a value of an unsupported type with an empty struct.
    return "the value" if cell == {} else format_bounded(cell)
