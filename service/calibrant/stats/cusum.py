"""CUSUM charts that test whether miscalibration exceeds a tolerance.

A *scope* is one stream of units: all of a monitor's, or one segment's. It has a `CHECK_STATE` for
each check, and each check has a `CHART_STATE` for each direction and drift size. The charts update
once per block of `BLOCK_SIZE` units, with log likelihood ratios that are divided by the dependence
(`long_run_variance`) and the warm-up discount (`warmup`). docs/alarm-method.md gives the formulas.
"""

import numpy as np

from calibrant.kernels.arrays import Struct, Structs
from calibrant.kernels.jit import inline, kernel, noinline
from calibrant.stats.long_run_variance import (
    BLOCK_SIZE,
    estimate_serial_dependence,
    update_batch_sums,
)
from calibrant.stats.temperature_grid import GRID_SIZE
from calibrant.stats.warmup import (
    WARMUP_FIELDS,
    compute_dependence_penalty,
    compute_warmup_discount,
    update_warmup_statistics,
)

#: The directions of a drift: the mean score is above 0, or below it.
UP, DOWN = 0, 1
#: Each chart's alternative hypothesis: the drift, in multiples of the tolerance.
_DRIFT_SIZES = (2.0, 4.5, 11.0)
CHART_COUNT = len(_DRIFT_SIZES)
#: An alarm stays active until the small-drift chart is at 0. The large-drift chart is discounted
#: only by short-range dependence, because a slow oscillation of that size is itself drift.
SMALL_DRIFT_CHART, LARGE_DRIFT_CHART = 0, 2
#: A chart fires at level 1 and saturates at this level, so that it clears in bounded time.
_MAX_LEVEL = 1.5
#: A level rises by at most `_MAX_RISE` at once and `_MAX_RISE_PER_BLOCK` after that, so that a
#: short burst cannot fire a chart.
_MAX_RISE, _MAX_RISE_PER_BLOCK = 0.5, 1 / 32
#: Score sums decay over this many effectively independent units, to track a drift that changes.
_SUMS_MEMORY_UNITS = 4_000
#: A long run has more opportunities for a false alarm, so thresholds rise linearly with the unit
#: count, by `_MAX_AGE_OFFSET` nats at `_AGE_OFFSET_UNITS`.
_MAX_AGE_OFFSET, _AGE_OFFSET_UNITS = 1.0, 500_000
#: Below this many blocks there are so few long batches that one drift resembles dependence.
_SMALL_SAMPLE_BLOCKS = 512
_MEAN_DEPENDENCE_MEMORY_BLOCKS = 4_096
_MAX_EXTRAPOLATED_DEPENDENCE = 38.0

#: Effect sizes use winsorized observations. The bound grows by a factor for each observation near
#: it, and decays by block, so it follows the largest 1% of them and not a few outliers.
_MIN_OBSERVED_BOUND, _BOUND_GROWTH = 16.0, 1.25
_BOUND_DECAY = _BOUND_GROWTH ** (-0.01 * BLOCK_SIZE)

#: Exponentially decayed sums of `score_functions.SCORE`, from which effect sizes are estimated.
_SCORE_SUMS = [
    ("unit_count", "f4"),
    ("score_sum", "f4"),
    ("information_sum", "f4"),
    ("observed_sum", "f4"),
    ("gradients", "f4", GRID_SIZE),  # see `temperature_grid`
]

CHART_STATE = np.dtype(
    [
        ("level", "f8"),  # the CUSUM statistic divided by its threshold
        ("lagged_level", "f8"),  # follows `level`, rising by at most `_MAX_RISE_PER_BLOCK`
        ("start_ts", "f8"),  # when the chart was last reset: the estimated change point
        *_SCORE_SUMS,  # since `start_ts`
    ],
    align=True,
)

CHECK_STATE = np.dtype(
    [
        ("block_score_sum", "f8"),  # these four are sums over the current block
        ("block_square_sum", "f8"),
        ("block_information_sum", "f8"),
        ("block_observed_sum", "f8"),
        ("observed_bound", "f8"),
        ("short_range_dependence", "f8"),
        ("serial_dependence", "f8"),  # at any range
        ("mean_serial_dependence", "f8"),
        ("group_dependence", "f8"),  # within interleaved sources or segments; the caller sets it
        ("dependence", "f8"),  # the maximum of the serial and group estimates
        *_SCORE_SUMS,  # over the latest units
        ("is_active", "u1", 2),  # by direction
        ("trigger_chart", "u1", 2),  # by direction: the index of the chart that fired
    ],
    align=True,
)

CHECK_CONFIG = np.dtype(
    [
        ("tolerance", "f8", 2),  # by direction; 0 disables the direction
        ("thresholds", "f8", CHART_COUNT),  # by chart, in nats; 0 disables the chart
        ("reference_check", "i4"),  # the index of a check whose dependence is a lower bound
        ("is_temperature", "?"),  # whether its sums include `gradients`
        ("is_suppressible", "?"),  # whether it cannot fire while a temperature check is active
    ],
    align=True,
)

