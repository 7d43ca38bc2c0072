"""Migrations of the part `alerts`, and of the alerts in journal records and published summaries."""

from calibrant.engine.state import State
from calibrant.report import Action
from calibrant.store.migrations.fields import rename_fields

_QUEUE_RENAMES_1 = {
    "queue": "messages",
    "open": "open_alert_ids",
    "failures": "failure_count",
    "due": "due_at",
    "claimed": "is_claimed",
    "left": "removed_at",
}
_DIRECTIONS_1 = (
    ("overconfident", "underconfident"),
    ("forecasts too low", "forecasts too high"),
    ("underpredicted", "overpredicted"),
)


def upgrade_alerts_1(state: State) -> State:
    incidents, outbox = state["incidents"], state["outbox"]
    return state | {
        "unconfirmed_since": {},
        "incidents": {
            "created_at": incidents["created_at"],
            "opened_count": incidents["_opened"],
            "open": {kind: _upgrade_incident_1(each) for kind, each in incidents["_open"].items()},
            "resolved": [upgrade_alert_1(alert) for alert in incidents["_resolved"]],
        },
        "outbox": {
            "silenced_until": outbox["silenced_until"],
            "message_count": outbox["count"],
            "unrouted": [_upgrade_message_1(message) for message in outbox["unrouted"]],
            "queues": upgrade_queues_1(outbox["lanes"]),
            "suppressed": {id_: _upgrade_notice_1(each) for id_, each in outbox["muted"].items()},
            "firing": {id_: _upgrade_message_1(each) for id_, each in outbox["firing"].items()},
        },
    }


def upgrade_queues_1(queues: State) -> State:
    return {
        name: rename_fields(queue, _QUEUE_RENAMES_1)
        | {"messages": [_upgrade_message_1(message) for message in queue["queue"]]}
        for name, queue in queues.items()
    }


def upgrade_alert_1(alert: State) -> State:
    """Add `action`, which format 1 expressed only in the fixed phrases of `summary`."""
    summary, is_overall = alert["summary"], alert["overall"]
    action: Action = "inspect"
    if alert["kind"] == "unscored":
        action = "configure"
    elif is_overall and ": deploy " in summary:
        action = "deploy"
    elif is_overall and ", or retrain the model" in summary:
        action = "retrain"
    elif ", with too few errors to fit a " in summary:
        action = "wait"
    return alert | {"action": action}


def _upgrade_notice_1(notice: State) -> State:
    return notice | {"data": upgrade_alert_1(notice["data"])}


def _upgrade_message_1(message: State) -> State:
    return message | {"notice": _upgrade_notice_1(message["notice"])}


def _upgrade_incident_1(incident: State) -> State:
    alert = incident["alert"]
    return {
        "alert": upgrade_alert_1(alert),
        "fingerprint": upgrade_fingerprint_1(incident["gist"], alert),
        "sent_at": incident["sent_at"],
        "sent_fingerprint": upgrade_fingerprint_1(incident["sent_gist"], alert),
        "sent_suggested": incident["sent_suggested"],
    }


def upgrade_fingerprint_1(fingerprint: str, alert: State) -> str:
    """Convert a fingerprint, so that the upgrade neither causes nor cancels an update."""
    if alert["kind"] in ("no_data", "unscored"):
        return fingerprint
    if alert["kind"] == "prediction_shift":
        return f"{fingerprint} 0 0 : check whether its inputs have changed"
    if not fingerprint[0].isdigit():  # the ECE limit, which has no direction or segments
        return f"None 0 0 {fingerprint}"
    direction_index, count, checksum, remedy = fingerprint.split(" ", 3)
    directions = next(
        (pair for pair in _DIRECTIONS_1 if alert["direction"] in pair),
        ("distorted-seldom", "distorted-often"),
    )
    return f"{directions[int(direction_index)]} {count} {int(checksum) - int(count)} {remedy}"
