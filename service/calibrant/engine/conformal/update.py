"""The kernel that issues thresholds for each prediction, and evaluates them on its outcome."""

import math

import numpy as np

from calibrant.engine.conformal.nonconformity import (
    REGULAR,
    SET_TIE_MARGIN,
    UNBOUNDED,
    compute_endpoints,
)
from calibrant.engine.conformal.state import ConformalState
from calibrant.engine.conformal.threshold_pool import (
    allocate_snapshot,
    get_refresh_interval,
    release_snapshot,
)
from calibrant.engine.units import ANSWERED_ONLY, EXPIRED, FINALIZED, ISSUED, OPENED, SCORED
from calibrant.kernels.arrays import Floats, Struct, Structs
from calibrant.kernels.jit import inline, kernel, noinline
from calibrant.kernels.reference import pass_by_reference
from calibrant.stats import conformal
from calibrant.stats.abstention import select_abstain_threshold
from calibrant.stats.split import insert_into_window

#: The shared stream learns one in this many scores of a segment that issues its own thresholds.
_SHARED_SAMPLING_INTERVAL = 16

#: Multiplies the abstention threshold, so that rounding does not make some equal widths abstain.
_ROUNDING_FACTOR = 1 + 1e-9

#: The bounds of an interval. A class is in the set if its score is at most `upper`.
ANSWER_BOUNDS = np.dtype([("lower", "f8"), ("upper", "f8"), ("abstain", "?")], align=True)


@kernel
def apply_transitions(
    arrays: ConformalState,
    start_index: int,
    transitions: Structs,
    issued: Structs,
    current: Structs,
    issued_log_p: Floats,
    bounds: Structs,
) -> int:
    """Apply ``transitions[start_index:]`` in order.

    Args:
        issued: The `NONCONFORMITY` of each transition under the calibration that answered it.
        current: The same under the deployed calibration.
        issued_log_p: The log probabilities that `issued` is from. Empty for forecasts of a number.
        bounds: Receives the `ANSWER_BOUNDS` of each transition that answers a row.

    Returns:
        The index of the first transition not applied. That is ``len(transitions)`` unless the
        snapshot pool or the streams are full; then grow them and call again.
    """
    state = pass_by_reference(arrays)
    control, pool, snapshots = state.control[0], state.pool[0], state.snapshots
    for i in range(start_index, len(transitions)):
        flags, slot = transitions[i].flags, transitions[i].slot
        segment = state.segments[transitions[i].segment]
        if pool.live_count + 1 >= len(snapshots) or control.stream_count == len(state.streams):
            return i
        snapshot_index = 0 if slot < 0 or flags & OPENED else state.snapshot_by_slot[slot]
        if flags & (ISSUED | ANSWERED_ONLY):
            latest_index = _refresh_snapshot(state, segment, issued[i].kind)
            thresholds = state.thresholds[latest_index]
            if len(thresholds) == 1:
                bounds[i].upper = thresholds[0].value + SET_TIE_MARGIN
            else:
                endpoints = compute_endpoints(issued[i], thresholds)
                bounds[i].lower, bounds[i].upper = min(endpoints), max(endpoints)
            uncertainty = _get_uncertainty(control, issued[i], thresholds)
            bounds[i].abstain = uncertainty > control.abstain_threshold * _ROUNDING_FACTOR
            if flags & ISSUED:
                snapshots[latest_index].reference_count += 1
                release_snapshot(pool, snapshots[snapshot_index], snapshot_index)
                snapshot_index = latest_index
        if not snapshot_index:
            continue
        if flags & FINALIZED and control.freeze_rank:
            uncertainty = _get_uncertainty(control, current[i], state.thresholds[snapshot_index])
            _collect_uncertainty(control, state.uncertainty_window, uncertainty)
        if flags & SCORED:
            outcome = transitions[i].outcome
            misses = _evaluate_answer(
                state, snapshot_index, segment, issued[i], outcome, issued_log_p, i
            )
            if issued[i].kind != UNBOUNDED and current[i].kind != UNBOUNDED:
                _update_streams(state, snapshot_index, segment, current[i], misses)
        if flags & (SCORED | EXPIRED):
            release_snapshot(pool, snapshots[snapshot_index], snapshot_index)
            snapshot_index = 0
        if slot >= 0:
            state.snapshot_by_slot[slot] = snapshot_index
    return len(transitions)


