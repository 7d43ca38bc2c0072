"""Extracts the columns from a JSON object that holds a whole table, as pandas writes one."""

from itertools import chain
from typing import Any

from calibrant.errors import Invalid
from calibrant.formats import limits
from calibrant.formats.derived_columns import INDEX_TIME, list_dotted_paths
from calibrant.formats.header import count_recognized_names
from calibrant.formats.json_cells import MISSING, get_nested_value
from calibrant.settings import Settings

type JsonObject = dict[str, Any]
type Columns = list[tuple[str, list[Any]]]


def extract_columns(document: JsonObject, settings: Settings | None) -> Columns | None:
    """Return the name and the cells of each column, or None if `document` is a single row."""
    if not {list, dict}.issuperset(map(type, document.values())):
        return None
    value_types = {name: type(value) for name, value in document.items()}
    if value_types == {"schema": dict, "data": list}:
        return _extract_table_orient(document)
    if set(value_types.values()) == {list}:
        if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
            return _extract_split_orient(document)
        return list(document.items()) if _is_columnar(document) else None
    if settings and set(value_types.values()) == {dict}:
        return _extract_indexed_objects(document, settings)
    return None


def _is_columnar(document: JsonObject) -> bool:
    """Whether `document` is two or more lists of one length, and cannot be a single row."""
    if len(document) < 2 or len(set(map(len, document.values()))) > 1:
        return False
    list_column_cells = chain(document.get("probs", ()), document.get("logits", ()))
    return all(isinstance(cell, list | None) for cell in list_column_cells)


def _extract_table_orient(document: JsonObject) -> Columns:
    rows = document["data"]
    if not all(isinstance(row, dict) for row in rows):
        raise Invalid("each item of `data` must be an object")
    columns = dict(_transpose_rows(rows))
    if document["schema"].get("primaryKey") != ["index"] or "index" not in columns:
        return list(columns.items())
    return [*_build_index_column(columns.pop("index")), *columns.items()]


def _extract_split_orient(document: JsonObject) -> Columns:
    names, rows, index = document["columns"], document["data"], document.get("index")
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        raise Invalid(f"each item of `data` must be a list of {len(names)} cells, as `columns` is")
    if index is not None and len(index) != len(rows):
        raise Invalid("`index` and `data` must have the same length")
    columns = [(str(name), [row[i] for row in rows]) for i, name in enumerate(names)]
    return [*_build_index_column(index or []), *columns]


def _extract_indexed_objects(document: JsonObject, settings: Settings) -> Columns | None:
    """Read `{column: {label: cell}}`, which is pandas' default, or `{label: {column: cell}}`."""
    paths = list_dotted_paths(settings)
    first = next(iter(document.values()))
    if any(get_nested_value(document, path) is not MISSING for path in paths) or any(
        inner.keys() != first.keys() for inner in document.values()
    ):
        return None

    def count_column_names(names: JsonObject) -> int:
        parent_count = sum(path.partition(".")[0] in names for path in paths)
        return count_recognized_names(names, settings) + parent_count

    if len(first) <= limits.MAX_COLUMNS and (
        len(document) > limits.MAX_COLUMNS
        or count_column_names(first) > count_column_names(document)
    ):
        return [*_build_index_column(list(document)), *_transpose_rows(list(document.values()))]
    # One object of class names, as in {"prob": {"cat": 0.2, "dog": 0.8}}, is not a column.
    if len(document) == 1 and not next(iter(first), "")[:1].isdigit():
        return None
    columns = [(name, [cells[label] for label in first]) for name, cells in document.items()]
    return [*_build_index_column(list(first)), *columns]


def _transpose_rows(rows: list[JsonObject]) -> Columns:
    names = rows[0].keys() if rows else ()
    if any(row.keys() != names for row in rows):
        raise Invalid("each item of `data` must have the same fields")
    return [(name, [row[name] for row in rows]) for name in names]


def _build_index_column(labels: list[Any]) -> Columns:
    """Return no column for row numbers, an unnamed one for times, and `index` for the rest."""
    texts = list(map(str, labels))
    if texts == list(map(str, range(len(texts)))):
        return []
    return [("", texts)] if INDEX_TIME.match(texts[0]) else [("index", labels)]
