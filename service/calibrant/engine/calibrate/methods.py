"""Fits each calibration method to labelled units."""

import numpy as np

from calibrant.engine.calibrate.calibration import Calibration, PoolingHead
from calibrant.engine.calibrate.curves import CURVE_TYPES, DegenerateFitError, compute_residuals
from calibrant.engine.tasks import Task
from calibrant.engine.units import UnitTransitions
from calibrant.kernels.arrays import Int64s
from calibrant.stats.calibrators import Estimate, fit_scale, fit_temperature
from calibrant.stats.head import train_head
from calibrant.stats.probability import convert_to_logits

_CURVE_TYPES_BY_METHOD = {curve.get_method_name(): curve for curve in CURVE_TYPES}

#: The minimum sample size of a factor or a pooling head. A curve defines its own.
MIN_UNIT_COUNT = 50


def list_methods(task: Task) -> list[str]:
    """Return the methods that apply to `task`, simplest first."""
    curves = [
        name
        for name, curve in _CURVE_TYPES_BY_METHOD.items()
        if issubclass(curve, task.curve_types)
    ]
    return [task.factor_name, *curves] if task.factor_name else curves


def fit_factor(task: Task, units: UnitTransitions) -> Estimate:
    """Estimate the task's temperature or scale from raw `units`. Empty if it has neither."""
    if task.class_count:
        labels = units.metadata["outcome"].astype(np.int32)
        return fit_temperature(convert_to_logits(units.values, units.is_logit), labels)
    if not task.factor_name:
        return Estimate()
    return fit_scale(compute_residuals(task.layout, units.values, units.metadata["outcome"]))


def find_outlier_units(task: Task, units: UnitTransitions) -> Int64s:
    """Return the indexes of the raw `units` that every method's fit excludes."""
    if task.factor_name or not task.curve_types or task.layout.width == 1:
        return fit_factor(task, units).outliers
    return fit_scale(
        compute_residuals(task.layout, units.values, units.metadata["outcome"])
    ).outliers


def require_sample_size(method: str, units: UnitTransitions) -> None:
    """Raise `DegenerateFitError` if `units` are too few to deploy a fit of `method`."""
    curve_type = _CURVE_TYPES_BY_METHOD.get(method)
    min_count = curve_type.min_unit_count if curve_type else MIN_UNIT_COUNT
    _require_count(min_count, len(units.metadata), "units")


def fit_method(
    method: str, task: Task, head: PoolingHead | None, units: UnitTransitions
) -> Calibration:
    """Fit `method` to `units` that `head` has already pooled, or raise `DegenerateFitError`."""
    if curve_type := _CURVE_TYPES_BY_METHOD.get(method):
        curve = curve_type.fit(task.layout, units.values, units.is_logit, units.metadata["outcome"])
        return Calibration(curve=curve, pooling=head)
    value, low, high, note, _ = estimate = fit_factor(task, units)
    if value is None or low is None or high is None:
        raise DegenerateFitError(note or "too few units have a positive std")
    if not estimate.is_precise:
        raise DegenerateFitError(f"these units allow any {method} from {low:.3g} to {high:.3g}")
    try:
        return Calibration.model_validate({method: value, "pooling": head})
    except ValueError:
        raise DegenerateFitError(f"a {method} of {value:.3g} is out of range") from None


def fit_head(units: UnitTransitions, min_event_count: int) -> PoolingHead:
    """Train learned pooling, or raise `DegenerateFitError`. A single step is a one-step event."""
    event_count = int(units.metadata["pooled"].sum())
    _require_count(min_event_count, event_count, "events to learn the pooling from")
    labels = units.metadata["outcome"].astype(np.int32)
    if labels.min() == labels.max():
        raise DegenerateFitError("every outcome is the same class")
    weights, intercept = train_head(units.summary, labels)
    return PoolingHead(weights=weights.tolist(), intercept=intercept)


def _require_count(min_count: int, count: int, noun: str) -> None:
    if count < min_count:
        raise DegenerateFitError(f"it takes at least {min_count} {noun}, and there are {count}")
