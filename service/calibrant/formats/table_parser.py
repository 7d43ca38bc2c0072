"""Parses every column of one `Table`, and collects the errors of its rows."""

import reprlib

import msgspec
import numpy as np
import pyarrow as pa

from calibrant.engine.rows import NO_ROWS, Layout, Rows, Text
from calibrant.formats.header import Header, RowKind, build_class_layout
from calibrant.formats.keys import KEY_COLUMNS, join_keys, parse_keys
from calibrant.formats.local_times import LocalTimeConverter
from calibrant.formats.misnamed_columns import has_times
from calibrant.formats.numbers import parse_numbers
from calibrant.formats.outcomes import (
    get_class_lookup,
    parse_booleans,
    parse_labels,
    parse_untyped_outcomes,
    validate_class_order,
)
from calibrant.formats.predictions import ParsedPredictions, parse_predictions
from calibrant.formats.table import Column, InferredLocale, RowError, Table
from calibrant.formats.times import TimestampParser
from calibrant.kernels.arrays import Bools, Floats, Int64s
from calibrant.settings import Settings

_PREDICTION_NAMES = "prob, logit, probs, logits, mean and std, q_<level>, lower and upper, or point"

format_bounded = reprlib.Repr(maxstring=60, maxother=60).repr


class ParseContext(msgspec.Struct):
    """What a `TableValidator` knows before a table. `row_offset` counts the rows before it."""

    kind: RowKind
    settings: Settings
    layout: Layout | None
    locale: InferredLocale
    local_times: LocalTimeConverter
    row_offset: int
    enforce_limits: bool


