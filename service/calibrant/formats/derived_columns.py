"""Turns nested fields and an unnamed time index into ordinary columns of a `Table`."""

import re

import pyarrow as pa

from calibrant.formats.table import Table
from calibrant.settings import Settings

#: The names of an unnamed pandas index in CSV, in Parquet and Feather, and in a re-saved CSV.
_INDEX_NAMES = frozenset({"", "__index_level_0__", "Unnamed: 0"})
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d)")
#: An ISO date, or the epoch milliseconds of `DataFrame.to_json`.
INDEX_TIME = re.compile(rf"{_ISO_DATE.pattern}|[12]?\d{{12}}$")


def derive_columns(table: Table, settings: Settings) -> Table:
    """Add the nested fields that `settings.columns` maps, and name an unnamed time index `ts`."""
    if settings.columns:
        table = _add_nested_fields(table, settings)
    if not _INDEX_NAMES.isdisjoint(table.column_names):
        table = _rename_time_index(table, settings)
    return table


def may_derive_columns(column_names: tuple[str, ...], settings: Settings) -> bool:
    """Whether `derive_columns` could change a table that has some of `column_names`."""
    if not _INDEX_NAMES.isdisjoint(column_names):
        return True
    return bool(settings.columns) and any(
        path.startswith(f"{name}.") for path in list_dotted_paths(settings) for name in column_names
    )


def list_dotted_paths(settings: Settings) -> list[str]:
    return [path for path in settings.columns.values() if path and "." in path]


def _add_nested_fields(table: Table, settings: Settings) -> Table:
    names = list(table.column_names)
    indexes = {name: index for index, name in enumerate(names)}
    fields = {}
    for path in list_dotted_paths(settings):
        if path in indexes:
            continue
        for dot in re.finditer(r"\.", path):  # A column's own name may contain dots.
            index = indexes.get(path[: dot.start()])
            cells = None if index is None else table.get_nested_cells(index, path[dot.end() :])
            if index is not None and cells is not None:
                fields[path] = cells
                # Without a name the parent is neither read, if it is called `event` for example,
                # nor reported as ignored.
                names[index] = " "
                break
    return table._replace(column_names=tuple(names)).append_columns(fields) if fields else table


def _rename_time_index(table: Table, settings: Settings) -> Table:
    names = list(table.column_names)
    ts_names = {"ts", (settings.columns.get("ts", "ts") or "").casefold()}
    if not table.row_count or "" in ts_names:
        return table
    index = next(index for index, name in enumerate(names) if name in _INDEX_NAMES)
    is_mapped = names[index] in settings.columns.values()
    if is_mapped or not ts_names.isdisjoint(name.strip().casefold() for name in names):
        return table
    # In CSV only the first column can be an index; a later one has merely lost its name.
    pattern = _ISO_DATE if table.delimiter else INDEX_TIME
    if (table.delimiter and index) or not _has_times(table.get_cells(index), pattern):
        return table
    names[index] = "ts"
    return table._replace(column_names=tuple(names))


def _has_times(cells: pa.Array, pattern: re.Pattern[str]) -> bool:
    if isinstance(cells, pa.StringArray):
        return any(map(pattern.match, cells.drop_null()[:1].to_pylist()))
    return bool(pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type))
