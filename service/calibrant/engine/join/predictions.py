"""Turns a prediction row into a unit, or into a step of an event."""

import math

from calibrant.engine.join.conflicts import check_horizon_conflict
from calibrant.engine.join.lifecycle import (
    assign_outcome,
    close_event,
    emit_transition,
    get_release_flag,
    restart_event_timeout,
)
from calibrant.engine.join.outcomes import claim_early_outcome, discard_conflicting_outcome
from calibrant.engine.join.pooling import (
    accumulate_label,
    accumulate_step,
    compute_probability,
    reset_event,
    write_pooling_features,
)
from calibrant.engine.join.single_class import check_single_class
from calibrant.engine.join.slots import allocate_slot, compute_checksum, store_history
from calibrant.engine.join.state import (
    ACCEPTED,
    CONFLICT,
    DUPLICATE,
    EARLY_OUTCOME,
    EVENT_QUEUE_COUNT,
    EVENT_STEP,
    FREE_EVENTS,
    LATE,
    ORDERED,
    OUTCOME_CONFLICT,
    SKIPPED,
    UNPOOLED,
    JoinState,
    KeyedRows,
)
from calibrant.engine.join.unscored import update_late_step_rate
from calibrant.engine.join.watermark import record_scored_unit
from calibrant.engine.units import (
    ANSWERED_ONLY,
    FINALIZED,
    ISSUED,
    OPENED,
    SCORED,
    UnitTransitions,
)
from calibrant.kernels.arrays import Struct
from calibrant.kernels.hash_index import find_slot, insert_slot
from calibrant.kernels.jit import inline, noinline
from calibrant.kernels.queues import enqueue_slot, get_front, unlink_slot


@inline
def _get_timestamp(header: Struct, rows: KeyedRows, row: int) -> float:
    """Return the row's `ts`, or the record time if it has none."""
    return float(header["context"]["time"] if math.isnan(rows.ts[row]) else rows.ts[row])


@inline
def _emit_row_transition(
    state: JoinState, output: UnitTransitions, rows: KeyedRows, row: int, flags: int, outcome: float
) -> None:
    """Append a transition for a row that has no slot."""
    header = state.header[0]
    i = header["counters"]["emitted_transitions"]
    header["counters"]["emitted_transitions"] += 1
    transition = output.metadata[i]
    transition["flags"], transition["slot"], transition["row"] = flags, -1, row
    transition["segment"], transition["source"] = rows.segment[row], rows.source[row]
    transition["calibration_version"] = header["context"]["calibration_version"]
    transition["ts"] = _get_timestamp(header, rows, row)
    transition["outcome"], transition["pooled"] = outcome, False
    output.is_logit[i] = rows.is_logit[row]
    for k in range(rows.values.shape[1]):
        output.values[i, k] = rows.values[row, k]
    if len(output.summary):
        write_pooling_features(
            state.accumulators[0], 0, rows.values[row], rows.is_logit[row], output.summary[i]
        )


@inline
def _copy_prediction(state: JoinState, rows: KeyedRows, row: int, slot: int) -> None:
    entry = state.entries[slot]
    entry["ts"], entry["is_logit"] = _get_timestamp(state.header[0], rows, row), rows.is_logit[row]
    for k in range(rows.values.shape[1]):
        state.values[slot, k] = rows.values[row, k]


@noinline
def _store_step(state: JoinState, rows: KeyedRows, row: int, kind: int, outcome: float) -> int:
    """Copy a row to a new entry of `kind`, index it by each of its keys, and return its slot."""
    slot, keys = allocate_slot(state, kind), rows.keys[row]
    _copy_prediction(state, rows, row, slot)
    state.entries[slot]["outcome"], state.entries[slot]["segment"] = outcome, rows.segment[row]
    if keys["id"]:
        insert_slot(state.id_index, keys["id"], slot)
    if keys["time"]:
        insert_slot(state.time_index, keys["time"], slot)
    if keys["event"]:
        insert_slot(state.event_index, keys["event"], slot)
    return slot


