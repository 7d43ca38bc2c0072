"""Validates users' commands and builds their records, without modifying an existing monitor."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.calibrate.comparison import compare_methods
from calibrant.engine.join.calibration_set import pool_calibration_set
from calibrant.engine.join.segments import Segments
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Configure, Deploy, Ingest, Record, Tick
from calibrant.engine.rows import Layout, Rows
from calibrant.engine.tasks import Task, build_task
from calibrant.engine.units import UnitTransitions
from calibrant.errors import Conflict, Invalid
from calibrant.report import FitReport
from calibrant.settings import Settings

#: Settings that define what a stored unit is, and so cannot change once a monitor has data.
_IMMUTABLE_SETTINGS = ("classes", "events.pooling", "events.every", "segment_by")


def create_monitor(
    name: str, settings: Mapping[str, Any], time: float, *, use_row_time: bool = False
) -> tuple[Monitor, Configure]:
    """Return a new monitor with `settings`, and its first record, which is already applied."""
    monitor = Monitor(name, use_row_time=use_row_time)
    record = build_configure_record(monitor, settings, time, replace=True)
    monitor.apply_record(record)
    return monitor, record


def validate_record(monitor: Monitor, record: Record) -> None:
    """Raise a `Refusal` if `monitor.apply_record` cannot take `record`."""
    if not isinstance(record, Ingest):
        return
    task, _ = monitor.resolve_task(record.rows)
    if task is None:
        return
    if task is not monitor.task:
        monitor.calibrations.current.validate_for_task(task)
    if task.class_count and record.rows.layout is None:
        # These outcomes may have been decoded before the task was known.
        outcomes, highest = np.nan_to_num(record.rows.outcome), task.class_count - 1
        if (invalid := outcomes != outcomes.clip(0, highest).round()).any():
            row = int(invalid.argmax())
            detail = f"outcome {outcomes[row]:g} must be an integer in [0, {highest}]"
            raise Invalid(detail, row=row, column="outcome")


def build_configure_record(
    monitor: Monitor, changes: Mapping[str, Any], time: float, *, replace: bool
) -> Configure:
    """Build the record for new settings: all of them if `replace` (PUT), else a patch (PATCH)."""
    settings = Settings.parse_mapping(changes) if replace else monitor.settings.apply_patch(changes)
    if settings != monitor.settings and _has_data(monitor):
        _validate_settings_change(monitor, settings, replace)
    class_count = len(settings.classes or ())
    if layout := monitor.layout or (class_count and Layout("multiclass", class_count)):
        calibration = monitor.calibrations.current.replace_factors(settings)
        calibration.validate_for_task(build_task(layout, settings))
    return Configure(
        time=time,
        settings=settings.model_dump(mode="json"),
        drift_unit_count=monitor.detectors.count_drift_units(),
    )


def build_deploy_record(
    monitor: Monitor, calibration: Mapping[str, Any], time: float
) -> Deploy | Tick:
    """Build the record that deploys a user's `calibration`, or a `Tick` if that is deployed."""
    current = monitor.calibrations.current
    parsed = current.parse_replacement(dict(calibration), monitor.task)
    threshold = current.abstain_threshold
    if monitor.stages and "abstain_threshold" in calibration:
        threshold = monitor.stages.conformal.build_abstention_report()["threshold"]
    if parsed.has_same_forecasts(current) and parsed.abstain_threshold == threshold:
        return Tick(time=time)
    return _build_deploy(monitor, parsed, None, time)


@dataclass(frozen=True)
class FitJob:
    """The inputs of a fit. It shares no mutable state with the monitor.

    Attributes:
        sample: A calibration set, or a copy of the monitor's recent units.
        held_count: The monitor's scored units that wait for the outcomes of earlier predictions.
    """

    task: Task
    settings: Settings
    deployed: Calibration
    sample: Rows | UnitTransitions
    method: str | None
    held_count: int = 0

    def compute_report(self) -> FitReport:
        """Fit and compare the methods. This is the expensive step."""
        units = self.sample
        if isinstance(units, Rows):
            units = pool_calibration_set(self.task, self.settings, units, Segments())
        report = compare_methods(self.task, self.settings, self.deployed, units, self.method)
        if self.held_count > report["n"]:
            report["note"] += (
                f" Another {self.held_count:,} scored units wait for the outcomes of earlier "
                "predictions: fit again later, or flush the monitor to go on without those."
            )
        return report


