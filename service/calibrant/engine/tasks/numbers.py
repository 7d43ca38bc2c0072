"""Forecasts of a number: points, intervals, quantiles and Gaussians."""

import math
import reprlib
from collections.abc import Iterable
from typing import ClassVar

import numpy as np
from scipy.special import ndtri

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.calibrate.curves import Curve, NumberCurve
from calibrant.engine.rows import Layout
from calibrant.engine.tasks import number_sums as columns
from calibrant.engine.tasks.base import Task, to_finite_or_none
from calibrant.engine.units import Forecast, NumberForecast
from calibrant.errors import Invalid
from calibrant.kernels.arrays import Bools, Floats, Int32s, Structs
from calibrant.kernels.jit import kernel
from calibrant.report import Scores
from calibrant.settings import Settings
from calibrant.stats.batch_means import compute_wilson_interval, estimate_effective_size

_GAUSSIAN_INTERVAL_LEVELS = (0.5, 0.68, 0.8, 0.9, 0.95)


class PointTask(Task):
    """A point forecast, and the base class of the tasks whose forecasts also have quantiles."""

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        if settings.classes is not None:
            raise Invalid(f"classes must not be set for {self.name} forecasts")
        if settings.events.pooling in ("max", "learned"):
            raise Invalid(
                f"events.pooling: {settings.events.pooling!r} needs classes; "
                f"{self.name} forecasts are pooled by mean or last"
            )
        self.quantile_levels = self._get_quantile_levels(settings)
        self.intervals = _find_central_intervals(self.quantile_levels)
        self.set_target_coverage(settings.coverage)
        self._taus = np.array(self.quantile_levels, np.float64)
        self._interval_bounds = np.array(list(self.intervals.values()), np.int32).reshape(-1, 2)
        level_count = len(self.intervals) + len(self.quantile_levels)
        self.sum_count = columns.FIRST_LEVEL_COLUMN + columns.SUMS_PER_LEVEL * level_count
        self.core_sum_count = self.sum_count

    def _get_quantile_levels(self, settings: Settings) -> tuple[float, ...]:
        return ()

    def _parse_default_outcome(self, value: bool | int | float | str) -> float:
        if isinstance(value, str) or abs(value) > 1e100:
            raise Invalid(
                f"outcomes.default: {reprlib.repr(value)} must be a number in [-1e100, 1e100] "
                f"for {self.name} forecasts"
            )
        return float(value)

    def compute_forecast(
        self, values: Floats, is_logit: Bools, outcome: Floats, calibration: Calibration
    ) -> NumberForecast:
        centre = values[:, 0].copy()
        quantiles = np.empty((len(values), 0))
        return NumberForecast(centre, np.ones(len(values)), quantiles, outcome - centre)

    def accumulate_sums(
        self, forecast: Forecast, transitions: Structs, rows: Int32s, sums: Floats
    ) -> None:
        assert isinstance(forecast, NumberForecast)
        columns.accumulate_number_sums(
            forecast.centre,
            forecast.quantiles,
            self._taus,
            self._interval_bounds,
            transitions,
            rows,
            sums,
        )

    def compute_scores(self, totals: Floats, groups: Floats, *, include_tables: bool) -> Scores:
        errors = self._select_error_sums(totals, totals)
        bias, mae, mean_square = errors[1:] / (errors[0] or math.nan)
        scores: Scores = {
            "n": int(totals[columns.UNIT_COUNT]),
            "effective_n": to_finite_or_none(self._estimate_effective_size(totals, groups)),
            "bias": to_finite_or_none(bias),
            "mae": to_finite_or_none(mae),
            "rmse": to_finite_or_none(math.sqrt(mean_square)),
        }
        if not self.quantile_levels:
            return scores
        hit_counts, finite_counts, finite_sums = _split_level_sums(totals)
        rates = hit_counts / (totals[columns.UNIT_COUNT] or math.nan)
        means = finite_sums / np.where(finite_counts, finite_counts, math.nan)
        interval_count = len(self.intervals)
        scores["coverage"] = _label_by_level(self.intervals, rates[:interval_count])
        scores["width"] = _label_by_level(self.intervals, means[:interval_count])
        bounds = [
            compute_wilson_interval(covered_counts, groups[:, columns.UNIT_COUNT])
            for covered_counts in _split_level_sums(groups)[columns.HIT_COUNT][:interval_count]
        ]
        scores["coverage_low"] = _label_by_level(self.intervals, (low for low, _ in bounds))
        scores["coverage_high"] = _label_by_level(self.intervals, (high for _, high in bounds))
        scores["below"] = _label_by_level(self.quantile_levels, rates[interval_count:])
        losses = means[interval_count:]
        known_losses = losses[~np.isnan(losses)]
        scores["pinball"] = to_finite_or_none(known_losses.sum() / (len(known_losses) or math.nan))
        if include_tables:
            scores["pinball_by_quantile"] = _label_by_level(self.quantile_levels, losses)
        return scores

    def _select_error_sums(self, sums: Floats, totals: Floats) -> Floats:
        """Return the `ERROR_SUMS` of `sums`, which is `totals` or the groups that make it up."""
        return sums[..., columns.ERROR_SUMS] + sums[..., columns.MIDPOINT_ERROR_SUMS]

    def _estimate_effective_size(self, totals: Floats, groups: Floats) -> float:
        """Return the effective size of the primary interval's coverage, or else of the error."""
        if self.primary_interval:
            index = list(self.intervals).index(self.primary_interval[0])
            covered_counts = _split_level_sums(groups)[columns.HIT_COUNT][index]
            unit_counts = groups[:, columns.UNIT_COUNT]
            return estimate_effective_size(covered_counts, unit_counts, covered_counts.sum())
        error_sums = self._select_error_sums(groups, totals)
        counts, errors, _, squares = error_sums[error_sums[:, 0] > 0].T
        return estimate_effective_size(errors, counts, squares.sum())


