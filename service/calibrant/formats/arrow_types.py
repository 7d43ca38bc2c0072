"""Converts Arrow arrays of any type to the few types that the column parsers accept."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.formats import limits

_LIST_ARRAYS = (
    pa.ListArray,
    pa.LargeListArray,
    pa.FixedSizeListArray,
    pa.ListViewArray,
    pa.LargeListViewArray,
)
_UUID_SIZE = 16


def normalize_type(cells: pa.Array, budget: limits.Budget | None) -> pa.Array:
    """Convert validated `cells` to a primitive type, string or list of float64.

    Any other type becomes an empty struct, which every column parser rejects. What a dictionary,
    a run or a view would expand to is added to `budget` before it is allocated.
    """
    if isinstance(cells, pa.DoubleArray | pa.Int64Array | pa.StringArray):
        return cells
    cell_type = cells.type
    if isinstance(cells, pa.TimestampArray):
        _ = cell_type.tz  # raises ValueError unless it is UTF-8, which validation does not check
        return cells
    if isinstance(cells, pa.DictionaryArray):
        return _take_values(cells.dictionary, cells.indices, budget)
    if isinstance(cells, pa.RunEndEncodedArray):
        positions = np.arange(cells.offset, cells.offset + len(cells))
        indexes = np.searchsorted(cells.run_ends.to_numpy(), positions, side="right")
        return _take_values(cells.values, pa.array(indexes), budget)
    if isinstance(cells, pa.StringViewArray | pa.BinaryViewArray):
        if budget and len(cells):
            # A view is four int32 values, of which the first is the length.
            views = np.frombuffer(cells.buffers()[1], np.int32, 4 * len(cells), 16 * cells.offset)
            budget.add_expanded_bytes(int(views[::4].clip(0).sum(dtype=np.int64)))
        return cells.cast(pa.string())
    if isinstance(cells, pa.LargeStringArray | pa.BinaryArray | pa.LargeBinaryArray):
        return cells.cast(pa.string())
    if pa.types.is_decimal(cell_type):
        return cells.cast(pa.string())
    if pa.types.is_fixed_size_binary(cell_type):
        is_uuid = cell_type.byte_width == _UUID_SIZE
        return _format_uuids(cells) if is_uuid else cells.cast(pa.string())
    if isinstance(cell_type, pa.Bool8Type):
        return cells.storage.cast(pa.bool_())
    if isinstance(cell_type, pa.UuidType | pa.JsonType) or _is_vector_tensor(cell_type):
        return normalize_type(cells.storage, budget)
    if isinstance(cells, _LIST_ARRAYS) and _is_number(cell_type.value_type):
        return _normalize_lists(cells, budget)
    if pa.types.is_float16(cell_type):
        return cells.cast(pa.float64())
    if pa.types.is_primitive(cell_type):
        return cells
    return pa.StructArray.from_arrays([], fields=[], mask=cells.is_null())


def _is_vector_tensor(cell_type: pa.DataType) -> bool:
    is_tensor = isinstance(cell_type, pa.FixedShapeTensorType)
    return is_tensor and sum(size != 1 for size in cell_type.shape) <= 1


def _is_number(item_type: pa.DataType) -> bool:
    types = pa.types
    return bool(
        types.is_floating(item_type) or types.is_integer(item_type) or types.is_decimal(item_type)
    )


def _take_values(values: pa.Array, indexes: pa.Array, budget: limits.Budget | None) -> pa.Array:
    values = normalize_type(values, budget)
    if budget and isinstance(values, pa.StringArray):
        budget.add_expanded_bytes(pc.sum(pc.binary_length(values).take(indexes)).as_py() or 0)
    elif budget and isinstance(values, pa.ListArray):
        limits.enforce_number_limit(pc.sum(pc.list_value_length(values).take(indexes)).as_py() or 0)
    return values.take(indexes)


def _normalize_lists(cells: pa.Array, budget: limits.Budget | None) -> pa.Array:
    lengths = pc.list_value_length(cells)
    if budget:
        item_count = pc.sum(lengths).as_py() or 0
        limits.enforce_number_limit(item_count)
        budget.add_expanded_bytes(8 * item_count)
    if not isinstance(cells, pa.ListViewArray | pa.LargeListViewArray):
        return cells.cast(pa.list_(pa.float64()), safe=False)
    offsets = np.zeros(len(cells) + 1, np.int64)
    np.cumsum(lengths.fill_null(0).to_numpy(), out=offsets[1:])
    return pa.ListArray.from_arrays(
        pa.array(offsets, pa.int32()),
        cells.flatten().cast(pa.float64(), safe=False),
        mask=cells.is_null() if cells.null_count else None,
    )


def _format_uuids(cells: pa.Array) -> pa.Array:
    """Return the canonical text of each UUID, which is how CSV and JSON would have it."""
    start = _UUID_SIZE * cells.offset
    data = memoryview(cells.buffers()[1] or b"")[start : start + _UUID_SIZE * len(cells)]
    digits = np.frombuffer(data.hex().encode(), np.uint8).reshape(-1, 2 * _UUID_SIZE)
    characters = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    text = pa.Array.from_buffers(pa.binary(36), len(cells), [None, pa.py_buffer(characters)])
    return pc.if_else(cells.is_valid(), text.cast(pa.string()), None)
