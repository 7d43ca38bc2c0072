"""Selective prediction: the trade-off between the share of units kept and their error."""

import math
from typing import NamedTuple

import numpy as np

from calibrant.kernels.arrays import Floats
from calibrant.kernels.jit import kernel


class RiskCoverageCurve(NamedTuple):
    """At each point, the units with an uncertainty of at most `threshold` are kept.

    `coverage` is their share of all units, and `risk` is their mean error. `area` is the area
    under the complete curve (AURC), or None if it has no point.
    """

    coverage: Floats
    risk: Floats
    threshold: Floats
    area: float | None


def compute_risk_coverage(
    uncertainty: Floats, error: Floats, max_point_count: int = 100
) -> RiskCoverageCurve:
    """Return the risk-coverage curve, downsampled to at most `max_point_count` points.

    No threshold separates units of equal `uncertainty`, so they form one point and their order
    does not matter. No threshold keeps a unit whose `uncertainty` or `error` is not finite.
    """
    is_finite = np.isfinite(uncertainty) & np.isfinite(error)
    uncertainty, error, n = uncertainty[is_finite], error[is_finite], int(is_finite.sum())
    if not n:
        return RiskCoverageCurve(error, error, error, None)
    threshold, group_indexes, counts = np.unique(
        uncertainty, return_inverse=True, return_counts=True
    )
    kept_counts = counts.cumsum()
    risk = np.bincount(group_indexes, error).cumsum() / kept_counts
    target_counts = np.arange(1, max_point_count + 1) * n / max_point_count
    indexes = np.unique(np.searchsorted(kept_counts, target_counts))
    area = float(risk @ counts) / n
    coverage = kept_counts[indexes] / len(is_finite)
    return RiskCoverageCurve(coverage, risk[indexes], threshold[indexes], area)


@kernel
def select_abstain_threshold(sorted_uncertainties: Floats, rank: int) -> float:
    """Return the uncertainty of `rank`, from 1, or the largest finite one if that is infinite."""
    while rank > 1 and math.isinf(sorted_uncertainties[rank - 1]):
        rank -= 1
    return float(sorted_uncertainties[rank - 1])
