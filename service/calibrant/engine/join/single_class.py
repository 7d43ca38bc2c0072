"""Detects that outcomes arrive for only one class, while the other predictions stay unscored.

Such a sample is biased, so units that are scored under `SINGLE_CLASS_OUTCOMES` are not released.
"""

import math

from calibrant.engine.join.pooling import compute_probability
from calibrant.engine.join.state import ORDERED, JoinState
from calibrant.engine.join.unscored import SINGLE_CLASS_OUTCOMES
from calibrant.engine.join.watermark import MIN_EXPECTED_OTHERS, get_allowed_lateness
from calibrant.kernels.jit import inline, noinline
from calibrant.kernels.queues import get_front

_CHECK_INTERVAL_UNITS = 16
#: A check scans at most this many queued units, and needs this many pending ones among them.
_MAX_SCANNED_UNITS, _MIN_SAMPLE_SIZE = 512, 16


@noinline
def check_single_class(state: JoinState, sequence: int, p_outcome: float) -> None:
    """Update `SINGLE_CLASS_OUTCOMES` after `record_scored_unit`.

    Args:
        sequence: The sequence of the unit just scored.
        p_outcome: The raw probability that it assigned to its outcome.
    """
    ordering, counters = state.header[0]["ordering"], state.header[0]["counters"]
    if sequence > ordering["two_class_sequence"]:  # otherwise this class only lags the others
        ordering["run_residual"] += 1.0 - p_outcome
    run_length, step_count = ordering["run_length"], ordering["run_step_count"]
    if run_length % _CHECK_INTERVAL_UNITS:
        return
    # The run's range of sequences, which includes the unscored steps within it.
    run_range = ordering["max_sequence"] - ordering["run_start"]
    if run_range < 1.5 * step_count or run_range <= get_allowed_lateness(ordering):
        counters["unscored_causes"] &= ~SINGLE_CLASS_OUTCOMES
        return
    # A temporarily wrong model also produces an improbable run, but then the unscored predictions
    # resemble the scored ones. So they must differ, or else the evidence must be 2.5 times greater.
    residual = ordering["run_residual"]
    expected_others = run_length * _estimate_other_class_rate(state)
    is_selective = (
        expected_others >= MIN_EXPECTED_OTHERS and expected_others > residual + 0.1 * run_length
    )
    is_extreme = residual >= 2.5 * MIN_EXPECTED_OTHERS and run_range > 2.5 * step_count
    is_above_baseline = max(residual, expected_others) > 4 * ordering["baseline_residual"]
    if (is_selective or is_extreme) and is_above_baseline:
        counters["unscored_causes"] |= SINGLE_CLASS_OUTCOMES


@inline
def _estimate_other_class_rate(state: JoinState) -> float:
    """Return the mean of 1 - p(run_class) over the first pending units within the run, or 0."""
    ordering = state.header[0]["ordering"]
    total, sample_size, slot = 0.0, 0, get_front(state.entry_links, ORDERED)
    for _ in range(_MAX_SCANNED_UNITS):
        entry = state.entries[slot]
        is_queue_end = slot <= ORDERED  # 0 if the queue is empty, else its sentinel
        if is_queue_end or entry["sequence"] > ordering["max_sequence"]:
            break
        if not entry["is_scored"] and entry["sequence"] > ordering["run_start"]:
            run_class = int(ordering["run_class"])
            p = compute_probability(state.values[slot], entry["is_logit"], run_class, math.nan)
            total += 1.0 - p
            sample_size += 1
        slot = state.entry_links[slot]["next"]
    return total / sample_size if sample_size >= _MIN_SAMPLE_SIZE else 0.0
