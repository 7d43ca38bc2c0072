"""Replays a log through the engine, or fits a calibration on a log."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from calibrant.engine import commands
from calibrant.engine.join.capacity import UNLIMITED_BYTES
from calibrant.engine.join.join import Join
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Deploy, Flush, Ingest, Record, Request, Tick
from calibrant.engine.report import queries
from calibrant.engine.rows import Rows
from calibrant.errors import Invalid
from calibrant.formats.batches import concatenate_rows
from calibrant.offline.log import Log
from calibrant.offline.order import OrderedLog, UnsortedLogError
from calibrant.report import Counts, FitReport, MonitorDetails, Receipt, Report, format_rfc3339

#: The time of every record, so that nothing times out and the result depends only on the rows.
_FIXED_TIME = 0.0
_FIXED_TIME_TEXT = format_rfc3339(_FIXED_TIME)
_TIME_FIELDS = ("from", "to", "started_at", "resolved_at", "drift_since")
#: With `outcomes.default`, every unit stays pending until the log ends. These settings keep that
#: from expiring units or raising a no-data alert.
_DEFAULT_OUTCOME_OVERRIDES = {
    "outcomes": {"max_pending": 100_000_000},
    "alerts": {"no_data_after": None},
}


class Replay(NamedTuple):
    """A finished replay, and the counts of the rows on which it was calibrated, if any."""

    monitor: Monitor
    calibration_counts: Counts | None

    def build_report(self) -> Report:
        report: Report = _remove_fixed_times(queries.build_report(self.monitor))
        return report

    def build_details(self) -> MonitorDetails:
        return MonitorDetails(**_remove_fixed_times(vars(queries.build_details(self.monitor))))

    def has_warning(self) -> bool:
        """Whether a warning fired at any point."""
        return any(alert["severity"] == "warning" for alert in queries.list_alerts(self.monitor))


def replay_log(
    name: str,
    settings: Mapping[str, Any],
    stream: OrderedLog,
    calibration: Log | None = None,
    method: str | None = None,
) -> Replay:
    """Calibrate a monitor on any `calibration` rows, and then ingest `stream`."""
    try:
        monitor, counts = _create_calibrated_monitor(name, settings, calibration, method)
        _ingest_stream(monitor, stream)
    except UnsortedLogError:
        return replay_log(name, settings, stream.enable_sorting(), calibration, method)
    return Replay(monitor, counts)


def fit_log(
    settings: Mapping[str, Any], stream: OrderedLog, method: str | None = None
) -> tuple[FitReport, Counts]:
    """Return the fit, and what became of the rows."""
    monitor = _create_monitor("fit", settings)
    rows = _read_all_rows(stream, monitor)
    return commands.prepare_fit(monitor, rows, method).compute_report(), _count_rows(monitor, rows)


def validate_and_apply(monitor: Monitor, record: Record) -> list[Receipt]:
    commands.validate_record(monitor, record)
    return monitor.apply_record(record)


def _build_ingest_record(rows: Rows) -> Ingest:
    return Ingest(time=_FIXED_TIME, rows=rows, requests=(Request(row_count=len(rows)),))


def _create_monitor(name: str, settings: Mapping[str, Any]) -> Monitor:
    monitor, _ = commands.create_monitor(name, settings, _FIXED_TIME, use_row_time=True)
    return monitor


def _read_all_rows(stream: OrderedLog, monitor: Monitor) -> Rows:
    return concatenate_rows(
        list(stream.enable_sorting().read_chunks(monitor.settings, monitor.layout))
    )


def _count_rows(monitor: Monitor, rows: Rows) -> Counts:
    """Join `rows` as a calibration set is joined. Those without an outcome count as expired."""
    task, settings = monitor.resolve_task(rows)
    outcomes = settings.outcomes.model_copy(update={"max_pending": len(rows) + 1})
    join = Join()
    join.max_bytes = UNLIMITED_BYTES
    join.apply_settings(settings.model_copy(update={"outcomes": outcomes}), task)
    deque(join.process_rows(rows, time=0, uptime=0), maxlen=0)
    deque(join.process_rows(None, time=0, uptime=math.inf), maxlen=0)
    return join.get_counts()


def _remove_fixed_times(value: Any) -> Any:
    """Replace `_FIXED_TIME`, which stands in for a missing `ts`, with None throughout a report."""
    if isinstance(value, list):
        return list(map(_remove_fixed_times, value))
    if not isinstance(value, dict):
        return value
    return {
        name: None
        if name in _TIME_FIELDS and item == _FIXED_TIME_TEXT
        else _remove_fixed_times(item)
        for name, item in value.items()
    }


def _create_calibrated_monitor(
    name: str, settings: Mapping[str, Any], calibration: Log | None, method: str | None
) -> tuple[Monitor, Counts | None]:
    """Create a monitor, and deploy the recommended fit on the `calibration` rows.

    If `settings` has a factor and `method` is None, that factor is kept, and the rows only
    initialise the conformal thresholds.
    """
    monitor = _create_monitor(name, settings)
    if calibration is None:
        return monitor, None
    rows = _read_all_rows(OrderedLog(calibration), monitor)
    if method is None and not settings.keys().isdisjoint(("temperature", "scale")):
        commands.validate_record(monitor, _build_ingest_record(rows))
        configured = monitor.calibrations.current.model_dump(mode="json")
        validate_and_apply(monitor, Deploy(time=_FIXED_TIME, calibration=configured, rows=rows))
        return monitor, _count_rows(monitor, rows)
    report, deploy = commands.fit_calibration(monitor, rows, _FIXED_TIME, method, force=True)
    if deploy is None:
        raise Invalid(f"{calibration.name}: {report['note']}")
    validate_and_apply(monitor, deploy)
    return monitor, _count_rows(monitor, rows)


def _ingest_stream(monitor: Monitor, stream: OrderedLog) -> None:
    """Ingest every row, close open events, and apply any `outcomes.default`."""
    outcomes, alerts = monitor.settings.outcomes, monitor.settings.alerts
    if outcomes.default is not None:
        monitor.join.max_bytes = UNLIMITED_BYTES
        monitor.apply_record(
            commands.build_configure_record(
                monitor, _DEFAULT_OUTCOME_OVERRIDES, _FIXED_TIME, replace=False
            )
        )
    for rows in stream.read_chunks(monitor.settings, monitor.layout):
        validate_and_apply(monitor, _build_ingest_record(rows))
    monitor.apply_record(Flush(time=_FIXED_TIME))
    if outcomes.default is not None:
        monitor.apply_record(Tick(time=_FIXED_TIME + outcomes.timeout + 1))
        original_settings = {"outcomes": outcomes, "alerts": alerts}
        monitor.settings = monitor.settings.model_copy(update=original_settings)
    if monitor.stages:
        monitor.stages.scorer.last_scored_at = None  # `_FIXED_TIME` would be reported as 1970
