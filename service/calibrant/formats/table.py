"""The unvalidated table that every decoder produces, and the errors found in its columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from calibrant.kernels.arrays import Bools, Floats


class RowError(NamedTuple):
    """An error in the rows that `mask` selects.

    A leading ``{}`` in `message` is a placeholder for the row's cell in `column_name`.
    """

    mask: Bools
    column_name: str | None
    message: str


class Table(NamedTuple):
    """Decoded but unvalidated cells.

    Attributes:
        get_cells: Builds the column at an index, so that ignored columns are never built. A column
            of mixed types, which JSON allows, is a sparse union whose children are null wherever
            they do not apply.
        get_line_number: Returns the line on which a row starts; only for CSV and NDJSON.
        errors: Those that the decoder found, such as rows with too few cells.
        delimiter: Set only for CSV, where every cell is text.
        get_nested_cells: Builds the field at a dotted path within the column at an index, or
            returns None if the column has no such field.
        part_name: The file's path within the directory or archive that it came from.
    """

    column_names: tuple[str, ...]
    row_count: int
    get_cells: Callable[[int], pa.Array]
    get_line_number: Callable[[int], int] | None = None
    errors: tuple[RowError, ...] = ()
    delimiter: str | None = None
    get_nested_cells: Callable[[int, str], pa.Array | None] = lambda index, path: None
    part_name: str | None = None

    def append_columns(self, columns: Mapping[str, pa.Array | pa.Scalar]) -> Self:
        """Return a table with further `columns`. A scalar applies to every row."""
        width, appended = len(self.column_names), list(columns.values())

        def get_cells(index: int) -> pa.Array:
            if index < width:
                return self.get_cells(index)
            cells = appended[index - width]
            return pa.repeat(cells, self.row_count) if isinstance(cells, pa.Scalar) else cells

        return self._replace(
            column_names=(*self.column_names, *columns),
            get_cells=get_cells,
            get_nested_cells=lambda index, path: (
                self.get_nested_cells(index, path) if index < width else None
            ),
        )

    def format_location(self, row: int) -> str:
        """Return a suffix for an error message, such as `` (part-0.csv, line 3)``, or ""."""
        location = [self.part_name] if self.part_name else []
        if self.get_line_number:
            location.append(f"line {self.get_line_number(row)}")
        return f" ({', '.join(location)})" if location else ""


@dataclass(slots=True)
class InferredLocale:
    """Conventions inferred from the unambiguous cells of a request or file, to parse the others.

    Attributes:
        has_decimal_point: Whether a number such as 0.5 was seen. Tracked only where the delimiter
            suggests that 1.250 could have a thousands separator.
        integer_columns: Likewise, the columns with a number such as 950; "" stands for all.
        is_na_a_name: For each key column with an `NA`; None while no other value has shown it.
        needs_later_rows: Whether a later table could change how the current one is parsed.
        depends_on_other_rows: Whether a row could be parsed differently in a table of its own.
    """

    has_decimal_comma: bool = False
    has_decimal_point: bool = False
    integer_columns: frozenset[str] = frozenset()
    is_day_first: bool | None = None
    is_na_a_name: dict[str, bool | None] = field(default_factory=dict)
    needs_later_rows: bool = False
    depends_on_other_rows: bool = False


@dataclass(slots=True)
class Column:
    """Cells to parse, with the `locale` and the `errors` list that a table's columns share."""

    name: str
    cells: pa.Array
    locale: InferredLocale
    errors: list[RowError] = field(default_factory=list)
    delimiter: str | None = None

    def replace_cells(self, cells: pa.Array) -> Self:
        """Return a column of `cells` that reports its errors as this one."""
        return type(self)(self.name, cells, self.locale, self.errors, self.delimiter)

    def split_by_type(self) -> list[Self]:
        """Return one column for each child of a union, or this column if it is no union."""
        if not isinstance(self.cells, pa.UnionArray):
            return [self]
        return [self.replace_cells(self.cells.field(i)) for i in range(self.cells.type.num_fields)]

    def get_non_null_mask(self) -> Bools:
        return to_mask(self.cells.is_valid())

    def reject_rows(self, mask: Bools, message: str) -> None:
        if np.count_nonzero(mask):
            self.errors.append(RowError(mask, self.name, message))

    def reject_non_null_rows(self, message: str) -> Floats:
        """Reject every non-null cell, and return NaN for every row."""
        self.reject_rows(self.get_non_null_mask(), message)
        return np.full(len(self.cells), np.nan)


def to_mask(condition: pa.Array) -> Bools:
    """Convert Arrow booleans to a writable numpy mask in which null is false."""
    if condition.null_count:
        condition = condition.fill_null(False)
    mask: Bools = condition.to_numpy(zero_copy_only=False, writable=True)
    return mask
