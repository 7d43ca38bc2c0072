"""The expected calibration error (ECE), with a confidence interval that holds on dependent data.

Units are summed in contiguous groups, and the variance between groups estimates the sampling error
(the method of batch means). That needs no model of the dependence, only groups that are longer
than its range.
"""

import math

import numpy as np
from scipy.special import stdtrit

from calibrant.kernels.arrays import Floats
from calibrant.kernels.jit import inline, kernel

BIN_COUNT = 15
#: The maximum number of groups, and the minimum that gives a usable variance estimate.
MAX_GROUP_COUNT, MIN_GROUP_COUNT = 20, 5

#: The 97.5% quantile of Student's t, indexed by the number of groups.
T_QUANTILES = stdtrit(np.maximum(np.arange(65) - 1, 1), 0.975)
_HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


@kernel
def get_bin_index(p: float) -> int:
    """Bins are closed on the right, and 0 is in the first."""
    return min(max(math.ceil(p * BIN_COUNT) - 1, 0), BIN_COUNT - 1)


@inline
def _compute_folding_bias(mean: float, std: float) -> float:
    """Return ``E|X| - mean`` for a normal X: the bias of a bin's absolute gap."""
    z = mean / std
    return std * _HALF_NORMAL_MEAN * math.exp(-0.5 * z**2) - mean * math.erfc(z / 2**0.5)


@kernel
def compute_ece_interval(residuals: Floats, counts: Floats) -> tuple[float, float, float, float]:
    """Return the plug-in ECE, the debiased ECE, and the bounds of a 95% confidence interval.

    The debiased ECE is NaN with one group, and the bounds with fewer than `MIN_GROUP_COUNT`.

    Args:
        residuals: The sum of ``is_correct - confidence``, with shape (groups, bins).
        counts: The number of units in each group.
    """
    group_count, bin_count = residuals.shape
    n = 0.0
    for j in range(group_count):
        n += counts[j]
    scale = math.sqrt(group_count / max(group_count - 1, 1)) / n

    ece = noise_floor = independent_variance = bias = 0.0
    for b in range(bin_count):
        gap = sum_column(residuals, b) / n
        variance = 0.0
        for j in range(group_count):
            variance += (scale * (residuals[j, b] - gap * counts[j])) ** 2
        ece += abs(gap)
        if variance > 0:
            std = math.sqrt(variance)
            noise_floor += _HALF_NORMAL_MEAN * std
            independent_variance += variance
            bias += _compute_folding_bias(max(0.0, abs(gap) - 2 * std), std)
    debiased = math.sqrt(max(0.0, ece**2 - noise_floor**2)) if group_count > 1 else math.nan
    if group_count < MIN_GROUP_COUNT:
        return ece, debiased, math.nan, math.nan

    # The signs of the true gaps are unknown, so use the largest of three variances: with the
    # observed signs (the delta method), with independent bins, and with equal signs.
    observed_sign_variance = equal_sign_variance = 0.0
    for j in range(group_count):
        signed_deviation = total_deviation = 0.0
        for b in range(bin_count):
            gap = sum_column(residuals, b) / n
            deviation = scale * (residuals[j, b] - gap * counts[j])
            signed_deviation += deviation if gap > 0 else -deviation
            total_deviation += deviation
        observed_sign_variance += signed_deviation**2
        equal_sign_variance += total_deviation**2
    t = T_QUANTILES[min(group_count, len(T_QUANTILES) - 1)]
    margin = t * math.sqrt(max(observed_sign_variance, independent_variance, equal_sign_variance))
    return ece, debiased, max(0.0, ece - bias - margin), min(1.0, debiased + margin)


@inline
def sum_column(table: Floats, column: int) -> float:
    total = 0.0
    for row in range(len(table)):
        total += table[row, column]
    return total
