"""Converts a column of decoded JSON values to an Arrow array.

A value's *cell type* is its Python type, or `object` if no column parser accepts the value.
"""

import re
import struct
from functools import lru_cache
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa

_ARROW_TYPES = {
    float: pa.float64(),
    int: pa.int64(),
    str: pa.string(),
    bool: pa.bool_(),
    list: pa.list_(pa.float64()),
    NoneType: pa.null(),
    object: pa.struct([]),
}
_STRUCT_CODES = {float: "d", int: "q"}

MISSING = sentinel("MISSING")


def build_cells(values: list[Any], cell_type: type) -> pa.Array:
    """Build an array of `cell_type`, or a sparse union if `values` do not all convert to it."""
    if cell_type is object:
        return _build_union(values)
    arrow_type = _ARROW_TYPES[cell_type]
    if code := _STRUCT_CODES.get(cell_type):
        try:  # twice as fast as `pa.array`
            data = pa.py_buffer(struct.Struct(f"{len(values)}{code}").pack(*values))
            return pa.Array.from_buffers(arrow_type, len(values), [None, data], 0)
        except struct.error, OverflowError:  # a value is None or too large
            pass
    try:
        return pa.array(values, arrow_type)
    except pa.ArrowInvalid, OverflowError, UnicodeError:
        return _build_union(values)


def build_nested_cells(values: list[Any], path: str) -> pa.Array | None:
    """Build the field at a dotted `path` of each object, or return None if none has it."""
    fields = [get_nested_value(value, path) for value in values]
    if all(field is MISSING for field in fields):
        return None
    fields = [None if field is MISSING else field for field in fields]
    return build_cells(fields, infer_common_type(fields))


def get_nested_value(value: Any, path: str) -> Any:
    """Return the field at a dotted `path`, or `MISSING`. A name may itself contain dots."""
    if not isinstance(value, dict):
        return MISSING
    if path in value:
        return value[path]
    for name, inner_path in _split_path(path):
        if name in value:
            return get_nested_value(value[name], inner_path)
    return MISSING


@lru_cache(256)
def _split_path(path: str) -> list[tuple[str, str]]:
    return [(path[: dot.start()], path[dot.end() :]) for dot in re.finditer(r"\.", path)]


def infer_common_type(values: list[Any]) -> type:
    """Return the cell type of all non-null `values`, or `object` if they have none in common."""
    if len(values) == 1 and (cell_type := type(values[0])) not in (list, dict):
        return cell_type
    types = set(map(type, values)) - {NoneType} or {NoneType}
    if types == {int, float}:
        return float
    if types == {list}:
        items = chain.from_iterable(filter(None, values))
        return list if {int, float}.issuperset(map(type, items)) else object
    return types.pop() if len(types) == 1 and dict not in types else object


def _build_union(values: list[Any]) -> pa.Array:
    types = [_infer_cell_type(value) for value in values]
    type_codes = {cell_type: code for code, cell_type in enumerate(dict.fromkeys(types))}
    children = [
        pa.array(
            [
                _coerce_value(value, cell_type) if cell_type is child_type else None
                for value, cell_type in zip(values, types, strict=True)
            ],
            _ARROW_TYPES[child_type],
        )
        for child_type in type_codes
    ]
    codes = pa.array([type_codes[cell_type] for cell_type in types], pa.int8())
    return pa.UnionArray.from_sparse(codes, children)


def _infer_cell_type(value: Any) -> type:
    """Return a cell type in which Arrow can represent `value` exactly."""
    cell_type = infer_common_type([value])
    if cell_type is int:
        return int if abs(value) < 2**63 else str
    if cell_type is list:
        return list if all(isinstance(n, float) or abs(n) < 2**53 for n in value) else object
    if cell_type is str:  # UTF-8 cannot encode a lone surrogate
        return str if value.encode(errors="ignore").decode() == value else object
    return cell_type


def _coerce_value(value: Any, cell_type: type) -> Any:
    return {} if cell_type is object else str(value) if cell_type is str else value
