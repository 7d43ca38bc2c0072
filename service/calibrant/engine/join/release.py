"""Releases scored units in prediction order, and evicts entries past their timeout or a limit."""

import math

from calibrant.engine.join.capacity import get_excess_kind, is_near_unit_limit
from calibrant.engine.join.lifecycle import (
    close_event,
    emit_transition,
    free_unit,
    get_outcome,
    get_release_flag,
    has_output_capacity,
    score_or_expire,
)
from calibrant.engine.join.slots import free_slot, unindex_slot
from calibrant.engine.join.state import EARLY_OUTCOME, EVENT_STEP, ORDERED, SKIPPED, JoinState
from calibrant.engine.join.unscored import PENDING_LIMIT, check_unmatched_streak
from calibrant.engine.join.watermark import can_skip_unit
from calibrant.engine.units import UnitTransitions
from calibrant.kernels.hash_index import remove_slot
from calibrant.kernels.jit import inline, noinline
from calibrant.kernels.queues import enqueue_slot, get_front, unlink_slot


@noinline
def _release_units(state: JoinState, output: UnitTransitions) -> None:
    """Release scored units from the front of the reorder queue, until a pending unit blocks."""
    header, links = state.header[0], state.entry_links
    while get_front(links, ORDERED) and has_output_capacity(state, output):
        slot = get_front(links, ORDERED)
        entry = state.entries[slot]
        if entry["is_scored"]:
            header["counters"]["held"] -= 1
            emit_transition(state, output, slot, get_release_flag(header["counters"]), -1)
            free_unit(state, slot)
        elif can_skip_unit(header, entry["sequence"]):
            entry["kind"] = SKIPPED
            header["ordering"]["blocking_count"] -= 1
            unlink_slot(links, slot)
            enqueue_slot(links, SKIPPED, slot)
        else:
            break


@inline
def get_oldest_unit(state: JoinState) -> int:
    """Return the slot of the oldest unit, or 0 if there is none."""
    return get_front(state.entry_links, SKIPPED) or get_front(state.entry_links, ORDERED)


@noinline
def _evict_unit(state: JoinState, output: UnitTransitions, slot: int, is_timed_out: bool) -> None:
    """Score the pending unit in `slot` with the outcome that it has so far, or expire it."""
    header = state.header[0]
    default_outcome = header["config"]["default_outcome"]
    close_event(state, output, slot)
    outcome = get_outcome(state, slot)
    if not is_timed_out:
        # With a default, scoring only the units that have an outcome would bias the scores.
        outcome = outcome if math.isnan(default_outcome) else math.nan
        header["counters"]["unscored_causes"] |= PENDING_LIMIT
    elif math.isnan(outcome):
        outcome = default_outcome
    score_or_expire(state, output, slot, outcome)


@noinline
def release_and_evict(state: JoinState, output: UnitTransitions) -> None:
    """Release unblocked units, and evict the entries past `outcome_timeout` or a limit."""
    header = state.header[0]
    config, counters = header["config"], header["counters"]
    cutoff, max_count = (
        header["context"]["uptime"] - config["outcome_timeout"],
        config["max_pending"],
    )
    while True:
        _release_units(state, output)
        if not has_output_capacity(state, output):
            return
        slot, excess_kind = get_oldest_unit(state), get_excess_kind(header)
        is_timed_out = slot != 0 and state.entries[slot]["enqueued_at"] <= cutoff
        early_slot = get_front(state.entry_links, EARLY_OUTCOME)
        if is_timed_out or excess_kind == ORDERED or counters["pending_units"] > max_count:
            _evict_unit(state, output, slot, is_timed_out)
        elif excess_kind == EVENT_STEP or counters["event_steps"] > max_count:
            slot = get_front(state.entry_links, EVENT_STEP)
            unindex_slot(state, slot, state.entries[slot]["outcome"])
            free_slot(state, slot)
        elif early_slot and (
            excess_kind == EARLY_OUTCOME
            or counters["early_outcomes"] > max_count
            or state.entries[early_slot]["enqueued_at"] <= cutoff
        ):
            remove_slot(state.id_index, early_slot)
            free_slot(state, early_slot)
            check_unmatched_streak(header)
        else:
            break
    if counters["unscored_causes"] & PENDING_LIMIT and not is_near_unit_limit(header):
        counters["unscored_causes"] &= ~PENDING_LIMIT
