"""A ring buffer of the latest units with their raw predictions, for fitting calibrations."""

import numpy as np

from calibrant.engine.state import Persistent
from calibrant.engine.units import ISSUED, POOLING_FEATURES, SCORED, TRANSITION, UnitTransitions
from calibrant.kernels.arrays import Bools, Bytes, Floats, Structs, grow_array
from calibrant.kernels.jit import inline, kernel

_UNIT_METADATA = np.dtype(
    [
        ("ts", "f8"),
        ("outcome", "f8"),
        ("source", "i4"),
        ("segment", "i2"),
        ("is_pooled", "?"),
        ("is_logit", "?"),
    ]
)
#: Lowers the capacity for wide predictions, so that a ring's values take at most 16 MB.
_MAX_VALUE_COUNT = 2_000_000


class UnitRing(Persistent):
    """Stores the latest `capacity` transitions whose `flags` have `flag`, with `width` values each.

    Attributes:
        added_count: The number of units added, including those since overwritten.
    """

    persistent_fields = ("_capacity", "added_count", "_metadata", "_values", "_summary")

    def __init__(self, width: int, capacity: int, flag: int) -> None:
        self._flag = flag
        self._capacity = min(capacity, _MAX_VALUE_COUNT // width)
        self.added_count = 0
        self._metadata: Structs = np.zeros(0, _UNIT_METADATA)
        self._values: Floats = np.zeros((0, width))
        self._summary: Floats = np.zeros((0, width, len(POOLING_FEATURES)))

    def __len__(self) -> int:
        return min(self.added_count, self._capacity)

    def add_units(self, transitions: UnitTransitions, flags: Bytes) -> None:
        max_row_count = min(self.added_count + len(transitions.metadata), self._capacity)
        if max_row_count > len(self._metadata):
            self._metadata = grow_array(self._metadata, max_row_count, self._capacity)
            self._values = grow_array(self._values, max_row_count, self._capacity)
        if len(transitions.summary):
            self._summary = grow_array(self._summary, max_row_count, self._capacity)
        self.added_count = _write_units(
            *transitions, flags, self._flag,
            self._metadata, self._values, self._summary, self.added_count, self._capacity,
        )  # fmt: skip

    def retain_latest_units(self, max_count: int) -> None:
        """Discard all but the last `max_count` units."""
        units = self.get_latest_units(max_count)
        self.added_count = 0
        self.add_units(units, np.full(len(units.metadata), self._flag, np.uint8))

    def get_latest_units(self, max_count: int | None = None) -> UnitTransitions:
        """Return copies of the last `max_count` units, oldest first, flagged ISSUED | SCORED."""
        count = len(self) if max_count is None else min(max_count, len(self))
        transitions = UnitTransitions(
            np.empty(count, TRANSITION),
            np.empty((count, self._values.shape[1])),
            np.empty(count, np.bool_),
            np.empty((count if len(self._summary) else 0, *self._summary.shape[1:])),
        )
        start = self.added_count - count
        _read_units(transitions, self._metadata, self._values, self._summary, start, self._capacity)
        return transitions


@inline
def _copy_row(
    values: Floats,
    summary: Floats,
    row: int,
    target_values: Floats,
    target_summary: Floats,
    target_row: int,
) -> None:
    for k in range(values.shape[1]):
        target_values[target_row, k] = values[row, k]
        if len(summary):
            for feature in range(summary.shape[2]):
                target_summary[target_row, k, feature] = summary[row, k, feature]


@kernel
def _write_units(
    transitions: Structs,
    new_values: Floats,
    is_logit: Bools,
    new_summary: Floats,
    flags: Bytes,
    flag: int,
    metadata: Structs,
    values: Floats,
    summary: Floats,
    added_count: int,
    capacity: int,
) -> int:
    """Append the `transitions` whose `flags` have `flag`. Return the new `added_count`."""
    row = added_count % capacity
    for i in range(len(transitions)):
        if flags[i] & flag:
            transition, unit = transitions[i], metadata[row]
            unit["ts"], unit["outcome"] = transition["ts"], transition["outcome"]
            unit["source"], unit["segment"] = transition["source"], transition["segment"]
            unit["is_pooled"], unit["is_logit"] = transition["pooled"], is_logit[i]
            _copy_row(new_values, new_summary, i, values, summary, row)
            added_count += 1
            row = row + 1 if row + 1 < capacity else 0
    return added_count


@kernel
def _read_units(
    transitions: UnitTransitions,
    metadata: Structs,
    values: Floats,
    summary: Floats,
    start: int,
    capacity: int,
) -> None:
    """Fill `transitions` from the ring. `start` is the number of units added before the first."""
    row = start % capacity
    for i in range(len(transitions.metadata)):
        transition, unit = transitions.metadata[i], metadata[row]
        transition["ts"], transition["outcome"] = unit["ts"], unit["outcome"]
        transition["source"], transition["segment"] = unit["source"], unit["segment"]
        transition["pooled"], transitions.is_logit[i] = unit["is_pooled"], unit["is_logit"]
        transition["slot"], transition["row"] = -1, i
        transition["calibration_version"], transition["flags"] = 0, ISSUED | SCORED
        _copy_row(values, summary, row, transitions.values, transitions.summary, i)
        row = row + 1 if row + 1 < capacity else 0
