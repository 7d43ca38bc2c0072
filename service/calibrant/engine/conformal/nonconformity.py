"""The nonconformity score, uncertainty and error of each forecast."""

import math

import numpy as np

from calibrant.engine.tasks import Task
from calibrant.engine.units import ClassForecast, Forecast, UnitTransitions
from calibrant.kernels.arrays import Floats, Struct, Structs
from calibrant.kernels.jit import inline, kernel
from calibrant.stats.score_functions import get_interval_location

# The kinds of score. They are not comparable, so each has its own thresholds.

#: Of a class, a point, or a forecast with a positive and finite spread.
REGULAR = 0
#: The error of a forecast whose std or width is 0, in the outcome's units.
ZERO_SPREAD = 1
#: The signed distance of the outcome beyond the only finite bound, in the outcome's units.
ONE_SIDED = 2
#: A forecast with no finite bound has no score and no thresholds.
UNBOUNDED = SCORE_KIND_COUNT = 3

#: `score` and `error` are undefined for a transition without an outcome.
NONCONFORMITY = np.dtype(
    [
        ("score", "f8"),  # -log p of the true class, or (outcome - location) / scale
        ("location", "f8"),  # these two are only for numbers
        ("scale", "f8"),  # finite and not 0; it is -1 if only the lower bound is finite
        ("uncertainty", "f8"),  # 1 - confidence, the std, or the width of the primary interval
        ("error", "f8"),  # 1 if the top class is wrong, or the absolute error; may not be finite
        ("kind", "i8"),
    ]
)

#: Added to the threshold of a set, so that classes whose probabilities differ only by rounding are
#: included together.
SET_TIE_MARGIN = 1e-12

#: Scores are clipped to this magnitude, so that their sums stay finite.
_MAX_SCORE = 1e100


def compute_nonconformity(task: Task, transitions: UnitTransitions, forecast: Forecast) -> Structs:
    """Return the `NONCONFORMITY` of each transition."""
    metadata = transitions.metadata
    result = np.empty(len(metadata), NONCONFORMITY)
    if isinstance(forecast, ClassForecast):
        _score_classes(metadata, forecast.p, forecast.log_p, result)
        return result
    if task.has_raw_conformal_scores:
        location_scale = transitions.values
    elif task.primary_interval:
        location_scale = np.empty((len(metadata), 2))
        _standardize_intervals(forecast.quantiles, *task.primary_interval[1:], location_scale)
    else:
        location_scale = np.empty((len(metadata), 2))
        location_scale[:, 0], location_scale[:, 1] = forecast.centre, forecast.spread
    centre, spread, factor = forecast.centre, forecast.spread, task.uncertainty_factor
    _score_numbers(metadata, location_scale, centre, spread, factor, result)
    return result


@inline
def compute_endpoints(nonconformity: Struct, thresholds: Structs) -> tuple[float, float]:
    """Return the outcomes at which the score of a number reaches its thresholds, by side."""
    if nonconformity.kind == UNBOUNDED:
        return math.inf, -math.inf
    location, scale = nonconformity.location, nonconformity.scale
    return location + scale * thresholds[0].value, location - scale * thresholds[1].value


@kernel
def _score_classes(transitions: Structs, p: Floats, log_p: Floats, result: Structs) -> None:
    for i in range(len(transitions)):
        top_class = 0
        for k in range(1, p.shape[1]):
            top_class = k if p[i, k] > p[i, top_class] else top_class
        label = 0 if math.isnan(transitions[i].outcome) else int(transitions[i].outcome)
        result[i].score = min(-log_p[i, label], _MAX_SCORE)
        result[i].uncertainty = 1.0 - p[i, top_class]
        result[i].error = top_class != label
        result[i].kind = REGULAR


@kernel
def _standardize_intervals(
    quantiles: Floats, lower_column: int, upper_column: int, location_scale: Floats
) -> None:
    """The scale is half the width, negated if the upper bound is infinite."""
    for i in range(len(quantiles)):
        lower, upper = quantiles[i, lower_column], quantiles[i, upper_column]
        location_scale[i, 0] = get_interval_location(lower, upper)
        location_scale[i, 1] = (upper - lower) / 2 if upper < math.inf else -math.inf


@kernel
def _score_numbers(
    transitions: Structs,
    location_scale: Floats,
    centre: Floats,
    spread: Floats,
    uncertainty_factor: float,
    result: Structs,
) -> None:
    for i in range(len(transitions)):
        unit, outcome = result[i], transitions[i].outcome
        unit.location, unit.scale = location_scale[i, 0], location_scale[i, 1]
        unit.uncertainty = spread[i] * uncertainty_factor
        if not math.isfinite(unit.location):
            unit.kind, unit.scale = UNBOUNDED, 1.0
        elif math.isinf(unit.scale):
            unit.kind, unit.scale = ONE_SIDED, math.copysign(1.0, unit.scale)
        elif unit.scale == 0:
            unit.kind, unit.scale = ZERO_SPREAD, 1.0
        else:
            unit.kind = REGULAR
        unit.score = min(max((outcome - unit.location) / unit.scale, -_MAX_SCORE), _MAX_SCORE)
        unit.error = abs(outcome - centre[i])
