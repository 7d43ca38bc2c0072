"""The join's entry kernels. Kernels cannot allocate, so the main loop is resumable."""

import math

from calibrant.engine.join.keys import combine_hashes
from calibrant.engine.join.lifecycle import (
    close_event,
    has_output_capacity,
    score_if_ready,
)
from calibrant.engine.join.outcomes import process_outcome
from calibrant.engine.join.predictions import process_prediction
from calibrant.engine.join.release import release_and_evict
from calibrant.engine.join.shared_keys import INCOMPLETE, assign_shared_outcome
from calibrant.engine.join.slots import MAX_HISTORY_KEYS, store_history
from calibrant.engine.join.state import (
    ACCEPTED,
    CONFLICT,
    DUPLICATE,
    EARLY_OUTCOME,
    EVENT_QUEUE_COUNT,
    KIND_COUNT,
    LATE,
    OPEN_EVENTS,
    ORDERED,
    OUTCOME_CONFLICT,
    SKIPPED,
    UNPOOLED,
    JoinState,
    KeyedRows,
)
from calibrant.engine.join.unscored import (
    check_never_matched,
    emit_cause_change,
    get_unmatched_deadline,
)
from calibrant.engine.join.watermark import get_stall_deadline
from calibrant.engine.units import UnitTransitions
from calibrant.kernels.arrays import Bytes, Int32s, Structs
from calibrant.kernels.hash_index import find_slot
from calibrant.kernels.jit import inline, kernel, noinline
from calibrant.kernels.queues import get_front
from calibrant.kernels.reference import pass_by_reference

#: The fields of `CONTEXT`.
type Context = tuple[float, float, int]

#: The row that `run_join` returns when it has finished.
DONE = -1
#: An event key with this salt is in the history if that event's unpooled steps have own outcomes.
_STEP_OUTCOMES_SALT = 1


@kernel
def compute_required_capacity(
    header: Structs, keys: Structs, segment: Int32s, row: int
) -> tuple[int, int, int, bool, bool, bool]:
    """Return what processing `row` can require at most.

    Returns:
        The lengths of `entries`, `events` and `history`, then whether the row uses `id_index`,
        `time_index` and `event_index`.
    """
    counters, row_keys = header[0]["counters"], keys[row]
    unit_count, event_count = counters["pending_units"] + counters["held"], counters["events"]
    entry_count = unit_count + counters["event_steps"] + counters["early_outcomes"]
    # Every live entry and event can move its key to the history before the next check.
    history_count = counters["history_inserts"] + entry_count + event_count + 6
    return (
        KIND_COUNT + entry_count + 2,
        EVENT_QUEUE_COUNT + event_count + 1,
        1 + min(history_count, MAX_HISTORY_KEYS),
        row_keys["id"] != 0 or segment[row] < 0,
        row_keys["time"] != 0,
        row_keys["event"] != 0,
    )


@inline
def _needs_capacity(state: JoinState, rows: KeyedRows, row: int) -> bool:
    min_slots, min_events, min_history, uses_id, uses_time, uses_event = compute_required_capacity(
        state.header, rows.keys, rows.segment, row
    )
    slot_count = len(state.entries)
    return (
        min_slots > slot_count
        or min_events > len(state.events)
        or min_history > len(state.history)
        or (uses_id and len(state.id_index) < slot_count)
        or (uses_time and len(state.time_index) < slot_count)
        or (uses_event and len(state.event_index) < slot_count)
    )


@kernel
def compute_next_deadline(
    header: Structs, entries: Structs, entry_links: Structs, events: Structs, event_links: Structs
) -> float:
    config = header[0]["config"]
    deadline = min(get_stall_deadline(header), get_unmatched_deadline(header[0]["counters"]))
    for kind in (ORDERED, SKIPPED, EARLY_OUTCOME):
        slot = get_front(entry_links, kind)
        if slot:
            deadline = min(deadline, entries[slot]["enqueued_at"] + config["outcome_timeout"])
    event_row = get_front(event_links, OPEN_EVENTS)
    if event_row:
        deadline = min(deadline, events[event_row]["idle_since"] + config["event_timeout"])
    return deadline


@noinline
def _apply_idle_timeouts(state: JoinState, output: UnitTransitions, flush: bool) -> None:
    """Close idle events, then report outcomes that never matched. `flush` forces both."""
    header = state.header[0]
    uptime = header["context"]["uptime"]
    while get_front(state.event_links, OPEN_EVENTS):
        event = state.events[get_front(state.event_links, OPEN_EVENTS)]
        is_due = flush or event["idle_since"] <= uptime - header["config"]["event_timeout"]
        if not is_due or not has_output_capacity(state, output):
            return
        close_event(state, output, event["slot"])
        score_if_ready(state, output, event["slot"])
    check_never_matched(header, flush)


