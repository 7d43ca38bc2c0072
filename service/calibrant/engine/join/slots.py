"""Allocates and frees slots, and keeps a bounded history of the keys of freed slots."""

import math

from calibrant.engine.join.state import EARLY_OUTCOME, EVENT_STEP, FREE, KIND_COUNT, JoinState
from calibrant.kernels.arrays import Floats
from calibrant.kernels.hash_index import find_slot, get_key, insert_slot, remove_slot
from calibrant.kernels.jit import inline, noinline
from calibrant.kernels.queues import enqueue_slot, get_front, unlink_slot

#: Exceeds the row count of the largest request, so that a retry of it is always detected.
MAX_HISTORY_KEYS = 500_000


@inline
def allocate_slot(state: JoinState, kind: int) -> int:
    """Append an entry without an outcome to the queue of `kind`, and return its slot."""
    header = state.header[0]
    slot = get_front(state.entry_links, FREE)
    if slot:
        unlink_slot(state.entry_links, slot)
    else:
        slot = KIND_COUNT + header["counters"]["allocated_slots"]
        header["counters"]["allocated_slots"] += 1
    enqueue_slot(state.entry_links, kind, slot)
    entry = state.entries[slot]
    entry["kind"], entry["event"], entry["is_scored"] = kind, 0, False
    entry["enqueued_at"], entry["outcome"] = header["context"]["uptime"], math.nan
    return slot


@inline
def free_slot(state: JoinState, slot: int) -> None:
    counters, entry = state.header[0]["counters"], state.entries[slot]
    counters["event_steps"] -= entry["kind"] == EVENT_STEP
    counters["early_outcomes"] -= entry["kind"] == EARLY_OUTCOME
    entry["kind"] = FREE
    unlink_slot(state.entry_links, slot)
    enqueue_slot(state.entry_links, FREE, slot)


@inline
def compute_checksum(values: Floats, row: int) -> float:
    """Return a weighted sum of `values[row]`, which distinguishes a duplicate from a conflict."""
    total = 0.0
    for k in range(values.shape[1]):
        value = values[row, k]
        # An infinite bound would hide the other values, and two would sum to NaN.
        total += (math.e if math.isinf(value) else value) * math.sqrt(k + math.pi)
    return total


@noinline
def store_history(state: JoinState, key: int, outcome: float, checksum: float) -> None:
    """Insert or update `key` in the history. Beyond `MAX_HISTORY_KEYS`, evict the oldest key."""
    slot = find_slot(state.history_index, key, 0)
    if not slot:
        counters = state.header[0]["counters"]
        slot = 1 + counters["history_inserts"] % MAX_HISTORY_KEYS
        counters["history_inserts"] += 1
        remove_slot(state.history_index, slot)
        insert_slot(state.history_index, key, slot)
    state.history[slot]["outcome"], state.history[slot]["checksum"] = outcome, checksum


@noinline
def unindex_slot(state: JoinState, slot: int, outcome: float) -> None:
    """Remove `slot` from all three indexes, and store its id in the history with `outcome`."""
    id_key = get_key(state.id_index, slot)
    if id_key:
        store_history(state, id_key, outcome, compute_checksum(state.values, slot))
        remove_slot(state.id_index, slot)
    remove_slot(state.time_index, slot)
    remove_slot(state.event_index, slot)
