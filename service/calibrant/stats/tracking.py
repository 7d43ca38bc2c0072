"""Quantile tracking: a one-sided conformal threshold for drifting scores with delayed feedback.

An ensemble of six trackers estimates the score's centre and spread by exponential smoothing, each
with a quarter of the previous one's learning rate. The threshold is the mean of their quantile
estimates, weighted by recent pinball loss, plus an integral control term that drives the miss rate
to its target. docs/conformal.md has the formulas.

`time_constant` (H in the formulas) is `BASE_TIME_CONSTANT` plus the mean feedback delay, both in
scores. The feedback gains are inversely proportional to it, so that a long delay stays stable.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Floats, Struct
from calibrant.kernels.jit import inline, noinline

BASE_TIME_CONSTANT = 50.0

_LEARNING_RATES = 4.0 ** -np.arange(6)
_TRACKER_COUNT = len(_LEARNING_RATES)
#: Scores are clipped to this many spreads from the centre, to bound the effect of an outlier.
_CLIP_SPREADS = 20.0

TRACKER_ENSEMBLE = np.dtype(
    [
        ("centre", "f8", _TRACKER_COUNT),  # smoothed mean
        ("spread", "f8", _TRACKER_COUNT),  # smoothed mean absolute deviation
        ("multiplier", "f8", _TRACKER_COUNT),  # a tracker's quantile: centre + multiplier * spread
        ("loss", "f8", _TRACKER_COUNT),  # smoothed pinball loss
        ("min_spread", "f8"),
        ("excess_misses", "f8"),  # misses of the issued thresholds, minus their target number
    ]
)

#: A one-sided threshold, with the trackers' estimates at the time when it was computed.
THRESHOLD = np.dtype(
    [
        ("value", "f8"),
        ("centre", "f8", _TRACKER_COUNT),
        ("spread", "f8", _TRACKER_COUNT),
        ("quantile", "f8", _TRACKER_COUNT),
    ]
)


@noinline
def initialize_ensemble(
    ensemble: Struct, sorted_scores: Floats, sign: float, rank: int, miss_rate: float
) -> None:
    """Start each tracker at the `rank`-th smallest of ``sign * sorted_scores``.

    That is the split conformal threshold. The scores must not be constant. `excess_misses` is
    left unchanged.
    """
    n = len(sorted_scores)
    low, high = sorted_scores[n // 50], sorted_scores[n - 1 - n // 50]
    centre, spread = _compute_clipped_moments(sorted_scores, low, high)
    low, high = centre - _CLIP_SPREADS * spread, centre + _CLIP_SPREADS * spread
    centre, spread = _compute_clipped_moments(sorted_scores, low, high)
    threshold = sorted_scores[rank - 1] if sign > 0 else sorted_scores[n - rank]
    if rank == n:  # the most extreme score may be an outlier
        threshold = min(max(threshold, low), high)
    ensemble.min_spread = spread / 1000
    for j in range(_TRACKER_COUNT):
        ensemble.centre[j] = sign * centre
        ensemble.spread[j] = spread
        ensemble.multiplier[j] = sign * (threshold - centre) / spread
        ensemble.loss[j] = miss_rate * spread


@noinline
def _compute_clipped_moments(scores: Floats, low: float, high: float) -> tuple[float, float]:
    """Return the mean and the mean absolute deviation of `scores` clipped to [low, high]."""
    total = deviation = 0.0
    for i in range(len(scores)):
        total += min(max(scores[i], low), high)
    mean = total / len(scores)
    for i in range(len(scores)):
        deviation += abs(min(max(scores[i], low), high) - mean)
    return mean, deviation / len(scores)


@inline
def compute_threshold(ensemble: Struct, time_constant: float, threshold: Struct) -> None:
    """Write the ensemble's current `THRESHOLD` to `threshold`."""
    min_loss = ensemble.loss[0]
    for j in range(1, _TRACKER_COUNT):
        min_loss = min(min_loss, ensemble.loss[j])
    weight_sum = quantile_sum = spread_sum = 0.0
    for j in range(_TRACKER_COUNT):
        threshold.centre[j] = ensemble.centre[j]
        threshold.spread[j] = ensemble.spread[j]
        threshold.quantile[j] = ensemble.centre[j] + ensemble.multiplier[j] * ensemble.spread[j]
        weight = (min_loss / ensemble.loss[j]) ** 8
        weight_sum += weight
        quantile_sum += weight * threshold.quantile[j]
        spread_sum += weight * threshold.spread[j]
    integral_term = _approximate_sinh(ensemble.excess_misses * (1 / time_constant))
    threshold.value = (quantile_sum + spread_sum * integral_term) * (1 / weight_sum)


@inline
def _approximate_sinh(x: float) -> float:
    """Use the Taylor series for the usual small `x`, which is faster, and saturate at 50."""
    if abs(x) < 0.5:
        square = x * x
        return x * (1 + square * (1 / 6) + square * square * (1 / 120))
    return math.sinh(min(max(x, -50.0), 50.0))


@inline
def update_ensemble(
    ensemble: Struct,
    threshold: Struct,
    score: float,
    miss_rate: float,
    time_constant: float,
    multiplier_time_constant: float,
) -> None:
    """Update each tracker with `score`, evaluating it by its estimates in `threshold`.

    `multiplier_time_constant` allows for the age of `threshold`: it is `time_constant` for one
    that was issued, and `BASE_TIME_CONSTANT` for one that was computed for this call.
    """
    max_spread = ensemble.spread[0]
    for j in range(1, _TRACKER_COUNT):
        max_spread = max(max_spread, ensemble.spread[j])
    clip_centre, clip_radius = ensemble.centre[2], _CLIP_SPREADS * max_spread
    score = min(max(score, clip_centre - clip_radius), clip_centre + clip_radius)
    loss_rate, multiplier_rate = 1 / (10 * time_constant), 1 / (2 * multiplier_time_constant)
    for j in range(_TRACKER_COUNT):
        excess = score - threshold.quantile[j]
        pinball = max((1 - miss_rate) * excess, -miss_rate * excess)
        loss = ensemble.loss[j] + loss_rate * (pinball - ensemble.loss[j])
        ensemble.loss[j] = max(loss, miss_rate * ensemble.min_spread)
        deviation = score - threshold.centre[j]
        is_miss = deviation > ensemble.multiplier[j] * threshold.spread[j]
        ensemble.multiplier[j] += multiplier_rate * (is_miss - miss_rate)
        spread_rate = min(_LEARNING_RATES[j], 1 / 16)
        spread = ensemble.spread[j] + spread_rate * (abs(deviation) - ensemble.spread[j])
        ensemble.spread[j] = max(spread, ensemble.min_spread)
        ensemble.centre[j] += _LEARNING_RATES[j] * (score - ensemble.centre[j])
