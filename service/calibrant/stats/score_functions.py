"""The per-unit statistics of the checks' score tests. Each has mean 0 if the model is calibrated.

Each `score_*` function writes a `SCORE` struct to its first argument. A *logit gap* is a class's
logit minus the top logit.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Floats, Struct
from calibrant.kernels.jit import inline

SCORE = np.dtype(
    [
        ("value", "f8"),
        ("information", "f8"),  # the variance of `value` if the model is calibrated
        ("observed", "f8"),  # the outcome's term, with little or no clipping, for effect sizes
    ]
)

#: Decayed sums for the regression of the top-label residual on the temperature score.
REGRESSION_SUMS = np.dtype([("covariance", "f8"), ("variance", "f8")])

MIN_LOGIT_GAP = -30.0
#: Bounds the influence of a single outlier.
_MAX_SCORE = 8.0
_MAX_OBSERVED_RESIDUAL = 1e6
_REGRESSION_DECAY = 2047 / 2048


@inline
def _set_score(score: Struct, value: float, information: float, observed: float) -> None:
    score.value, score.information, score.observed = value, information, observed


@inline
def clear_score(score: Struct) -> None:
    """Score a unit to which the check does not apply."""
    _set_score(score, 0.0, 0.0, 0.0)


@inline
def get_interval_location(lower: float, upper: float) -> float:
    """Return the midpoint, the only finite bound, or NaN if neither bound is finite."""
    if math.isfinite(lower):
        return (lower + upper) / 2 if math.isfinite(upper) else lower
    return upper if math.isfinite(upper) else math.nan


@inline
def score_temperature(
    score: Struct, p: Floats, log_p: Floats, row: int, top_class: int, label: int, beta: float
) -> float:
    """Score whether the deployed temperature divided by `beta` is too low.

    The score is the expected logit gap minus that of `label`, for the prediction `p[row]` with its
    logits multiplied by `beta`.

    Returns:
        The expected logit gap.
    """
    normalizer = mean = mean_square = 0.0
    for k in range(p.shape[1]):
        gap = max((log_p[row, k] - log_p[row, top_class]) * beta, MIN_LOGIT_GAP)
        weight = p[row, k] if beta == 1 else math.exp(gap)
        normalizer += weight
        mean += weight * gap
        mean_square += weight * gap * gap
    if beta != 1:
        mean, mean_square = mean / normalizer, mean_square / normalizer
    label_gap = max((log_p[row, label] - log_p[row, top_class]) * beta, MIN_LOGIT_GAP)
    _set_score(score, min(mean - label_gap, _MAX_SCORE), mean_square - mean * mean, 0.0)
    return mean


@inline
def score_distortion(
    score: Struct,
    regression: Struct,
    temperature_score: Struct,
    expected_gap: float,
    confidence: float,
    is_correct: bool,
) -> None:
    """Score the top-label residual minus its regression on `temperature_score`.

    Its mean is positive if low-confidence predictions are correct too often and high-confidence
    ones too rarely. `regression` is a `REGRESSION_SUMS`, which is updated.
    """
    covariance = confidence * expected_gap
    regression.covariance = _REGRESSION_DECAY * regression.covariance + covariance
    regression.variance = _REGRESSION_DECAY * regression.variance + temperature_score.information
    slope = regression.covariance / (regression.variance + 1e-9)
    information = confidence * (1 - confidence) + slope * (
        slope * temperature_score.information - 2 * covariance
    )
    value = is_correct - confidence - slope * temperature_score.value
    _set_score(score, min(max(value, -_MAX_SCORE), _MAX_SCORE), max(information, 0.0), 0.0)


@inline
def score_rate(score: Struct, has_occurred: bool, probability: float) -> None:
    """Score whether a Bernoulli event occurs more often than `probability`."""
    _set_score(
        score, has_occurred - probability, probability * (1 - probability), 1.0 * has_occurred
    )


@inline
def score_zero_spread(score: Struct, has_zero_spread: bool, is_miss: bool, rate: float) -> None:
    """Score whether forecasts of zero spread miss more often than `rate`.

    Every unit adds information, so the tolerance bounds their excess misses as a fraction of all
    units, as it does for the other forecasts.
    """
    score_rate(score, has_zero_spread and is_miss, rate)
    if not has_zero_spread:
        score.value = 0.0


@inline
def score_scale(score: Struct, z: float, ratio: float) -> None:
    """Score whether `ratio` times the deployed scale is too low, given the residual `z`."""
    observed = min(z * z, _MAX_OBSERVED_RESIDUAL**2)
    _set_score(score, min((z / ratio) ** 2 - 1, _MAX_SCORE), 2.0, observed)


@inline
def score_bias(score: Struct, z: float) -> None:
    """Score whether outcomes lie above the forecast mean, given the residual `z`."""
    observed = min(max(z, -_MAX_OBSERVED_RESIDUAL), _MAX_OBSERVED_RESIDUAL)
    _set_score(score, min(max(z, -2.0), 2.0), 1.0, observed)
