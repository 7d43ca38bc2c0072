"""The kernel that adds each released unit to the overall scope and to its segment's scope."""

import math
from typing import NamedTuple

import numpy as np

from calibrant.engine.detect.cusum.scoring import UnitScores
from calibrant.engine.units import RELEASED
from calibrant.kernels.arrays import Floats, Struct, Structs
from calibrant.kernels.jit import inline, kernel, noinline
from calibrant.kernels.reference import pass_by_reference
from calibrant.stats.cusum import add_score, close_block
from calibrant.stats.ece import (
    BIN_COUNT,
    MAX_GROUP_COUNT,
    compute_ece_interval,
    get_bin_index,
    sum_column,
)
from calibrant.stats.long_run_variance import (
    BLOCK_SIZE,
    estimate_group_dependence,
    update_group_sums,
)
from calibrant.stats.temperature_grid import SAMPLING_INTERVAL, accumulate_gradients
from calibrant.stats.warmup import add_prediction

#: The index of the scope that has every unit. Segment s has scope s + 1.
OVERALL = 0
#: The reasons for which `update_charts` returns.
END_OF_BATCH, EVALUATION_DUE, NEEDS_CAPACITY = range(3)
#: Source indexes are reduced modulo this count, so further sources share their group sums.
MAX_SOURCE_GROUPS = 16_384
#: The two groupings of units for which dependence is estimated.
_BY_SOURCE, _BY_SEGMENT = 0, 1
#: Segments count as independent while the overall group dependence is below this value.
_MAX_INDEPENDENT_DEPENDENCE = 1.5
#: A segment can have a short warm-up only if that has held for this fraction of all units.
_MIN_INDEPENDENT_FRACTION = 0.3
#: An ECE group has at least this many units, and at least this effective sample size.
_MIN_ECE_GROUP_SIZE, _MIN_ECE_GROUP_EFFECTIVE_SIZE = 250, 50
#: The ECE alarm fires only if all groups together have this effective sample size.
_MIN_ECE_EFFECTIVE_SIZE = 800
#: The ECE alarm clears below this fraction of `alerts.ece_limit`.
_ECE_CLEAR_FRACTION = 0.8

#: The scalar state that belongs to no single scope.
HEADER = np.dtype(
    [
        ("segment_count", "i8"),  # segments that have had a unit
        ("first_segment", "i8"),
        ("first_source", "i8"),
        ("independent_unit_count", "f8"),  # units during which the segments were independent
        ("next_evaluation_unit", "i8"),  # an evaluation is due at this overall unit count
        ("min_evaluation_unit", "i8"),  # `has_changed` makes one due from this count on
        ("ece_group_count", "i8"),  # completed groups
        ("ece", "f8"),
        ("ece_start_ts", "f8"),  # when the ECE was last below the level at which it clears
        ("is_ece_high", "?"),
        ("has_segment_scopes", "?"),  # until a second segment appears, `OVERALL` is the only scope
        ("is_grouping_used", "u1", 2),  # several sources; segments that differ from the sources
        ("has_changed", "?"),  # whether an alarm has changed since the last evaluation
    ],
    align=True,
)


class ChartArrays(NamedTuple):
    """The arrays of a `ChartSet`.

    `checks`, `batch_sums` and `charts` have one row for each check of each scope: first all the
    checks of `OVERALL`, then the segment checks of each segment.
    """

    check_configs: Structs  # `CHECK_CONFIG` by check; the segment checks come first
    header: Structs  # one `HEADER`
    scopes: Structs  # `SCOPE_STATE` by scope
    checks: Structs  # `CHECK_STATE` by row
    batch_sums: Structs  # `BATCH_SUMS` by row and batch size
    charts: Structs  # `CHART_STATE` by row, direction and drift size
    group_moments: Structs  # `GROUP_MOMENTS` by grouping and segment check
    group_sums: Structs  # `GROUP_SUMS` by source or segment, grouping and segment check
    ece_residuals: Floats  # by ECE group and bin; a ring buffer of groups
    ece_counts: Floats  # by ECE group
    scratch: Floats  # for `accumulate_gradients`