@noinline
def _deduplicate_row(state: JoinState, output: UnitTransitions, rows: KeyedRows, row: int) -> int:
    """Return ACCEPTED if the row's id is new. Otherwise answer it; return DUPLICATE or CONFLICT.

    A duplicate may supply its pending step's missing outcome, as when a log is sent again.
    """
    key, outcome = rows.keys[row]["id"], rows.outcome[row]
    slot, history_slot = find_slot(state.id_index, key, 0), find_slot(state.history_index, key, 0)
    is_pending = slot != 0 and state.entries[slot]["kind"] != EARLY_OUTCOME
    if is_pending:
        stored_checksum = compute_checksum(state.values, slot)
        stored_outcome = state.entries[slot]["outcome"]
    elif history_slot:
        stored_checksum = state.history[history_slot]["checksum"]
        stored_outcome = state.history[history_slot]["outcome"]
    else:
        return ACCEPTED
    _emit_row_transition(state, output, rows, row, ANSWERED_ONLY, math.nan)
    if stored_checksum != compute_checksum(rows.values, row):
        return CONFLICT
    if math.isnan(outcome) or outcome == stored_outcome:
        return DUPLICATE
    if not (is_pending and math.isnan(stored_outcome)):
        return CONFLICT
    state.header[0]["counters"]["outcomes"] += 1
    assign_outcome(state, output, slot, outcome, rows.end[row])
    return DUPLICATE


@inline
def _register_unit(state: JoinState, rows: KeyedRows, row: int, slot: int) -> None:
    """Initialise and count a new pending unit."""
    header, entry = state.header[0], state.entries[slot]
    entry["segment"], entry["source"] = rows.segment[row], rows.source[row]
    entry["sequence"] = header["counters"]["last_sequence"]
    entry["calibration_version"] = header["context"]["calibration_version"]
    header["counters"]["pending_units"] += 1
    header["ordering"]["blocking_count"] += 1


@inline
def _add_single_step(
    state: JoinState, output: UnitTransitions, rows: KeyedRows, row: int, outcome: float
) -> int:
    """Add a unit of one step. Return its slot, or 0 if it was scored without needing one."""
    header, flags = state.header[0], OPENED | ISSUED | FINALIZED
    config, counters = header["config"], header["counters"]
    has_default = not math.isnan(config["default_outcome"])
    if math.isnan(outcome) or has_default or get_front(state.entry_links, ORDERED):
        slot = _store_step(state, rows, row, ORDERED, outcome)
        _register_unit(state, rows, row, slot)
        counters["pending"] += 1
        emit_transition(state, output, slot, flags, row)
        return slot
    counters["scored"] += 1
    record_scored_unit(header, counters["last_sequence"], 1, outcome, 0.0)
    has_unscored = counters["pending_units"] + counters["expired"] + counters["unscored_causes"] > 0
    if config["class_count"] and has_unscored:
        p = compute_probability(rows.values[row], rows.is_logit[row], int(outcome), math.nan)
        check_single_class(state, counters["last_sequence"], p)
    flags |= SCORED | get_release_flag(counters)
    _emit_row_transition(state, output, rows, row, flags, outcome)
    id_key = rows.keys[row]["id"]
    if id_key:
        store_history(state, id_key, outcome, compute_checksum(rows.values, row))
    return 0


@noinline
def _create_event(state: JoinState, rows: KeyedRows, row: int) -> int:
    """Create an event without steps for the row's event key, and return its slot."""
    counters, key = state.header[0]["counters"], rows.keys[row]["event"]
    event_row = get_front(state.event_links, FREE_EVENTS)
    if event_row:
        unlink_slot(state.event_links, event_row)
    else:
        event_row = EVENT_QUEUE_COUNT + counters["allocated_events"]
        counters["allocated_events"] += 1
    counters["events"] += 1
    outcome = claim_early_outcome(state, key, False)
    slot = allocate_slot(state, ORDERED)
    entry = state.entries[slot]
    entry["event"], entry["outcome"], entry["ts"] = event_row, outcome, -math.inf
    insert_slot(state.event_index, key, slot)
    _register_unit(state, rows, row, slot)
    reset_event(state.events[event_row], state.accumulators[event_row])
    state.events[event_row]["slot"] = slot
    return slot


