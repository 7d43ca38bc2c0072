"""The checks that apply to each task, with their tolerances and thresholds."""

import math
from abc import ABC, abstractmethod
from statistics import NormalDist

import numpy as np

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.detect.cusum import scoring
from calibrant.engine.detect.cusum.checks import (
    BiasCheck,
    Check,
    ClassBiasCheck,
    CoverageCheck,
    DistortionCheck,
    ScaleCheck,
    TemperatureCheck,
    ZeroSpreadCheck,
)
from calibrant.engine.detect.cusum.scoring import UNIT_FEATURES, UnitScores
from calibrant.engine.state import Persistent
from calibrant.engine.tasks import Task
from calibrant.engine.units import ClassForecast, NumberForecast, UnitBatch
from calibrant.kernels.arrays import Structs
from calibrant.stats.cusum import CHECK_CONFIG, DOWN, LARGE_DRIFT_CHART
from calibrant.stats.score_functions import REGRESSION_SUMS, SCORE

#: The value of `alerts.tolerance` for which the score tolerances below are given. A score
#: tolerance bounds the mean score divided by its variance.
_BASE_TOLERANCE = 1.15
_FACTOR_TOLERANCES = 0.16, 0.11  # of a temperature or scale: up, down
_BIAS_TOLERANCE = _COVERAGE_TOLERANCE = 0.25
_DISTORTION_TOLERANCE = 0.4
#: The thresholds of the small- and medium-drift charts, in nats.
_THRESHOLDS = np.array([6.0, 11.0])
#: Only the scale check has a large-drift chart.
_LARGE_DRIFT_THRESHOLD = 60.0
#: A std of 0 is tested as an interval of zero width at this level.
_ZERO_STD_LEVEL = 0.9
#: With more classes than this, their frequencies are checked only in the overall scope.
_MAX_SEGMENT_CLASS_CHECKS = 10


class CheckSet(Persistent, ABC):
    """A task's checks. The first is the main check, to which `alerts.tolerance` refers.

    Attributes:
        checks: One for each column of scores. The main check appears twice if its two directions
            have separate scores.
        configs: The `CHECK_CONFIG` of each of `checks`.
        null_ratio: `tolerance` divided by `_BASE_TOLERANCE`, and at least 1. Each direction of the
            main check is tested against the forecast rescaled by this ratio in that direction.
            Unlike a larger score tolerance, that means the same for any distribution of forecasts.
    """

    def __init__(self, tolerance: float) -> None:
        self.checks: list[Check] = []
        self.configs: Structs = np.zeros(0, CHECK_CONFIG)
        self.null_ratio = max(1.0, tolerance / _BASE_TOLERANCE)
        self._relative_tolerance = math.log(tolerance) / math.log(_BASE_TOLERANCE)

    @property
    def segment_check_count(self) -> int:
        """How many of `checks`, from the first, also run in each segment."""
        return len(self.checks)

    @abstractmethod
    def compute_scores(self, units: UnitBatch) -> UnitScores: ...

    def _allocate_outputs(self, row_count: int) -> tuple[Structs, Structs]:
        """Return uninitialised `UnitScores.features` and `UnitScores.scores`."""
        return np.empty(row_count, UNIT_FEATURES), np.empty((row_count, len(self.checks)), SCORE)

    def _set_main_check(
        self, check: Check, up: float, down: float, *, split_directions: bool = False
    ) -> Structs:
        """Set the first check, with the score tolerances `up` and `down`. Return its configs.

        The directions get separate columns with `split_directions`, or if `null_ratio` is not 1.
        """
        if self.null_ratio == 1:
            up, down = up * self._relative_tolerance, down * self._relative_tolerance
        is_split = split_directions or self.null_ratio != 1
        tolerances = [(up, 0.0), (0.0, down)] if is_split else [(up, down)]
        self.checks = [check] * len(tolerances)
        self.configs = np.zeros(len(tolerances), CHECK_CONFIG)
        self.configs["tolerance"] = tolerances
        self.configs["reference_check"] = range(len(tolerances))
        self.configs["thresholds"][:, :LARGE_DRIFT_CHART] = _THRESHOLDS
        return self.configs

    def _append_checks(self, checks: list[Check], score_tolerance: float) -> Structs:
        """Append a family of checks, with a Bonferroni correction. Return their configs."""
        configs = np.zeros(len(checks), CHECK_CONFIG)
        configs["tolerance"] = score_tolerance * math.sqrt(max(self._relative_tolerance, 1))
        correction = math.log(max(len(checks) / 2, 1))
        configs["thresholds"][:, :LARGE_DRIFT_CHART] = _THRESHOLDS + correction
        self.checks += checks
        self.configs = np.concatenate([self.configs, configs], dtype=CHECK_CONFIG)
        return self.configs[-len(checks) :]

    def _append_zero_spread_check(self, level: float, null_miss_rate: float) -> None:
        """Such forecasts are tested apart, where their exact hits cannot hide others' misses."""
        check = ZeroSpreadCheck(level, null_miss_rate)
        self._append_checks([check], _COVERAGE_TOLERANCE)["tolerance"][:, DOWN] = 0


