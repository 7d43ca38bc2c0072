"""Matches outcomes to predictions, and stores those that arrive early.

A key is *shared* if its outcome applies to every prediction with that key, including later ones:
a time key, or an event key without pooling. `is_end` is the row's `end` column.
"""

import math

from calibrant.engine.join.conflicts import check_id_conflict
from calibrant.engine.join.lifecycle import assign_outcome
from calibrant.engine.join.release import get_oldest_unit
from calibrant.engine.join.shared_keys import assign_shared_outcome, has_other_outcome
from calibrant.engine.join.slots import allocate_slot, free_slot, store_history
from calibrant.engine.join.state import (
    ACCEPTED,
    CONFLICT,
    DUPLICATE,
    EARLY_OUTCOME,
    EVENT_STEP,
    UNMATCHED,
    UNPOOLED,
    JoinState,
)
from calibrant.engine.join.unscored import (
    UNMATCHED_OUTCOMES,
    UNMATCHED_TIMES,
    record_match,
    record_unmatched,
)
from calibrant.engine.units import UnitTransitions
from calibrant.kernels.arrays import Struct
from calibrant.kernels.hash_index import find_slot, get_key, insert_slot, remove_slot
from calibrant.kernels.jit import inline, noinline

#: Unmatched outcomes that start further than this from the record time are a backlog.
_LIVE_SECONDS = 86_400.0


@noinline
def discard_conflicting_outcome(state: JoinState, keys: Struct, ts: float) -> bool:
    """Discard the early outcome with a new prediction's id if it contradicts its `ts`."""
    slot = find_slot(state.id_index, keys["id"], 0)
    if not slot or not check_id_conflict(state, keys, ts, slot):
        return False
    remove_slot(state.id_index, slot)
    free_slot(state, slot)
    state.header[0]["counters"]["unmatched"] -= 1
    return True


@noinline
def claim_early_outcome(state: JoinState, key: int, is_shared: bool) -> float:
    """Consume and return the outcome that preceded a prediction with `key`, or return NaN."""
    header = state.header[0]
    counters, class_count = header["counters"], header["config"]["class_count"]
    slot = find_slot(state.id_index, key, 0) if key and counters["early_outcomes"] else 0
    if slot:
        outcome = float(state.entries[slot]["outcome"])
        remove_slot(state.id_index, slot)
        free_slot(state, slot)
        # An outcome that arrived before the task was known has not been validated as a class.
        if class_count and not (0 <= outcome < class_count and outcome % 1 == 0):
            return math.nan
        counters["unmatched"] -= 1
        record_match(header)
        if is_shared:
            counters["shared_key_matches"] += 1
            store_history(state, key, outcome, 0.0)
        return outcome
    can_be_in_history = key != 0 and is_shared and counters["shared_key_matches"] != 0
    history_slot = find_slot(state.history_index, key, 0) if can_be_in_history else 0
    return float(state.history[history_slot]["outcome"]) if history_slot else math.nan


@noinline
def process_outcome(
    state: JoinState, output: UnitTransitions, keys: Struct, ts: float, outcome: float, is_end: bool
) -> int:
    """Match an outcome row by id, else event, else time, or store it. Return the row's status."""
    header = state.header[0]
    counters = header["counters"]
    is_by_time = not keys["id"] and (not keys["event"] or keys["is_span"])
    if is_by_time:
        index, key, is_shared = state.time_index, keys["time"], True
    elif keys["id"]:
        index, key, is_shared = state.id_index, keys["id"], False
    else:
        index, key = state.event_index, keys["event"]
        is_shared = header["config"]["pooling"] == UNPOOLED

    slot, history_slot = find_slot(index, key, 0), find_slot(state.history_index, key, 0)
    is_repeated = history_slot and state.history[history_slot]["outcome"] == outcome
    if is_repeated and not (is_shared and has_other_outcome(state, index, key, outcome)):
        return DUPLICATE
    if slot and state.entries[slot]["kind"] != EARLY_OUTCOME:
        has_both_times = keys["id"] and keys["time"] and get_key(state.time_index, slot)
        if has_both_times and check_id_conflict(state, keys, ts, slot):
            return CONFLICT
        if is_by_time and state.entries[slot]["kind"] == EVENT_STEP:
            counters["has_step_outcomes"] = True
        if not is_shared:
            assign_outcome(state, output, slot, outcome, is_end)
        else:
            status = assign_shared_outcome(state, output, index, key, outcome, is_end)
            if status != ACCEPTED:
                return status
            counters["shared_key_matches"] += 1
            store_history(state, key, outcome, 0.0)
        record_match(header)
        return ACCEPTED
    if history_slot and not math.isnan(state.history[history_slot]["outcome"]):
        return CONFLICT

    early_slot = find_slot(state.id_index, key, 0)
    if early_slot:
        entry = state.entries[early_slot]
        previous_outcome, entry["outcome"], entry["ts"] = entry["outcome"], outcome, ts
        return DUPLICATE if previous_outcome == outcome else UNMATCHED
    is_prediction_expired = history_slot != 0
    if not is_prediction_expired:
        early_slot = allocate_slot(state, EARLY_OUTCOME)
        state.entries[early_slot]["outcome"], state.entries[early_slot]["ts"] = outcome, ts
        insert_slot(state.id_index, key, early_slot)
        counters["early_outcomes"] += 1
    counters["unmatched"] += 1
    _record_unmatched_outcome(state, ts if is_by_time else math.nan, is_prediction_expired)
    return UNMATCHED


@inline
def _record_unmatched_outcome(state: JoinState, ts: float, is_prediction_expired: bool) -> None:
    """Update the unmatched streak. `ts` is NaN for an outcome with another key."""
    header, oldest_slot = state.header[0], get_oldest_unit(state)
    counters, now = header["counters"], header["context"]["time"]
    oldest_ts = state.entries[oldest_slot]["ts"] if oldest_slot else math.inf
    if not counters["unmatched_streak"]:
        # Live readings between two forecast times are no evidence that the times are wrong.
        is_backlog = not math.isnan(ts) and not (now > 0 and abs(now - ts) < _LIVE_SECONDS)
        counters["unmatched_cause"] = UNMATCHED_TIMES if is_backlog else UNMATCHED_OUTCOMES
    is_before_forecasts = ts <= oldest_ts and not is_prediction_expired
    is_waiting = is_before_forecasts and oldest_ts > now > 0  # no forecast is due yet
    if is_before_forecasts and abs(now - ts) < header["config"]["outcome_timeout"]:
        # Current readings precede the first forecast for as long as its horizon.
        if is_waiting and not counters["matches"]:
            counters["unmatched_streak"] = 0
    elif is_waiting:
        counters["unmatched_streak"] += 1  # later readings may still reach the present
    else:
        record_unmatched(header, is_prediction_expired)
