"""The deployed parameters that turn a raw prediction into a calibrated one.

They apply in this order: the pooling head, the curve, then the temperature or scale.
"""

import reprlib
from typing import Any, Self

import numpy as np
from pydantic import Field, ValidationError
from scipy.special import ndtri

from calibrant.engine.calibrate.curves import AnyCurve, BoundedFloat, ClassCurve, NumberCurve
from calibrant.engine.units import POOLING_FEATURES, UnitTransitions
from calibrant.errors import Invalid
from calibrant.kernels.arrays import Bools, Floats
from calibrant.settings import Factor, Settings, StrictModel, convert_validation_error
from calibrant.stats.curves import interpolate_quantiles
from calibrant.stats.probability import apply_temperature
lazy from calibrant.engine.tasks import Task

#: Fields that `GET ../calibration` adds. A deploy accepts them, so that its body can be put back.
_READ_ONLY_FIELDS = ("task", "method", "conformal")


class PoolingHead(StrictModel):
    """An event logit is the dot product of `weights` and `POOLING_FEATURES`, plus `intercept`."""

    weights: tuple[BoundedFloat, ...] = Field(
        min_length=len(POOLING_FEATURES), max_length=len(POOLING_FEATURES)
    )
    intercept: BoundedFloat = 0.0


class Calibration(StrictModel):
    temperature: Factor = 1.0
    scale: Factor = 1.0
    curve: AnyCurve | None = Field(None, discriminator="method")
    pooling: PoolingHead | None = None
    abstain_threshold: float | None = Field(None, ge=0, strict=True)
    """The abstention threshold to use instead of freezing `abstain.quantile` from units."""

    @property
    def method(self) -> str:
        if self.curve is not None:
            return self.curve.method
        return "temperature" if self.scale == 1 else "scale"

    def get_factor(self, task: Task) -> float | None:
        """Return the task's temperature or scale, or None if it has none or a curve is deployed."""
        return getattr(self, task.factor_name) if task.factor_name and not self.curve else None

    def has_same_forecasts(self, other: Calibration) -> bool:
        """Return whether `other` differs at most in its abstention threshold."""
        return self == other.model_copy(update={"abstain_threshold": self.abstain_threshold})

    def replace_factors(self, settings: Settings) -> Calibration:
        """Return a calibration with the factors of `settings`, this pooling head and no curve."""
        return Calibration(
            temperature=settings.temperature, scale=settings.scale, pooling=self.pooling
        )

    def parse_replacement(self, body: object, task: Task | None) -> Self:
        """Parse a deploy's `body`, or raise `Invalid`. `pooling` is kept unless `body` has it."""
        if not isinstance(body, dict):
            raise Invalid(
                f"calibration: got {reprlib.repr(body)}, "
                'expected an object such as {"temperature": 2.4}'
            )
        fields = {name: value for name, value in body.items() if name not in _READ_ONLY_FIELDS}
        try:
            new = self.model_validate({"pooling": self.pooling, **fields})
        except ValidationError as error:
            raise convert_validation_error(error) from None
        valid_methods = (new.method,) if new.curve else ("temperature", "scale", "none")
        if (method := body.get("method", valid_methods[0])) not in valid_methods:
            raise Invalid(
                f"method: {reprlib.repr(method)} does not match `curve`, expected "
                f"{' or '.join(valid_methods)}; omit `method`, or give its curve"
            )
        return new if task is None else new.validate_for_task(task)

    def validate_for_task(self, task: Task) -> Self:
        """Return `self`, or raise `Invalid` if a field does not apply to `task`."""
        for factor in ("temperature", "scale"):
            if (value := getattr(self, factor)) != 1 and task.factor_name != factor:
                raise Invalid(f"{factor}: got {value}, but {task.name} predictions have none")
        if self.pooling and not task.class_count:
            raise Invalid(f"pooling: applies only to class predictions, not {task.name} ones")
        if self.curve and not isinstance(self.curve, task.curve_types):
            raise Invalid(f"curve: {self.method} does not apply to {task.name} predictions")
        if self.curve and not self.curve.matches_layout(task.layout):
            raise Invalid(
                f"curve: the shape of this {self.method} curve does not match predictions of "
                f"{task.layout.width} number(s)"
            )
        return self

    def to_json(self, task: Task | None) -> dict[str, Any]:
        """Return the fields that apply to `task`, as JSON that `parse_replacement` accepts."""
        fields = self.model_dump(mode="json", exclude_none=True)
        if task is None:
            return {"method": self.method, **fields}
        for unused_factor in {"temperature", "scale"} - {task.factor_name}:
            del fields[unused_factor]
        return {"method": self.method if self.curve else task.factor_name or "none", **fields}

    def apply_pooling_head(self, transitions: UnitTransitions) -> UnitTransitions:
        """Return `transitions` with the pooling head's logits as values, if there is a head."""
        if self.pooling is None or not len(transitions.summary):
            return transitions
        logits = (transitions.summary * self.pooling.weights).sum(axis=2) + self.pooling.intercept
        return transitions._replace(values=logits, is_logit=np.ones(len(logits), np.bool_))

    def calibrate_probabilities(self, values: Floats, is_logit: Bools) -> tuple[Floats, Floats]:
        """Return the calibrated class probabilities and their logarithms."""
        if self.curve and isinstance(self.curve, ClassCurve):
            values, is_logit = self.curve.apply(values, is_logit)
        return apply_temperature(values, is_logit, self.temperature)

    def calibrate_residuals(self, z: Floats) -> Floats:
        """Map raw standardised residuals to calibrated ones, which should be standard normal."""
        return (self._number_curve.to_normal(z) if self._number_curve else z) / self.scale

    def uncalibrate_residuals(self, z: Floats) -> Floats:
        """Map calibrated standardised residuals to raw ones, inverting `calibrate_residuals`."""
        scaled = z * self.scale
        return self._number_curve.to_raw(scaled) if self._number_curve else scaled

    def calibrate_quantiles(self, values: Floats, levels: tuple[float, ...]) -> Floats:
        """Return the calibrated quantiles at `levels`, given the raw ones in `values`.

        A row with an infinite quantile cannot be interpolated, and is unchanged.
        """
        if not self._number_curve:
            return values
        with np.errstate(invalid="ignore"):
            mapped = interpolate_quantiles(
                values, levels, self.uncalibrate_residuals(ndtri(levels))
            )
        is_unbounded = np.isinf(values[:, -1] - values[:, 0])
        mapped[is_unbounded] = values[is_unbounded]
        return mapped

    @property
    def _number_curve(self) -> NumberCurve | None:
        return self.curve if self.curve and isinstance(self.curve, NumberCurve) else None