class QuantileTask(PointTask):
    """Its centre is the median: linear in the level between quantiles, and constant beyond them."""

    curve_types: ClassVar[tuple[type[Curve], ...]] = (NumberCurve,)

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        level_count = len(self._taus)
        #: The fractional column of the median.
        self._median_column = round(float(np.interp(0.5, self._taus, range(level_count))), 9)
        self._is_median_midpoint = level_count <= 2 and self._median_column == (level_count - 1) / 2

    def _get_quantile_levels(self, settings: Settings) -> tuple[float, ...]:
        return self.layout.levels

    def compute_forecast(
        self, values: Floats, is_logit: Bools, outcome: Floats, calibration: Calibration
    ) -> NumberForecast:
        quantiles = calibration.calibrate_quantiles(values, self.quantile_levels)
        centre, spread, z = np.empty(len(values)), np.empty(len(values)), np.empty(len(values))
        _, lower, upper = self.primary_interval or (0, 0, 0)
        _compute_centres_and_spreads(quantiles, self._median_column, lower, upper, centre, spread)
        z.fill(math.nan)
        return NumberForecast(centre, spread, quantiles, z)

    def compute_scores(self, totals: Floats, groups: Floats, *, include_tables: bool) -> Scores:
        scores = super().compute_scores(totals, groups, include_tables=include_tables)
        bounded_counts = _split_level_sums(totals)[columns.FINITE_COUNT].tolist()
        scores["unbounded"] = {
            str(level): scores["n"] - int(count)
            for level, count in zip(self.intervals, bounded_counts, strict=False)
        }
        return scores

    def _select_error_sums(self, sums: Floats, totals: Floats) -> Floats:
        """Errors of the median and of another centre are never averaged together."""
        if self._is_median_midpoint or not totals[columns.ERROR_COUNT]:
            return super()._select_error_sums(sums, totals)
        return sums[..., columns.ERROR_SUMS]


class IntervalTask(QuantileTask):
    """Two quantiles, at the levels that the monitor's `coverage` implies."""

    curve_types = ()
    immutable_settings = ("coverage",)

    def _get_quantile_levels(self, settings: Settings) -> tuple[float, ...]:
        return _compute_bound_levels((settings.coverage,))


