"""Builds the replies that describe a monitor. No query changes a result."""

from itertools import islice
from typing import cast

from calibrant.engine.conformal.nonconformity import compute_nonconformity
from calibrant.engine.conformal.predictor import ConformalPredictor
from calibrant.engine.monitor import Monitor
from calibrant.engine.report.history import build_span, build_trend
from calibrant.engine.report.window import build_score_view, compute_window_scores
from calibrant.engine.rows import Layout
from calibrant.engine.tasks import build_task
from calibrant.report import (
    Alert,
    DeviceCalibration,
    MonitorDetails,
    MonitorState,
    Report,
    RiskCoverage,
    Scores,
    SegmentReport,
    SegmentStatus,
    Summary,
    format_rfc3339,
)
from calibrant.settings import Settings
from calibrant.stats import abstention

_REPORT_ALERT_COUNT = 20
_SUMMARY_SEGMENT_COUNT = 3
_NO_SCORES: Scores = {"n": 0, "effective_n": None, "ece": None}


def build_report(monitor: Monitor) -> Report:
    view = build_score_view(monitor) if monitor.stages else None
    conformal, last_scored_at = _get_conformal(monitor), _get_last_scored_at(monitor)
    silence_end = monitor.alerts.outbox.get_silence_end(monitor.time)
    return {
        "name": monitor.name,
        "task": monitor.task.name if monitor.task else None,
        "state": _get_state(monitor),
        "settings": monitor.settings.model_dump(mode="json"),
        "counts": monitor.join.get_counts(),
        "window": compute_window_scores(monitor, view, include_tables=True)
        if view
        else _NO_SCORES.copy(),
        "total": view.blocks.compute_total_scores() if view else _NO_SCORES.copy(),
        "span": build_span(view.blocks.get_window_blocks()[0] if view else None),
        "conformal": conformal.build_conformal_report(),
        "abstention": conformal.build_abstention_report(),
        "alerts": monitor.alerts.incidents.list_alerts(_REPORT_ALERT_COUNT),
        "silenced_until": None if silence_end is None else format_rfc3339(silence_end),
        "last_scored_at": None if last_scored_at is None else format_rfc3339(last_scored_at),
    }


def build_summary(monitor: Monitor) -> Summary:
    task, conformal = monitor.task, _get_conformal(monitor)
    factors = {task.factor_name: monitor.calibrations.current.get_factor(task)} if task else {}
    segments = monitor.join.segments
    has_segments = any(map(segments.get_label, range(len(segments))))
    worst = _rank_segments(monitor, _SUMMARY_SEGMENT_COUNT, brief=True) if has_segments else {}
    return {
        "name": monitor.name,
        "task": task.name if task else None,
        "state": _get_state(monitor),
        "counts": monitor.join.get_counts(),
        "window": compute_window_scores(monitor, build_score_view(monitor), include_tables=False)
        if task
        else _NO_SCORES.copy(),
        "temperature": factors.get("temperature"),
        "scale": factors.get("scale"),
        "conformal": conformal.build_conformal_report(),
        "abstention": conformal.build_abstention_report(),
        "alerts": monitor.alerts.incidents.list_firing(),
        "segments": list(worst.values()),
        "silenced": monitor.alerts.outbox.get_silence_end(monitor.time) is not None,
        "last_scored": _get_last_scored_at(monitor),
    }


def build_details(monitor: Monitor) -> MonitorDetails:
    return MonitorDetails(
        report=build_report(monitor),
        trend=build_trend(monitor),
        segments=build_segment_reports(monitor, MonitorDetails.SEGMENT_COUNT),
        alerts=list_alerts(monitor),
        risk=build_risk_coverage(monitor),
    )


def build_segment_reports(monitor: Monitor, limit: int) -> list[SegmentReport]:
    """Return the `limit` worst segments, worst first, and any others that fire."""
    if not monitor.stages:
        return []
    reports = _rank_segments(monitor, limit, brief=False)
    for index, report in reports.items():
        report["conformal_coverage"] = monitor.stages.conformal.get_segment_coverage(index)
    return list(reports.values())


def list_alerts(monitor: Monitor) -> list[Alert]:
    """Return the firing alerts, then all retained resolved ones, newest first."""
    return monitor.alerts.incidents.list_alerts()


def build_risk_coverage(monitor: Monitor) -> RiskCoverage:
    """Return the risk-coverage curve of the recent units."""
    task, units = monitor.task, monitor.calibrate_recent_units()
    if task is None or units is None:
        return {"n": 0, "coverage": [], "risk": [], "threshold": [], "area": None}
    nonconformity = compute_nonconformity(task, units.transitions, units.forecast)
    curve = abstention.compute_risk_coverage(nonconformity["uncertainty"], nonconformity["error"])
    return {
        "n": len(nonconformity),
        "coverage": curve.coverage.tolist(),
        "risk": curve.risk.tolist(),
        "threshold": curve.threshold.tolist(),
        "area": curve.area,
    }


def build_device_calibration(monitor: Monitor) -> DeviceCalibration:
    calibration, segments = monitor.calibrations.current, monitor.join.segments
    if not monitor.stages:
        return cast(DeviceCalibration, {"task": None, **calibration.to_json(None)})
    return monitor.stages.conformal.build_device_calibration(
        calibration, segments.get_label, len(segments)
    )


def _get_conformal(monitor: Monitor) -> ConformalPredictor:
    """Return the monitor's predictor, or an empty one if the task is not known yet."""
    if monitor.stages:
        return monitor.stages.conformal
    return ConformalPredictor(build_task(Layout("point", 1), Settings()), monitor.settings)


def _get_last_scored_at(monitor: Monitor) -> float | None:
    return monitor.stages.scorer.last_scored_at if monitor.stages else None


def _get_state(monitor: Monitor) -> MonitorState:
    if any(alert["severity"] == "warning" for alert in monitor.alerts.incidents.list_firing()):
        return "firing"
    return "ok" if monitor.join.get_counter("units") and monitor.detectors.is_warm else "warming"


def _rank_segments(monitor: Monitor, limit: int, *, brief: bool) -> dict[int, SegmentReport]:
    """Return reports by segment index: firing ones, the worst others, then unevaluated ones."""
    segments = monitor.join.segments
    statuses = monitor.detectors.rank_segments(limit, brief=brief)
    unevaluated = (index for index in range(len(segments)) if index not in statuses)
    for index in islice(unevaluated, max(0, limit - len(statuses))):
        statuses[index] = SegmentStatus(n=0, pressure=0.0, firing=[])
    return {
        index: cast(SegmentReport, {"segment": segments.get_label(index), **status})
        for index, status in statuses.items()
    }
