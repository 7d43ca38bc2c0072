"""Builders of report dicts, for tests of code that only reads reports."""

from calibrant.report import Counts


def build_alert(**overrides):
    return {
        "id": "a1",
        "monitor": "falls",
        "kind": "stale_temperature",
        "status": "firing",
        "severity": "warning",
        "summary": "The model is overconfident: deploy a new temperature.",
        "action": "deploy",
        "direction": "overconfident",
        "overall": True,
        "segments": [],
        "at_unit": 150,
        "started_at": "2026-03-01T12:00:00Z",
        "resolved_at": None,
        "drift_since": None,
        "deployed": 1.0,
        "suggested": 2.7123,
    } | overrides


def build_segment_report(labels, pressure=0.5, firing=()):
    return {"segment": labels, "n": 10, "pressure": pressure, "firing": list(firing)}


def build_summary(**overrides):
    """Return the `Summary` of an empty monitor, updated with `overrides`."""
    return {
        "name": "falls",
        "task": None,
        "state": "warming",
        "counts": dict.fromkeys(Counts.__annotations__, 0),
        "window": {"n": 0},
        "temperature": None,
        "scale": None,
        "conformal": {"target": 0.9, "n": 0, "coverage": None, "mean_size": None},
        "abstention": {"threshold": None, "rate": None},
        "alerts": [],
        "segments": [],
        "silenced": False,
        "last_scored": None,
    } | overrides
