"""The method of batch means: the sampling error of a mean, from contiguous groups of units.

`sums` and `counts` hold each group's sum of values and its number of units. With fewer than
`MIN_GROUP_COUNT` groups, every estimate is NaN.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Floats
from calibrant.stats.ece import MAX_GROUP_COUNT, MIN_GROUP_COUNT, T_QUANTILES


def merge_into_groups(rows: Floats) -> Floats:
    """Sum adjacent rows into up to `MAX_GROUP_COUNT` similar groups. Column 0 counts units."""
    rows = rows[rows[:, 0] > 0]
    if len(rows) <= MAX_GROUP_COUNT:
        return rows
    ends = np.cumsum(rows[:, 0])
    group_indexes = ((ends - rows[:, 0] / 2) * (MAX_GROUP_COUNT / ends[-1])).astype(np.int64)
    return np.add.reduceat(rows, np.flatnonzero(np.diff(group_indexes, prepend=-1)))


def estimate_effective_size(sums: Floats, counts: Floats, square_sum: float) -> float:
    """Return the effective sample size of the mean. It is accurate to about a factor of 2.

    `square_sum` is the sum of the squared values over all groups.
    """
    group_count, n = len(counts), float(counts.sum())
    if group_count < MIN_GROUP_COUNT:
        return math.nan
    mean = sums.sum() / n
    deviations = sums - counts * mean
    variance = float(deviations @ deviations * group_count / (group_count - 1) / n**2)
    if math.isnan(variance):
        return math.nan
    iid_variance = (square_sum / n - mean**2) / n
    rounding_error = 1e-12 * square_sum / n**2
    return float(n * iid_variance / variance) if variance > iid_variance > rounding_error else n


def compute_wilson_interval(successes: Floats, counts: Floats) -> tuple[float, float]:
    """Return a 95% Wilson interval for a proportion, using the effective sample size."""
    n = estimate_effective_size(successes, counts, float(successes.sum()))
    if math.isnan(n):
        return math.nan, math.nan
    p, t = successes.sum() / counts.sum(), T_QUANTILES[len(counts)]
    centre = p + t**2 / (2 * n)
    margin = t * math.sqrt(p * (1 - p) / n + (t / (2 * n)) ** 2)
    divisor = 1 + t**2 / n
    return max(0.0, (centre - margin) / divisor), min(1.0, (centre + margin) / divisor)
