from typing import get_args

from calibrant.dashboard.verdict import ALERT_TITLES, ApiRequest, build_verdict, find_nearest_level
from calibrant.report import AlertKind
from tests.support.reports import build_alert, build_summary


def build_firing_verdict(*alerts, **overrides):
    return build_verdict(build_summary(state="firing", alerts=list(alerts), **overrides))


def test_every_alert_kind_has_title():
    assert set(ALERT_TITLES) == set(get_args(AlertKind))


def test_warning_outranks_info_and_offers_deploy_request():
    verdict = build_firing_verdict(build_alert(kind="high_ece", severity="info"), build_alert())
    assert verdict.title == "The temperature is stale"
    assert verdict.request == ApiRequest("PUT", "calibration", '{"temperature": 2.71}')


def test_segment_alert_offers_no_request():
    assert (
        build_firing_verdict(build_alert(overall=False, segments=[{"source": "s17"}])).request
        is None
    )


def test_alert_without_deployable_suggestion_offers_fit_request():
    assert build_firing_verdict(build_alert(suggested=None)).request == ApiRequest(
        "POST", "calibration/fit"
    )
    assert build_firing_verdict(build_alert(action="inspect")).request == ApiRequest(
        "POST", "calibration/fit"
    )


def test_suggestion_contradicted_by_window_offers_fit_request():
    assert (
        build_firing_verdict(build_alert(), window={"best_temperature": 1.1}).request.method
        == "PUT"
    )
    assert (
        build_firing_verdict(build_alert(), window={"best_temperature": 0.8}).request.path
        == "calibration/fit"
    )


def test_interval_task_advises_conformal_answers():
    assert (
        "answer=true" in build_firing_verdict(build_alert(kind="coverage"), task="interval").advice
    )


def test_error_state_reports_cause():
    assert (
        build_verdict(build_summary(state="error", error="a record failed")).detail
        == "a record failed"
    )


def test_resolved_alert_is_ignored():
    report = build_summary(
        state="ok",
        alerts=[build_alert(status="resolved")],
        counts={"predictions": 2000, "scored": 2000},
        window={"n": 2000, "coverage": {"0.5": 0.51, "0.9": 0.8934}},
    )
    assert build_verdict(report).detail == (
        "Over the last 2,000 units, the 90% interval held 89.3% of outcomes."
    )


def test_find_nearest_level_returns_closest_key_or_none():
    assert find_nearest_level({"coverage": {"0.5": 0.5, "0.8": 0.8, "0.98": 1}}, 0.95) == "0.98"
    assert find_nearest_level({"n": 3}, 0.9) is None