@kernel
def ensure_stream(control: Struct, streams: Structs, segment: Struct, kind: int) -> int:
    """Return the index of a segment's stream for `kind`. `streams` must have room for a new one."""
    if not segment.stream_indexes[kind]:
        segment.stream_indexes[kind] = control.stream_count
        streams[control.stream_count].side_count = streams[kind].side_count
        control.stream_count += 1
    return int(segment.stream_indexes[kind])


@inline
def _refresh_snapshot(state: ConformalState, segment: Struct, kind: int) -> int:
    """Return the index of the snapshot that answers for a segment, after replacing it if stale.

    The stream that issues the snapshot holds one reference to it.
    """
    config, control, pool = state.config[0], state.control[0], state.pool[0]
    shared_index = REGULAR if kind == UNBOUNDED else kind  # that needs only `abstain_threshold`
    own_index = segment.stream_indexes[shared_index]
    has_own_thresholds = 0 < own_index < control.max_stream_count and (
        conformal.has_enough_scores(config, state.streams[own_index])
    )
    issuer_index = own_index if has_own_thresholds else shared_index
    issuer, index = state.streams[issuer_index], int(state.snapshot_by_stream[issuer_index])
    snapshot = state.snapshots[index]
    age = issuer.score_count - snapshot.score_count
    if (
        not index
        or age >= get_refresh_interval(pool, issuer.mean_delay)
        or snapshot.generation != control.generation
        or snapshot.abstain_threshold != control.abstain_threshold
    ):
        if snapshot.reference_count != 1:  # else only the stream refers to it, so overwrite it
            release_snapshot(pool, snapshot, index)
            index = state.snapshot_by_stream[issuer_index] = allocate_snapshot(
                pool, state.snapshots
            )
            snapshot = state.snapshots[index]
        snapshot.score_count, snapshot.stream_index = issuer.score_count, issuer_index
        snapshot.abstain_threshold = control.abstain_threshold
        snapshot.generation = control.generation
        snapshot.is_tracked = issuer.is_initialized and config.method == conformal.TRACKING
        ensembles, window = state.ensembles[issuer_index], state.windows[issuer_index]
        conformal.compute_thresholds(config, issuer, ensembles, window, state.thresholds[index])
    return index


@inline
def _evaluate_answer(
    state: ConformalState,
    snapshot_index: int,
    segment: Struct,
    issued: Struct,
    outcome: float,
    issued_log_p: Floats,
    transition_index: int,
) -> tuple[bool, bool]:
    """Add a scored unit to the abstention and coverage sums. Return whether each side missed.

    `outcome` is compared with the answer itself. Comparing its score with the thresholds would
    round differently, which matters where outcomes equal a bound.
    """
    control, snapshot = state.control[0], state.snapshots[snapshot_index]
    thresholds = state.thresholds[snapshot_index]
    threshold, is_set = thresholds[0].value, len(thresholds) == 1
    if is_set:
        log_p, threshold = issued_log_p[transition_index], threshold + SET_TIE_MARGIN
        size = _compute_set_size(log_p, threshold)
        excesses = -log_p[int(outcome)] - threshold, 0.0
    else:
        first, second = compute_endpoints(issued, thresholds)
        size, sign = abs(first - second), math.copysign(1.0, issued.scale)
        excesses = sign * (outcome - first), sign * (second - outcome)
    excess = max(excesses[0], excesses[1], 0.0)
    uncertainty = _get_uncertainty(control, issued, thresholds)
    is_uncertain = uncertainty > snapshot.abstain_threshold * _ROUNDING_FACTOR
    abstention_sums = state.abstention_sums[int(is_uncertain or (is_set and size == 0))]
    abstention_sums.unit_count += 1
    if math.isfinite(issued.error):
        abstention_sums.error_count += 1
        abstention_sums.error += issued.error
    if snapshot.generation >= control.min_counted_generation:
        sums = state.coverage_sums[0]
        sums.unit_count += 1
        if threshold < math.inf and issued.kind != UNBOUNDED:
            sums.informative_count += 1
            segment.informative_count += 1
            sums.covered_count += excess == 0
            segment.covered_count += excess == 0
            if size < math.inf:
                sums.bounded_count += 1
                sums.size += size
                sums.miss_distance += excess
    return excesses[0] > 0, excesses[1] > 0


