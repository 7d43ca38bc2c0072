"""Tracks why units go unscored, as the flags in the counter `unscored_causes`.

`SINGLE_CLASS_OUTCOMES` is detected in `single_class.py`, and `PENDING_LIMIT` in `release.py`.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Struct, Structs
from calibrant.kernels.jit import inline

LATE_STEPS, UNMATCHED_OUTCOMES, SINGLE_CLASS_OUTCOMES, PENDING_LIMIT = 1, 2, 4, 8
UNMATCHED_TIMES, ID_CONFLICTS = 16, 32

#: `unscored_causes` changed to `causes` when `unit_count` units had been scored.
CAUSE_CHANGE = np.dtype([("causes", "i8"), ("unit_count", "i8")])

#: `UNMATCHED_OUTCOMES` requires this many consecutive unmatched outcomes.
_MIN_UNMATCHED_STREAK = 100
#: After a first match, it also requires no match for this long, and for 3 * `match_interval`.
#: That distinguishes mismatched keys from outcomes that no prediction needs.
_MIN_UNMATCHED_SECONDS = 3_600.0
#: Fewer suffice for a backlog by time, if none ever matched and no row came for `_IDLE_SECONDS`.
_MIN_IDLE_STREAK, _IDLE_SECONDS = 10, 30.0
_MIN_ID_CONFLICT_STREAK = 10


@inline
def emit_cause_change(counters: Struct, cause_changes: Structs) -> None:
    """Append to `cause_changes` if `unscored_causes` has changed since it was last emitted."""
    if counters["unscored_causes"] != counters["emitted_causes"]:
        change = cause_changes[counters["emitted_cause_changes"]]
        change["causes"] = counters["emitted_causes"] = counters["unscored_causes"]
        change["unit_count"] = counters["units"]
        counters["emitted_cause_changes"] += 1


@inline
def update_late_step_rate(counters: Struct, is_late: bool) -> None:
    """Update an exponential moving average of `is_late`, and `LATE_STEPS` with hysteresis."""
    if is_late or counters["late_step_rate"] > 1e-3:
        counters["late_step_rate"] += (is_late - counters["late_step_rate"]) / 256
        if counters["late_step_rate"] > 0.2:
            counters["unscored_causes"] |= LATE_STEPS
        elif counters["late_step_rate"] < 0.02:
            counters["unscored_causes"] &= ~LATE_STEPS


@inline
def record_match(header: Struct) -> None:
    counters, uptime = header["counters"], header["context"]["uptime"]
    if counters["unmatched_streak"] and counters["matches"]:
        elapsed = uptime - counters["last_match_at"]
        counters["match_interval"] = max(elapsed, 0.9 * counters["match_interval"])
    counters["matches"] += 1
    counters["unmatched_streak"], counters["last_match_at"] = 0, uptime
    counters["id_conflict_streak"] = 0
    counters["unscored_causes"] &= ~(UNMATCHED_OUTCOMES | UNMATCHED_TIMES | ID_CONFLICTS)


@inline
def record_id_conflict(counters: Struct) -> None:
    counters["id_conflict_streak"] += 1
    counters["unmatched_streak"] = 0  # the keys are equal, so that is not the cause
    if counters["id_conflict_streak"] >= _MIN_ID_CONFLICT_STREAK:
        counters["unscored_causes"] |= ID_CONFLICTS


@inline
def record_unmatched(header: Struct, is_prediction_expired: bool) -> None:
    """Count an unmatched outcome. While few units are pending, it may merely be early."""
    header["counters"]["unmatched_streak"] += 1
    if is_prediction_expired or header["counters"]["pending_units"] >= _MIN_UNMATCHED_STREAK:
        check_unmatched_streak(header)


@inline
def check_unmatched_streak(header: Struct) -> None:
    counters = header["counters"]
    elapsed = header["context"]["uptime"] - counters["last_match_at"]
    timeout = max(_MIN_UNMATCHED_SECONDS, 3 * counters["match_interval"])
    is_overdue = not counters["matches"] or elapsed > timeout
    if is_overdue and counters["unmatched_streak"] >= _MIN_UNMATCHED_STREAK:
        counters["unscored_causes"] |= counters["unmatched_cause"]


@inline
def get_unmatched_deadline(counters: Struct) -> float:
    """Return the uptime at which an idle monitor that never matched reports that, or infinity."""
    cause = counters["unmatched_cause"]
    min_count = _MIN_IDLE_STREAK if cause == UNMATCHED_TIMES else _MIN_UNMATCHED_STREAK
    has_evidence = min(counters["unmatched_streak"], counters["pending_units"]) >= min_count
    is_armed = has_evidence and not counters["matches"] and not counters["unscored_causes"] & cause
    return float(counters["last_row_at"] + _IDLE_SECONDS) if is_armed else math.inf


@inline
def check_never_matched(header: Struct, flush: bool) -> None:
    """Report outcomes that never matched, at their deadline. A `flush` ends the input."""
    counters = header["counters"]
    is_mostly_unmatched = counters["unmatched"] > counters["units"] and not counters["matches"]
    is_final = flush and is_mostly_unmatched and counters["pending_units"] > 0
    if is_final or get_unmatched_deadline(counters) <= header["context"]["uptime"]:
        counters["unscored_causes"] |= counters["unmatched_cause"]
