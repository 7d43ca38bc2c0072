"""Stores the blocks that have left the window, in bounded space."""

import numpy as np

from calibrant.engine.state import Persistent
from calibrant.kernels.arrays import Floats, Structs, grow_array
from calibrant.kernels.jit import inline, kernel

#: Describes a block, or several consecutive blocks that have been merged.
BLOCK_METADATA = np.dtype(
    [
        ("block_index", "i8"),  # orders the blocks of a window; unused in a history
        ("first_unit", "i8"),  # the number of units scored before it
        ("last_unit", "i8"),  # the number of units scored before its last unit
        ("start", "f8"),  # its minimum and maximum `ts`
        ("end", "f8"),
        ("deployed", "f8"),  # the temperature or scale; NaN if the task has neither
    ]
)


class History(Persistent):
    """At most `capacity` rows, each the sum of up to `blocks_per_row` consecutive blocks.

    When it is full, adjacent rows are merged in pairs and `blocks_per_row` doubles.
    """

    persistent_fields = ("_metadata", "_sums", "_row_count", "_blocks_per_row", "_open_block_count")

    def __init__(self, column_count: int, capacity: int) -> None:
        self._capacity = capacity
        self._metadata: Structs = np.zeros(0, BLOCK_METADATA)
        self._sums: Floats = np.zeros((0, column_count))
        self._row_count = 0
        self._blocks_per_row = 1
        self._open_block_count = 0  # the blocks in the last row, or 0 if that row is closed

    def append_blocks(self, metadata: Structs, sums: Floats) -> None:
        max_row_count = min(self._row_count + len(metadata), self._capacity)
        self._metadata = grow_array(self._metadata, max_row_count, self._capacity)
        self._sums = grow_array(self._sums, max_row_count, self._capacity)
        self._row_count, self._blocks_per_row, self._open_block_count = _append_blocks(
            self._metadata, self._sums, self._capacity,
            self._row_count, self._blocks_per_row, self._open_block_count, metadata, sums,
        )  # fmt: skip

    def close_row(self) -> None:
        """Make the next block start a new row."""
        self._open_block_count = 0

    def get_rows(self) -> tuple[Structs, Floats]:
        """Return the `BLOCK_METADATA` and the sums of each row, oldest first."""
        return self._metadata[: self._row_count], self._sums[: self._row_count]


@inline
def _merge_row(
    metadata: Structs,
    sums: Floats,
    row: int,
    source_metadata: Structs,
    source_sums: Floats,
    source_row: int,
    overwrite: bool,
) -> None:
    """Add `source_row` of the source arrays to `row`, or with `overwrite` replace `row` by it."""
    target, source = metadata[row], source_metadata[source_row]
    if overwrite:
        target["first_unit"], target["last_unit"] = source["first_unit"], source["last_unit"]
        target["start"], target["end"] = source["start"], source["end"]
    target["first_unit"] = min(target["first_unit"], source["first_unit"])
    target["last_unit"] = max(target["last_unit"], source["last_unit"])
    target["start"] = min(target["start"], source["start"])
    target["end"] = max(target["end"], source["end"])
    target["deployed"] = source["deployed"]
    for k in range(sums.shape[1]):
        sums[row, k] = source_sums[source_row, k] + (0.0 if overwrite else sums[row, k])


@kernel
def _append_blocks(
    metadata: Structs,
    sums: Floats,
    capacity: int,
    row_count: int,
    blocks_per_row: int,
    open_block_count: int,
    new_metadata: Structs,
    new_sums: Floats,
) -> tuple[int, int, int]:
    """Return the updated `row_count`, `blocks_per_row` and `open_block_count`."""
    for block in range(len(new_metadata)):
        is_new_row = open_block_count == 0
        if is_new_row and row_count == capacity:
            for row in range(row_count):
                _merge_row(metadata, sums, row // 2, metadata, sums, row, row % 2 == 0)
            row_count, blocks_per_row = row_count // 2, blocks_per_row * 2
        row_count += is_new_row
        _merge_row(metadata, sums, row_count - 1, new_metadata, new_sums, block, is_new_row)
        open_block_count = (open_block_count + 1) % blocks_per_row
    return row_count, blocks_per_row, open_block_count