@noinline
def _end_event(state: JoinState, output: UnitTransitions, key: int, outcome: float) -> bool:
    """Apply a row's `end` to the event with `key`. Return False if `output` filled up.

    If UNPOOLED, the last step's `outcome` applies to every step, unless an earlier one had its own.
    """
    if state.header[0]["config"]["pooling"] != UNPOOLED:
        slot = find_slot(state.event_index, key, 0)
        if slot:
            close_event(state, output, slot)
            score_if_ready(state, output, slot)
        return True
    marker_key = combine_hashes(key, _STEP_OUTCOMES_SALT)
    if math.isnan(outcome) or find_slot(state.history_index, marker_key, 0):
        return True
    status = assign_shared_outcome(state, output, state.event_index, key, outcome, False)
    state.header[0]["counters"]["conflicts"] += status == CONFLICT
    return status != INCOMPLETE


@inline
def _process_row(
    state: JoinState, output: UnitTransitions, rows: KeyedRows, row: int, statuses: Bytes
) -> bool:
    """Set `statuses[row]`. Return False if `output` filled up; another call then resumes."""
    counters, keys = state.header[0]["counters"], rows.keys[row]
    outcome, is_end, is_prediction = rows.outcome[row], rows.end[row], rows.segment[row] >= 0
    previous_outcome_count = counters["outcomes"]
    if not is_prediction:
        statuses[row] = ACCEPTED
        if not math.isnan(outcome):
            statuses[row] = process_outcome(state, output, keys, rows.ts[row], outcome, is_end)
            if statuses[row] == INCOMPLETE:
                return False
            counters["outcomes"] += 1
        outcome = math.nan  # it applies only to what it matched, not to the rest of the event
    elif not counters["is_row_incomplete"]:
        statuses[row], slot = process_prediction(state, output, rows, row)
        if slot:
            score_if_ready(state, output, slot)
    is_duplicate_with_new_outcome = statuses[row] == DUPLICATE and (
        counters["outcomes"] > previous_outcome_count or counters["is_row_incomplete"] != 0
    )
    is_accepted = statuses[row] == ACCEPTED or statuses[row] == OUTCOME_CONFLICT
    is_effective = is_accepted or is_duplicate_with_new_outcome or not is_prediction
    if keys["event"] and is_effective:
        if is_end:
            return _end_event(state, output, keys["event"], outcome)
        if state.header[0]["config"]["pooling"] == UNPOOLED and not math.isnan(outcome):
            store_history(state, combine_hashes(keys["event"], _STEP_OUTCOMES_SALT), 0.0, 0.0)
    return True


@kernel
def run_join(
    join_state: JoinState,
    context: Context,
    transitions: UnitTransitions,
    keyed_rows: KeyedRows,
    start_row: int,
    flush: bool,
    statuses: Bytes,
    cause_changes: Structs,
) -> tuple[int, int, int]:
    """Process the due deadlines, then the rows from `start_row`, in order.

    It stops early if `transitions` or `cause_changes` is full, or `join_state` needs to grow.

    Returns:
        `DONE` or the row to resume from, and the numbers of transitions and cause changes written.
    """
    state, output = pass_by_reference(join_state), pass_by_reference(transitions)
    rows, row = pass_by_reference(keyed_rows), start_row
    counters, current = state.header[0]["counters"], state.header[0]["context"]
    current["time"], current["uptime"], current["calibration_version"] = context
    counters["emitted_transitions"] = counters["emitted_cause_changes"] = 0
    if not counters["is_row_incomplete"]:
        _apply_idle_timeouts(state, output, flush)
    while True:
        if not counters["is_row_incomplete"]:
            has_entries = (
                counters["pending_units"] or counters["held"] or counters["early_outcomes"]
            )
            if has_entries or counters["unscored_causes"]:
                release_and_evict(state, output)
            if not has_output_capacity(state, output):
                break
            emit_cause_change(counters, cause_changes)
        if row == len(statuses):
            row = DONE
            break
        is_changes_full = counters["emitted_cause_changes"] == len(cause_changes)
        # An incomplete row had its capacity when it began.
        needs_capacity = not counters["is_row_incomplete"] and _needs_capacity(state, rows, row)
        if needs_capacity or is_changes_full:
            break
        counters["last_row_at"] = state.header[0]["context"]["uptime"]
        counters["is_row_incomplete"] = not _process_row(state, output, rows, row, statuses)
        if counters["is_row_incomplete"]:
            break
        counters["duplicates"] += statuses[row] == DUPLICATE
        counters["conflicts"] += statuses[row] == CONFLICT or statuses[row] == OUTCOME_CONFLICT
        counters["late"] += statuses[row] == LATE
        row += 1
    return row, counters["emitted_transitions"], counters["emitted_cause_changes"]