class TableParser:
    """Parses a table on construction.

    Attributes:
        rows: Every row, the invalid ones included.
        errors: Which rows are invalid, and why.
        is_class_pair: Whether a binary prediction was given as two numbers, one for each class.
        ignored_names: The columns that the header uses, but that hold something else.
    """

    def __init__(self, context: ParseContext, table: Table, header: Header) -> None:
        self._context = context
        self._table = table
        self._header = header
        self._layout = context.layout
        self._classes = context.settings.classes
        if self._classes and not self._layout:
            self._layout = build_class_layout(len(self._classes))
        self.errors = list(table.errors)
        self.is_class_pair = False
        self.ignored_names: tuple[str, ...] = ()
        self.rows = self._parse_rows() if table.row_count else NO_ROWS

    @property
    def _class_count(self) -> int:
        return self._layout.class_count if self._layout else 0

    def _parse_rows(self) -> Rows:
        row_count, settings = self._table.row_count, self._context.settings
        has_predictions = self._context.kind == "predictions"
        if has_predictions:
            values, is_logit = self._parse_predictions()
        else:
            values, is_logit = np.empty((row_count, 0)), np.zeros(row_count, bool)
        columns = {name: self._get_column(i) for name, i in self._header.field_indexes.items()}
        keys = {
            name: parse_keys(columns[name], name, name in self._header.verbatim_names)
            for name in KEY_COLUMNS
            if name in columns
        }
        outcome, ts, end = columns.get("outcome"), columns.get("ts"), columns.get("end")
        if end and "end" in self._header.unmapped_names and has_times(end):
            self._context.locale.depends_on_other_rows = True
            self.ignored_names, end = (end.name,), None
        rows = Rows(
            layout=self._layout if has_predictions else None,
            values=values,
            is_logit=is_logit,
            outcome=self._parse_outcomes(outcome) if outcome else _fill_nan(row_count),
            ts=self._parse_timestamps(ts, keys) if ts else _fill_nan(row_count),
            end=parse_booleans(end) if end else np.zeros(row_count, bool),
            classes=None if settings.classes else self._classes,
            **keys,
        )
        if not has_predictions:
            self._validate_outcome_rows(rows)
        elif outcome and rows.classes and not self.errors:
            indexes = self._header.prediction_groups[0].column_indexes
            validate_class_order(outcome, rows, is_in_column_order=indexes[0] < indexes[-1])
        return rows

    def _parse_timestamps(self, column: Column, keys: dict[str, Text | None]) -> Floats:
        context = self._context

        def get_series(indexes: Int64s) -> pa.Array:
            return join_keys([keys.get(name) for name in ("source", "segment", "horizon")], indexes)

        def convert_to_utc(column: Column, seconds: Floats) -> Floats:
            return context.local_times.convert_to_utc(
                column, seconds, context.row_offset, get_series
            )

        return TimestampParser(context.settings.ts_format, convert_to_utc).parse_column(column)

    def _validate_outcome_rows(self, rows: Rows) -> None:
        """Require a join key in each row, and an outcome column unless every row ends an event."""
        if "outcome" not in self._header.field_indexes:
            message = self._describe_missing_column("outcome", "outcome")
            self._reject_rows(~rows.end, "outcome", message)
        elif np.count_nonzero(np.isnan(rows.outcome) & ~rows.end):
            self._context.locale.depends_on_other_rows = True  # Alone, it may lack the column.
        has_no_key = (
            np.isnan(rows.ts) & self._get_absent_mask(rows.id) & self._get_absent_mask(rows.event)
        )
        self._reject_rows(has_no_key, "id", "an outcome needs an `id`, an `event` or a `ts`")

    def _describe_missing_column(self, subject: str, expected_names: str) -> str:
        actual_names = format_bounded(list(self._table.column_names))
        return (
            f"there is no {subject} among the columns {actual_names}; "
            f"name one {expected_names}, or map yours with the `columns` setting"
        )

    def _get_column(self, index: int) -> Column:
        table, locale = self._table, self._context.locale
        name = table.column_names[index]
        return Column(name, table.get_cells(index), locale, self.errors, table.delimiter)

    def _get_absent_mask(self, keys: Text | None) -> Bools:
        return (
            np.ones(self._table.row_count, bool)
            if keys is None
            else np.equal(keys.offsets[1:], keys.offsets[:-1])
        )

    def _reject_rows(self, mask: Bools, canonical_name: str | None, message: str) -> None:
        """Record an error, under the input's name for the column if the input has that column."""
        if np.count_nonzero(mask):
            index = self._header.field_indexes.get(canonical_name or "")
            name = canonical_name if index is None else self._table.column_names[index]
            self.errors.append(RowError(mask, name, message))

    def _parse_outcomes(self, column: Column) -> Floats:
        if class_count := self._class_count:
            return parse_labels(column, get_class_lookup(class_count, self._classes or ()))
        if self._layout:
            return parse_numbers(column, is_optional=True)
        return parse_untyped_outcomes(column)

    def _parse_predictions(self) -> tuple[Floats, Bools]:
        """Return `values` and `is_logit`, taking each row from the group that has its numbers."""
        enforce_limits = self._context.enforce_limits
        groups = [
            parse_predictions(group, self._get_column, self._class_count, enforce_limits)
            for group in self._header.prediction_groups
        ]
        if self._layout is None and groups:
            first = min(groups, key=ParsedPredictions.find_first_row)
            if first.is_present.any():
                self._layout, self._classes = first.layout, first.group.inferred_classes
        values, is_present, is_logit = self._merge_predictions(groups)
        if np.count_nonzero(is_present) < len(is_present):
            self._reject_rows(~is_present, *self._describe_missing_prediction(groups))
        return values, is_logit

    def _merge_predictions(self, groups: list[ParsedPredictions]) -> tuple[Floats, Bools, Bools]:
        """Return `values`, `is_present` and `is_logit`. Reject duplicates and other layouts."""
        values = is_present = None
        is_logit = np.zeros(self._table.row_count, bool)
        for parsed in groups:
            if is_present is not None:
                is_duplicate = is_present & parsed.is_present
                parsed.first_column.reject_rows(is_duplicate, _describe_duplicate(groups))
            is_present = parsed.is_present if is_present is None else is_present | parsed.is_present
            if parsed.layout != self._layout:
                message = _describe_mismatch(parsed.layout, self._layout or parsed.layout)
                parsed.first_column.reject_rows(parsed.is_present, message)
                continue
            values = parsed.values if values is None else np.fmax(values, parsed.values)
            if parsed.group.is_logit:
                is_logit |= parsed.is_present
            self.is_class_pair |= parsed.is_class_pair and bool(parsed.is_present.any())
        return (
            np.empty((len(is_logit), 0)) if values is None else values,
            is_logit.copy() if is_present is None else is_present,
            is_logit,
        )

    def _describe_missing_prediction(
        self, groups: list[ParsedPredictions]
    ) -> tuple[str | None, str]:
        """Return the column name and the message for rows that have no prediction."""
        if groups:
            return groups[0].first_column.name, "the prediction is missing"
        if self._header.incomplete_group_error:
            return self._header.incomplete_group_error
        return None, self._describe_missing_column("prediction", _PREDICTION_NAMES)


def _fill_nan(row_count: int) -> Floats:
    """Like `np.full`, with less call overhead."""
    values = np.empty(row_count)
    values.fill(np.nan)
    return values


def _describe_duplicate(groups: list[ParsedPredictions]) -> str:
    names = " and ".join(repr(parsed.first_column.name) for parsed in groups)
    return (
        f"{names} are different predictions; ignore one with the `columns` setting, "
        f"as in `columns: {{{groups[-1].group.first_column_name}: null}}`"
    )


def _describe_mismatch(actual: Layout, expected: Layout) -> str:
    return (
        f"the row is {_describe_layout(actual)}, "
        f"but the monitor expects {_describe_layout(expected)}"
    )


def _describe_layout(layout: Layout) -> str:
    if layout.class_count:
        return f"a prediction of {layout.class_count} classes"
    return {
        "gaussian": "a Gaussian forecast",
        "quantile": f"a forecast of the quantiles {', '.join(map(str, layout.levels[:30]))}",
        "interval": "an interval",
    }.get(layout.task, f"a {layout.task} forecast")