class GaussianTask(PointTask):
    factor_name = "scale"
    curve_types = (NumberCurve,)
    has_raw_conformal_scores = True
    uncertainty_factor = 1.0

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        #: The calibrated z-scores of the centre, of one spread below and above, and of each level.
        self._z_scores = np.append((0.0, -1.0, 1.0), ndtri(self._taus))

    def _get_quantile_levels(self, settings: Settings) -> tuple[float, ...]:
        return _compute_bound_levels(_GAUSSIAN_INTERVAL_LEVELS)

    def compute_forecast(
        self, values: Floats, is_logit: Bools, outcome: Floats, calibration: Calibration
    ) -> NumberForecast:
        centre, spread, z = np.empty(len(values)), np.empty(len(values)), np.empty(len(values))
        quantiles = np.empty((len(values), len(self._taus)))
        raw_z = calibration.uncalibrate_residuals(self._z_scores)
        _compute_gaussian_forecasts(values, outcome.copy(), raw_z, centre, spread, quantiles, z)
        return NumberForecast(centre, spread, quantiles, calibration.calibrate_residuals(z))

    def accumulate_sums(
        self, forecast: Forecast, transitions: Structs, rows: Int32s, sums: Floats
    ) -> None:
        assert isinstance(forecast, NumberForecast)
        super().accumulate_sums(forecast, transitions, rows, sums)
        columns.accumulate_gaussian_sums(
            forecast.centre, forecast.spread, forecast.z, transitions, rows, sums
        )

    def compute_scores(self, totals: Floats, groups: Floats, *, include_tables: bool) -> Scores:
        n, density_count = totals[columns.UNIT_COUNT], totals[columns.DENSITY_COUNT]
        return super().compute_scores(totals, groups, include_tables=include_tables) | {
            "bias": to_finite_or_none(totals[columns.Z] / (density_count or math.nan)),
            "nll": to_finite_or_none(totals[columns.NLL] / (density_count or math.nan)),
            "crps": to_finite_or_none(totals[columns.CRPS] / (n or math.nan)),
            "zero_std": int(n - density_count),
        }


def _split_level_sums(sums: Floats) -> list[Floats]:
    """Return each of the `SUMS_PER_LEVEL` sums, indexed by level and then by row of `sums`."""
    first, step = columns.FIRST_LEVEL_COLUMN, columns.SUMS_PER_LEVEL
    return [sums.T[first + offset :: step] for offset in range(step)]


def _label_by_level(levels: Iterable[float], values: Iterable[float]) -> dict[str, float | None]:
    return {
        str(level): to_finite_or_none(value) for level, value in zip(levels, values, strict=True)
    }


def _compute_bound_levels(levels: tuple[float, ...]) -> tuple[float, ...]:
    """Return the quantile levels that bound the central intervals with coverage `levels`."""
    return tuple(sorted(round((1 + side * x) / 2, 12) for x in levels for side in (-1, 1)))


def _find_central_intervals(taus: tuple[float, ...]) -> dict[float, tuple[int, int]]:
    """Return the columns of each pair of levels (tau, 1 - tau) by coverage, narrowest first.

    If `taus` has no such pair, the outermost two levels form the only interval.
    """
    indexes = {round(tau, 9): i for i, tau in enumerate(taus)}
    complements = ((i, indexes.get(round(1 - tau, 9), -1)) for i, tau in enumerate(taus))
    pairs = [(i, j) for i, j in complements if j > i] or [(0, len(taus) - 1)] * (len(taus) > 1)
    return {round(taus[j] - taus[i], 9): (i, j) for i, j in reversed(pairs)}


@kernel
def _compute_centres_and_spreads(
    quantiles: Floats, median_column: float, lower: int, upper: int, centre: Floats, spread: Floats
) -> None:
    """`lower` and `upper` are the columns of the primary interval, or equal if there is none."""
    left, right, weight = math.floor(median_column), math.ceil(median_column), median_column % 1
    for i in range(len(quantiles)):
        centre[i] = (1 - weight) * quantiles[i, left] + weight * quantiles[i, right]
        width = quantiles[i, upper] - quantiles[i, lower]
        if lower == upper:
            spread[i] = 1.0
        else:
            spread[i] = math.inf if math.isnan(width) else width / 2


@kernel
def _compute_gaussian_forecasts(
    values: Floats,
    outcome: Floats,
    raw_z: Floats,
    centre: Floats,
    spread: Floats,
    quantiles: Floats,
    residuals: Floats,
) -> None:
    """`raw_z` is `GaussianTask._z_scores`, uncalibrated. `residuals` receives raw z-scores."""
    for i in range(len(values)):
        mean, std = values[i, 0], values[i, 1]
        centre[i], spread[i] = mean + raw_z[0] * std, (raw_z[2] - raw_z[1]) / 2 * std
        residuals[i] = (outcome[i] - mean) / std
        for q in range(quantiles.shape[1]):
            quantiles[i, q] = mean + raw_z[3 + q] * std
