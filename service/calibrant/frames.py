"""Converts Python input (rows, arrays, data frames) to JSON rows or to an Arrow table."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import chain, starmap
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from calibrant.errors import Invalid

_FLOAT_TYPES = (float, np.floating)
#: The usual types of a column that has no index and is no frame.
_PLAIN_TYPES = frozenset({float, int, str, bool, list, tuple, np.ndarray, np.float64, np.int64})
_LIST_COLUMNS = ("probs", "logits")
#: What Arrow calls an unnamed pandas index. Validation reads it as `ts` if there is no other.
_UNNAMED_INDEX = "__index_level_0__"


def _convert_to_builtin(value: Any) -> Any:
    """Convert a numpy or pandas value that msgspec cannot encode."""
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, np.timedelta64):
        return value.astype("m8[us]").item()
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ == "NAType":  # `pandas.NA`
        return None
    raise Invalid(f"a value of type {type(value).__name__} cannot be a cell of a row")


_encode_json = msgspec.json.Encoder(enc_hook=_convert_to_builtin).encode


def _encode_row(row: dict[str, Any]) -> bytes:
    encoded = _encode_json(row)
    if b"null" not in encoded:
        return encoded
    # msgspec encodes infinity as null, which would mean absent.
    infinities = {
        name: str(cell)
        for name, cell in row.items()
        if isinstance(cell, _FLOAT_TYPES) and np.isinf(cell)
    }
    return _encode_json(row | infinities)


def encode_input(data: Any, columns: Mapping[str, Any]) -> list[bytes] | pa.Table:
    """Return row-oriented input as one JSON object for each row, and columnar input as a table.

    NaN means absent, as it does in pandas. Rows are paired by position.

    Args:
        data: A list of rows, a mapping, a data frame, or None.
        columns: Further columns, which override those of `data`. A scalar applies to every row.
    """
    if isinstance(data, list | tuple):
        if not all(isinstance(row, Mapping) for row in data):
            raise Invalid("pass a list of rows as dicts, or name the column, as in prob=[..]")
        return [_encode_row({**row, **columns}) for row in data]
    merged = {**_extract_columns(data), **columns}
    if not _PLAIN_TYPES.issuperset(map(type, merged.values())):
        _validate_indexes(merged)
        merged = dict(chain.from_iterable(starmap(_expand_frame, merged.items())))
    lengths = {name: len(cells) for name, cells in merged.items() if _is_column(name, cells)}
    if not lengths:
        return [_encode_row(merged)]
    row_count, *other_lengths = set(lengths.values())
    if other_lengths:
        raise Invalid(f"the columns differ in length: {lengths}")
    return pa.table(
        {
            str(name): _convert_to_arrow(name, cells)
            if name in lengths
            else _convert_to_arrow(name, [cells]).take(np.zeros(row_count, np.int32))
            for name, cells in merged.items()
        }
    )


def join_json_rows(rows: list[bytes]) -> bytes:
    """Join encoded JSON objects into one JSON array."""
    return b"[%b]" % b",".join(rows)


def _is_frame(data: Any) -> bool:
    if hasattr(data, "iloc"):
        return bool(data.ndim == 2)
    has_columns = hasattr(data, "columns") or not hasattr(data, "dtype")
    return (
        has_columns
        and hasattr(data, "__arrow_c_stream__")
        and not isinstance(data, pa.ChunkedArray)
    )


def _extract_columns(data: Any) -> Mapping[str, Any]:
    """Return the columns of a mapping or data frame, and pandas' named or time index levels."""
    if data is None or isinstance(data, Mapping):
        return data or {}
    if not _is_frame(data):
        raise Invalid("pass a data frame or rows, or name the column, as in prob=array")
    levels = {}
    for number, name in enumerate(data.index.names if hasattr(data, "iloc") else ()):
        level = data.index.get_level_values(number)
        if hasattr(level, "to_timestamp"):  # a `PeriodIndex`
            level = level.to_timestamp()
        if name or level.inferred_type in ("datetime64", "datetime", "date"):
            levels[name or _UNNAMED_INDEX] = level
    return levels | _split_frame(data)


def _split_frame(frame: Any) -> dict[Any, Any]:
    if hasattr(frame, "iloc"):
        names, columns = list(frame.columns), [cells for _, cells in frame.items()]
    else:
        table = pa.table(frame)
        names, columns = table.column_names, table.columns
    if len(set(names)) < len(names):
        raise Invalid("more than one column has the same name")
    return dict(zip(names, columns, strict=True))