class ClassCheckSet(CheckSet):
    persistent_fields = ("_regression",)

    def __init__(self, task: Task, calibration: Calibration, tolerance: float) -> None:
        super().__init__(tolerance)
        configs = self._set_main_check(TemperatureCheck(calibration), *_FACTOR_TOLERANCES)
        configs["is_temperature"] = True
        configs = self._append_checks([DistortionCheck()], _DISTORTION_TOLERANCE)
        configs["is_suppressible"] = True
        labels = task.class_labels[1:] if task.class_count == 2 else task.class_labels
        self._append_checks([ClassBiasCheck(str(label)) for label in labels], _BIAS_TOLERANCE)
        self._overall_only_count = len(labels) if len(labels) > _MAX_SEGMENT_CLASS_CHECKS else 0
        self._regression: Structs = np.zeros(1, REGRESSION_SUMS)

    @property
    def segment_check_count(self) -> int:
        return len(self.checks) - self._overall_only_count

    def compute_scores(self, units: UnitBatch) -> UnitScores:
        transitions, forecast = units.transitions.metadata, units.forecast
        assert isinstance(forecast, ClassForecast)
        outputs = self._allocate_outputs(len(transitions))
        scoring.score_classes(
            transitions, forecast.p, forecast.log_p, self.null_ratio, self._regression, *outputs
        )
        return UnitScores(*outputs, forecast.log_p)


class GaussianCheckSet(CheckSet):
    def __init__(self, calibration: Calibration, tolerance: float) -> None:
        super().__init__(tolerance)
        configs = self._set_main_check(ScaleCheck(calibration), *_FACTOR_TOLERANCES)
        configs["thresholds"][:, LARGE_DRIFT_CHART] = _LARGE_DRIFT_THRESHOLD
        self._append_checks([BiasCheck()], _BIAS_TOLERANCE)
        # Dependence shows sooner in the residuals (the bias check) than in their squares.
        self.configs["reference_check"] = len(self.configs) - 1
        self._null_miss_rate = _compute_miss_rate(_ZERO_STD_LEVEL, self.null_ratio)
        self._append_zero_spread_check(_ZERO_STD_LEVEL, self._null_miss_rate)

    def compute_scores(self, units: UnitBatch) -> UnitScores:
        transitions, forecast = units.transitions.metadata, units.forecast
        assert isinstance(forecast, NumberForecast)
        outputs = self._allocate_outputs(len(transitions))
        scoring.score_gaussians(
            transitions, forecast.centre, forecast.spread, forecast.z,
            self.null_ratio, self._null_miss_rate, *outputs,
        )  # fmt: skip
        return UnitScores(*outputs)


class IntervalCheckSet(CheckSet):
    def __init__(self, primary_interval: tuple[float, int, int], tolerance: float) -> None:
        super().__init__(tolerance)
        level, self._lower_column, self._upper_column = primary_interval
        rates = [_compute_miss_rate(level, x) for x in (self.null_ratio, 1 / self.null_ratio)]
        up, down = (CoverageCheck(level, rate) for rate in rates)
        self._set_main_check(up, _COVERAGE_TOLERANCE, _COVERAGE_TOLERANCE, split_directions=True)
        self.checks[DOWN] = down
        self._append_zero_spread_check(level, up.null_miss_rate)
        self._null_miss_rates = np.array(rates)

    def compute_scores(self, units: UnitBatch) -> UnitScores:
        transitions, forecast = units.transitions.metadata, units.forecast
        assert isinstance(forecast, NumberForecast)
        outputs = self._allocate_outputs(len(transitions))
        scoring.score_intervals(
            transitions, forecast.quantiles, self._lower_column, self._upper_column,
            self._null_miss_rates, *outputs,
        )  # fmt: skip
        return UnitScores(*outputs)


def _compute_miss_rate(level: float, scale_ratio: float) -> float:
    """Return an interval's miss rate if errors were normal, and `scale_ratio` times as large."""
    normal = NormalDist()
    return 2 * normal.cdf(normal.inv_cdf((1 - level) / 2) / scale_ratio)


def build_check_set(task: Task, calibration: Calibration, tolerance: float) -> CheckSet | None:
    """Return the checks of `task` at `alerts.tolerance`, or None if it states no uncertainty."""
    if task.factor_name == "temperature":
        return ClassCheckSet(task, calibration, tolerance)
    if task.factor_name == "scale":
        return GaussianCheckSet(calibration, tolerance)
    if task.primary_interval:
        return IntervalCheckSet(task.primary_interval, tolerance)
    return None
