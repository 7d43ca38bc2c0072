"""Binary and multiclass predictions."""

import math
import reprlib

import numpy as np

from calibrant.class_names import is_positive_first, is_true_first
from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.calibrate.curves import ClassCurve
from calibrant.engine.rows import Layout
from calibrant.engine.tasks.base import Task, to_finite_or_none
from calibrant.engine.units import ClassForecast, Forecast
from calibrant.errors import Invalid
from calibrant.kernels.arrays import Bools, Floats, Int32s, Structs
from calibrant.kernels.jit import kernel
from calibrant.report import Bin, Scores
from calibrant.settings import Settings
from calibrant.stats.batch_means import compute_wilson_interval, estimate_effective_size
from calibrant.stats.ece import BIN_COUNT, compute_ece_interval, get_bin_index

# The columns of a row of sums. The core is four scalars, then three tables by confidence bin.
_UNIT_COUNT, _NLL, _BRIER, _SQUARED_RESIDUAL = range(4)
_BIN_SIZE, _CONFIDENCE, _CORRECT, _CORE_SUM_COUNT = (4 + i * BIN_COUNT for i in range(4))
# Each class then has `_SUMS_PER_CLASS` columns: its residuals by the bin of its own probability,
# and its observed and expected counts.
_OBSERVED, _EXPECTED, _SUMS_PER_CLASS = BIN_COUNT, BIN_COUNT + 1, BIN_COUNT + 2


class ClassificationTask(Task):
    factor_name = "temperature"
    curve_types = (ClassCurve,)
    core_sum_count = _CORE_SUM_COUNT

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        names = settings.classes
        if names is not None and len(names) != self.class_count:
            raise Invalid(
                f"classes has {len(names)} names, but predictions have {self.class_count} classes"
            )
        self.class_labels = list(range(self.class_count)) if names is None else list(names)
        self.sum_count = _CORE_SUM_COUNT + self.class_count * _SUMS_PER_CLASS

    def _parse_default_outcome(self, value: bool | int | float | str) -> float:
        names = list(map(str, self.class_labels))
        is_swapped = is_positive_first(names) if isinstance(value, bool) else is_true_first(names)
        if is_swapped and value in (0, 1):
            return 1 - int(value)
        for labels in (self.class_labels, range(self.class_count)):
            for index, label in enumerate(labels):
                if value == label or str(value) == str(label):
                    return index
        raise Invalid(
            f"outcomes.default: {reprlib.repr(value)} must be a name in classes, "
            f"or a class index in [0, {self.class_count - 1}]"
        )

    def compute_forecast(
        self, values: Floats, is_logit: Bools, outcome: Floats, calibration: Calibration
    ) -> ClassForecast:
        return ClassForecast(*calibration.calibrate_probabilities(values, is_logit))

    def accumulate_sums(
        self, forecast: Forecast, transitions: Structs, rows: Int32s, sums: Floats
    ) -> None:
        assert isinstance(forecast, ClassForecast)
        _accumulate_class_sums(forecast.p, forecast.log_p, transitions, rows, sums)

    def compute_scores(self, totals: Floats, groups: Floats, *, include_tables: bool) -> Scores:
        n, counts = totals[_UNIT_COUNT] or math.nan, groups[:, _UNIT_COUNT].copy()
        residuals = groups[:, _CORRECT:_CORE_SUM_COUNT] - groups[:, _CONFIDENCE:_CORRECT]
        ece = debiased = low = high = effective_size = math.nan
        if len(groups):
            ece, debiased, low, high = compute_ece_interval(residuals, counts)
            effective_size = estimate_effective_size(
                residuals.sum(axis=1), counts, totals[_SQUARED_RESIDUAL]
            )
        scores: Scores = {
            "n": int(totals[_UNIT_COUNT]),
            "effective_n": to_finite_or_none(effective_size),
            "ece": to_finite_or_none(ece),
            "ece_debiased": to_finite_or_none(debiased),
            "ece_low": to_finite_or_none(low),
            "ece_high": to_finite_or_none(high),
            "nll": to_finite_or_none(totals[_NLL] / n),
            "brier": to_finite_or_none(totals[_BRIER] / n / (2 if self.class_count == 2 else 1)),
            "accuracy": to_finite_or_none(totals[_CORRECT:_CORE_SUM_COUNT].sum() / n),
            "expected_accuracy": to_finite_or_none(totals[_CONFIDENCE:_CORRECT].sum() / n),
        }
        if len(totals) == _CORE_SUM_COUNT:
            return scores
        class_means = totals[_CORE_SUM_COUNT:].reshape(self.class_count, _SUMS_PER_CLASS) / n
        class_eces = np.abs(class_means[:, :BIN_COUNT]).sum(axis=1)
        scores["classwise_ece"] = to_finite_or_none(class_eces.sum() / self.class_count)
        if self.class_count == 2:
            scores["positive_ece"] = to_finite_or_none(class_eces[1])
        if include_tables:
            scores["reliability"] = [
                _build_reliability_bin(i, totals, groups) for i in range(BIN_COUNT)
            ]
            scores["class_frequencies"] = None
            if totals[_UNIT_COUNT]:
                scores["class_frequencies"] = {
                    "classes": [str(label) for label in self.class_labels],
                    "observed": class_means[:, _OBSERVED].tolist(),
                    "expected": class_means[:, _EXPECTED].tolist(),
                }
        return scores


def _build_reliability_bin(bin_index: int, totals: Floats, groups: Floats) -> Bin:
    count = totals[_BIN_SIZE + bin_index]
    nonempty_groups = groups[groups[:, _BIN_SIZE + bin_index] > 0]
    low = high = math.nan
    if count:
        low, high = compute_wilson_interval(
            nonempty_groups[:, _CORRECT + bin_index], nonempty_groups[:, _BIN_SIZE + bin_index]
        )
    return {
        "lower": bin_index / BIN_COUNT,
        "upper": (bin_index + 1) / BIN_COUNT,
        "count": int(count),
        "confidence": to_finite_or_none(totals[_CONFIDENCE + bin_index] / (count or math.nan)),
        "accuracy": to_finite_or_none(totals[_CORRECT + bin_index] / (count or math.nan)),
        "low": to_finite_or_none(low),
        "high": to_finite_or_none(high),
    }


@kernel
def _accumulate_class_sums(
    p: Floats, log_p: Floats, transitions: Structs, rows: Int32s, sums: Floats
) -> None:
    for i in range(len(transitions)):
        if rows[i] < 0:
            continue
        row_sums, label = sums[rows[i]], int(transitions[i]["outcome"])
        top_class, brier = 0, 0.0
        for k in range(p.shape[1]):
            residual, offset = (k == label) - p[i, k], _CORE_SUM_COUNT + k * _SUMS_PER_CLASS
            brier += residual**2
            row_sums[offset + get_bin_index(p[i, k])] += residual
            row_sums[offset + _EXPECTED] += p[i, k]
            top_class = k if p[i, k] > p[i, top_class] else top_class
        row_sums[_CORE_SUM_COUNT + label * _SUMS_PER_CLASS + _OBSERVED] += 1
        confidence, is_correct = p[i, top_class], top_class == label
        bin_index = get_bin_index(confidence)
        row_sums[_UNIT_COUNT] += 1
        row_sums[_NLL] -= log_p[i, label]
        row_sums[_BRIER] += brier
        row_sums[_SQUARED_RESIDUAL] += (is_correct - confidence) ** 2
        row_sums[_BIN_SIZE + bin_index] += 1
        row_sums[_CONFIDENCE + bin_index] += confidence
        row_sums[_CORRECT + bin_index] += is_correct
