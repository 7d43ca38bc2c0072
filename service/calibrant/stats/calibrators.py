"""Maximum likelihood estimates of a temperature and a scale, with confidence intervals.

An outlier is excluded if `find_outliers` separates it from the tail of the errors, and the fit to
the other units makes it too improbable to occur in a sample of this size.
"""

import math
from typing import NamedTuple

import numpy as np

from calibrant.kernels.arrays import Floats, Int32s, Int64s
from calibrant.kernels.jit import inline, kernel
from calibrant.stats.ece import MAX_GROUP_COUNT, T_QUANTILES
from calibrant.stats.outliers import SIGNIFICANCE, find_outliers

#: A large sample is warm-started from a fit to about this many evenly spaced units.
_SUBSAMPLE_SIZE = 4_000
#: A fit that gains fewer nats per unit over a uniform guess has no signal, unless it is precise.
_MIN_GAIN = 0.01
_MAX_STEP_RATIO = 8.0
_NO_SIGNAL_NOTE = "confident predictions are right no more often than others"


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval, or a `note` on why there is none.

    `outliers` has the indexes of the units that it excludes.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str | None = None
    outliers: Int64s = np.empty(0, np.int64)

    @property
    def is_precise(self) -> bool:
        """Whether the margin of error of log(`value`) is under 1: 1 / `value` is clearly not 0."""
        return bool(self.value and self.high and self.high < math.e * self.value)


def fit_temperature(logits: Floats, labels: Int32s) -> Estimate:
    """Return the T that minimises the NLL of ``softmax(logits / T)``.

    `logits` has shape (units, classes). The units must be in time order for the interval to allow
    for serial dependence.
    """
    if len(labels) == 0:
        return Estimate()
    if labels.min() == labels.max():
        return Estimate(note="every outcome is the same class")
    shifted_logits, margins = np.empty_like(logits), np.empty(len(labels))
    _shift_logits(logits, labels, shifted_logits, margins)
    if len(outliers := find_outliers(margins, is_power_law=False)):
        estimate = _fit_shifted_logits(np.delete(shifted_logits, outliers, axis=0))
        if estimate.value and _is_improbable(margins[outliers[-1]] / estimate.value, len(labels)):
            return estimate._replace(outliers=outliers)
    return _fit_shifted_logits(shifted_logits)


def fit_scale(z: Floats) -> Estimate:
    """Return the RMS of the standardised residuals `z`, which minimises the Gaussian NLL.

    No scale changes a std of 0. Its `z` is NaN, which is ignored, or infinite, which is an outlier.
    """
    if len(z) == 0:
        return Estimate()
    magnitudes = np.abs(z)
    is_finite, outliers = np.isfinite(z), np.flatnonzero(magnitudes == math.inf)
    if not is_finite.any():
        return Estimate(note="every std is 0", outliers=outliers)
    magnitudes = magnitudes[is_finite]
    if len(candidates := find_outliers(magnitudes, is_power_law=True)):
        estimate = _fit_magnitudes(np.delete(magnitudes, candidates))
        ratio = float(magnitudes[candidates[-1]]) / (estimate.value or math.inf)
        if _is_improbable(ratio * ratio / 2, len(magnitudes)):
            return estimate._replace(outliers=np.r_[outliers, is_finite.nonzero()[0][candidates]])
    return _fit_magnitudes(magnitudes)._replace(outliers=outliers)


def _is_improbable(nll: float, unit_count: int) -> bool:
    return nll > math.log(unit_count / SIGNIFICANCE)