SCOPE_STATE = np.dtype(
    [
        *WARMUP_FIELDS,
        ("block_gradients", "f8", GRID_SIZE),
        ("first_source", "i4"),
        ("has_multiple_sources", "?"),
    ],
    align=True,
)


@inline
def add_score(check: Struct, score: Struct, bound_ratio: float) -> None:
    """Add a unit's `SCORE` to the block. `bound_ratio` times its `observed` raises the bound."""
    bound = max(check.observed_bound, _MIN_OBSERVED_BOUND)
    check.observed_bound = min(max(bound, bound_ratio * abs(score.observed)), _BOUND_GROWTH * bound)
    check.block_score_sum += score.value
    check.block_square_sum += score.value * score.value
    check.block_information_sum += score.information
    check.block_observed_sum += min(max(score.observed, -bound), bound)


@noinline
def close_block(
    scope: Struct,
    checks: Structs,
    batch_sums: Structs,
    charts: Structs,
    configs: Structs,
    ts: float,
    threshold_offset: float,
    prior_age: float,
    has_dependent_peers: bool,
) -> bool:
    """Update a scope's charts with its completed block. Return whether any alarm changed state.

    Args:
        scope: A `SCOPE_STATE`.
        checks: Its `CHECK_STATE` for each check.
        batch_sums: Its `BATCH_SUMS`, with shape (checks, `BATCH_SIZE_COUNT`).
        charts: Its `CHART_STATE`, with shape (checks, 2 directions, `CHART_COUNT`).
        configs: The `CHECK_CONFIG` of each check.
        ts: The `ts` of the block's last unit.
        threshold_offset: Nats added to every threshold, to correct for testing many scopes.
        prior_age: See `compute_warmup_discount`.
        has_dependent_peers: See `compute_dependence_penalty`.
    """
    update_warmup_statistics(scope, checks[0].serial_dependence)
    # Only the shortest batches are numerous enough to be robust to a change point.
    shortest = batch_sums[0, 0]
    block_dependence = shortest.squared_differences / (shortest.expected_differences + 1e-9)
    penalty = compute_dependence_penalty(
        scope, max(block_dependence, checks[0].group_dependence), has_dependent_peers
    )
    for k in range(len(checks)):
        if _has_scores(checks[k]):
            _update_dependence(checks[k], batch_sums[k], scope.unit_count // BLOCK_SIZE, penalty)
    discount = compute_warmup_discount(scope, penalty, prior_age)
    threshold_offset += _MAX_AGE_OFFSET * min(scope.unit_count / _AGE_OFFSET_UNITS, 1.0)

    has_changed = is_temperature_active = False
    for k in range(len(checks)):
        check, config = checks[k], configs[k]
        if not _has_scores(check):
            check.block_information_sum = check.block_observed_sum = 0.0
            for chart in charts[k].flat:
                chart.start_ts = ts
            continue
        reference = checks[config.reference_check]
        group_dependence = max(check.group_dependence, reference.group_dependence)
        check.dependence = max(
            group_dependence, check.serial_dependence, reference.serial_dependence
        )
        any_range = max(
            group_dependence,
            _estimate_conservative_dependence(check, penalty),
            _estimate_conservative_dependence(reference, penalty),
        )
        short_range = max(
            group_dependence, check.short_range_dependence, reference.short_range_dependence
        )
        weight, large_drift_weight = 1 / (discount * any_range), 1 / (discount * short_range)
        decay = 1 - BLOCK_SIZE / (_SUMS_MEMORY_UNITS * check.dependence)
        is_suppressed = config.is_suppressible and is_temperature_active
        for direction in range(2):
            if config.tolerance[direction] == 0:
                continue
            was_active = bool(check.is_active[direction])
            for c in range(CHART_COUNT):
                if config.thresholds[c] == 0:
                    continue
                chart = charts[k, direction, c]
                log_ratio = _compute_log_ratio(check, direction, config.tolerance[direction], c)
                log_ratio *= large_drift_weight if c == LARGE_DRIFT_CHART else weight
                _update_level(chart, log_ratio / (config.thresholds[c] + threshold_offset))
                if not was_active and (chart.level == 0 or is_suppressed):
                    _reset_chart(chart, ts)
                else:
                    _add_block_sums(chart, decay, check, scope, config.is_temperature)
                if not was_active and chart.level >= 1:
                    check.is_active[direction], check.trigger_chart[direction] = True, c
            has_changed |= _apply_hysteresis(check, direction, was_active, charts[k, direction], ts)
            is_temperature_active |= bool(check.is_active[direction]) and config.is_temperature
        _add_block_sums(check, decay, check, scope, config.is_temperature)
        check.observed_bound *= _BOUND_DECAY
        check.block_score_sum = check.block_square_sum = 0.0
        check.block_information_sum = check.block_observed_sum = 0.0
    for j in range(GRID_SIZE):
        scope.block_gradients[j] = 0.0
    return has_changed


@kernel
def raise_to_threshold(chart: Struct) -> None:
    """Raise a chart's level to at least 1, as if it had fired."""
    chart.level = max(chart.level, 1.0)
    chart.lagged_level = max(chart.lagged_level, 1.0 - _MAX_RISE)


@inline
def _has_scores(check: Struct) -> bool:
    """Return whether any score has been non-zero. Until then a check needs no update."""
    return bool(check.block_square_sum > 0 or check.serial_dependence > 0)


@inline
def _update_dependence(
    check: Struct, batch_sums: Structs, block_count: int, penalty: float
) -> None:
    """Update the serial estimates of `check`. `penalty` is from `compute_dependence_penalty`."""
    is_active = check.is_active[UP] + check.is_active[DOWN] > 0
    expected, prior_count = max(check.serial_dependence, min(penalty, 4.0)), 4.0
    if block_count < _SMALL_SAMPLE_BLOCKS:
        # Where the predictions look independent, clip the estimate lower and shrink it more.
        expected, prior_count = min(penalty, expected), prior_count + 16 / penalty
    update_batch_sums(
        batch_sums, block_count, check.block_score_sum, check.block_square_sum, expected, is_active
    )
    check.short_range_dependence, check.serial_dependence = estimate_serial_dependence(
        batch_sums, prior_count
    )
    deviation = check.serial_dependence - check.mean_serial_dependence
    check.mean_serial_dependence += deviation / min(block_count, _MEAN_DEPENDENCE_MEMORY_BLOCKS)


@inline
def _estimate_conservative_dependence(check: Struct, penalty: float) -> float:
    """Return an upward-biased serial dependence, since false alarms occur when it is too low.

    It is at least the estimate's long-run mean. If the predictions are dependent (`penalty` > 1)
    and the estimate still grows with the batch size, it is extrapolated to longer batches.
    """
    estimate = max(check.serial_dependence, check.mean_serial_dependence)
    short_range = check.short_range_dependence
    implied_by_short_range = short_range * (1.2 + short_range / 25)
    growth = (estimate - implied_by_short_range) * min(penalty - 1, 3.0)
    return float(max(estimate, min(estimate + growth, _MAX_EXTRAPOLATED_DEPENDENCE)))


@inline
def _apply_hysteresis(
    check: Struct, direction: int, was_active: bool, charts: Structs, ts: float
) -> bool:
    """Keep an alarm active until its small-drift chart is at 0. Return whether it has changed."""
    if check.is_active[direction] and not was_active:
        raise_to_threshold(charts[SMALL_DRIFT_CHART])
    elif was_active and charts[SMALL_DRIFT_CHART].level == 0:
        check.is_active[direction] = False
        for c in range(CHART_COUNT):
            _reset_chart(charts[c], ts)
    return bool(check.is_active[direction]) != was_active


@inline
def _compute_log_ratio(check: Struct, direction: int, tolerance: float, chart_index: int) -> float:
    """Return the block's log likelihood ratio of the chart's drift against one of `tolerance`."""
    size = _DRIFT_SIZES[chart_index]
    # The reference value is the midpoint of the two hypotheses. While the alarm is active it is
    # the tolerance itself, so that a drift just above the tolerance does not flap.
    is_clearing_chart = chart_index == SMALL_DRIFT_CHART and check.is_active[direction]
    reference = (1.0 if is_clearing_chart else (size + 1) / 2) * tolerance
    score_sum = check.block_score_sum if direction == UP else -check.block_score_sum
    return float((size - 1) * tolerance * (score_sum - reference * check.block_information_sum))


@inline
def _update_level(chart: Struct, increment: float) -> None:
    chart.lagged_level = min(chart.lagged_level + _MAX_RISE_PER_BLOCK, chart.level)
    chart.level = min(_MAX_LEVEL, chart.lagged_level + _MAX_RISE, max(0.0, chart.level + increment))


@inline
def _reset_chart(chart: Struct, ts: float) -> None:
    chart.level, chart.start_ts, chart.unit_count = 0.0, ts, 0.0


@inline
def _add_block_sums(
    sums: Struct, decay: float, check: Struct, scope: Struct, has_gradients: bool
) -> None:
    """Add the current block to `_SCORE_SUMS`. A `unit_count` of 0 marks the sums as reset."""
    if sums.unit_count == 0:
        decay = 0.0
    elif check.block_information_sum == 0:  # the check applied to no unit of the block
        return
    sums.unit_count = decay * sums.unit_count + BLOCK_SIZE
    sums.score_sum = decay * sums.score_sum + check.block_score_sum
    sums.information_sum = decay * sums.information_sum + check.block_information_sum
    sums.observed_sum = decay * sums.observed_sum + check.block_observed_sum
    if has_gradients:
        for j in range(GRID_SIZE):
            sums.gradients[j] = decay * sums.gradients[j] + scope.block_gradients[j]