def _expand_frame(name: str, cells: Any) -> Iterable[tuple[str, Any]]:
    """Replace a frame by columns such as `probs.fall`, so that validation sees their names."""
    if isinstance(cells, Mapping) and name in _LIST_COLUMNS:
        columns = cells
    elif not _is_frame(cells) or _has_default_labels(getattr(cells, "columns", None)):
        return [(name, cells)]
    else:
        columns = _split_frame(cells)
    if len(columns) == 1:
        return [(name, next(iter(columns.values())))]
    if name == "outcome":
        raise Invalid(f"a frame of {len(columns)} columns must be one column", column=name)
    prefix = "logit_" if name == "logits" else "prob_"
    return [(f"{name}.{str(key).removeprefix(prefix)}", value) for key, value in columns.items()]


def _has_default_labels(index: Any) -> bool:
    """Whether `index` is the 0, 1, .. that pandas assigns where there are no labels."""
    return (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)


def _validate_indexes(columns: Mapping[str, Any]) -> None:
    """Refuse pandas objects whose indexes pair the rows differently than their positions do."""
    indexes = [(name, cells.index) for name, cells in columns.items() if hasattr(cells, "iloc")]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        if len(index) != len(first) or index.equals(first):
            continue
        is_shared = index.to_flat_index().isin(first.to_flat_index())
        # Default labels overlap those of a subset, such as a test split, only by coincidence.
        is_default = _has_default_labels(index) or _has_default_labels(first)
        if is_shared.all() if is_default else is_shared.any():
            raise Invalid(
                f"the pandas indexes of {first_name!r} and {name!r} have the same labels at "
                "different positions; join them in one frame, or pass `.to_numpy()` to pair "
                "the rows by position"
            )


def _is_column(name: str, cells: Any) -> bool:
    """Whether `cells` has one value for each row. A flat list in `probs` or `logits` does not."""
    if isinstance(cells, str | float | int | bytes | Mapping) or not hasattr(cells, "__len__"):
        return False
    if getattr(cells, "ndim", 1) == 0:
        return False
    if name in _LIST_COLUMNS and isinstance(cells, Sequence | np.ndarray) and len(cells):
        return cells[0] is None or hasattr(cells[0], "__len__")
    return True


def _convert_to_arrow(name: str, cells: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a column, copying it if it is mutable, since the caller may reuse its memory."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if hasattr(cells, "__arrow_c_stream__") and not hasattr(cells, "iloc"):
        return pa.chunked_array(cells)
    if getattr(cells, "ndim", 1) > 1:
        return _convert_matrix(name, cells)
    cell_types = set(map(type, cells)) if isinstance(cells, list | tuple) else set()
    if not {bool, float} <= cell_types:  # Arrow would convert booleans among floats to numbers
        with suppress(pa.ArrowException, OverflowError):
            array = pa.array(cells.copy() if hasattr(cells, "copy") else cells, from_pandas=True)
            if not isinstance(array.type, pa.BaseExtensionType):
                return array
    # UUIDs and cells of mixed types become strings, which are parsed as in CSV.
    is_null = [
        cell is None or cell is np.ma.masked or (isinstance(cell, _FLOAT_TYPES) and np.isnan(cell))
        for cell in cells
    ]
    return pa.array([str(cell) for cell in cells], mask=np.array(is_null))


def _convert_matrix(name: str, cells: Any) -> pa.Array | pa.ChunkedArray:
    """Convert shape (rows, 1) to a flat column, and (rows, classes) to a column of lists."""
    matrix = cells if isinstance(cells, np.ma.MaskedArray) else np.asarray(cells)
    if matrix.ndim > 2 or not matrix.shape[1]:
        raise Invalid(f"array shape {matrix.shape} must be (rows,) or (rows, classes)", column=name)
    if matrix.shape[1] == 1:
        return _convert_to_arrow(name, matrix[:, 0])
    try:
        numbers = np.ma.filled(matrix.astype(np.float64, order="C"), np.nan)
    except TypeError, ValueError:
        raise Invalid(f"an array of shape {matrix.shape} must hold numbers", column=name) from None
    flat = pa.array(numbers.ravel(), from_pandas=True)
    return pa.FixedSizeListArray.from_arrays(flat, matrix.shape[1])
