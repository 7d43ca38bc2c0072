"""The transitions of a unit that has a slot: labelling, closing, scoring and expiry."""

import math

from calibrant.engine.join.pooling import (
    accumulate_label,
    compute_probability,
    exclude_unlabelled_steps,
    pool_labels,
    pool_steps,
    write_pooling_features,
)
from calibrant.engine.join.single_class import check_single_class
from calibrant.engine.join.slots import free_slot, store_history, unindex_slot
from calibrant.engine.join.state import (
    EVENT_STEP,
    FREE_EVENTS,
    LAST,
    MAX,
    OPEN_EVENTS,
    ORDERED,
    SKIPPED,
    JoinState,
)
from calibrant.engine.join.unscored import (
    SINGLE_CLASS_OUTCOMES,
)
from calibrant.engine.join.watermark import record_scored_unit
from calibrant.engine.units import DISCARDED, EXPIRED, FINALIZED, RELEASED, SCORED, UnitTransitions
from calibrant.kernels.arrays import Struct
from calibrant.kernels.hash_index import find_slot, get_key, remove_slot
from calibrant.kernels.jit import inline, noinline
from calibrant.kernels.queues import enqueue_slot, get_front, unlink_slot

#: An upper bound on the transitions emitted between two calls of `has_output_capacity`.
MAX_TRANSITIONS_PER_OPERATION = 4


@inline
def has_output_capacity(state: JoinState, output: UnitTransitions) -> bool:
    """Return whether one more operation fits. If not, loops stop, and resume at the next call."""
    emitted_count = state.header[0]["counters"]["emitted_transitions"]
    return bool(emitted_count + MAX_TRANSITIONS_PER_OPERATION <= len(output.metadata))


@noinline
def emit_transition(
    state: JoinState, output: UnitTransitions, slot: int, flags: int, row: int
) -> int:
    """Append a transition of the unit in `slot` to `output`, and return its index.

    `row` is the input row that it answers, or -1. An event is pooled over its steps so far.
    """
    header, entry = state.header[0], state.entries[slot]
    i = int(header["counters"]["emitted_transitions"])
    header["counters"]["emitted_transitions"] += 1
    transition = output.metadata[i]
    transition["flags"], transition["slot"], transition["row"] = flags, slot, row
    transition["segment"], transition["source"] = entry["segment"], entry["source"]
    transition["calibration_version"] = entry["calibration_version"]
    transition["ts"] = entry["ts"]
    transition["outcome"] = entry["outcome"] if entry["is_scored"] else math.nan
    transition["pooled"] = entry["event"] != 0
    event, accumulators = state.events[entry["event"]], state.accumulators[entry["event"]]
    pooling = header["config"]["pooling"]
    if entry["event"] and pooling != LAST:
        output.is_logit[i] = pool_steps(event, accumulators, pooling == MAX, output.values[i])
    else:
        output.is_logit[i] = entry["is_logit"]
        for k in range(state.values.shape[1]):
            output.values[i, k] = state.values[slot, k]
    if len(output.summary):
        step_count, last_step = event["step_count"], state.values[slot]
        write_pooling_features(
            accumulators, step_count, last_step, entry["is_logit"], output.summary[i]
        )
    return i


@inline
def get_release_flag(counters: Struct) -> int:
    return DISCARDED if counters["unscored_causes"] & SINGLE_CLASS_OUTCOMES else RELEASED


@inline
def free_unit(state: JoinState, slot: int) -> None:
    event_row = state.entries[slot]["event"]
    if event_row:
        state.header[0]["counters"]["events"] -= 1
        enqueue_slot(state.event_links, FREE_EVENTS, event_row)
    free_slot(state, slot)


@inline
def _unindex_event(state: JoinState, slot: int, outcome: float) -> None:
    """Remove the event in `slot` from `event_index`, and free its steps.

    Unless `outcome` is NaN, its key enters the history, which makes further steps late.
    """
    key = get_key(state.event_index, slot)
    remove_slot(state.event_index, slot)
    step_slot = find_slot(state.event_index, key, 0)
    while step_slot:
        label = state.entries[step_slot]["outcome"]
        unindex_slot(state, step_slot, outcome if math.isnan(label) else label)
        free_slot(state, step_slot)
        step_slot = find_slot(state.event_index, key, 0)
    if not math.isnan(outcome):
        store_history(state, key, outcome, 0.0)


