"""Converts the table in an xlsx workbook to CSV text, so that the same rules apply to both."""

import csv
import io
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

lazy import openpyxl

from calibrant.errors import Invalid
from calibrant.formats import limits
from calibrant.formats.containers import translate_library_errors
from calibrant.formats.csv_rows import MAX_HEADER_LINE_NUMBER
from calibrant.formats.header import count_recognized_names
from calibrant.settings import Settings

#: What an empty row costs in the budget. A sheet need not store the rows that it skips.
_MIN_ROW_SIZE = 8

# The warnings are about styles and extensions that saving would lose.
warnings.filterwarnings("ignore", module="openpyxl")


def iter_csv_chunks(
    file: IO[bytes], settings: Settings, chunk_size: int, budget: limits.Budget | None
) -> Iterator[str]:
    """Yield chunks with one line for each row of the sheet, and formulas as their saved values."""
    with translate_library_errors("xlsx workbook"):
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet, width = _select_sheet(workbook, settings, budget)
        chunk = io.StringIO()
        for cells in _iter_rows(sheet, budget, width):
            if chunk.tell() > chunk_size:
                yield chunk.getvalue()
                chunk = io.StringIO()
            csv.writer(chunk, lineterminator="\n").writerow(cells)
        yield chunk.getvalue()


def _select_sheet(
    workbook: Any, settings: Settings, budget: limits.Budget | None
) -> tuple[Any, int]:
    """Return the visible sheet that has a header, and the number of columns in use around it."""
    candidates: dict[int, list[tuple[Any, int]]] = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs declare a range smaller than the data.
        rows = list(islice(_iter_rows(sheet, budget), MAX_HEADER_LINE_NUMBER))
        if sheet.sheet_state == "visible" and any(rows):
            name_count = max(count_recognized_names(filter(None, row), settings) for row in rows)
            width = max(index + 1 for row in rows for index, cell in enumerate(row) if cell)
            candidates.setdefault(min(name_count, 2), []).append((sheet, width))
    if not candidates:
        raise Invalid("the workbook is empty")
    best = candidates[max(candidates)]
    if len(best) > 1 and max(candidates):
        titles = [sheet.title[:40] for sheet, _ in best[:10]]
        raise Invalid(f"the sheets {titles} each have a table; hide all but one, or save it as CSV")
    return best[0]


def _iter_rows(
    sheet: Any, budget: limits.Budget | None, width: int | None = None
) -> Iterator[list[str]]:
    """Yield each row as text, cut or padded to `width`, or as `[]` if it is empty."""
    for row in sheet.iter_rows(max_col=width, values_only=True):
        is_empty = row.count(None) == len(row)
        cells = [] if is_empty else ["" if value is None else str(value) for value in row]
        if budget:
            size = max(len(row) + sum(map(len, cells)), _MIN_ROW_SIZE)
            budget.add_bytes(size, layer="cells")
        yield cells
