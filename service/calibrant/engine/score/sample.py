"""A uniform sample of all of a monitor's raw units, for the best factor of any past period."""

import numpy as np

from calibrant.engine.state import Persistent
from calibrant.engine.units import SCORED, TRANSITION, UnitTransitions
from calibrant.kernels.arrays import Bools, Bytes, Floats, Int64s, Structs, grow_array
from calibrant.kernels.jit import inline, kernel

_MAX_UNIT_COUNT, _MAX_VALUE_COUNT = 100_000, 1_000_000
_SAMPLED_UNIT = np.dtype([("number", "i8"), ("ts", "f8"), ("outcome", "f8"), ("is_logit", "?")])


class UnitSample(Persistent):
    """Keeps one unit in 2 ** `level`. When the sample is full, `level` rises by one.

    A unit's *number* is the count of units before it in the monitor's lifetime.
    """

    persistent_fields = ("_level", "_count", "_units", "_values")

    def __init__(self, width: int) -> None:
        self._capacity = min(_MAX_UNIT_COUNT, _MAX_VALUE_COUNT // width)
        self._level = self._count = 0
        self._units: Structs = np.zeros(0, _SAMPLED_UNIT)
        self._values: Floats = np.zeros((0, width))

    def add_units(self, transitions: UnitTransitions, flags: Bytes, first_number: int) -> None:
        """Sample the `transitions` whose `flags` have SCORED, numbered from `first_number`."""
        if (max_count := min(self._count + len(flags), self._capacity)) > len(self._units):
            self._units = grow_array(self._units, max_count, self._capacity)
            self._values = grow_array(self._values, max_count, self._capacity)
        self._level, self._count = _sample_units(
            transitions.metadata, transitions.values, transitions.is_logit, flags, first_number,
            self._units, self._values, self._level, self._count,
        )  # fmt: skip

    def get_units(self) -> tuple[Int64s, UnitTransitions]:
        """Return the numbers of the sampled units, ascending, and the units."""
        units, values = self._units[: self._count], self._values[: self._count]
        metadata = np.zeros(self._count, TRANSITION)
        metadata["ts"], metadata["outcome"] = units["ts"], units["outcome"]
        no_summary = np.empty((0, 0, 0))
        return units["number"].copy(), UnitTransitions(
            metadata, values, units["is_logit"].copy(), no_summary
        )


@inline
def _is_sampled(number: int, level: int) -> bool:
    """Use Fibonacci hashing: it spreads evenly, and unlike a stride it includes every source."""
    return ((number * 0x9E3779B9) & 0xFFFFFFFF) >> (32 - level) == 0


@kernel
def _sample_units(
    transitions: Structs,
    new_values: Floats,
    is_logit: Bools,
    flags: Bytes,
    number: int,
    units: Structs,
    values: Floats,
    level: int,
    count: int,
) -> tuple[int, int]:
    """Return the updated `level` and `count`."""
    for i in range(len(flags)):
        if not flags[i] & SCORED:
            continue
        while count == len(units) and _is_sampled(number, level):
            level, count = level + 1, 0
            for row in range(len(units)):
                if _is_sampled(units[row]["number"], level):
                    units[count] = units[row]
                    for k in range(values.shape[1]):
                        values[count, k] = values[row, k]
                    count += 1
        if _is_sampled(number, level):
            unit, transition = units[count], transitions[i]
            unit["number"], unit["is_logit"] = number, is_logit[i]
            unit["ts"], unit["outcome"] = transition["ts"], transition["outcome"]
            for k in range(values.shape[1]):
                values[count, k] = new_values[i, k]
            count += 1
        number += 1
    return level, count