def prepare_fit(monitor: Monitor, rows: Rows | None, method: str | None = None) -> FitJob:
    """Copy the inputs of a fit on labelled `rows`, or on the recent units since any drift began."""
    task, settings = monitor.resolve_task(rows)
    deployed = monitor.calibrations.current
    if task and rows is not None:
        return FitJob(copy(task), settings, deployed, rows, method)
    if not (task and monitor.stages and monitor.join.get_counter("scored")):
        raise Conflict("nothing has been scored yet: post labelled rows to fit on")
    drift_unit_count = monitor.detectors.count_drift_units()
    units = monitor.stages.scorer.recent_units.get_latest_units(drift_unit_count)
    return FitJob(copy(task), settings, deployed, units, method, monitor.join.get_counter("held"))


def build_fit_record(
    monitor: Monitor, job: FitJob, report: FitReport, time: float, *, force: bool = False
) -> Deploy | None:
    """Build the record that applies the `report` of `job`, or None if there is nothing to apply.

    Unless `force` is set, a fit that is no better than the deployed calibration does not replace
    it, and its calibration set only seeds the thresholds.

    Raises:
        Conflict: If the monitor's calibration, task or classes changed after `prepare_fit`.
    """
    if report["calibration"] is None:
        return None
    rows = job.sample if isinstance(job.sample, Rows) else None
    task, settings = monitor.resolve_task(rows)
    if (
        task is None
        or (task.layout, settings.classes) != (job.task.layout, job.settings.classes)
        or monitor.calibrations.current != job.deployed
    ):
        raise Conflict("the monitor's calibration or task changed during the fit: fit again")
    if report["better"] or force:
        calibration = Calibration().parse_replacement(report["calibration"], task)
    elif rows is None:
        return None
    elif settings.abstain.quantile is None:
        calibration = job.deployed
    else:
        calibration = job.deployed.model_copy(update={"abstain_threshold": None})
    return _build_deploy(monitor, calibration, rows, time)


def mark_applied(report: FitReport, record: Deploy) -> None:
    """Update `report` after its `record` from `build_fit_record` has been applied."""
    # For a task without methods, seeding the thresholds is the whole deploy.
    report["deployed"] = not (record.thresholds_only and report["candidates"])
    report["seeded"] = record.rows is not None


def fit_calibration(
    monitor: Monitor,
    rows: Rows | None,
    time: float,
    method: str | None = None,
    *,
    force: bool = False,
) -> tuple[FitReport, Deploy | None]:
    """Run `prepare_fit`, its job and `build_fit_record`, for a caller that owns the monitor."""
    job = prepare_fit(monitor, rows, method)
    report = job.compute_report()
    return report, build_fit_record(monitor, job, report, time, force=force)


def _build_deploy(
    monitor: Monitor, calibration: Calibration, rows: Rows | None, time: float
) -> Deploy:
    return Deploy(
        time=time,
        calibration=calibration.model_dump(mode="json"),
        rows=rows,
        drift_unit_count=monitor.detectors.count_drift_units(),
        thresholds_only=calibration.has_same_forecasts(monitor.calibrations.current),
    )


def _has_data(monitor: Monitor) -> bool:
    """Outcomes without predictions count as data only if they were decoded by class name."""
    has_named_outcomes = monitor.settings.classes and monitor.join.get_counter("outcomes")
    return bool(monitor.task or has_named_outcomes)


def _validate_settings_change(monitor: Monitor, settings: Settings, replace: bool) -> None:
    if replace:
        names = [name for name, value in settings if value != getattr(monitor.settings, name)]
        raise Conflict(
            f"this monitor holds data and differs in {', '.join(names)}: "
            "PATCH what should change, or use a new monitor"
        )
    for name in _IMMUTABLE_SETTINGS + (monitor.task.immutable_settings if monitor.task else ()):
        if attrgetter(name)(settings) != attrgetter(name)(monitor.settings):
            raise Conflict(
                f"{name} cannot change once a monitor holds data, since old and new units "
                "would mean different things: use a new monitor"
            )