@noinline
def _add_event_step(
    state: JoinState, output: UnitTransitions, rows: KeyedRows, row: int, slot: int, label: float
) -> None:
    """Pool a row into the event in `slot`, which moves to the back of the reorder queue."""
    header, entry, keys = state.header[0], state.entries[slot], rows.keys[row]
    counters, event_row = header["counters"], entry["event"]
    event, accumulators = state.events[event_row], state.accumulators[event_row]
    step, ts = rows.values[row], _get_timestamp(header, rows, row)
    accumulate_step(event, accumulators, step, rows.is_logit[row], header["config"]["class_count"])
    if ts >= entry["ts"]:
        _copy_prediction(state, rows, row, slot)
    if not math.isnan(label):
        accumulate_label(header, event, accumulators, step, ts, label, math.nan)
    if keys["id"] or (keys["time"] and math.isnan(rows.outcome[row])):
        state.entries[_store_step(state, rows, row, EVENT_STEP, label)]["event"] = slot
        counters["event_steps"] += 1
        event["unlabelled_count"] += math.isnan(label)

    header["ordering"]["blocking_count"] += entry["kind"] == SKIPPED
    entry["kind"], entry["enqueued_at"] = ORDERED, header["context"]["uptime"]
    entry["sequence"] = counters["last_sequence"]
    entry["calibration_version"] = header["context"]["calibration_version"]
    counters["pending"] += 1
    unlink_slot(state.entry_links, slot)
    enqueue_slot(state.entry_links, ORDERED, slot)
    if not event["was_closed"]:
        restart_event_timeout(state, event_row)
    flags = OPENED | ISSUED if event["step_count"] == 1 else ISSUED
    emit_transition(state, output, slot, flags, row)
    if rows.end[row]:
        close_event(state, output, slot)


@inline
def process_prediction(
    state: JoinState, output: UnitTransitions, rows: KeyedRows, row: int
) -> tuple[int, int]:
    """Return the row's status, and the slot of the pending unit that it was added to, or 0."""
    header, keys, outcome = state.header[0], rows.keys[row], rows.outcome[row]
    counters = header["counters"]
    status = _deduplicate_row(state, output, rows, row) if keys["id"] else ACCEPTED
    if status != ACCEPTED:
        return status, 0
    is_pooled = keys["event"] != 0 and header["config"]["pooling"] != UNPOOLED
    slot = find_slot(state.event_index, keys["event"], 0) if is_pooled else 0
    is_late = is_pooled and not slot and find_slot(state.history_index, keys["event"], 0) != 0
    counters["predictions"] += 1
    counters["outcomes"] += not math.isnan(outcome)
    update_late_step_rate(counters, is_late)
    if is_late:
        if keys["id"]:
            store_history(state, keys["id"], outcome, compute_checksum(rows.values, row))
        _emit_row_transition(state, output, rows, row, ANSWERED_ONLY, math.nan)
        return LATE, 0

    counters["last_sequence"] += 1
    is_timed_id = keys["id"] != 0 and keys["time"] != 0
    if counters["early_outcomes"] and is_timed_id:
        is_discarded = discard_conflicting_outcome(state, keys, rows.ts[row])
        status = OUTCOME_CONFLICT if is_discarded else status
    if counters["early_outcomes"] or counters["shared_key_matches"]:
        for key, is_shared in (
            (keys["id"], False),
            (0 if is_pooled else keys["event"], True),
            (keys["time"], True),
        ):
            early_outcome = claim_early_outcome(state, key, is_shared)
            outcome = early_outcome if math.isnan(outcome) else outcome
    # The outcome on a step of a named event may be the event's, and not that of its `ts`.
    is_forecast = keys["horizon"] and keys["time"] and (keys["is_span"] or not keys["event"])
    has_reading = is_forecast and not math.isnan(rows.outcome[row])
    if has_reading and check_horizon_conflict(state, keys, outcome):
        status = OUTCOME_CONFLICT
    if not is_pooled:
        return status, _add_single_step(state, output, rows, row, outcome)
    slot = slot or _create_event(state, rows, row)
    _add_event_step(state, output, rows, row, slot, outcome)
    return status, slot
