"""The scores as a query sees them: those of the released units, and provisionally the held ones."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np
from scipy.special import rel_entr

from calibrant.engine.calibrate.methods import fit_factor
from calibrant.engine.calibrate.registry import apply_calibration
from calibrant.engine.join.held import list_blocking_slots, read_units
from calibrant.engine.monitor import Monitor
from calibrant.engine.score.scorer import Scorer
from calibrant.engine.tasks import Task
from calibrant.engine.units import SCORED, ClassForecast, UnitBatch
from calibrant.kernels.arrays import Floats, Int64s
from calibrant.report import Scores
from calibrant.stats.calibrators import Estimate

#: An upper bound on the probability that independent units look skewed by chance.
_SKEW_SIGNIFICANCE = 0.001
#: Selection explains a shift within this factor of its own, since the model may be miscalibrated.
_MAX_SHIFT_RATIO = 3.0
#: A smaller variance of a probability is rounding error.
_MIN_VARIANCE = 1e-12


def build_score_view(monitor: Monitor) -> Scorer:
    """Return the scorer with the held units added to a copy, unless they are selected by class.

    The monitor's task must be known.
    """
    assert monitor.stages
    task, scorer, _ = monitor.stages
    if not len(slots := scorer.list_held_slots()):
        return scorer
    extended, calibration = scorer.copy_scores(), monitor.calibrations.current
    class_counts, held_sums = np.zeros(task.class_count), np.zeros((2, task.class_count))
    for units in _read_calibrated_units(monitor, slots):
        metadata = units.transitions.metadata
        flags = np.full(len(metadata), SCORED, np.uint8)
        extended.add_scores(units, flags, calibration, monitor.time)
        if task.class_count:
            labels = metadata["outcome"].astype(np.int64)
            class_counts += np.bincount(labels, minlength=task.class_count)
            held_sums += _sum_probabilities(units)
    if not task.class_count:
        return extended
    return scorer if _is_selected_by_class(monitor, slots, class_counts, held_sums) else extended


def compute_window_scores(monitor: Monitor, scorer: Scorer, *, include_tables: bool) -> Scores:
    """Return the scores of the window of `scorer`, which is from `build_score_view`."""
    scores = scorer.blocks.compute_window_scores(include_tables=include_tables)
    if (task := monitor.task) and task.factor_name:
        units = monitor.calibrations.current.apply_pooling_head(scorer.get_window_units())
        scores.update(describe_estimate(task, fit_factor(task, units)))
    return scores


def describe_estimate(task: Task, estimate: Estimate) -> Scores:
    """Return the `best_*` scores of a temperature or scale."""
    names = (f"best_{task.factor_name}", "best_low", "best_high", "best_note", "best_outliers")
    return cast(Scores, dict(zip(names, (*estimate[:-1], len(estimate.outliers)), strict=True)))


def _read_calibrated_units(monitor: Monitor, slots: Int64s) -> Iterator[UnitBatch]:
    assert monitor.task
    for transitions in read_units(monitor.join, slots):
        yield apply_calibration(monitor.task, transitions, monitor.calibrations.current)


def _sum_probabilities(units: UnitBatch) -> Floats:
    """Return the sums of each class's probability and of its square, with shape (2, classes)."""
    assert isinstance(units.forecast, ClassForecast)
    return np.array([units.forecast.p.sum(axis=0), np.square(units.forecast.p).sum(axis=0)])


def _is_selected_by_class(
    monitor: Monitor, held_slots: Int64s, class_counts: Floats, held_sums: Floats
) -> bool:
    """Return whether the held units contradict the model because one class is confirmed sooner.

    A biased model contradicts them too. But only selection also shifts their mean prediction from
    that of all queued units, by the excess share of the class times the model's R².
    """
    held_count = len(held_slots)
    shares, smoothed = class_counts / held_count, (held_sums[0] + 0.5) / (held_count + 1)
    # The Chernoff bound of a binomial tail, for each class.
    divergences = rel_entr(shares, smoothed) + rel_entr(1 - shares, 1 - smoothed)
    if held_count * divergences.max() <= math.log(2 * len(shares) / _SKEW_SIGNIFICANCE):
        return False
    blocking_slots = list_blocking_slots(monitor.join, held_slots)
    sums = sum(map(_sum_probabilities, _read_calibrated_units(monitor, blocking_slots)), held_sums)
    queued_count, k = held_count + len(blocking_slots), divergences.argmax()
    mean, mean_square = sums[:, k] / queued_count
    if _MAX_SHIFT_RATIO * len(blocking_slots) < held_count * abs(shares[k] - mean):
        return False  # the pending units are too few to make up the difference
    if (variance := mean_square - mean**2) <= _MIN_VARIANCE:
        return True
    shift = held_sums[0, k] / held_count - mean
    selection_shift = (shares[k] - mean) * variance / (mean * (1 - mean))
    standard_error = math.sqrt(variance * (1 / held_count - 1 / queued_count))
    is_inconclusive = abs(selection_shift) <= _MAX_SHIFT_RATIO * standard_error
    return bool(
        is_inconclusive or 1 / _MAX_SHIFT_RATIO < shift / selection_shift < _MAX_SHIFT_RATIO
    )
