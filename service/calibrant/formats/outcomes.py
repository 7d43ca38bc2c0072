"""Parses the `outcome` column to class indexes or numbers, and the `end` column to booleans."""

import math
import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.class_names import fold_text, is_baseline_second, is_positive_first, is_true_first
from calibrant.engine.rows import Rows
from calibrant.errors import Invalid
from calibrant.formats.missing_values import MISSING_WORDS
from calibrant.formats.numbers import (
    enforce_bounds,
    is_numeric,
    is_text,
    parse_numbers,
    parse_union,
    to_floats,
    trim_whitespace,
)
from calibrant.formats.table import Column, to_mask
from calibrant.kernels.arrays import Bools, Floats

_BOOLEAN_WORDS = {"false": 0, "true": 1, "no": 0, "yes": 1}
_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d*)?([eE][+-]?\d+)?")
_CLASSES_HINT = "to post class names, list them in the `classes` setting"
_UNKNOWN_CLASS = -1
#: A class index that cannot be used, because other indexes are the names of other classes.
_AMBIGUOUS_INDEX = -2
_NEGLIGIBLE_DIFFERENCE = 1e-9


class ClassLookup:
    """Maps a cell to a class index. A class name takes precedence over an index.

    Attributes:
        has_numeric_names: Whether a number can mean anything but its index.
        has_boolean_indexes: Whether false is class 0 and true is class 1.
    """

    def __init__(self, class_count: int, names: tuple[str, ...]) -> None:
        self.class_count = class_count
        self._index_by_name = {name: index for index, name in enumerate(names)}
        self._index_by_number: dict[float, int] = {1: 0, 0: 1} if is_true_first(names) else {}
        self._index_by_number |= {
            _to_number(name): index for index, name in enumerate(names) if _NUMBER.fullmatch(name)
        }
        self.has_numeric_names = bool(self._index_by_number)
        self._has_shadowed_index = any(
            self._is_index(number) and number != index
            for number, index in self._index_by_number.items()
        )
        self._index_by_folded_name: dict[str, int] = {}
        if class_count == 2:
            is_swapped = is_positive_first(names)
            self._index_by_folded_name = {w: i ^ is_swapped for w, i in _BOOLEAN_WORDS.items()}
        folded_names = {fold_text(name): index for index, name in enumerate(names)}
        if len(folded_names) == len(names):  # otherwise some names differ only in case
            self._index_by_folded_name |= folded_names
        self.has_boolean_indexes = (self.find_index(False), self.find_index(True)) == (0, 1)
        index_range = f"an index from 0 to {class_count - 1}"
        name_list = ", ".join(map(repr, names[:10])) + (", .." if class_count > 10 else "")
        if not names:
            expected = "0 or 1" if class_count == 2 else index_range
            self.error_message = f"{{}} is not {expected}; {_CLASSES_HINT}"
        elif self._has_shadowed_index:
            self.error_message = f"{{}} is not one of the classes ({name_list})"
        else:
            self.error_message = (
                f"{{}} is neither one of the classes ({name_list}) nor {index_range}"
            )

    def find_index(self, cell: object) -> float:
        """Return the class index, NaN if missing, `_UNKNOWN_CLASS` or `_AMBIGUOUS_INDEX`."""
        text = str(cell)
        if text in self._index_by_name:
            return self._index_by_name[text]
        folded = fold_text(text)
        if folded in self._index_by_folded_name:
            return self._index_by_folded_name[folded]
        if text.strip() in MISSING_WORDS:
            return math.nan
        if not _NUMBER.fullmatch(folded):
            return _UNKNOWN_CLASS
        number = _to_number(folded)
        if number in self._index_by_number:
            return self._index_by_number[number]
        if not self._is_index(number):
            return _UNKNOWN_CLASS
        return _AMBIGUOUS_INDEX if self._has_shadowed_index else number

    def _is_index(self, number: float) -> bool:
        return number.is_integer() and 0 <= number < self.class_count


def _to_number(text: str) -> float:
    return float(text.replace(",", "."))


