"""Model selection: fits each calibration method, and compares the fits on held-out units."""

import reprlib
from dataclasses import dataclass, field

import numpy as np

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.calibrate.curves import DegenerateFitError, compute_residuals
from calibrant.engine.calibrate.holdout import (
    Trial,
    build_holdout_masks,
    evaluate_calibration,
    is_better_in_cross_validation,
)
from calibrant.engine.calibrate.methods import (
    MIN_UNIT_COUNT,
    find_outlier_units,
    fit_factor,
    fit_head,
    fit_method,
    list_methods,
    require_sample_size,
)
from calibrant.engine.tasks import Task
from calibrant.engine.units import UnitTransitions
from calibrant.errors import Invalid
from calibrant.report import Candidate, FitReport
from calibrant.settings import Settings


@dataclass
class _MethodFit:
    """One method's results.

    Attributes:
        calibration: The fit to all units, or None if that is degenerate.
        note: Why the fit is degenerate.
        trials: By holdout name, the evaluation of a fit to the units outside that holdout.
    """

    method: str
    calibration: Calibration | None = None
    note: str | None = None
    trials: dict[str, Trial] = field(default_factory=dict)

    def is_worse_than(self, other: _MethodFit) -> bool:
        trial_names = self.trials.keys() & other.trials.keys()
        return any(
            self.trials[name].is_significantly_worse_than(other.trials[name])
            for name in trial_names
        )

    def to_json(self, task: Task) -> Candidate:
        scores = {name: trial.scores for name, trial in self.trials.items()}
        return {
            "method": self.method,
            "calibration": self.calibration.to_json(task) if self.calibration else None,
            "note": self.note,
            "later": scores.get("later"),
            "other_sources": scores.get("other_sources"),
        }


def compare_methods(
    task: Task,
    settings: Settings,
    deployed: Calibration,
    units: UnitTransitions,
    method: str | None = None,
) -> FitReport:
    """Fit and compare the task's methods on raw, labelled `units`, without their outliers.

    The report's `calibration` is that of `method`, or by default the recommended one.
    """
    methods = list_methods(task)
    if method is not None and method not in methods:
        choices = ", ".join(methods) or "none"
        raise Invalid(
            f"method: got {reprlib.repr(method)}, "
            f"but the choices for {task.name} predictions are: {choices}"
        )
    units = units.select_rows(np.argsort(units.metadata["ts"], kind="stable"))
    unit_count = len(units.metadata)
    outliers = find_outlier_units(task, deployed.apply_pooling_head(units))
    if len(outliers):
        units = units.select_rows(np.delete(np.arange(unit_count), outliers))
    fits = _fit_methods(task, settings, methods, units)
    baseline = _MethodFit(deployed.to_json(task)["method"], deployed)
    valid_fits = [fit for fit in fits if fit.calibration]
    valid_methods = [fit.method for fit in valid_fits]
    has_loss = task.class_count or task.primary_interval
    for name, is_held_out in build_holdout_masks(units.metadata).items() if has_loss else ():
        test_units = units.select_rows(is_held_out)
        baseline.trials[name] = evaluate_calibration(task, deployed, test_units)
        training_fits = _fit_methods(task, settings, valid_methods, units.select_rows(~is_held_out))
        for fit, training_fit in zip(valid_fits, training_fits, strict=True):
            if training_fit.calibration:
                fit.trials[name] = evaluate_calibration(task, training_fit.calibration, test_units)

    recommended = _recommend_fit(valid_fits)
    chosen = next((fit for fit in fits if fit.method == method), recommended)
    calibration = chosen.calibration if chosen else None
    if not fits and unit_count:
        calibration = Calibration()  # deploying it seeds the conformal thresholds from `units`
    is_better = chosen is not None and _is_better(task, settings, chosen, baseline, units)
    note = _build_note(task, fits, chosen, baseline, is_better)
    if len(outliers):
        plural = "s" * (len(outliers) > 1)
        note += f" The fit and its trials exclude {len(outliers):,} outlier{plural}."
    report: FitReport = {
        "task": task.name,
        "n": unit_count,
        "outliers": len(outliers),
        "recommended": recommended.method if recommended else None,
        "calibration": calibration.to_json(task) if calibration else None,
        "degenerate": calibration is None,
        "better": is_better,
        "note": note,
        "deployed": False,
        "seeded": False,
        "before": baseline.to_json(task),
        "candidates": [fit.to_json(task) for fit in fits],
    }
    _add_factor_estimate(report, task, (calibration or deployed).apply_pooling_head(units))
    return report


