"""Holdout evaluation of calibrations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.calibrate.registry import apply_calibration
from calibrant.engine.tasks import Task
from calibrant.engine.units import UnitTransitions
from calibrant.kernels.arrays import Bools, Floats, Structs
from calibrant.report import FitScores
from calibrant.stats.ece import MAX_GROUP_COUNT

#: A smaller relative reduction in loss does not justify a more complex calibration.
_MIN_RELATIVE_IMPROVEMENT = 0.005
_FOLD_COUNT = 3


class Trial(NamedTuple):
    """A calibration's results on held-out units.

    `group_losses` has the mean NLL or pinball loss of each equal group of consecutive units.
    """

    scores: FitScores
    group_losses: Floats

    def is_significantly_worse_than(self, other: Trial) -> bool:
        """Apply a one-sided paired t-test at 95% to groups, which allows for serial dependence."""
        critical_t = stdtrit(max(len(self.group_losses) - 1, 1), 0.95)
        return _has_higher_loss(self.group_losses, other.group_losses, critical_t)


def is_better_in_cross_validation(
    task: Task,
    fit: Callable[[UnitTransitions], Calibration | None],
    deployed: Calibration,
    units: UnitTransitions,
) -> bool:
    """Return whether `fit` beats `deployed` by one standard error, on folds of consecutive units.

    Every unit is held out once, so this detects a smaller gain than one `Trial` does. Where `fit`
    returns None, a fold keeps `deployed`.
    """
    folds = np.arange(len(units.metadata)) * _FOLD_COUNT // len(units.metadata)
    deployed_losses, fitted_losses = [], []
    for fold in range(_FOLD_COUNT):
        test_units = units.select_rows(folds == fold)
        fitted = fit(units.select_rows(folds != fold)) or deployed
        deployed_losses.append(evaluate_calibration(task, deployed, test_units).group_losses)
        fitted_losses.append(evaluate_calibration(task, fitted, test_units).group_losses)
    return _has_higher_loss(np.concatenate(deployed_losses), np.concatenate(fitted_losses), 1.0)


def _has_higher_loss(losses: Floats, other_losses: Floats, critical_t: float) -> bool:
    """Compare paired group losses. A group whose forecasts are all unbounded has a NaN loss."""
    is_defined = np.isfinite(losses) & np.isfinite(other_losses)
    if is_defined.sum() < 2:
        return False
    differences = losses[is_defined] - other_losses[is_defined]
    standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
    min_difference = _MIN_RELATIVE_IMPROVEMENT * losses[is_defined].mean()
    return bool(differences.mean() > max(min_difference, critical_t * standard_error))


def build_holdout_masks(metadata: Structs) -> dict[str, Bools]:
    """Return each trial's held-out units, by name: the last 30%, and every third source."""
    masks = {"later": np.arange(len(metadata)) >= 0.7 * len(metadata)}
    sources = np.unique(metadata["source"])
    if len(sources) > 1:
        masks["other_sources"] = np.isin(metadata["source"], sources[1::3])
    return {name: mask for name, mask in masks.items() if mask.any()}


def evaluate_calibration(task: Task, calibration: Calibration, units: UnitTransitions) -> Trial:
    """Score raw `units` under `calibration`, with the same metrics as a report."""
    n = len(units.metadata)
    forecast = apply_calibration(task, units, calibration).forecast
    sums = np.zeros((min(MAX_GROUP_COUNT, n), task.sum_count))
    group_indexes = (np.arange(n) * len(sums) // n).astype(np.int32)
    task.accumulate_sums(forecast, units.metadata, group_indexes, sums)
    core_sums = sums[:, : task.core_sum_count].copy()
    overall = task.compute_scores(sums.sum(axis=0), core_sums, include_tables=False)
    group_scores = [
        task.compute_scores(row[0], row, include_tables=False) for row in core_sums[:, None]
    ]
    group_losses = np.array(
        [group["nll"] if task.class_count else group.get("pinball") for group in group_scores],
        float,
    )

    scores: FitScores = {"n": n}
    if task.class_count:
        scores.update({"ece": overall["ece"], "nll": overall["nll"], "brier": overall["brier"]})
    elif task.primary_interval:
        level = task.primary_interval[0]
        coverage, width = overall["coverage"][str(level)], overall["width"][str(level)]
        scores.update({"level": level, "coverage": coverage, "width": width})
        scores["pinball"] = overall["pinball"]
    return Trial(scores, group_losses)
