"""The verdict at the top of a monitor's page: its status, and the recommended action."""

import json
from dataclasses import dataclass

from calibrant.dashboard.formatting import format_count, format_level, format_percent
from calibrant.report import Alert, AlertKind, Report, Scores

ALERT_TITLES: dict[AlertKind, str] = {
    "stale_temperature": "The temperature is stale",
    "stale_scale": "The scale is stale",
    "bias": "Predictions are biased",
    "coverage": "Intervals are off their stated coverage",
    "high_ece": "Confidence does not match accuracy",
    "prediction_shift": "Predictions have shifted",
    "no_data": "Data has stopped arriving",
    "unscored": "Rows are not being scored",
}

_FIT_ADVICE = "Compare calibrators on recent data, which changes nothing. If none helps, retrain."
_CONFORMAL_ADVICE = (
    "Until the model is retrained, post predictions with ?answer=true and use the conformal "
    "intervals in the replies."
)
_SEGMENT_ADVICE = (
    "Inspect the segments that the alert names, and fix them where their predictions are made. "
    "A calibration deployed here would apply to the healthy ones too."
)
_INGESTION_ADVICE: dict[AlertKind, str] = {
    "no_data": "Check the job that posts to this monitor, and the replies that it gets.",
    "unscored": "See under Rows where they end up, then check the keys that outcomes carry.",
}


@dataclass(frozen=True)
class ApiRequest:
    """A request that the page shows as a curl command. `path` is relative to the monitor's URL."""

    method: str
    path: str
    body: str | None = None


@dataclass(frozen=True)
class Verdict:
    title: str
    detail: str
    advice: str
    request: ApiRequest | None = None
    alert: Alert | None = None


_FIT_REQUEST = ApiRequest("POST", "calibration/fit")


def build_verdict(report: Report) -> Verdict:
    """Report, in order of priority, an error, the first firing warning, or the window's scores."""
    if report["state"] == "error":
        return Verdict(
            "This monitor has stopped",
            report.get("error", ""),
            "Read the service's log. Other monitors are not affected.",
        )
    for alert in report["alerts"]:
        if alert["status"] == "firing" and alert["severity"] == "warning":
            return Verdict(
                _format_title(alert), alert["summary"], *_choose_remediation(alert, report), alert
            )
    if not report["counts"]["predictions"]:
        return Verdict(
            "No predictions yet",
            "The first rows fix this monitor's task.",
            f"Post predictions to /v1/monitors/{report['name']}/predictions.",
        )
    if not report["counts"]["scored"]:
        return Verdict(
            "Nothing is scored yet",
            f"{format_count(report['counts']['pending'])} rows are waiting for an outcome, or "
            "for their event to close.",
            "Send outcomes that name their predictions by id, event or ts.",
        )
    if report["state"] == "warming":
        return Verdict("Too early to tell", _summarize_window(report), "Wait for more outcomes.")
    if "mae" in report["window"] and not report["window"].get("coverage"):
        advice = "Watch the error over time: a forecast without an interval has no drift alarm."
        return Verdict("No alert is firing", _summarize_window(report), advice)
    return Verdict("No calibration alert", _summarize_window(report), "Nothing for now.")


def find_nearest_level(scores: Scores, target: float) -> str | None:
    """Return the key of `scores["coverage"]` that is nearest to `target`, if there is one."""
    levels = scores.get("coverage") or {}
    return min(levels, key=lambda level: abs(float(level) - target), default=None)


def _format_title(alert: Alert) -> str:
    if alert["overall"] or not alert["segments"]:
        return ALERT_TITLES[alert["kind"]]
    scope = "one segment" if len(alert["segments"]) == 1 else "some segments"
    return f"{ALERT_TITLES[alert['kind']]} in {scope}"


def _choose_remediation(alert: Alert, report: Report) -> tuple[str, ApiRequest | None]:
    """Return the advice for `alert`, and the request that carries it out, if there is one."""
    if alert["kind"] in _INGESTION_ADVICE:
        return _INGESTION_ADVICE[alert["kind"]], None
    if not alert["overall"]:
        return _SEGMENT_ADVICE, None
    if report["task"] == "interval" or (report["task"], alert["kind"]) == ("gaussian", "coverage"):
        return _CONFORMAL_ADVICE, None
    deployed, suggested = alert["deployed"], alert["suggested"]
    if alert["action"] != "deploy" or deployed is None or suggested is None:
        return _FIT_ADVICE, _FIT_REQUEST
    factor_name = alert["kind"].removeprefix("stale_")
    best = report["window"].get("best_temperature") or report["window"].get("best_scale")
    if best and (best > deployed) != (suggested > deployed):
        return f"The latest units point the other way. {_FIT_ADVICE}", _FIT_REQUEST
    body = json.dumps({factor_name: float(f"{suggested:.3g}")})
    advice = f"Deploy the suggested {factor_name}, which resolves this alert."
    return advice, ApiRequest("PUT", "calibration", body)


def _summarize_window(report: Report) -> str:
    """Return one sentence that compares the expected accuracy or coverage with the observed."""
    window, conformal = report["window"], report["conformal"]
    if not window.get("n"):
        return "Nothing has been scored since this calibration was deployed."
    prefix = f"Over the last {format_count(window['n'])} units,"
    if window.get("accuracy") is not None:
        return (
            f"{prefix} the model expected to be right "
            f"{format_percent(window.get('expected_accuracy'))} of the time, "
            f"and was right {format_percent(window['accuracy'])}."
        )
    if level := find_nearest_level(window, conformal["target"]):
        coverage = format_percent(window["coverage"][level])
        return f"{prefix} the {format_level(level)} interval held {coverage} of outcomes."
    for level, share in window.get("below", {}).items():  # there is only one
        return (
            f"{prefix} {format_percent(share)} of outcomes were at or below the "
            f"{format_level(level)} quantile."
        )
    if conformal["coverage"] is None:
        return "Conformal intervals have not been judged yet."
    judged_count = conformal["n"] - conformal.get("unbounded", 0)
    return (
        f"The {format_level(conformal['target'])} conformal interval has held "
        f"{format_percent(conformal['coverage'])} of {format_count(judged_count)} outcomes."
    )
