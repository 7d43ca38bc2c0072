"""The gradient of the log loss with respect to the inverse temperature, on a temperature grid.

Gradients are additive, so `GRID_SIZE` sums give the best temperature of any run of units without
storing the units. The caller sums the gradient at the deployed temperature over every unit. Its
differences to the other grid points depend only on the predictions, so a sample of units suffices.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Floats
from calibrant.kernels.jit import inline

#: The grid points are an infinite temperature, then 64, 32, .. 1/64 times the deployed one.
GRID_SIZE, _DEPLOYED_INDEX = 14, 7
_MAX_RATIO = 2.0 ** (_DEPLOYED_INDEX - 1)
#: One unit in this many is sampled.
SAMPLING_INTERVAL = 4
#: The floor of a logit minus the top logit.
MIN_GRID_LOGIT_GAP = -1_000.0

_SUBDIVISION_COUNT = 32
_FINE_POSITIONS = np.linspace(0, 3, 3 * _SUBDIVISION_COUNT + 1)
#: Maps the values at four consecutive grid points to their cubic's values at `_FINE_POSITIONS`.
_CUBIC_INTERPOLATION = np.vander(_FINE_POSITIONS, 4) @ np.linalg.inv(np.vander(np.arange(4.0)))


@inline
def accumulate_gradients(gradients: Floats, scratch: Floats, log_p: Floats, top_class: int) -> None:
    """Add a sampled unit's gradient at each grid point, minus that at the deployed temperature.

    Args:
        gradients: The sums to update, with shape (`GRID_SIZE`,).
        scratch: Working memory, with shape (2, `GRID_SIZE`).
        log_p: The unit's log probability of each class.
        top_class: The index of its maximum.
    """
    weighted_gaps, normalizers = scratch[0], scratch[1]
    for j in range(GRID_SIZE):
        weighted_gaps[j], normalizers[j] = 0.0, 1.0
    for k in range(len(log_p)):
        if k != top_class:
            gap = max(log_p[k] - log_p[top_class], MIN_GRID_LOGIT_GAP)
            weight = math.exp(gap / _MAX_RATIO)
            weighted_gaps[0] += gap
            normalizers[0] += 1.0
            for j in range(1, GRID_SIZE):
                weighted_gaps[j] += weight * gap
                normalizers[j] += weight
                weight *= weight  # halving the temperature squares the softmax weight
    deployed = weighted_gaps[_DEPLOYED_INDEX] / normalizers[_DEPLOYED_INDEX]
    for j in range(GRID_SIZE):
        gradients[j] += SAMPLING_INTERVAL * (weighted_gaps[j] / normalizers[j] - deployed)


def find_best_ratio(gradients: Floats) -> float | None:
    """Return the multiple of the deployed temperature at which `gradients` crosses 0, if any."""
    gradients = gradients[1:]
    first_positive = int(np.argmax(gradients > 1e-9 * abs(gradients[0])))  # beyond rounding error
    if first_positive == 0:
        return None
    start = min(max(first_positive - 2, 0), len(gradients) - 4)
    curve = _CUBIC_INTERPOLATION @ gradients[start : start + 4]
    upper = (first_positive - start) * _SUBDIVISION_COUNT
    bracket = slice(upper - _SUBDIVISION_COUNT, upper + 1)
    return _MAX_RATIO / 2 ** (start + float(np.interp(0, curve[bracket], _FINE_POSITIONS[bracket])))


def compute_end_z_score(gradients: Floats, *, is_infinite_end: bool) -> float:
    """Return the score statistic at an end of the grid: negative if a lower temperature is better.

    The Fisher information there is the slope of the gradient over the inverse temperature.
    """
    if is_infinite_end:
        gradient, information = gradients[0], (gradients[1] - gradients[0]) * _MAX_RATIO
    else:
        gradient, information = gradients[-1], (gradients[-1] - gradients[-2]) / (_MAX_RATIO / 2)
    return float(gradient / math.sqrt(information)) if information > 0 else 0.0
