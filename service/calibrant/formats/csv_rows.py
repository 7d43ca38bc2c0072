"""Decodes CSV, including spreadsheet exports, to tables of strings."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from calibrant.errors import Invalid
from calibrant.formats import limits
from calibrant.formats.header import count_recognized_names, validate_column_names
from calibrant.formats.table import RowError, Table
from calibrant.settings import Settings

_DELIMITERS = ",;\t|"
MAX_HEADER_LINE_NUMBER = 50
_JSON_OBJECT = re.compile(r'\{\s*"[^"]{1,256}"\s*:')


class CsvHeader(NamedTuple):
    delimiter: str
    column_names: tuple[str, ...]
    line_number: int


def iter_csv_tables(
    chunks: Iterator[str], settings: Settings, *, enforce_limits: bool
) -> Iterator[Table]:
    """Decode `chunks` of complete rows, of which the first has the header."""
    header, remainder = _split_header(next(chunks), settings)
    line_offset = header.line_number
    for chunk in chain([remainder], chunks):
        line_count = chunk.count("\n")
        if enforce_limits:
            limits.enforce_row_limit(line_count // 3)  # A row may have empty lines or a header.
        yield _decode_rows(_remove_repeated_headers(chunk, header), header, line_offset)
        line_offset += line_count


def _split_header(text: str, settings: Settings) -> tuple[CsvHeader, str]:
    """Find the header line and its delimiter, and return them with the text after that line.

    The header is the first line with two or more recognized column names, under the delimiter
    that yields the most. A line with fewer may be a title, so it is used only if none has two.
    """
    best_header, best_count, best_end = None, -1, 0
    start = 0
    for line_number in range(1, MAX_HEADER_LINE_NUMBER + 1):
        end = text.find("\n", start) + 1 or len(text)
        line, start = text[start:end], end
        if not line.strip():
            continue
        for delimiter in [delimiter for delimiter in _DELIMITERS if delimiter in line] or ",":
            limits.enforce_column_limit(line.count(delimiter))
            with suppress(csv.Error):
                names = _split_line(line, delimiter)
                if (count := count_recognized_names(names, settings)) > best_count:
                    best_header = CsvHeader(delimiter, tuple(names), line_number)
                    best_count, best_end = count, end
        if best_count > 1:
            break
    if best_header is None:
        raise Invalid("the table is empty: it has no header")
    if not best_count and _JSON_OBJECT.search(text, 0, start):
        raise Invalid("the input has other text before its JSON; keep only the JSON (line 1)")
    validate_column_names(best_header.column_names)
    if "\n" not in text and best_count < len(best_header.column_names):
        raise Invalid(
            "the table is a single line, so it has no rows; if its newlines were stripped, "
            "use curl --data-binary instead of -d"
        )
    return best_header, text[best_end:]


def _remove_repeated_headers(text: str, header: CsvHeader) -> str:
    """Empty the lines that repeat `header`, as concatenating files or appending to one leaves."""
    names = [name.strip() for name in header.column_names]
    longest_names = sorted(names, key=len)[-3:]
    if not all(name in text for name in reversed(longest_names)):
        return text
    lines = text.split("\n")
    candidates = set(lines)
    for name in longest_names:
        candidates = {line for line in candidates if name in line}
    repeats = set()
    for line in candidates:
        with suppress(csv.Error):
            cells = [cell.strip() for cell in _split_line(line, header.delimiter)]
            if cells == names:
                repeats.add(line)
            elif len(cells) == len(names) and set(cells) == set(names):
                raise Invalid(
                    f"the header is repeated with its columns in another order, as {line[:80]!r}; "
                    "keep the parts as separate files"
                )
    return "\n".join("" if line in repeats else line for line in lines) if repeats else text


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _decode_rows(text: str, header: CsvHeader, line_offset: int) -> Table:
    """Decode complete data rows, which follow `line_offset` lines of the input."""

    def get_line_number(row: int) -> int:
        return next(islice(_iter_rows(text, header, line_offset), row, None))[0]

    table = _decode_with_arrow(text, header) or _decode_with_stdlib(text, header, line_offset)
    return table._replace(get_line_number=get_line_number, delimiter=header.delimiter)


def _decode_with_arrow(text: str, header: CsvHeader) -> Table | None:
    """Decode several times faster than `csv`, or return None if `text` is irregular."""
    # Arrow would take an unclosed quote for one long cell, and a quote after a space for text.
    if '"' in text and (text.count('"') % 2 or ' "' in text):
        return None
    try:
        options = _build_arrow_options(header.delimiter, len(header.column_names))
        table = pyarrow.csv.read_csv(pa.py_buffer(text.encode()), *options)
    except pa.ArrowInvalid:
        return None
    if _has_empty_row(table):
        return None
    return Table(header.column_names, len(table), lambda index: table.column(index).chunk(0))


@lru_cache(32)
def _build_arrow_options(delimiter: str, column_count: int) -> tuple[object, ...]:
    """Disable type inference, so that 007 does not become 7 and only an empty cell is null."""
    names = [str(index) for index in range(column_count)]
    return (
        pyarrow.csv.ReadOptions(use_threads=False, block_size=2**30, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=["", " "],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )


def _has_empty_row(table: pa.Table) -> bool:
    if not all(column.null_count for column in table.itercolumns()):
        return not len(table)
    null_masks = [column.is_null().to_numpy() for column in table.itercolumns()]
    return bool(np.logical_and.reduce(null_masks).any())


def _iter_rows(text: str, header: CsvHeader, line_offset: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the starting line number and the cells of each non-empty row."""
    reader = csv.reader(
        io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    line_number = line_offset + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line_number, cells
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise Invalid(
            f"the row is not valid CSV; check its quotes: {error} (line {line_number})"
        ) from None


def _decode_with_stdlib(text: str, header: CsvHeader, line_offset: int) -> Table:
    """Decode any text: skip empty rows, and report those with too few or too many cells."""
    width = len(header.column_names)
    rows = [cells for _, cells in _iter_rows(text, header, line_offset)]
    is_ragged = np.array(
        [len(row) < width or any(map(str.strip, row[width:])) for row in rows], bool
    )
    message = f"the row must have {width} cells, as the header does"

    def get_cells(index: int) -> pa.Array:
        cells = [row[index] or None if index < len(row) else None for row in rows]
        return pa.array(cells, pa.string())

    errors = (RowError(is_ragged, None, message),) if is_ragged.any() else ()
    return Table(header.column_names, len(rows), get_cells, errors=errors)
