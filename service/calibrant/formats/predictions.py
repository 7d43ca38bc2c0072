"""Parses the columns of a `PredictionGroup` to a matrix with one row for each prediction."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.engine.rows import Layout
from calibrant.formats import limits
from calibrant.formats.header import PredictionGroup, build_class_layout
from calibrant.formats.missing_values import get_text_bytes
from calibrant.formats.numbers import (
    MAX_MAGNITUDE,
    is_text,
    is_within_bounds,
    parse_numbers,
    parse_union,
    trim_whitespace,
)
from calibrant.formats.table import Column
from calibrant.kernels.arrays import Bools, Floats
from calibrant.settings import MAX_CLASSES

#: A row's sum may differ from 1 by the error of rounding each probability to two decimals.
_SUM_TOLERANCE_PER_CLASS = 0.00501
_MAX_SUM_TOLERANCE = 0.1
#: A sum this close to 1 is not normalized, which could only move a probability across a bin edge.
_NEGLIGIBLE_SUM_ERROR = 1e-9
#: How far float32 arithmetic can put a probability outside 0 to 1.
_FLOAT32_ERROR = 1e-6


class ParsedPredictions(NamedTuple):
    """The predictions in one group of columns.

    Attributes:
        first_column: The column under which errors about the whole group are reported.
        values: Shape (rows, `layout.width`); NaN in the rows that are not `is_present`.
        is_class_pair: Whether the input had two classes' numbers, which `values` reduces to one.
    """

    group: PredictionGroup
    first_column: Column
    layout: Layout
    values: Floats
    is_present: Bools
    is_class_pair: bool

    def find_first_row(self) -> int:
        """Return the index of the first row that is present, or the row count if none is."""
        return int(self.is_present.argmax()) if self.is_present.any() else len(self.is_present)


def parse_predictions(
    group: PredictionGroup,
    get_column: Callable[[int], Column],
    class_count: int,
    enforce_limits: bool,
) -> ParsedPredictions:
    """Parse and validate `group`. `class_count` is the monitor's, or 0 if it has no classes yet."""
    first = get_column(group.column_indexes[0])
    width = len(group.column_indexes) if group.layout else class_count or _infer_class_count(first)
    if enforce_limits:
        limits.enforce_number_limit(len(first.cells) * width)
    is_probability = group.first_column_name.startswith("prob")
    if group.layout is None:
        columns = [first] * width
        values = parse_union(first, lambda child: _parse_list_column(child, width))
    else:
        columns = [first, *map(get_column, group.column_indexes[1:])]
        numbers = [
            _parse_probabilities(column)
            if is_probability
            else parse_numbers(column, allowed_infinity=_get_allowed_infinity(group.layout, index))
            for index, column in enumerate(columns)
        ]
        values = (
            numbers[0].reshape(-1, 1) if width == 1 else np.ascontiguousarray(np.array(numbers).T)
        )
    layout = group.layout or build_class_layout(width)
    is_present = _reject_partial_rows(values, columns)

    if is_probability:
        _normalize_probabilities(values, columns)
    elif layout.task == "gaussian":
        stds = values[:, 1]
        if np.count_nonzero(is_tiny := stds < 1 / MAX_MAGNITUDE):
            columns[1].reject_rows(stds < 0, "{} is a negative standard deviation")
            stds[is_tiny] = 0  # dividing by a smaller positive std could overflow
    elif layout.task == "interval":
        columns[1].reject_rows(values[:, 1] < values[:, 0], f"{{}} is below {first.name!r}")

    is_class_pair = width > layout.width
    if is_class_pair:
        values = values[:, 1:] - values[:, :1] if group.is_logit else values[:, 1:].copy()
    return ParsedPredictions(group, first, layout, values, is_present, is_class_pair)


def _parse_probabilities(column: Column) -> Floats:
    """Parse numbers, and percentages such as `91%`."""
    if isinstance(column.cells, pa.UnionArray):
        return parse_union(column, _parse_probabilities)
    if isinstance(column.cells, pa.StringArray) and b"%" in get_text_bytes(column.cells):
        # An exponent gives exactly the float of 0.91, which a division by 100 need not.
        column = column.replace_cells(pc.replace_substring_regex(column.cells, r"\s*%\s*$", "e-2"))
    return parse_numbers(column)


def _get_allowed_infinity(layout: Layout, index: int) -> float | None:
    """Return the infinity that makes column `index` an unbounded side, or None if it has none."""
    if layout.task == "interval":
        return (-math.inf, math.inf)[index]
    if layout.levels and layout.levels[index] != 0.5:
        return math.copysign(math.inf, layout.levels[index] - 0.5)
    return None