get_class_lookup = lru_cache(256)(ClassLookup)


def parse_labels(column: Column, lookup: ClassLookup, message: str | None = None) -> Floats:
    """Return class indexes, with NaN where missing. `message` overrides the lookup's error."""
    cells, message = column.cells, message or lookup.error_message
    if isinstance(cells, pa.UnionArray):
        return parse_union(column, lambda child: parse_labels(child, lookup, message))
    if is_numeric(cells) and not lookup.has_numeric_names:
        indexes = to_floats(cells)
        if not isinstance(cells, pa.IntegerArray):
            column.reject_rows(indexes > np.floor(indexes), message)
        return enforce_bounds(column, indexes, (0, lookup.class_count - 1), message)
    if isinstance(cells, pa.BooleanArray) and lookup.has_boolean_indexes and not cells.null_count:
        return to_floats(cells)
    if not (is_numeric(cells) or is_text(cells) or pa.types.is_boolean(cells.type)):
        return column.reject_non_null_rows(message)
    encoded = cells.dictionary_encode("encode")
    distinct_labels = [
        math.nan if cell is None else lookup.find_index(cell)
        for cell in encoded.dictionary.to_pylist()
    ]
    labels: Floats = np.array(distinct_labels, np.float64).take(encoded.indices.to_numpy())
    if _AMBIGUOUS_INDEX in distinct_labels:
        # No row is skipped: if one outcome is an index, then the others are no names.
        detail = (
            "the outcomes look like class indexes, but the classes are named by other numbers; "
            "post the names, or number the classes from 0"
        )
        raise Invalid(detail, column=column.name)
    if _UNKNOWN_CLASS in distinct_labels:
        column.reject_rows(labels == _UNKNOWN_CLASS, message)
    return labels


def validate_class_order(column: Column, rows: Rows, is_in_column_order: bool) -> None:
    """Refuse an inferred order of two classes if the opposite one fits outcomes 0 and 1 better.

    An order on which the names and the columns agree is accepted, however bad the predictions are.
    """
    names = rows.classes or ()
    if is_in_column_order and is_baseline_second(names[::-1]):
        return
    labelled = np.flatnonzero(~np.isnan(rows.outcome))
    if len(names) != 2 or len(labelled) < 2 or is_true_first(names[::-1]):
        return
    first_cell = fold_text(str(column.cells[labelled[0]].as_py()))
    outcomes, scores = rows.outcome[labelled], rows.values[labelled, 0]
    if first_cell in map(fold_text, names) or outcomes.min() == outcomes.max():
        return
    if scores[outcomes == 1].mean() < scores[outcomes == 0].mean() - _NEGLIGIBLE_DIFFERENCE:
        raise Invalid(
            f"by the columns, outcome 1 or true is {names[1]!r}, but the predictions "
            f"suggest {names[0]!r}; list the `classes` setting with the positive class second",
            column=column.name,
        )


def parse_untyped_outcomes(column: Column) -> Floats:
    """Parse outcomes for a monitor whose task is still unknown: numbers, or booleans as 1 and 0."""
    cells = column.cells
    if isinstance(cells, pa.UnionArray):
        return parse_union(column, parse_untyped_outcomes)
    if pa.types.is_boolean(cells.type):
        return to_floats(cells.cast(pa.int8()))
    if is_text(cells):
        words = pa.array(list(_BOOLEAN_WORDS))
        digits = pa.array([str(value) for value in _BOOLEAN_WORDS.values()])
        word_indexes = pc.index_in(pc.utf8_lower(trim_whitespace(cells)), words)
        column = column.replace_cells(pc.coalesce(digits.take(word_indexes), cells))
    return parse_numbers(column, f"{{}} is not a number; {_CLASSES_HINT}", is_optional=True)


def parse_booleans(column: Column) -> Bools:
    """Parse booleans, with false for empty cells."""
    if isinstance(column.cells, pa.BooleanArray):
        return to_mask(column.cells)
    labels = parse_labels(column, get_class_lookup(2, ()), "{} is neither true nor false")
    is_true: Bools = labels == 1
    return is_true