def _fit_shifted_logits(shifted_logits: Floats) -> Estimate:
    """Fit a temperature to the output of `_shift_logits`."""
    unit_count, class_count = shifted_logits.shape
    label_logits = shifted_logits[:, 0]
    label_sum, logit_sum = float(label_logits.sum()), float(shifted_logits.sum())
    if logit_sum == 0:
        return Estimate(note="the temperature makes no difference to these predictions")
    # The NLL is convex in the inverse temperature `beta`, so its gradients at 0 and at infinity,
    # which is `-label_sum`, decide whether it has a minimum.
    initial_gradient = (logit_sum - label_sum) / class_count - label_sum
    if initial_gradient >= 0:
        return Estimate(note=_NO_SIGNAL_NOTE)
    if label_sum == 0:
        return Estimate(note="no prediction was wrong, so a lower temperature is always better")
    beta = int(np.count_nonzero(label_logits)) / -label_sum  # a calibrated margin is about 1
    group_gradients = np.empty(min(MAX_GROUP_COUNT, unit_count))
    if (stride := unit_count // _SUBSAMPLE_SIZE) > 3:
        beta = 1 / (_fit_shifted_logits(shifted_logits[::stride].copy()).value or 1 / beta)
    beta, curvature = _minimise_nll(shifted_logits, beta, group_gradients)
    if not curvature > 0:
        return Estimate(note=_NO_SIGNAL_NOTE)
    factor = _compute_confidence_multiplier(group_gradients, curvature * beta**2, 1 / beta)
    estimate = Estimate(1 / beta, 1 / beta / factor, factor / beta)
    has_signal = estimate.is_precise or -initial_gradient * beta / 2 > _MIN_GAIN * unit_count
    return estimate if has_signal else Estimate(note=_NO_SIGNAL_NOTE)


def _fit_magnitudes(magnitudes: Floats) -> Estimate:
    """Fit a scale to finite absolute residuals."""
    unit_count, max_magnitude = len(magnitudes), float(magnitudes.max())
    if max_magnitude == 0:
        return Estimate(note="every outcome equals its forecast")
    squares = np.square(magnitudes / max_magnitude)
    mean_square = float(squares.mean())
    scale = max_magnitude * math.sqrt(mean_square)
    if unit_count == 1:
        return Estimate(scale)
    group_count = min(MAX_GROUP_COUNT, unit_count)
    group_starts = np.arange(group_count) * unit_count // group_count
    group_gradients = np.add.reduceat(squares / mean_square - 1, group_starts)
    factor = _compute_confidence_multiplier(group_gradients, 2.0 * unit_count, 1.0)
    return Estimate(scale, scale / factor, scale * factor)


def _compute_confidence_multiplier(
    group_gradients: Floats, curvature: float, gradient_scale: float
) -> float:
    """Return the f for which [estimate / f, estimate * f] is a 95% confidence interval.

    The variance is the larger of the cluster-robust (sandwich) estimate and the model-based one.
    The clusters are groups of consecutive units, so serial dependence widens the interval.

    Args:
        group_gradients: Divided by `gradient_scale`, each group's first derivative of the NLL
            with respect to log(estimate), up to sign.
        curvature: The second derivative of the total NLL with respect to log(estimate).
    """
    group_count = len(group_gradients)
    square_sum = float(group_gradients @ group_gradients) / gradient_scale**2
    variance = max(square_sum * group_count / (group_count - 1), curvature)
    return math.exp(min(T_QUANTILES[group_count] * math.sqrt(variance) / curvature, 10))


@kernel
def _shift_logits(logits: Floats, labels: Int32s, shifted_logits: Floats, margins: Floats) -> None:
    """Write each logit minus its row's maximum to `shifted_logits`, in a different order.

    Column 0 is the label's. The other columns are all the classes except the top one, whose
    shifted logit is 0 and needs no `exp`. `margins` receives the top logit minus the label's.
    """
    for i in range(len(logits)):
        top_class = 0
        for k in range(1, logits.shape[1]):
            top_class = k if logits[i, k] > logits[i, top_class] else top_class
        for k in range(logits.shape[1]):
            shifted_logits[i, k] = max(logits[i, k] - logits[i, top_class], -1e100)
        label_logit = shifted_logits[i, labels[i]]
        shifted_logits[i, top_class], shifted_logits[i, 0] = shifted_logits[i, 0], label_logit
        margins[i] = -label_logit


@kernel
def _minimise_nll(
    shifted_logits: Floats, beta: float, group_gradients: Floats
) -> tuple[float, float]:
    """Minimise the NLL over the inverse temperature, starting from `beta`.

    The NLL is convex in `beta`, so this is Newton's method, safeguarded by bisection.

    Returns:
        The optimum, which must exist, and the NLL's second derivative there.
    """
    low, high, curvature = 0.0, math.inf, 0.0
    for _ in range(300):
        gradient, curvature = _compute_nll_derivatives(shifted_logits, beta, group_gradients)
        if gradient == 0:
            break
        if gradient > 0:
            high = beta
        else:
            low = beta
        step = gradient / curvature
        if abs(step) < 1e-5 * beta:  # Convergence is quadratic: this step leaves about 1e-10.
            return beta - step, curvature
        beta = min(max(beta - step, beta / _MAX_STEP_RATIO), beta * _MAX_STEP_RATIO)
        if not low < beta < high:
            beta = math.sqrt(low * high)
    return beta, curvature


@inline
def _compute_nll_derivatives(
    shifted_logits: Floats, beta: float, group_gradients: Floats
) -> tuple[float, float]:
    """Return the first and second derivatives of the total NLL with respect to `beta`.

    `group_gradients` receives the first derivative of each group of consecutive units.
    """
    unit_count, class_count = shifted_logits.shape
    group_count = len(group_gradients)
    gradient, curvature = 0.0, 0.0
    for group in range(group_count):
        group_gradient = 0.0
        for i in range(group * unit_count // group_count, (group + 1) * unit_count // group_count):
            weight_sum, logit_sum, square_sum = 1.0, 0.0, 0.0
            for k in range(1, class_count):
                logit = shifted_logits[i, k]
                weight = math.exp(beta * logit)
                weight_sum += weight
                logit_sum += weight * logit
                square_sum += weight * logit * logit
            mean = logit_sum / weight_sum
            group_gradient += mean - shifted_logits[i, 0]
            curvature += max(square_sum / weight_sum - mean * mean, 0.0)
        group_gradients[group] = group_gradient
        gradient += group_gradient
    return gradient, curvature
