"""The watermark, which decides when a pending unit stops blocking the release of later units.

Detectors need units in prediction order: if one class is confirmed sooner than another, arrival
order looks like bias. But some outcomes never arrive. So scored units are held behind pending ones
until the watermark passes those. It trails the greatest scored sequence by twice the recent maximum
lateness, and advances only after outcomes of two classes have passed the previous checkpoint.

Distances are in steps. Uptime matters only after outcomes stop arriving: see `stall.py`.
"""

import math

from calibrant.engine.join.capacity import get_excess_kind
from calibrant.engine.join.state import ORDERED
from calibrant.engine.join.unscored import SINGLE_CLASS_OUTCOMES
from calibrant.kernels.arrays import Struct, Structs
from calibrant.kernels.jit import inline, kernel

#: Scored units between watermark updates: enough to observe the lateness of a batch of outcomes.
_UPDATE_INTERVAL_UNITS = 64
_STALL_TIMEOUT_SECONDS = 30.0
#: A run of one class is improbable once this many outcomes of other classes were expected.
MIN_EXPECTED_OTHERS = 40


@inline
def record_scored_unit(
    header: Struct, sequence: int, step_count: int, outcome: float, delay: float
) -> None:
    """Count a scored unit, and update the lateness, the run and the watermark."""
    ordering, counters = header["ordering"], header["counters"]
    # NaN is unequal to itself, so each numeric outcome counts as a different class.
    outcome_class = outcome if header["config"]["class_count"] else math.nan

    # The minimum of two consecutive values ignores a single outlier.
    lateness = ordering["max_sequence"] - sequence
    filtered_lateness = min(lateness, ordering["last_lateness"])
    ordering["max_lateness"] = max(ordering["max_lateness"], filtered_lateness)
    ordering["last_lateness"] = lateness

    if outcome_class != ordering["max_sequence_class"]:
        reached_by_both = min(sequence, ordering["max_sequence"])
        ordering["two_class_sequence"] = max(ordering["two_class_sequence"], reached_by_both)
    if sequence > ordering["max_sequence"]:
        ordering["max_sequence"], ordering["max_sequence_class"] = sequence, outcome_class

    if outcome_class != ordering["run_class"]:
        decayed_baseline = 0.999 * ordering["baseline_residual"]
        ordering["baseline_residual"] = max(ordering["run_residual"], decayed_baseline)
        ordering["run_class"], ordering["run_start"] = outcome_class, sequence
        ordering["run_residual"] = 0.0
        ordering["run_length"] = ordering["run_step_count"] = 0
        counters["unscored_causes"] &= ~SINGLE_CLASS_OUTCOMES
    ordering["run_length"] += 1
    ordering["run_step_count"] += step_count

    delay_change = abs(delay - ordering["last_delay"]) if counters["units"] else 0.0
    ordering["max_delay_change"] = max(ordering["max_delay_change"], delay_change)
    ordering["last_delay"], ordering["stall_timeout"] = delay, _STALL_TIMEOUT_SECONDS

    counters["units"] += 1
    ordering["last_scored_at"] = header["context"]["uptime"]
    if counters["units"] % _UPDATE_INTERVAL_UNITS == 0:
        _update_watermark(ordering)


@inline
def _update_watermark(ordering: Struct) -> None:
    allowed_lateness = get_allowed_lateness(ordering)
    if ordering["two_class_sequence"] > ordering["checkpoint"]:
        candidate = ordering["checkpoint"] - allowed_lateness
        ordering["watermark"] = max(ordering["watermark"], candidate)
        ordering["checkpoint"] = ordering["max_sequence"]
    if ordering["max_sequence"] - ordering["period_start"] > 2 * allowed_lateness:
        ordering["previous_max_lateness"], ordering["max_lateness"] = ordering["max_lateness"], 0
        ordering["previous_max_delay_change"] = ordering["max_delay_change"]
        ordering["max_delay_change"] = 0.0
        ordering["period_start"] = ordering["max_sequence"]


@inline
def get_allowed_lateness(ordering: Struct) -> int:
    return int(2 * max(ordering["max_lateness"], ordering["previous_max_lateness"]))


@kernel
def get_stall_deadline(header: Structs) -> float:
    """Return the uptime at which `advance_stalled_watermark` is next due, or infinity."""
    ordering, held_count = header[0]["ordering"], header[0]["counters"]["held"]
    return float(ordering["last_scored_at"] + ordering["stall_timeout"]) if held_count else math.inf


@inline
def can_skip_unit(header: Struct, sequence: int) -> bool:
    """Return whether to skip the pending unit, with `sequence`, at the front of the queue."""
    ordering = header["ordering"]
    # If the blocking units' outcomes could not offset the run, the model itself is wrong.
    is_model_error = ordering["run_residual"] > MIN_EXPECTED_OTHERS + 4 * ordering["blocking_count"]
    held_count = header["counters"]["held"]
    is_over_limit = held_count > header["config"]["max_pending"] or (
        held_count > 0 and get_excess_kind(header) == ORDERED
    )
    return bool(sequence <= ordering["watermark"] or is_model_error or is_over_limit)
