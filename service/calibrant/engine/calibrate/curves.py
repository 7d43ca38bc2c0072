"""Calibration curves: the methods that have more parameters than one factor.

To add one, subclass `ClassCurve` or `NumberCurve` and add it to `AnyCurve`. It is then fitted,
compared, deployed, stored and exported to devices like the others.
"""

from abc import abstractmethod
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import Field, model_validator
from scipy.special import log_expit, logit

from calibrant.engine.rows import Layout
from calibrant.kernels.arrays import Bools, Floats
from calibrant.settings import MAX_CLASSES, StrictModel
from calibrant.stats import curves
from calibrant.stats.probability import MIN_PROBABILITY, apply_temperature, convert_to_logits

_MAX_PARAMETER = 1e6
BoundedFloat = Annotated[float, Field(ge=-_MAX_PARAMETER, le=_MAX_PARAMETER, strict=True)]
Probability = Annotated[float, Field(ge=0, le=1, strict=True)]

_MAX_KNOT_COUNT = 10_000
_MAX_LOGIT = 1e100
#: A fit needs this many outcomes of each class, or in the tail beyond each quantile level.
_MIN_OUTCOME_COUNT = 5
_GAUSSIAN_LEVELS = (0.005, 0.025, 0.05, 0.1, 0.16, 0.25, 0.5, 0.75, 0.84, 0.9, 0.95, 0.975, 0.995)


class DegenerateFitError(Exception):
    """The method cannot be fitted to the units. The message is the `note` of the fit report."""


class Curve(StrictModel):
    min_unit_count: ClassVar[int]

    @classmethod
    def get_method_name(cls) -> str:
        return str(cls.model_fields["method"].default)

    @classmethod
    @abstractmethod
    def fit(cls, layout: Layout, values: Floats, is_logit: Bools, outcome: Floats) -> Self:
        """Fit raw predictions to their outcomes, or raise `DegenerateFitError`."""

    @abstractmethod
    def matches_layout(self, layout: Layout) -> bool:
        """Return whether the curve's shape matches `layout`, whose task accepts this type."""


class ClassCurve(Curve):
    """A one-vs-rest curve for each class, or for two classes one for the positive class."""

    @abstractmethod
    def apply(self, values: Floats, is_logit: Bools) -> tuple[Floats, Bools]:
        """Return the calibrated `values` and `is_logit`, in the same shapes."""


class NumberCurve(Curve):
    """An invertible map from raw standardised residuals to standard normal ones."""

    @abstractmethod
    def to_normal(self, z: Floats) -> Floats: ...

    @abstractmethod
    def to_raw(self, z: Floats) -> Floats: ...


class Platt(ClassCurve):
    """``sigmoid(slope * log odds + intercept)``, then normalised."""

    min_unit_count = 50

    method: Literal["platt"] = "platt"
    slope: tuple[Annotated[BoundedFloat, Field(gt=0)], ...] = Field(max_length=MAX_CLASSES)
    intercept: tuple[BoundedFloat, ...] = Field(max_length=MAX_CLASSES)

    @classmethod
    def fit(cls, layout: Layout, values: Floats, is_logit: Bools, outcome: Floats) -> Self:
        log_odds = _compute_log_odds(values, is_logit)
        columns = list(zip(log_odds.T, _build_class_masks(layout, outcome), strict=True))
        if any(min(y.sum(), (~y).sum()) < _MIN_OUTCOME_COUNT for _, y in columns):
            raise DegenerateFitError(f"a class has fewer than {_MIN_OUTCOME_COUNT} outcomes")
        if any(x.std() < 1e-9 for x, _ in columns):
            raise DegenerateFitError("a class is always given the same probability")
        is_always_correct = (convert_to_logits(values, is_logit).argmax(axis=1) == outcome).all()
        if is_always_correct or all(x[y].min() > x[~y].max() for x, y in columns):
            raise DegenerateFitError("the predictions separate the outcomes perfectly")
        fits = [curves.fit_platt(x, y) for x, y in columns]
        if any(fit.slope <= 2 * fit.slope_standard_error for fit in fits):
            raise DegenerateFitError(
                "a class is not clearly more frequent when its probability is higher"
            )
        if any(max(fit.slope, abs(fit.intercept)) > _MAX_PARAMETER for fit in fits):
            raise DegenerateFitError("the probabilities of a class hardly vary")
        slope, intercept, _ = zip(*fits, strict=True)
        return cls(slope=slope, intercept=intercept)

    def matches_layout(self, layout: Layout) -> bool:
        return len(self.slope) == len(self.intercept) == layout.width

    def apply(self, values: Floats, is_logit: Bools) -> tuple[Floats, Bools]:
        logits = _compute_log_odds(values, is_logit) * self.slope + self.intercept
        return logits if values.shape[1] == 1 else log_expit(logits), np.ones_like(is_logit)


class Points(StrictModel):
    """The knots of a piecewise linear curve that is constant beyond its ends."""

    raw: tuple[Probability, ...] = Field(min_length=1, max_length=_MAX_KNOT_COUNT)
    calibrated: tuple[Probability, ...] = Field(max_length=_MAX_KNOT_COUNT)

    @model_validator(mode="after")
    def _validate_monotone(self) -> Self:
        _validate_knots(self.raw, self.calibrated, min_step=0)
        return self


