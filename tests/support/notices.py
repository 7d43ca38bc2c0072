"""Example webhook notices."""


def build_notice(kind, alert_id="a1", **alert_fields):
    """`kind` is firing, updated or resolved; `alert_fields` override the alert's defaults."""
    data = {
        "id": alert_id,
        "monitor": "falls",
        "kind": "stale_temperature",
        "status": "resolved" if kind == "resolved" else "firing",
        "severity": "warning",
        "summary": "Overconfident: deploy temperature 2.7.",
        "action": "deploy",
        "direction": "overconfident",
        "overall": True,
        "segments": [],
        "at_unit": 5120,
        "started_at": "2026-03-01T12:00:00Z",
        "resolved_at": None,
        "drift_since": None,
        "deployed": 1.9,
        "suggested": 2.7,
    }
    return {
        "type": f"alert.{kind}",
        "timestamp": "2026-03-01T12:00:00Z",
        "data": data | alert_fields,
    }