@kernel
def update_charts(
    arrays: ChartArrays,
    transitions: Structs,
    features: Structs,
    scores: Structs,
    log_p: Floats,
    start: int,
    ece_limit: float,
) -> tuple[int, int]:
    """Process the released units in `transitions[start:]`.

    `features`, `scores` and `log_p` are the fields of their `UnitScores`.

    Returns:
        The index of the first unprocessed transition, and the reason for returning there.
    """
    state, units = pass_by_reference(arrays), pass_by_reference(UnitScores(features, scores, log_p))
    header, overall = state.header[0], state.scopes[OVERALL]
    for i in range(start, len(transitions)):
        transition = transitions[i]
        if not transition.flags & RELEASED or math.isnan(features[i].expected_outcome):
            continue
        segment, source = transition.segment, transition.source % MAX_SOURCE_GROUPS
        if overall.unit_count == 0:
            header.first_segment, header.first_source, header.segment_count = segment, source, 1
            header.ece_start_ts = transition.ts
        if not _has_capacity(state, segment, source):
            return i, NEEDS_CAPACITY
        _update_groups(state, segment, source, scores[i])
        for is_segment in range(1 + header.has_segment_scopes):
            _update_scope(state, segment + 1 if is_segment else OVERALL, transition, units, i)
        if log_p.shape[1]:
            _update_ece(state, features[i], transition.ts, ece_limit)
        if overall.unit_count == header.next_evaluation_unit or (
            header.has_changed and overall.unit_count >= header.min_evaluation_unit
        ):
            return i + 1, EVALUATION_DUE
    return len(transitions), END_OF_BATCH


@inline
def _has_capacity(state: ChartArrays, segment: int, source: int) -> bool:
    """Return whether the arrays have a scope for `segment`, and group sums for both indexes."""
    header = state.header[0]
    if header.has_segment_scopes:
        has_scope = segment + 1 < len(state.scopes)
    else:
        has_scope = segment == header.first_segment
    return has_scope and max(segment, source) < len(state.group_sums)


@inline
def _update_groups(state: ChartArrays, segment: int, source: int, scores: Structs) -> None:
    """Add a unit's `scores` to the group sums of its source and of its segment."""
    header, moments = state.header[0], state.group_moments
    header.is_grouping_used[_BY_SOURCE] |= source != header.first_source
    header.is_grouping_used[_BY_SEGMENT] |= header.has_segment_scopes and segment != source
    for grouping in range(2):
        if header.is_grouping_used[grouping]:
            group = source if grouping == _BY_SOURCE else segment
            for k in range(moments.shape[1]):
                update_group_sums(
                    moments[grouping, k], state.group_sums[group, grouping, k], scores[k].value
                )


@inline
def _update_scope(
    state: ChartArrays, scope_index: int, transition: Struct, units: UnitScores, i: int
) -> None:
    """Add row `i` of `units` to one scope, and update its charts if that completes a block."""
    scope, features = state.scopes[scope_index], units.features[i]
    source = transition.source % MAX_SOURCE_GROUPS
    start, stop = 0, len(state.check_configs)
    if scope_index != OVERALL:
        segment_check_count = state.group_moments.shape[1]
        start = stop + (scope_index - 1) * segment_check_count
        stop = start + segment_check_count
    if scope.unit_count == 0:
        state.header[0].segment_count += scope_index != OVERALL
        _initialize_scope(scope, state.charts[start:stop], source, transition.ts)
    scope.has_multiple_sources |= source != scope.first_source
    add_prediction(scope, features.expected_outcome, features.logit_summary, transition.pooled)
    # The sample's offset advances with each block, so that it includes all round-robin sources.
    sample_offset = (scope.unit_count - 1) // BLOCK_SIZE
    if units.log_p.shape[1] and (scope.unit_count + sample_offset) % SAMPLING_INTERVAL == 0:
        accumulate_gradients(
            scope.block_gradients, state.scratch, units.log_p[i], features.top_class
        )
    bound_ratio = 3.0 if units.log_p.shape[1] else 3.0**2  # a scale observes squares
    for k in range(stop - start):
        add_score(state.checks[start + k], units.scores[i, k], bound_ratio)
    if scope.unit_count % BLOCK_SIZE == 0:
        _close_scope_block(state, scope_index, start, stop, transition.ts)


