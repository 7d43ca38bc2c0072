"""The sums over forecasts of a number: their columns, and the kernels that add to them.

A score that is infinite or undefined for some units, such as the width of an unbounded interval,
has its own count of the units that it includes.
"""

import math

from calibrant.kernels.arrays import Floats, Int32s, Structs
from calibrant.kernels.jit import inline, kernel

UNIT_COUNT = 0
#: The count of units with a finite centre, and their errors: signed, absolute and squared.
ERROR_COUNT, ERROR, ABS_ERROR, SQUARED_ERROR = range(1, 5)
ERROR_SUMS = slice(1, 5)
#: The same for units that formats 1 and 2 scored, whose centre was the midpoint of the primary
#: interval. Nothing is added to these.
MIDPOINT_ERROR_SUMS = slice(5, 9)
#: For Gaussians. `Z` and `NLL` sum over `DENSITY_COUNT` units, and `CRPS` over all.
DENSITY_COUNT, Z, NLL, CRPS = range(9, 13)
#: From this column on, each interval and then each quantile has `SUMS_PER_LEVEL` columns.
FIRST_LEVEL_COLUMN = 13
#: The count of outcomes in the interval, or at or below the quantile; the count of units for which
#: that is finite; and the sum of their widths or pinball losses.
HIT_COUNT, FINITE_COUNT, FINITE_SUM, SUMS_PER_LEVEL = range(4)


@inline
def _add_level(sums: Floats, level_index: int, is_hit: bool, value: float) -> None:
    column = FIRST_LEVEL_COLUMN + SUMS_PER_LEVEL * level_index
    sums[column + HIT_COUNT] += is_hit
    if math.isfinite(value):
        sums[column + FINITE_COUNT] += 1
        sums[column + FINITE_SUM] += value


@kernel
def accumulate_number_sums(
    centre: Floats,
    quantiles: Floats,
    taus: Floats,
    intervals: Int32s,
    transitions: Structs,
    rows: Int32s,
    sums: Floats,
) -> None:
    for i in range(len(transitions)):
        if rows[i] < 0:
            continue
        row_sums, y = sums[rows[i]], transitions[i]["outcome"]
        error = y - centre[i]
        row_sums[UNIT_COUNT] += 1
        if math.isfinite(error):
            row_sums[ERROR_COUNT] += 1
            row_sums[ERROR] += error
            row_sums[ABS_ERROR] += abs(error)
            row_sums[SQUARED_ERROR] += error**2
        for j in range(len(intervals)):
            lower, upper = quantiles[i, intervals[j, 0]], quantiles[i, intervals[j, 1]]
            _add_level(row_sums, j, (lower <= y) & (y <= upper), upper - lower)
        for q in range(len(taus)):
            is_hit = y <= quantiles[i, q]
            pinball_loss = (taus[q] - is_hit) * (y - quantiles[i, q])
            _add_level(row_sums, len(intervals) + q, is_hit, pinball_loss)


@kernel
def accumulate_gaussian_sums(
    centre: Floats, spread: Floats, z: Floats, transitions: Structs, rows: Int32s, sums: Floats
) -> None:
    """Add `z`, and the closed-form NLL and CRPS of a normal with `centre` and `spread`."""
    for i in range(len(transitions)):
        if rows[i] < 0:
            continue
        row_sums, error = sums[rows[i]], transitions[i]["outcome"] - centre[i]
        x = error / spread[i] if error else 0.0
        density = math.exp(-0.5 * x**2) / math.sqrt(2 * math.pi)
        row_sums[CRPS] += error * math.erf(x / 2**0.5) + spread[i] * (2 * density - math.pi**-0.5)
        nll = 0.5 * x**2 + math.log(spread[i] * math.sqrt(2 * math.pi))
        if math.isfinite(nll):
            row_sums[DENSITY_COUNT] += 1
            row_sums[Z] += z[i]
            row_sums[NLL] += nll
