"""Monotone calibration curves: Platt scaling, isotonic regression and quantile mapping.

The normal score of a quantile level is the standard normal quantile at that level.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri
lazy from scipy.optimize import isotonic_regression

from calibrant.kernels.arrays import Bools, Floats
from calibrant.stats.outliers import find_outliers


class PlattFit(NamedTuple):
    slope: float
    intercept: float
    slope_standard_error: float


def fit_platt(x: Floats, is_positive: Bools) -> PlattFit:
    """Fit ``sigmoid(slope * x + intercept)`` by Newton's method.

    The targets are smoothed as in Platt (1999), by Laplace's rule of succession in each class.
    """
    # Smoothing adds a gradient of about x / n even where the prediction is right, so exclude the
    # outliers for which that exceeds a whole unit's.
    if np.abs(x).max() > len(x):
        outliers = find_outliers(np.abs(x), is_power_law=True)
        x, is_positive = np.delete(x, outliers), np.delete(is_positive, outliers)
    positive_count, negative_count = int(is_positive.sum()), int((~is_positive).sum())
    target = np.where(
        is_positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2)
    )
    mean, std = float(x.mean()), float(x.std()) or 1.0
    design = np.stack([(x - mean) / std, np.ones(len(x))])
    max_magnitudes = np.abs(design).max(axis=1)

    def compute_loss(weights: Floats) -> float:
        logit = weights @ design
        return float((logit.clip(0) + np.log1p(np.exp(-np.abs(logit)))).sum() - target @ logit)

    weights = np.array([0.0, math.log((positive_count + 1) / (negative_count + 1))])
    for _ in range(100):
        p = expit(weights @ design)
        covariance = np.linalg.pinv((design * (p * (1 - p))) @ design.T)
        step = covariance @ (design @ (p - target))
        # Backtrack. A step that changes no logit by more than 1 cannot overshoot.
        while np.abs(step) @ max_magnitudes > 1 and (
            compute_loss(weights - step) > compute_loss(weights)
        ):
            step /= 2
        weights -= step
        if np.abs(step).max() <= 1e-6:
            break
    slope = float(weights[0]) / std
    return PlattFit(slope, float(weights[1]) - slope * mean, math.sqrt(covariance[0, 0]) / std)


def fit_isotonic(x: Floats, is_positive: Bools) -> tuple[Floats, Floats]:
    """Return the x and y of the knots of the non-decreasing least-squares fit."""
    unique_x, group_indexes, counts = np.unique(x, return_inverse=True, return_counts=True)
    fitted = isotonic_regression(np.bincount(group_indexes, is_positive) / counts, weights=counts)
    knot_indexes = np.union1d(fitted.blocks[:-1], fitted.blocks[1:] - 1)
    return unique_x[knot_indexes], fitted.x[knot_indexes]


def fit_score_map(z: Floats, levels: Sequence[float]) -> tuple[Floats, Floats]:
    """Return the quantiles of `z` and the normal scores at `levels`, without tied quantiles."""
    raw, first_indexes = np.unique(np.quantile(z, levels), return_index=True)
    return raw, ndtri(np.array(levels)[first_indexes])


def interpolate_linear(x: Floats, xs: Sequence[float], ys: Sequence[float]) -> Floats:
    """Interpolate between the knots, and extrapolate at the slope from the first to the last.

    That slope is less noisy than an end segment's, and swapping `xs` and `ys` gives the inverse.
    """
    overshoot = x - np.clip(x, xs[0], xs[-1])
    return np.asarray(np.interp(x, xs, ys) + overshoot * (ys[-1] - ys[0]) / (xs[-1] - xs[0]))


def interpolate_quantiles(quantiles: Floats, levels: Sequence[float], z: Floats) -> Floats:
    """Evaluate each row of `quantiles` at the normal scores `z`, like `interpolate_linear`.

    `quantiles` is finite, with shape (rows, len(levels)). The result has shape (rows, len(z)).
    """
    level_scores = ndtri(levels)
    position = np.interp(z, level_scores, np.arange(len(level_scores)))
    below = quantiles[:, np.floor(position).astype(int)]
    above = quantiles[:, np.ceil(position).astype(int)]
    min_score, max_score = level_scores[0], level_scores[-1]
    overshoot = (z - np.clip(z, min_score, max_score)) / (max_score - min_score)
    span = quantiles[:, -1:] - quantiles[:, :1]
    return np.ascontiguousarray(below + position % 1 * (above - below) + overshoot * span)


def compute_normal_scores(quantiles: Floats, levels: Sequence[float], outcome: Floats) -> Floats:
    """Return the normal score of each `outcome` within its row of `quantiles`.

    This inverts `interpolate_quantiles`. It is NaN for a row whose range is 0 or infinite.
    """
    level_scores, rows = ndtri(levels), np.arange(len(quantiles))
    clipped = np.clip(outcome, quantiles[:, 0], quantiles[:, -1])
    low_index = np.maximum((quantiles < clipped[:, None]).sum(axis=1), 1) - 1
    low, high = quantiles[rows, low_index], quantiles[rows, low_index + 1]
    with np.errstate(all="ignore"):
        fraction = np.nan_to_num((clipped - low) / (high - low))
        span = quantiles[:, -1] - quantiles[:, 0]
        overshoot = (outcome - clipped) / span * (level_scores[-1] - level_scores[0])
    interpolated = level_scores[low_index] + fraction * np.diff(level_scores)[low_index]
    return np.where((span > 0) & (span < math.inf), interpolated + overshoot, math.nan)