@noinline
def _initialize_scope(scope: Struct, charts: Structs, source: int, ts: float) -> None:
    scope.first_source = source
    for chart in charts.flat:
        chart.start_ts = ts


@inline
def _close_scope_block(
    state: ChartArrays, scope_index: int, start: int, stop: int, ts: float
) -> None:
    """Call `close_block` for the scope whose checks are in the rows [`start`, `stop`)."""
    header, scope, checks = state.header[0], state.scopes[scope_index], state.checks[start:stop]
    moments = state.group_moments
    for k in range(moments.shape[1]):
        dependence = 1.0
        if scope.has_multiple_sources:
            dependence = estimate_group_dependence(moments[_BY_SOURCE, k])
        if scope_index == OVERALL:
            dependence = max(dependence, estimate_group_dependence(moments[_BY_SEGMENT, k]))
        checks[k].group_dependence = dependence

    threshold_offset, prior_age, has_dependent_peers = 0.0, 0.0, False
    if scope_index != OVERALL:
        threshold_offset = math.log(header.segment_count)  # the Bonferroni correction
        # Independence of the other segments is evidence about this one, and shortens its warm-up.
        prior_age = header.independent_unit_count / max(header.segment_count / 10, 4)
        min_independent_count = _MIN_INDEPENDENT_FRACTION * state.scopes[OVERALL].unit_count
        has_dependent_peers = header.independent_unit_count < min_independent_count
    elif header.has_segment_scopes and checks[0].group_dependence < _MAX_INDEPENDENT_DEPENDENCE:
        header.independent_unit_count += BLOCK_SIZE
    header.has_changed |= close_block(
        scope, checks, state.batch_sums[start:stop], state.charts[start:stop], state.check_configs,
        ts, threshold_offset, prior_age, has_dependent_peers,
    )  # fmt: skip


@inline
def _update_ece(state: ChartArrays, features: Struct, ts: float, limit: float) -> None:
    """Add a unit to the current ECE group, and test the ECE if that completes the group."""
    header, residuals, counts = state.header[0], state.ece_residuals, state.ece_counts
    group, dependence = header.ece_group_count % MAX_GROUP_COUNT, state.checks[0].dependence
    residuals[group, get_bin_index(features.confidence)] += features.top_label_residual
    counts[group] += 1
    if counts[group] >= max(_MIN_ECE_GROUP_SIZE, _MIN_ECE_GROUP_EFFECTIVE_SIZE * dependence):
        _close_ece_group(header, residuals, counts, limit, dependence, ts)


@noinline
def _close_ece_group(
    header: Struct, residuals: Floats, counts: Floats, limit: float, dependence: float, ts: float
) -> None:
    """Update the ECE alarm from the completed groups, and empty the oldest group for reuse."""
    header.ece_group_count += 1
    group_count = min(header.ece_group_count, MAX_GROUP_COUNT)
    unit_count = absolute_gap_sum = 0.0
    for j in range(group_count):
        unit_count += counts[j]
    for b in range(BIN_COUNT):
        absolute_gap_sum += abs(sum_column(residuals[:group_count], b))

    # The plug-in ECE is a cheap upper bound on the debiased ECE and on the lower confidence bound.
    is_high = False
    if absolute_gap_sum / unit_count < _ECE_CLEAR_FRACTION * limit:
        header.ece_start_ts = ts
    elif group_count >= MAX_GROUP_COUNT // 2:
        _, header.ece, low, _ = compute_ece_interval(residuals[:group_count], counts[:group_count])
        if header.is_ece_high:
            is_high = header.ece >= _ECE_CLEAR_FRACTION * limit
        else:
            is_high = low > limit and unit_count >= _MIN_ECE_EFFECTIVE_SIZE * dependence
    header.has_changed |= is_high != header.is_ece_high
    header.is_ece_high = is_high

    oldest = header.ece_group_count % MAX_GROUP_COUNT
    counts[oldest] = 0.0
    for b in range(BIN_COUNT):
        residuals[oldest, b] = 0.0
