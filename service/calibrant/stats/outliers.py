"""Finds the few largest values of a sample that its own tail does not explain.

In an exponential tail, the k-th spacing from the top, multiplied by k, has the same exponential
distribution for every k (Rényi's representation). Each such normalised spacing is tested against
the mean of those below it. A heavy tail has wide spacings throughout, and so has no outliers.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Floats, Int64s

#: The probability that a sample without outliers fails a test for them.
SIGNIFICANCE = 0.01
#: More than this share of the units, and more than this count, are a property of the data.
_MAX_OUTLIER_SHARE, _MAX_SMALL_SAMPLE_OUTLIERS = 0.01, 3
#: An outlier is more than this multiple of the largest inlier.
_MIN_GAP_RATIO = 2.0


def find_outliers(magnitudes: Floats, *, is_power_law: bool) -> Int64s:
    """Return the indexes of the outliers among the finite `magnitudes`, largest first.

    The tail of the positive values may be exponential, or with `is_power_law` as heavy as Pareto's.
    """
    positive_count = int(np.count_nonzero(magnitudes > 0))
    reference_count = min(2 * math.isqrt(positive_count), positive_count // 2)
    max_count = min(
        max(int(_MAX_OUTLIER_SHARE * len(magnitudes)), _MAX_SMALL_SAMPLE_OUTLIERS),
        positive_count - reference_count - 1,
    )
    if max_count < 1:
        return np.empty(0, np.int64)
    tail_size = max_count + reference_count + 1
    indexes = np.argpartition(magnitudes, -tail_size)[-tail_size:]
    indexes = indexes[np.argsort(-magnitudes[indexes])]
    tail = magnitudes[indexes]
    spacings = -np.diff(np.log(tail) if is_power_law else tail) * np.arange(1, tail_size)
    gap_ranks = np.flatnonzero(tail[:max_count] > _MIN_GAP_RATIO * tail[1 : max_count + 1]) + 1
    for k in reversed(gap_ranks.tolist()):
        # The ratio has an F distribution. The levels of all ranks k sum to `SIGNIFICANCE`.
        critical_ratio = (k * (k + 1) / SIGNIFICANCE) ** (1 / reference_count) - 1
        if spacings[k - 1] > critical_ratio * spacings[k : k + reference_count].sum():
            return indexes[:k]
    return indexes[:0]