@noinline
def score_or_expire(state: JoinState, output: UnitTransitions, slot: int, outcome: float) -> None:
    """Score the pending unit in `slot`, or expire it if `outcome` is NaN. It must not be open."""
    header, entry = state.header[0], state.entries[slot]
    counters, event_row, is_expired = header["counters"], entry["event"], math.isnan(outcome)
    step_count = state.events[event_row]["step_count"] if event_row else 1
    if event_row:
        if math.isnan(entry["outcome"]):
            exclude_unlabelled_steps(
                header, state.events[event_row], state.accumulators[event_row], state.values[slot]
            )
        _unindex_event(state, slot, outcome)
    unindex_slot(state, slot, outcome)
    counters["pending_units"] -= 1
    counters["pending"] -= step_count
    header["ordering"]["blocking_count"] -= entry["kind"] == ORDERED
    entry["outcome"], entry["is_scored"] = outcome, not is_expired
    i = emit_transition(state, output, slot, EXPIRED if is_expired else SCORED, -1)
    if is_expired:
        counters["expired"] += step_count
        free_unit(state, slot)
        return
    counters["scored"] += step_count
    delay = header["context"]["uptime"] - entry["enqueued_at"]
    record_scored_unit(header, entry["sequence"], step_count, outcome, delay)
    if header["config"]["class_count"]:
        p = compute_probability(output.values[i], output.is_logit[i], int(outcome), math.nan)
        check_single_class(state, entry["sequence"], p)
    if entry["kind"] == SKIPPED or slot == get_front(state.entry_links, ORDERED):
        output.metadata[i]["flags"] |= get_release_flag(counters)
        free_unit(state, slot)
    else:
        counters["held"] += 1


@inline
def get_outcome(state: JoinState, slot: int) -> float:
    """Return a pending unit's outcome so far, or NaN. An event's own overrides its labels."""
    entry, config = state.entries[slot], state.header[0]["config"]
    event_row = entry["event"]
    if event_row and math.isnan(entry["outcome"]):
        return pool_labels(config, state.events[event_row], state.accumulators[event_row])
    return float(entry["outcome"])


@noinline
def score_if_ready(state: JoinState, output: UnitTransitions, slot: int) -> None:
    """Score the pending unit in `slot` if it has an outcome and is not an open event.

    With a `default_outcome`, every unit is scored at its timeout instead, even if it has one.
    """
    has_default = not math.isnan(state.header[0]["config"]["default_outcome"])
    if not has_default and not state.events[state.entries[slot]["event"]]["is_open"]:
        outcome = get_outcome(state, slot)
        if not math.isnan(outcome):
            score_or_expire(state, output, slot, outcome)


@inline
def restart_event_timeout(state: JoinState, event_row: int) -> None:
    """Restart an event's idle timeout, and open it if it is not open."""
    header, event = state.header[0], state.events[event_row]
    if event["is_open"]:
        unlink_slot(state.event_links, event_row)
    header["counters"]["open_events"] += not event["is_open"]
    event["is_open"], event["idle_since"] = True, header["context"]["uptime"]
    enqueue_slot(state.event_links, OPEN_EVENTS, event_row)


@noinline
def close_event(state: JoinState, output: UnitTransitions, slot: int) -> None:
    """Close the unit in `slot` if it is an open event."""
    event_row = state.entries[slot]["event"]
    event = state.events[event_row]
    if event["is_open"]:
        unlink_slot(state.event_links, event_row)
        state.header[0]["counters"]["open_events"] -= 1
        if not event["was_closed"]:
            emit_transition(state, output, slot, FINALIZED, -1)
        event["is_open"], event["was_closed"] = False, True


@noinline
def assign_outcome(
    state: JoinState, output: UnitTransitions, slot: int, outcome: float, is_end: bool
) -> None:
    """Set the outcome of the pending unit or event step in `slot`, and score the unit if ready."""
    header, entry = state.header[0], state.entries[slot]
    previous_outcome, entry["outcome"] = entry["outcome"], outcome
    unit_slot = slot
    if entry["kind"] == EVENT_STEP:
        step, unit_slot = state.values[slot], entry["event"]
        unit = state.entries[unit_slot]
        event, accumulators = state.events[unit["event"]], state.accumulators[unit["event"]]
        accumulate_label(header, event, accumulators, step, entry["ts"], outcome, previous_outcome)
        event["unlabelled_count"] -= math.isnan(previous_outcome)
        if event["was_closed"] and event["unlabelled_count"] and not is_end:
            # The other steps' labels may differ, so wait one more `event_timeout` for them. Numeric
            # labels can be far apart, so for those it starts only at the label of the last step.
            if header["config"]["class_count"] or event["last_label_ts"] >= unit["ts"]:
                restart_event_timeout(state, unit["event"])
            return
        is_end = is_end or event["was_closed"]
    if is_end:
        close_event(state, output, unit_slot)
    score_if_ready(state, output, unit_slot)