def _find_flagged_columns(mask: Bools) -> list[int]:
    """Return the indexes of the columns of a 2-D `mask` that have any true element."""
    return np.flatnonzero(mask.any(axis=0)).tolist() if np.count_nonzero(mask) else []


def _reject_partial_rows(values: Floats, columns: list[Column]) -> Bools:
    """Reject rows that have only some of their numbers, and return the mask of complete rows."""
    is_missing = np.isnan(values)
    if values.shape[1] == 1 or not np.count_nonzero(is_missing):
        return ~is_missing[:, 0]
    is_complete = np.count_nonzero(is_missing, axis=1) == 0
    is_missing &= ~is_missing.all(axis=1, keepdims=True)
    for i in _find_flagged_columns(is_missing):
        columns[i].reject_rows(is_missing[:, i], "a number is missing")
    return np.asarray(is_complete)


def _normalize_probabilities(values: Floats, columns: list[Column]) -> None:
    """Reject rows that are not probabilities, and scale rounded ones in place to sum to 1."""
    width = values.shape[1]
    hint = "post raw scores as `logit`" if width == 1 else "post raw scores as `logits`"
    if not is_within_bounds(values, 0, 1):
        is_outside = (values < -_FLOAT32_ERROR) | (values > 1 + _FLOAT32_ERROR)
        for i in _find_flagged_columns(is_outside):
            columns[i].reject_rows(is_outside[:, i], f"{{}} is not within 0 to 1; {hint}")
        values.clip(0, 1, out=values)
    if width == 1:
        return
    row_sums = np.einsum("ij->i", values)
    sum_errors = np.abs(row_sums - 1)
    is_invalid = sum_errors > min(width * _SUM_TOLERANCE_PER_CLASS, _MAX_SUM_TOLERANCE)
    columns[0].reject_rows(is_invalid, f"the probabilities do not sum to 1; {hint}")
    is_rounded = (sum_errors > _NEGLIGIBLE_SUM_ERROR) & ~is_invalid
    if np.count_nonzero(is_rounded):
        values /= np.where(is_rounded, row_sums, 1)[:, None]


def _convert_to_lists(column: Column) -> pa.Array:
    """Return a list array, splitting strings such as ``[0.1, 0.9]`` or ``[0.1 0.9]``."""
    cells = column.cells
    if is_text(cells):
        items = pc.utf8_trim(trim_whitespace(cells), "[]() \n")
        return pc.split_pattern_regex(items, r"\s*,\s*|\s+")
    if isinstance(cells, pa.ListArray):
        return cells
    column.reject_non_null_rows("{} is not a list of numbers, one for each class")
    return pa.nulls(len(cells), pa.list_(pa.float64()))


def _infer_class_count(column: Column) -> int:
    """Return the first list length that is a valid class count, or 2 if there is none."""
    children = map(_convert_to_lists, column.split_by_type())
    lengths = reduce(np.maximum, map(_get_list_lengths, children))
    valid_lengths = lengths[(lengths >= 2) & (lengths <= MAX_CLASSES)]
    return int(valid_lengths[0]) if len(valid_lengths) else 2


def _get_list_lengths(lists: pa.Array) -> Floats:
    """Return the length of each list, with -1 for null."""
    lengths: Floats = np.diff(lists.offsets.to_numpy())
    if lists.null_count:
        lengths[lists.is_null().to_numpy(zero_copy_only=False)] = -1
    return lengths


def _parse_list_column(column: Column, width: int) -> Floats:
    """Return shape (rows, `width`), with NaN where a list is null or has another length."""
    lists = _convert_to_lists(column)
    lengths = _get_list_lengths(lists)
    has_width = lengths == width
    is_rectangular = np.count_nonzero(has_width) == len(has_width)
    if not is_rectangular:
        column.reject_rows(lengths > MAX_CLASSES, f"the limit is {MAX_CLASSES:,} classes")
        column.reject_rows(~has_width & (lengths >= 0), f"{{}} must have {width} numbers")
        lists = lists.filter(has_width)
    # `items` has its own error list, because its masks index list items rather than rows.
    items = Column(column.name, lists.flatten(), column.locale)
    values = parse_numbers(items).reshape(-1, width)
    if not is_rectangular:
        values, parsed = np.full((len(has_width), width), np.nan), values
        values[has_width] = parsed
    if items.errors or items.cells.null_count:
        has_nan = has_width & np.isnan(values).any(axis=1)
        column.reject_rows(has_nan, "{} is not a list of finite numbers")
    return values
