"""The hypotheses that the charts test, and the effect size that each one estimates.

`sums` is a `CHART_STATE` or `CHECK_STATE` of `stats.cusum`; both hold score sums over recent units.
A check of numbers does not apply to every unit, so it derives its unit count from the information.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.detect.signals import (
    ClassBias,
    Distortion,
    Evidence,
    ForecastBias,
    StaleFactor,
    WrongCoverage,
)
from calibrant.kernels.arrays import Struct
from calibrant.report import AlertKind
from calibrant.settings import MAX_FACTOR
from calibrant.stats.temperature_grid import compute_end_z_score, find_best_ratio

#: A suggestion is provisional until it rests on this many effectively independent units.
_MIN_EFFECTIVE_UNITS = 1_000
#: Predictions count as informative once a uniform guess is rejected by this many standard errors.
_REJECTION_Z_SCORE = 3.0


class Check(ABC):
    kind: ClassVar[AlertKind]

    def compute_gain(self, sums: Struct) -> float:
        """Estimate the log likelihood, in nats, that correcting this fault would gain."""
        return float(sums["score_sum"] ** 2 / (2 * sums["information_sum"] + 1))

    @abstractmethod
    def build_evidence(self, sums: Struct, is_up: bool, dependence: float) -> Evidence:
        """Describe the fault.

        Args:
            sums: The sums since the drift began.
            is_up: Whether the scores are too high rather than too low.
            dependence: The factor by which dependence inflates the variance of `sums`.
        """


class FactorCheck(Check):
    """Tests the deployed temperature or scale."""

    name: ClassVar[Literal["temperature", "scale"]]

    def __init__(self, calibration: Calibration) -> None:
        self._deployed: float = getattr(calibration, self.name)
        self._has_curve = calibration.curve is not None

    @abstractmethod
    def _estimate_ratio(self, sums: Struct) -> float | None:
        """Return the best factor divided by the deployed one."""

    def _is_beyond_range(self, sums: Struct, is_up: bool, dependence: float) -> bool:
        """Return whether a best factor exists, given that `estimate_factor` finds none."""
        return False

    def _may_be_uninformative(self, sums: Struct, dependence: float) -> bool:
        return False

    def _count_units(self, sums: Struct) -> float:
        return float(sums["unit_count"])

    def estimate_factor(self, sums: Struct) -> float | None:
        """Return the best factor for raw rows to three digits, or None if there is none."""
        ratio = self._estimate_ratio(sums) if self._count_units(sums) else None
        if ratio is None or self._has_curve:
            return None
        best = self._deployed * ratio
        return float(f"{best:.3g}") if 1 / MAX_FACTOR <= best <= MAX_FACTOR else None

    def build_evidence(self, sums: Struct, is_up: bool, dependence: float) -> StaleFactor:
        return StaleFactor(
            name=self.name,
            is_overconfident=is_up,
            deployed=self._deployed,
            suggested=self.estimate_factor(sums),
            has_curve=self._has_curve,
            may_be_uninformative=is_up and self._may_be_uninformative(sums, dependence),
            is_beyond_range=self._is_beyond_range(sums, is_up, dependence),
            is_provisional=bool(self._count_units(sums) < _MIN_EFFECTIVE_UNITS * dependence),
        )


class TemperatureCheck(FactorCheck):
    kind = "stale_temperature"
    name = "temperature"

    def _estimate_ratio(self, sums: Struct) -> float | None:
        return find_best_ratio(sums["gradients"] + sums["observed_sum"])

    def _may_be_uninformative(self, sums: Struct, dependence: float) -> bool:
        return not self._is_beyond_range(sums, True, dependence)

    def _is_beyond_range(self, sums: Struct, is_up: bool, dependence: float) -> bool:
        z = compute_end_z_score(sums["gradients"] + sums["observed_sum"], is_infinite_end=is_up)
        return z < -_REJECTION_Z_SCORE * math.sqrt(dependence)


class ScaleCheck(FactorCheck):
    kind = "stale_scale"
    name = "scale"

    def _count_units(self, sums: Struct) -> float:
        return float(sums["information_sum"]) / 2

    def _estimate_ratio(self, sums: Struct) -> float:
        return math.sqrt(sums["observed_sum"] / self._count_units(sums))

    def compute_gain(self, sums: Struct) -> float:
        variance = max(self._estimate_ratio(sums) ** 2, 1e-6)
        return self._count_units(sums) * (variance - 1 - math.log(variance)) / 2


class BiasCheck(Check):
    """Tests the mean standardised residual of Gaussian forecasts."""

    kind = "bias"

    def compute_gain(self, sums: Struct) -> float:
        return float(sums["observed_sum"] ** 2 / (2 * sums["information_sum"]))

    def build_evidence(self, sums: Struct, is_up: bool, dependence: float) -> ForecastBias:
        mean_residual = sums["observed_sum"] / sums["information_sum"]
        return ForecastBias(is_too_low=is_up, mean_residual=mean_residual)


@dataclass
class ClassBiasCheck(Check):
    """Tests the frequency of one class."""

    kind = "bias"
    label: str

    def compute_gain(self, sums: Struct) -> float:
        # With a rare class a temperature fits equally well, and is preferred as it can be deployed.
        return 0.8 * super().compute_gain(sums)

    def build_evidence(self, sums: Struct, is_up: bool, dependence: float) -> ClassBias:
        observed = sums["observed_sum"] / sums["unit_count"]
        predicted = observed - sums["score_sum"] / sums["unit_count"]
        return ClassBias(is_too_low=is_up, label=self.label, observed=observed, predicted=predicted)


class DistortionCheck(Check):
    """Tests the curvature of the reliability diagram that remains after a temperature."""

    kind = "high_ece"

    def build_evidence(self, sums: Struct, is_up: bool, dependence: float) -> Distortion:
        return Distortion(is_top_overconfident=is_up)


@dataclass
class CoverageCheck(Check):
    """Tests the miss rate of the model's own intervals at `level`, except those of zero width."""

    kind = "coverage"
    level: float
    null_miss_rate: float

    def estimate_coverage(self, sums: Struct) -> float | None:
        """Return the fraction of the checked units that were covered, if there are any."""
        unit_count = self._count_units(sums)
        return max(0.0, 1 - float(sums["observed_sum"]) / unit_count) if unit_count else None

    def _count_units(self, sums: Struct) -> float:
        return float(sums["information_sum"]) / (self.null_miss_rate * (1 - self.null_miss_rate))

    def build_evidence(self, sums: Struct, is_up: bool, dependence: float) -> WrongCoverage:
        return WrongCoverage(
            is_overconfident=is_up,
            level=self.level,
            observed=self.estimate_coverage(sums) or 0.0,
            has_zero_spread=isinstance(self, ZeroSpreadCheck),
        )


class ZeroSpreadCheck(CoverageCheck):
    """Tests the miss rate of the forecasts whose width or std is 0."""

    def _count_units(self, sums: Struct) -> float:
        return float(sums["observed_sum"] - sums["score_sum"]) / self.null_miss_rate