class Isotonic(ClassCurve):
    """A non-decreasing curve from raw probability to calibrated, then normalised."""

    min_unit_count = 200

    method: Literal["isotonic"] = "isotonic"
    classes: tuple[Points, ...] = Field(max_length=MAX_CLASSES)

    @classmethod
    def fit(cls, layout: Layout, values: Floats, is_logit: Bools, outcome: Floats) -> Self:
        # Isotonic regression never fails, so use the Platt fit to reject degenerate data.
        Platt.fit(layout, values, is_logit, outcome)
        p = _compute_raw_probabilities(values, is_logit)
        fits = map(curves.fit_isotonic, p.T, _build_class_masks(layout, outcome), strict=True)
        return cls(classes=tuple(Points(raw=x.tolist(), calibrated=y.tolist()) for x, y in fits))

    def matches_layout(self, layout: Layout) -> bool:
        return len(self.classes) == layout.width

    def apply(self, values: Floats, is_logit: Bools) -> tuple[Floats, Bools]:
        p = np.empty_like(values)
        for k, raw in enumerate(_compute_raw_probabilities(values, is_logit).T):
            p[:, k] = np.interp(raw, self.classes[k].raw, self.classes[k].calibrated)
        p = p.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return p if p.shape[1] == 1 else p / p.sum(axis=1, keepdims=True), np.zeros_like(is_logit)


class Map(NumberCurve):
    """A piecewise linear map, extrapolated at the slope from its first knot to its last."""

    min_unit_count = 200

    method: Literal["map"] = "map"
    raw: tuple[BoundedFloat, ...] = Field(min_length=2, max_length=_MAX_KNOT_COUNT)
    calibrated: tuple[BoundedFloat, ...] = Field(max_length=_MAX_KNOT_COUNT)

    @model_validator(mode="after")
    def _validate_invertible(self) -> Self:
        _validate_knots(self.raw, self.calibrated, min_step=1e-9)
        return self

    @classmethod
    def fit(cls, layout: Layout, values: Floats, is_logit: Bools, outcome: Floats) -> Self:
        if layout.width == 1:
            raise DegenerateFitError("a map needs at least two quantiles")
        z = compute_residuals(layout, values, outcome)
        z = z[np.isfinite(z)]
        levels = [
            level
            for level in layout.levels or _GAUSSIAN_LEVELS
            if min(level, 1 - level) * len(z) >= _MIN_OUTCOME_COUNT
        ]
        if len(levels) < 2:
            raise DegenerateFitError("there are too few units for quantiles this far out")
        raw, calibrated = curves.fit_score_map(z, levels)
        try:
            return cls(raw=raw.tolist(), calibrated=calibrated.tolist())
        except ValueError:
            raise DegenerateFitError(
                "the errors hardly vary, or dwarf the stated uncertainty"
            ) from None

    def matches_layout(self, layout: Layout) -> bool:
        return layout.width > 1

    def to_normal(self, z: Floats) -> Floats:
        return curves.interpolate_linear(z, self.raw, self.calibrated)

    def to_raw(self, z: Floats) -> Floats:
        return curves.interpolate_linear(z, self.calibrated, self.raw)


#: Simplest first.
type AnyCurve = Platt | Isotonic | Map
CURVE_TYPES: tuple[type[AnyCurve], ...] = get_args(AnyCurve.__value__)


def compute_residuals(layout: Layout, values: Floats, outcome: Floats) -> Floats:
    """Return the standardised residuals of raw Gaussians, or of two or more quantiles.

    They are not finite where the forecast's spread is 0 or infinite.
    """
    if layout.task != "gaussian":
        return curves.compute_normal_scores(values, layout.levels, outcome)
    with np.errstate(all="ignore"):
        return np.asarray((outcome - values[:, 0]) / values[:, 1])


def _validate_knots(raw: tuple[float, ...], calibrated: tuple[float, ...], min_step: float) -> None:
    if len(raw) != len(calibrated):
        raise ValueError(
            f"raw and calibrated must have equal lengths, got {len(raw)} and {len(calibrated)}"
        )
    for previous, value in pairwise(raw):
        if value - previous <= min_step:
            raise ValueError(f"raw must increase, got {previous} and then {value}")
    for previous, value in pairwise(calibrated):
        if value - previous < min_step:
            requirement = "increase" if min_step else "not decrease"
            raise ValueError(f"calibrated must {requirement}, got {previous} and then {value}")


def _compute_raw_probabilities(values: Floats, is_logit: Bools) -> Floats:
    """Return uncalibrated probabilities in the shape of `values`."""
    return apply_temperature(values, is_logit, 1.0)[0][:, -values.shape[1] :]


def _compute_log_odds(values: Floats, is_logit: Bools) -> Floats:
    if values.shape[1] == 1:
        return convert_to_logits(values, is_logit)[:, 1:].clip(-_MAX_LOGIT, _MAX_LOGIT)
    return np.asarray(
        logit(
            _compute_raw_probabilities(values, is_logit).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        )
    )


def _build_class_masks(layout: Layout, outcome: Floats) -> list[Bools]:
    """Return, for each column of the predictions, a mask of the outcomes of its class."""
    return [outcome == k for k in ([1] if layout.width == 1 else range(layout.width))]
