"""The lifecycle of alerts: at most one open incident of each kind, and a bounded history."""

import hashlib
import math
from typing import NamedTuple, TypedDict

from calibrant.engine.alert.advice import Finding
from calibrant.engine.state import Persistent
from calibrant.report import Alert, AlertKind, Notice, NoticeType, Severity, format_rfc3339

#: The least number of seconds between two updates of one incident.
UPDATE_INTERVAL = 3_600.0
MAX_RESOLVED_ALERTS = 200
#: A suggestion warrants an update once it differs by this ratio from the one last sent.
_SUGGESTION_CHANGE_RATIO = 1.15


class Timestamp(NamedTuple):
    """`now` is the record time, which paces notices. `displayed` is the time that alerts show."""

    now: float
    displayed: float


class Incident(TypedDict):
    alert: Alert
    fingerprint: str
    sent_at: float
    sent_fingerprint: str
    sent_suggested: float | None


class IncidentTracker(Persistent):
    """An `Alert` is replaced and never mutated, because notices and reports refer to it.

    Attributes:
        created_at: The time of the monitor's first record.
        opened_count: How many incidents have been opened. Ids derive from both.
    """

    persistent_fields = ("created_at", "opened_count", "_open", "_resolved")

    def __init__(self, monitor_name: str) -> None:
        self._monitor_name = monitor_name
        self.created_at: float | None = None
        self.opened_count = 0
        self._open: dict[AlertKind, Incident] = {}
        self._resolved: list[Alert] = []
        self._notices: list[Notice] = []

    def report_finding(
        self, kind: AlertKind, finding: Finding, severity: Severity, unit_count: int, at: Timestamp
    ) -> None:
        """Open an incident of `kind`, or update the open one."""
        incident = self._open.get(kind)
        self.opened_count += incident is None
        # The time keeps ids distinct after a restore from backup has lowered the count.
        identity = f"{self._monitor_name} {self.created_at!r} {self.opened_count} {at.now!r}"
        alert = Alert(
            id=hashlib.sha256(identity.encode()).hexdigest()[:24],
            monitor=self._monitor_name,
            kind=kind,
            status="firing",
            severity=severity,
            summary=finding.summary,
            action=finding.action,
            direction=finding.direction,
            overall=finding.overall,
            segments=list(finding.segments),
            at_unit=unit_count,
            started_at=format_rfc3339(at.displayed),
            resolved_at=None,
            drift_since=None if finding.since is None else format_rfc3339(finding.since),
            deployed=finding.deployed,
            suggested=finding.suggested,
        )
        if finding.expected_accuracy is not None:
            alert["expected_accuracy"] = finding.expected_accuracy
        if incident:
            alert = _copy_identity(incident["alert"], alert)
        if incident and incident["alert"]["severity"] == severity:
            incident["alert"], incident["fingerprint"] = alert, finding.fingerprint
            self.send_due_updates(at)
        else:
            # An incident raised to a warning is new to receivers that accept only warnings.
            self._send_alert("alert.firing", alert, finding.fingerprint, at)

    def resolve_incident(self, kind: AlertKind, at: Timestamp) -> None:
        """Resolve the open incident of `kind`, if there is one."""
        if incident := self._open.pop(kind, None):
            alert = incident["alert"].copy()
            alert["status"], alert["resolved_at"] = "resolved", format_rfc3339(at.displayed)
            self._resolved = [alert, *self._resolved[: MAX_RESOLVED_ALERTS - 1]]
            self._add_notice("alert.resolved", alert, at)

    def adopt_alert(self, alert: Alert, now: float) -> str | None:
        """Make the incidents agree with an `alert` that was announced, without a new notice.

        Returns:
            The previous id of the open incident that took the id of `alert`, if one did.
        """
        # An id does not depend on the kind, so another detector may have given it to another kind.
        kinds_by_id = {each["alert"]["id"]: kind for kind, each in self._open.items()}
        kind = kinds_by_id.get(alert["id"], alert["kind"])
        incident = self._open.get(kind)
        own_id = incident["alert"]["id"] if incident else None
        self._resolved = [each for each in self._resolved if each["id"] != alert["id"]]
        if alert["status"] == "resolved":
            self._resolved = [alert, *self._resolved[: MAX_RESOLVED_ALERTS - 1]]
            if own_id == alert["id"]:
                del self._open[kind]
        elif incident is None or (own_id == alert["id"] and not incident["fingerprint"]):
            self._mark_sent({**alert, "kind": kind}, "", now)  # there is no finding of our own
        elif own_id != alert["id"]:
            incident["alert"] = _copy_identity(alert, incident["alert"])
            return own_id
        return None

    def send_due_updates(self, at: Timestamp) -> None:
        """Send the updates that `UPDATE_INTERVAL` no longer delays."""
        for incident in list(self._open.values()):
            if at.now >= incident["sent_at"] + UPDATE_INTERVAL and _needs_update(incident):
                self._send_alert("alert.updated", incident["alert"], incident["fingerprint"], at)

    def get_next_deadline(self) -> float:
        """Return the time at which a delayed update is due, or infinity."""
        delayed = [each["sent_at"] for each in self._open.values() if _needs_update(each)]
        return min(delayed) + UPDATE_INTERVAL if delayed else math.inf

    def pop_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def list_firing(self) -> list[Alert]:
        """Return the open incidents' alerts: warnings first, then in order of opening."""
        alerts = [incident["alert"] for incident in self._open.values()]
        return sorted(alerts, key=lambda alert: alert["severity"] != "warning")

    def list_alerts(self, limit: int | None = None) -> list[Alert]:
        """Return all firing alerts, then the latest resolved ones up to `limit` in total."""
        resolved_count = None if limit is None else max(0, limit - len(self._open))
        return self.list_firing() + self._resolved[:resolved_count]

    def _send_alert(self, type_: NoticeType, alert: Alert, fingerprint: str, at: Timestamp) -> None:
        self._mark_sent(alert, fingerprint, at.now)
        self._add_notice(type_, alert, at)

    def _mark_sent(self, alert: Alert, fingerprint: str, now: float) -> None:
        self._open[alert["kind"]] = Incident(
            alert=alert,
            fingerprint=fingerprint,
            sent_at=now,
            sent_fingerprint=fingerprint,
            sent_suggested=alert["suggested"],
        )

    def _add_notice(self, type_: NoticeType, alert: Alert, at: Timestamp) -> None:
        self._notices.append(Notice(type=type_, timestamp=format_rfc3339(at.displayed), data=alert))


def _copy_identity(source: Alert, target: Alert) -> Alert:
    """Return `target` with those fields of `source` that are fixed when an incident opens."""
    alert = target.copy()
    for field in ("id", "at_unit", "started_at", "drift_since"):
        alert[field] = source[field]
    return alert


def _needs_update(incident: Incident) -> bool:
    old, new = incident["sent_suggested"], incident["alert"]["suggested"]
    has_moved = bool(old and new and max(old / new, new / old) > _SUGGESTION_CHANGE_RATIO)
    return has_moved or incident["fingerprint"] != incident["sent_fingerprint"]
