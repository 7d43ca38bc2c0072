import math

from calibrant.engine.alert.advice import Finding
from calibrant.engine.alert.incidents import MAX_RESOLVED_ALERTS, IncidentTracker, Timestamp


def build_timestamp(now):
    return Timestamp(now, now)


def pop_summaries(incidents):
    return [(notice["type"], notice["data"]["summary"]) for notice in incidents.pop_notices()]


def open_incident():
    incidents = IncidentTracker("falls")
    incidents.report_finding(
        "stale_temperature", Finding("first", "a", suggested=2.0), "warning", 0, build_timestamp(0)
    )
    assert pop_summaries(incidents) == [("alert.firing", "first")]
    return incidents


def test_updates_are_rate_limited_and_only_latest_is_sent():
    incidents = open_incident()
    for now in (10, 20):
        incidents.report_finding(
            "stale_temperature",
            Finding(f"at {now}", str(now)),
            "warning",
            now,
            build_timestamp(now),
        )
    incidents.send_due_updates(build_timestamp(3_599))
    assert (pop_summaries(incidents), incidents.get_next_deadline()) == ([], 3_600)
    assert incidents.list_firing()[0]["summary"] == "at 20"
    incidents.send_due_updates(build_timestamp(3_600))
    assert (pop_summaries(incidents), incidents.get_next_deadline()) == (
        [("alert.updated", "at 20")],
        math.inf,
    )


def test_suggestion_causes_update_only_after_large_change():
    incidents = open_incident()
    for suggested, expected in ((2.1, []), (2.2, []), (2.4, [("alert.updated", "2.4")])):
        finding = Finding(str(suggested), "a", suggested=suggested)
        incidents.report_finding(
            "stale_temperature", finding, "warning", 9_000, build_timestamp(9_000)
        )
        assert pop_summaries(incidents) == expected


def test_id_is_stable_within_incident_and_differs_between_incidents():
    incidents = open_incident()
    [first] = incidents.list_firing()
    incidents.report_finding(
        "stale_temperature", Finding("later", "b"), "warning", 5, build_timestamp(5)
    )
    incidents.resolve_incident("stale_temperature", build_timestamp(9))
    incidents.report_finding(
        "stale_temperature", Finding("again", "a"), "warning", 12, build_timestamp(12)
    )
    second, resolved = incidents.list_alerts(10)
    assert resolved["id"] == first["id"] != second["id"]
    assert (resolved["at_unit"], resolved["resolved_at"]) == (0, "1970-01-01T00:00:09Z")
    assert (first["status"], first["summary"]) == ("firing", "first")
    assert incidents.get_next_deadline() == math.inf


def test_escalation_to_warning_is_sent_immediately():
    incidents = IncidentTracker("falls")
    for severity in ("info", "warning"):
        incidents.report_finding("bias", Finding(severity, "a"), severity, 1, build_timestamp(1))
    assert pop_summaries(incidents) == [("alert.firing", "info"), ("alert.firing", "warning")]


def test_history_keeps_latest_resolved_alerts():
    incidents = IncidentTracker("falls")
    for now in range(MAX_RESOLVED_ALERTS + 5):
        incidents.report_finding(
            "no_data", Finding("quiet", ""), "warning", now, build_timestamp(now)
        )
        incidents.resolve_incident("no_data", build_timestamp(now))
    units = [alert["at_unit"] for alert in incidents.list_alerts(10_000)]
    assert units == list(range(MAX_RESOLVED_ALERTS + 4, 4, -1))


def test_id_is_not_reused_after_restore_from_backup():
    restored = IncidentTracker("falls")
    restored.report_finding(
        "stale_temperature", Finding("first", "a"), "warning", 9, build_timestamp(9)
    )
    assert restored.list_firing()[0]["id"] != open_incident().list_firing()[0]["id"]


def test_adopted_alert_is_matched_by_id_before_kind():
    incidents = open_incident()
    [alert] = incidents.list_firing()
    incidents.adopt_alert(alert | {"kind": "bias"}, 1.0)
    assert incidents.list_firing() == [alert]
    incidents.adopt_alert(alert | {"kind": "bias", "status": "resolved"}, 2.0)
    assert incidents.list_firing() == []
