"""The join's memory limit, as numbers of entries and events, and the growth of its arrays."""

from calibrant.engine.join.state import (
    ACCUMULATOR,
    EARLY_OUTCOME,
    ENTRY,
    EVENT,
    EVENT_STEP,
    FREE,
    ORDERED,
)
from calibrant.kernels.arrays import Struct
from calibrant.kernels.hash_index import NODE
from calibrant.kernels.jit import inline
from calibrant.kernels.queues import LINK

MAX_BYTES = 2**30
#: For a join whose input is already in memory, or is the user's own file. Slots still fit in int32.
UNLIMITED_BYTES = 2**38
#: The remaining 1/32 of `MAX_BYTES` holds the key history.
_ENTRY_SHARE, _EVENT_SHARE = 20 / 32, 11 / 32


def compute_max_lengths(max_bytes: int, width: int, accumulator_count: int) -> tuple[int, int]:
    """Return how many slots and how many event rows fit in `max_bytes`."""
    slot_bytes = ENTRY.itemsize + 8 * width + LINK.itemsize + 3 * NODE.itemsize
    event_bytes = EVENT.itemsize + accumulator_count * ACCUMULATOR.itemsize + LINK.itemsize
    return int(_ENTRY_SHARE * max_bytes / slot_bytes), int(_EVENT_SHARE * max_bytes / event_bytes)


def compute_next_length(length: int, min_length: int, max_length: int, usual_length: int) -> int:
    """Return the length to grow an array to. It stops at `usual_length` if that suffices.

    `min_length` exceeds `max_length` only while an eviction is unfinished.

    Growing copies the array, so the last step starts from at most half of `max_length`. The new
    rows are not resident until they are written, so both copies together stay within the limit.
    """
    target = max(min_length, length * 3 // 2)
    if min_length <= usual_length:
        target = min(target, usual_length)
    return min(target, max_length // 2) if 2 * min_length <= max_length else max_length


@inline
def get_excess_kind(header: Struct) -> int:
    """Return the kind of entry to evict for memory, which is the most numerous one, or FREE."""
    config, counters = header["config"], header["counters"]
    unit_count = counters["pending_units"] + counters["held"]
    step_count, outcome_count = counters["event_steps"], counters["early_outcomes"]
    if counters["events"] > config["max_events"]:
        return ORDERED
    if unit_count + step_count + outcome_count <= config["max_entries"]:
        return FREE
    if unit_count >= max(step_count, outcome_count):
        return ORDERED
    return EVENT_STEP if step_count >= outcome_count else EARLY_OUTCOME


@inline
def is_near_unit_limit(header: Struct) -> bool:
    """Return whether the units are within 10% of a limit at which they expire."""
    config, counters = header["config"], header["counters"]
    step_count, outcome_count = counters["event_steps"], counters["early_outcomes"]
    max_units = min(
        config["max_pending"],
        max(config["max_entries"] - step_count - outcome_count, step_count, outcome_count),
    )
    return bool(
        counters["pending_units"] >= 0.9 * max_units
        or counters["events"] >= 0.9 * config["max_events"]
    )
