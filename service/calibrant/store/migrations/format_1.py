"""Splits a format 1 snapshot, which was a single tree, into parts of schema version 1."""

from calibrant.engine.state import State


def split_snapshot(old: State) -> State:
    alerts, scoring, drift = old["alerts"], old["scoring"], old["alerts"]["_watch"]
    incidents, unit_offset = alerts["_incidents"], alerts["_earlier_units"]
    parts = {
        "monitor": {key: old[key] for key in ("name", "time", "downtime", "settings", "layout")},
        "idempotency": old["idempotency"],
        "join": old["join"],
        "calibrations": {
            "current": old["calibration"],
            "version": scoring["epoch"] if scoring else 0,
            "previous": scoring["earlier"] if scoring else [],
        },
        "detectors": {
            "released_count": unit_offset
            + (int(drift["banks"]["banks"]["units"][0]) if drift else 0),
            "no_data": old["pulse"],
        },
        "alerts": {
            "incidents": incidents | {"created_at": old["born"]},
            "outbox": old["outbox"] | {"silenced_until": old["silenced_until"]},
            "use_row_time": old["log_time"],
            "row_time": alerts["_last_ts"],
        },
    }
    if scoring:
        scores = {k: scoring[k] for k in ("blocks", "in_window", "recent", "trail", "trail_step")}
        parts["scores"] = scores | {"last_scored": old["last_scored"]}
        parts["conformal"] = scoring["answerer"]
    if drift:
        parts["shift"] = drift["shift"]
        parts["cusum"] = {key: drift[key] for key in ("panel", "banks", "absence")}
        parts["cusum"] |= _derive_active_kinds(incidents, unit_offset)
    return {name: state | {"schema_version": 1} for name, state in parts.items()}


def _derive_active_kinds(incidents: State, unit_offset: int) -> State:
    """Format 1 kept the CUSUM detector's active and primary kinds only in the open incidents."""
    alerts = [
        incident["alert"]
        for kind, incident in incidents["_open"].items()
        if kind not in ("prediction_shift", "no_data", "unscored")
    ]
    primary = next((alert for alert in alerts if alert["severity"] == "warning"), None)
    return {
        "active_since": {alert["kind"]: alert["at_unit"] - unit_offset for alert in alerts},
        "primary_kind": primary and primary["kind"],
        "is_primary_overall": bool(primary and primary["overall"]),
    }
