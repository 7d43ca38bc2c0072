"""Adapts the outcomes that arrived before the first prediction to the task that it determines."""

import numpy as np

from calibrant.engine.join.state import EARLY_OUTCOME, KIND_COUNT, JoinState
from calibrant.kernels.arrays import Int64s, Structs, grow_array
from calibrant.kernels.hash_index import NODE, grow_index, insert_slot
from calibrant.kernels.jit import kernel
from calibrant.kernels.queues import create_queues, enqueue_slot


def remap_early_outcomes(entries: Structs, classes: tuple[str, ...]) -> None:
    """Reinterpret each stored outcome that equals a numeric class name as that class."""
    outcomes, original = entries["outcome"], entries["outcome"].copy()
    for index, name in enumerate(classes):
        if name.isdecimal():
            outcomes[original == float(name)] = index


def compact_early_outcomes(
    state: JoinState, slot_count: int, max_count: int
) -> tuple[Structs, Structs, Structs]:
    """Return `entries`, `entry_links` and `id_index` with the latest `max_count` early outcomes.

    `state` must have no other entries. Its counters are updated.
    """
    slots = np.flatnonzero(state.entries["kind"] == EARLY_OUTCOME)
    slots = slots[np.argsort(state.entries["enqueued_at"][slots], kind="stable")][-max_count:]
    entries = grow_array(state.entries[np.r_[:KIND_COUNT, slots]], slot_count, slot_count)
    links = grow_array(create_queues(KIND_COUNT), slot_count, slot_count)
    index = grow_index(np.zeros(1, NODE), slot_count)
    _link_early_outcomes(state.id_index["key"][slots], links, index)
    counters = state.header[0]["counters"]
    counters["early_outcomes"] = counters["allocated_slots"] = len(slots)
    return entries, links, index


@kernel
def _link_early_outcomes(keys: Int64s, links: Structs, index: Structs) -> None:
    for offset in range(len(keys)):
        enqueue_slot(links, EARLY_OUTCOME, KIND_COUNT + offset)
        insert_slot(index, keys[offset], KIND_COUNT + offset)
