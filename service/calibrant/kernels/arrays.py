"""Array type aliases, and the allocation and growth of state arrays."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Int32s = NDArray[np.int32]
type Bools = NDArray[np.bool_]
type Bytes = NDArray[np.uint8]
type Int64s = NDArray[np.int64]
#: A structured array, and one element of it. Kernels access fields by name.
type Structs = NDArray[Any]
type Struct = Any

_MIN_MMAP_BYTES = 2**20


def allocate_zeros[Scalar: np.generic](
    shape: tuple[int, ...], dtype: np.dtype[Scalar]
) -> NDArray[Scalar]:
    """Like `np.zeros`, but maps a large array directly, since malloc may retain freed memory."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < _MIN_MMAP_BYTES:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY))


def grow_array[Scalar: np.generic](
    array: NDArray[Scalar], min_rows: int, max_rows: int | None = None
) -> NDArray[Scalar]:
    """Return `array` if it has `min_rows` rows, else a zero-padded copy that does.

    It grows by a factor of 1.5, but beyond `max_rows` only if `min_rows` requires that.
    """
    if len(array) >= min_rows:
        return array
    row_count = max(min_rows, len(array) * 3 // 2)
    if max_rows is not None:
        row_count = min(row_count, max(max_rows, min_rows))
    larger = allocate_zeros((row_count, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