def _fit_methods(
    task: Task,
    settings: Settings,
    methods: list[str],
    units: UnitTransitions,
    *,
    is_fold: bool = False,
) -> list[_MethodFit]:
    """Fit each of `methods`. A cross-validation fold is exempt from the minimum sample size."""
    try:
        is_learned = methods and settings.events.pooling == "learned"
        head = fit_head(units, 1 if is_fold else MIN_UNIT_COUNT) if is_learned else None
    except DegenerateFitError as error:
        return [_MethodFit(method, note=str(error)) for method in methods]
    fits, units = [], Calibration(pooling=head).apply_pooling_head(units)
    for method in methods:
        try:
            if not is_fold:
                require_sample_size(method, units)
            fits.append(_MethodFit(method, fit_method(method, task, head, units)))
        except DegenerateFitError as error:
            fits.append(_MethodFit(method, note=str(error)))
    return fits


def _is_better(
    task: Task, settings: Settings, chosen: _MethodFit, baseline: _MethodFit, units: UnitTransitions
) -> bool:
    """Return whether `chosen` is worse in no trial, and better in cross-validation."""
    assert baseline.calibration
    if (
        chosen.calibration is None
        or chosen.calibration.has_same_forecasts(baseline.calibration)
        or chosen.is_worse_than(baseline)
    ):
        return False

    def fit_fold(training_units: UnitTransitions) -> Calibration | None:
        [fit] = _fit_methods(task, settings, [chosen.method], training_units, is_fold=True)
        return fit.calibration

    return is_better_in_cross_validation(task, fit_fold, baseline.calibration, units)


def _recommend_fit(valid_fits: list[_MethodFit]) -> _MethodFit | None:
    """Return the simplest valid fit that is not worse than another, or else the simplest."""
    undominated_fits = [
        fit for fit in valid_fits if not any(fit.is_worse_than(other) for other in valid_fits)
    ]
    return next(iter(undominated_fits or valid_fits), None)


def _build_note(
    task: Task,
    fits: list[_MethodFit],
    chosen: _MethodFit | None,
    baseline: _MethodFit,
    is_better: bool,
) -> str:
    if not fits:
        return (
            f"There is no calibration to fit for {task.name} forecasts. "
            "Deploying labelled rows starts their conformal thresholds."
        )
    if chosen is None or chosen.calibration is None:
        return f"Nothing can be deployed: {(chosen or fits[0]).note}."
    subject = f"On held-out units the {chosen.method} fit"
    if is_better:
        return f"{subject} is better than what is deployed."
    if baseline.calibration and chosen.calibration.has_same_forecasts(baseline.calibration):
        return f"The {chosen.method} fit is already deployed."
    if chosen.is_worse_than(baseline):
        return (
            f"{subject} is worse than what is deployed, so it does not replace that. "
            "The units may span a drift: fit on the latest ones."
        )
    return f"{subject} is no better than what is deployed, so it does not replace that."


def _add_factor_estimate(report: FitReport, task: Task, units: UnitTransitions) -> None:
    if task.factor_name is None:
        return
    value, report["low"], report["high"], *_ = fit_factor(task, units)
    if task.class_count:
        report["temperature"] = value
    else:
        z = compute_residuals(task.layout, units.values, units.metadata["outcome"])
        report["scale"], report["bias"] = value, float(np.nanmean(z)) if value else None