@inline
def _update_streams(
    state: ConformalState,
    snapshot_index: int,
    segment: Struct,
    current: Struct,
    misses: tuple[bool, bool],
) -> None:
    """Feed a scored unit back to the streams.

    The stream that issued its thresholds counts its `misses`. Its segment's stream and the shared
    stream learn the score in `current`, which is under the deployed calibration.
    """
    config, control, snapshot = state.config[0], state.control[0], state.snapshots[snapshot_index]
    issuer_index, thresholds = snapshot.stream_index, state.thresholds[snapshot_index]
    issuer, is_miss = state.streams[issuer_index], misses[0] or misses[1]
    score, shared_index = current.score, current.kind
    own_index = ensure_stream(control, state.streams, segment, current.kind)
    conformal.record_delay(issuer, issuer.score_count - snapshot.score_count)
    is_stuck = conformal.detect_stuck_score(state.streams[own_index], score)
    if is_stuck and not is_miss and snapshot.is_tracked:
        return
    if snapshot.generation >= control.min_counted_generation:
        if snapshot.is_tracked:
            ensembles = state.ensembles[issuer_index][: issuer.side_count]
            conformal.update_excess_misses(config, ensembles, thresholds, misses)
        elif config.method == conformal.ACI and conformal.has_enough_scores(config, issuer):
            issuer.aci_offset += config.aci_step * (config.miss_rate - is_miss)

    time_constant = conformal.get_time_constant(issuer)
    is_shared = issuer_index == shared_index or issuer.score_count % _SHARED_SAMPLING_INTERVAL == 0
    is_from_current_trackers = snapshot.is_tracked and snapshot.generation == control.generation
    for index in (shared_index, own_index):
        if not (is_shared if index == shared_index else index < control.max_stream_count):
            continue
        stream = state.streams[index]
        ensembles = state.ensembles[index][: stream.side_count]
        stream.score_count += 1
        if not stream.is_initialized:
            conformal.insert_score(config, stream, ensembles, state.windows[index], score)
        elif is_from_current_trackers and index == issuer_index:
            conformal.update_trackers(
                config, ensembles, thresholds, score, time_constant, time_constant
            )
        elif config.method == conformal.TRACKING:
            conformal.update_trackers_without_delay(
                config, ensembles, state.thresholds[0], score, time_constant
            )


@inline
def _get_uncertainty(control: Struct, nonconformity: Struct, thresholds: Structs) -> float:
    if not control.is_width_uncertainty:
        return float(nonconformity.uncertainty)
    if nonconformity.kind == UNBOUNDED:
        return math.inf
    return float(thresholds[0].value + thresholds[-1].value)


@noinline
def _collect_uncertainty(control: Struct, window: Floats, uncertainty: float) -> None:
    """Insert `uncertainty`, and freeze the abstention threshold once `window` is full."""
    if math.isinf(uncertainty) and control.is_width_uncertainty:  # as during a cold start
        return
    insert_into_window(window, control.uncertainty_count, uncertainty)
    control.uncertainty_count += 1
    if control.uncertainty_count == window.shape[1]:
        control.abstain_threshold = select_abstain_threshold(window[1], control.freeze_rank)
        control.freeze_rank = 0


@inline
def _compute_set_size(log_p: Floats, threshold: float) -> float:
    size = 0.0
    for k in range(len(log_p)):
        size += -log_p[k] <= threshold
    return size
