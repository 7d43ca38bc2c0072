"""Discounts the evidence of a new stream, until it has enough outcomes to estimate dependence.

Autocorrelation shows sooner in the predictions than in the scores, so the warm-up is shorter where
the predictions look independent. Each prediction is reduced to two numbers: its `expected_outcome`
(the mean class index), and its `logit_summary` (the summed logit gaps), which varies with
confidence. For a forecast of a number, both are its centre.

`scope` is a struct that includes `WARMUP_FIELDS`.
"""

import math

from calibrant.kernels.arrays import Struct
from calibrant.kernels.jit import inline
from calibrant.stats.long_run_variance import BLOCK_SIZE

#: The warm-up length is the age, in units, at which evidence has half its weight. Its minimum
#: depends on whether the units are single steps or pooled events.
_MAX_WARMUP_UNITS, _MIN_WARMUP_STEPS, _MIN_WARMUP_EVENTS = 5_000, 1_500, 100
#: Fewer steps than this may all be from one session, within which they look independent.
_SINGLE_SESSION_STEPS = 1_600
#: The minimum number of units between two restarts of the warm-up.
_MIN_RESTART_INTERVAL = 40_000

WARMUP_FIELDS = [
    ("unit_count", "i8"),
    ("step_count", "i8"),  # units that were not pooled events
    ("restarted_at_unit", "i8"),  # 0 if the warm-up has never restarted
    # A one-way ANOVA of `expected_outcome` by block.
    ("block_expected_outcomes", "f8", BLOCK_SIZE),
    ("mean_expected_outcome", "f8"),
    ("between_block_squares", "f8"),
    ("within_block_squares", "f8"),
    # The total variation and summed magnitude of `logit_summary`, per block.
    ("previous_logit_summary", "f8"),
    ("variation", "f8"),
    ("previous_variation", "f8"),
    ("mean_variation", "f8"),
    ("magnitude", "f8"),
    ("previous_magnitude", "f8"),
    ("mean_magnitude", "f8"),
]


@inline
def add_prediction(
    scope: Struct, expected_outcome: float, logit_summary: float, is_pooled: bool
) -> None:
    index = scope.unit_count % BLOCK_SIZE
    scope.block_expected_outcomes[index] = expected_outcome
    if index:
        scope.variation += abs(logit_summary - scope.previous_logit_summary)
    scope.previous_logit_summary = logit_summary
    scope.magnitude += abs(logit_summary)
    scope.unit_count += 1
    scope.step_count += not is_pooled


@inline
def update_warmup_statistics(scope: Struct, serial_dependence: float) -> None:
    """Add the completed block, and restart the warm-up if predictions have become repetitive."""
    block_count, block_mean = scope.unit_count // BLOCK_SIZE, 0.0
    for i in range(BLOCK_SIZE):
        block_mean += scope.block_expected_outcomes[i] / BLOCK_SIZE
    for i in range(BLOCK_SIZE):
        scope.within_block_squares += (scope.block_expected_outcomes[i] - block_mean) ** 2
    delta = block_mean - scope.mean_expected_outcome  # Welford's update
    scope.mean_expected_outcome += delta / block_count
    scope.between_block_squares += BLOCK_SIZE * delta * (block_mean - scope.mean_expected_outcome)

    # A drop in variation indicates dependence long before the scores can. Logits that have only
    # shrunk, as under too high a temperature, also vary less, so the limit shrinks with them.
    recent_magnitude = scope.magnitude + scope.previous_magnitude
    shrinkage = min(recent_magnitude / (scope.mean_magnitude + 1e-300) + 1e-9, 1.0)
    recent_variation = scope.variation + scope.previous_variation
    is_repetitive = recent_variation < scope.mean_variation / 2 * shrinkage
    age = scope.unit_count - scope.restarted_at_unit
    can_restart = block_count > 64 and (scope.restarted_at_unit == 0 or age > _MIN_RESTART_INTERVAL)
    if is_repetitive and can_restart and serial_dependence < 8:
        scope.restarted_at_unit = scope.unit_count - BLOCK_SIZE
    scope.mean_variation = _update_clipped_mean(scope.mean_variation, scope.variation, block_count)
    scope.mean_magnitude = _update_clipped_mean(scope.mean_magnitude, scope.magnitude, block_count)
    scope.previous_variation, scope.previous_magnitude = scope.variation, scope.magnitude
    scope.variation = scope.magnitude = 0.0


@inline
def _update_clipped_mean(mean: float, value: float, block_count: int) -> float:
    """Clip `value`, so that one outlier does not make all later blocks look repetitive."""
    value = min(value, 1_000 * mean) if mean else value
    return mean + (value - mean) / min(block_count, 256)


@inline
def compute_dependence_penalty(
    scope: Struct, score_dependence: float, has_dependent_peers: bool
) -> float:
    """Return 1 for a stream that looks independent, and far more at any sign of dependence.

    Args:
        scope: Its predictions are tested with the F ratio of an ANOVA by block.
        score_dependence: An early estimate of the dependence of its scores.
        has_dependent_peers: Whether it is a segment of a monitor whose segments are dependent. If
            so, its steps get the longest warm-up whatever its own predictions show.
    """
    block_count = scope.unit_count // BLOCK_SIZE
    if (
        scope.restarted_at_unit
        or block_count < 2
        or scope.within_block_squares == 0
        or (has_dependent_peers and scope.step_count)
    ):
        return math.inf
    within_variance = scope.within_block_squares / (scope.unit_count - block_count)
    f_ratio = scope.between_block_squares / (block_count - 1) / within_variance
    # Allow for sampling error, and more so for events, which are assumed to be independent.
    f_ratio -= (0.5 if scope.step_count else 2.5) / math.sqrt(block_count)
    return float(max(1.0, f_ratio, score_dependence / 2) ** 6)


@inline
def compute_warmup_discount(scope: Struct, penalty: float, prior_age: float) -> float:
    """Return the divisor of evidence, ``1 + (warmup_length / age) ** 2``.

    Args:
        scope: Its age is the number of units since its warm-up last started.
        penalty: From `compute_dependence_penalty`. It multiplies the minimum warm-up length.
        prior_age: Units added to the age because other segments have been independent.
    """
    min_length = _MIN_WARMUP_STEPS if scope.step_count else _MIN_WARMUP_EVENTS
    warmup_length = min(_MAX_WARMUP_UNITS, min_length * penalty)
    if scope.step_count and scope.unit_count < _SINGLE_SESSION_STEPS:
        warmup_length = _MAX_WARMUP_UNITS
    age = scope.unit_count - scope.restarted_at_unit + prior_age / penalty
    return float(1 + (warmup_length / age) ** 2)
