"""Assigns one outcome to every prediction with a shared key, in amortised linear time."""

import math

from calibrant.engine.join.keys import combine_hashes
from calibrant.engine.join.lifecycle import assign_outcome, has_output_capacity
from calibrant.engine.join.slots import store_history
from calibrant.engine.join.state import ACCEPTED, CONFLICT, JoinState
from calibrant.engine.units import UnitTransitions
from calibrant.kernels.arrays import Structs
from calibrant.kernels.hash_index import find_slot, get_key, insert_slot, remove_slot
from calibrant.kernels.jit import inline, noinline

#: A temporary row status: the output filled up before the outcome was assigned to every match.
INCOMPLETE = 255
#: A correction visits every match, so a key with more matches than this has a limited number.
MAX_SMALL_GROUP, MAX_CORRECTIONS = 64, 8
#: A key with this salt is in the history with its number of corrections.
_CORRECTIONS_SALT = 3


@inline
def has_other_outcome(state: JoinState, index: Structs, key: int, outcome: float) -> bool:
    """Return whether one of the first matches of `key` was since assigned another outcome."""
    slot = find_slot(index, key, 0)
    for _ in range(MAX_SMALL_GROUP):
        if not slot or state.entries[slot]["outcome"] != outcome:
            return slot != 0
        slot = find_slot(index, key, slot)
    return False


@inline
def _admit_correction(state: JoinState, index: Structs, key: int) -> bool:
    slot = find_slot(index, key, 0)
    for _ in range(MAX_SMALL_GROUP):
        slot = find_slot(index, key, slot)
        if not slot:
            return True
    count_key = combine_hashes(key, _CORRECTIONS_SALT)
    history_slot = find_slot(state.history_index, count_key, 0)
    correction_count = 1 + (state.history[history_slot]["checksum"] if history_slot else 0.0)
    store_history(state, count_key, 0.0, correction_count)
    return bool(correction_count <= MAX_CORRECTIONS)


@noinline
def _move_to_back(index: Structs, key: int, slot: int) -> None:
    remove_slot(index, slot)
    insert_slot(index, key, slot)


@noinline
def assign_shared_outcome(
    state: JoinState,
    output: UnitTransitions,
    index: Structs,
    key: int,
    outcome: float,
    is_end: bool,
) -> int:
    """Assign `outcome` to each slot with `key` in `index`. Return the row's status, or INCOMPLETE.

    Slots that have `outcome` move behind those that lack it. So the next one to assign is always
    the first, also on resuming and after scoring an event has freed other slots.
    """
    slot = find_slot(index, key, 0)
    if slot and not state.header[0]["counters"]["is_row_incomplete"]:
        is_correction = not math.isnan(state.entries[slot]["outcome"])
        if is_correction and not _admit_correction(state, index, key):
            return CONFLICT
        first_moved_slot = 0
        while slot and slot != first_moved_slot:
            next_slot = find_slot(index, key, slot)
            if state.entries[slot]["outcome"] == outcome:
                _move_to_back(index, key, slot)
                first_moved_slot = first_moved_slot or slot
            slot = next_slot
        slot = find_slot(index, key, 0)
    while slot and state.entries[slot]["outcome"] != outcome:
        if not has_output_capacity(state, output):
            return INCOMPLETE
        assign_outcome(state, output, slot, outcome, is_end)
        if get_key(index, slot):
            _move_to_back(index, key, slot)
        slot = find_slot(index, key, 0)
    return ACCEPTED
