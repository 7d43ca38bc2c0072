"""Reads the units in the reorder queue, for queries."""

from collections.abc import Iterator

import numpy as np

from calibrant.engine.join.join import Join
from calibrant.engine.join.lifecycle import emit_transition
from calibrant.engine.join.state import ORDERED, JoinState
from calibrant.engine.units import UnitTransitions
from calibrant.kernels.arrays import Int64s
from calibrant.kernels.jit import kernel


def list_blocking_slots(join: Join, held_slots: Int64s) -> Int64s:
    """Return the slots of the pending units that any of `held_slots` waits for."""
    entries = join.entries
    is_earlier = entries["sequence"] < entries["sequence"][held_slots].max()
    return np.flatnonzero(is_earlier & (entries["kind"] == ORDERED) & ~entries["is_scored"])


def read_units(join: Join, slots: Int64s) -> Iterator[UnitTransitions]:
    """Yield the units in `slots`, in batches and in prediction order. `join` is unchanged."""
    slots = slots[np.argsort(join.entries["sequence"][slots], kind="stable")]
    state = join.get_state()._replace(header=join.header.copy())
    while len(slots):
        output = join.allocate_transitions(len(slots))
        _emit_units(state, output, slots)
        slots = slots[len(output.metadata) :]
        yield output


@kernel
def _emit_units(state: JoinState, output: UnitTransitions, slots: Int64s) -> None:
    state.header[0]["counters"]["emitted_transitions"] = 0
    for i in range(len(output.metadata)):
        emit_transition(state, output, slots[i], 0, -1)
