"""Replays format 1 journal entries, which did not record what the detector decided.

A format 1 `Route` has no messages, and later attempts name a message only by its id. If the
current detector raises other incidents than the one that wrote the journal, those ids are unknown.
Both alert ids and message ids were hashes of a few counters and a record time, so a short search
recovers the id of the alert that the receiver was sent, and the monitor adopts it.
"""

import hashlib
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, product

from msgspec.structs import replace

from calibrant.engine.alert.delivery import Message, ReceiverQueue, get_alert_id
from calibrant.engine.alert.receiver_queue import remove_alert
from calibrant.engine.detect.signals import DRIFT_KINDS
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Configure, Delivery, Deploy, Record
from calibrant.report import Alert, Notice, NoticeType, format_rfc3339
from calibrant.store.migrations.alerts import upgrade_queues_1

log = logging.getLogger(__name__)

#: How many record times are searched: twice the entries between a small monitor's snapshots.
_MAX_RECORD_TIMES = 4_096
#: How far the writer's counters of incidents and messages may be ahead of any that are known.
_MAX_COUNTER_LEAD = 24
#: A silence or a severity filter can hide many more incidents. Most alerts are sent as soon as they
#: open, so this many of the latest record times are searched with this greater lead too.
_RECENT_TIME_COUNT, _MAX_RECENT_INCIDENT_LEAD = 32, 2_048
_NOTICE_TYPES: tuple[NoticeType, ...] = ("alert.firing", "alert.updated", "alert.resolved")
_CHANGE_RENAMES = {"message": "message_id", "taken": "accepted"}


class Format1Replay:
    """Upgrades the format 1 records that follow the current state of `monitor`."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._incidents, self._outbox = monitor.alerts.incidents, monitor.alerts.outbox
        self._times: deque[float] = deque(maxlen=_MAX_RECORD_TIMES)
        self._first_incident = self._last_incident = self._incidents.opened_count
        self._first_message = self._outbox.message_count
        #: The alerts that the journal's writer is known to have had, by id.
        self._known_alerts = {alert["id"]: alert for alert in self._incidents.list_firing()}
        self._seen_attempts: set[tuple[str, str]] = set()

    def upgrade_records(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield each record in the current format. Apply it before requesting the next."""
        for record in records:
            self._times.append(max(self._monitor.time, record.time))
            if isinstance(record, Configure | Deploy):
                yield replace(record, drift_unit_count=self._monitor.detectors.count_drift_units())
            elif isinstance(record, Delivery):
                yield self._upgrade_delivery(record)
            else:
                yield record

    def _upgrade_delivery(self, record: Delivery) -> Delivery:
        change = {_CHANGE_RENAMES.get(key, key): value for key, value in record.change.items()}
        if change["type"] == "Route":
            change["messages"] = list(self._outbox.unrouted)
        elif change["type"] == "Inherit":
            change = {"type": "Handoff", "queues": upgrade_queues_1(change["lanes"])}
        elif (attempt := (record.receiver, change["message_id"])) not in self._seen_attempts:
            self._seen_attempts.add(attempt)
            self._reconcile_attempt(*attempt)
        return replace(record, change=change)

    def _reconcile_attempt(self, receiver: str, message_id: str) -> None:
        """Make this message the first in the queue of `receiver`, as it was for the writer."""
        if not (queue := self._outbox.queues.get(receiver)):
            return
        if _find_message(queue, message_id) is None:
            self._adopt_message(receiver, message_id)
        if (index := _find_message(queue, message_id)) is None:
            return
        message = queue["messages"].pop(index)
        self._known_alerts[get_alert_id(message)] = message["notice"]["data"]
        # Alerts that only the replay raised are offered again by the next route, if still firing.
        for alert_id in set(map(get_alert_id, queue["messages"][:index])) - {*self._known_alerts}:
            remove_alert(queue, alert_id)
        queue["messages"].insert(0, message)

    def _adopt_message(self, receiver: str, message_id: str) -> None:
        if not (found := self._recover_alert(message_id)):
            log.warning(
                "The alert of %s that was sent to %s as %s is unknown after the upgrade; "
                "if it is still open there, resolve it by hand",
                *(self._monitor.name, receiver, message_id),
            )
            return
        alert, notice_type = found
        severities = self._outbox.queues[receiver]["severities"]
        timestamp = format_rfc3339(self._monitor.time)
        receivers = [receiver]
        if notice_type == "alert.resolved":
            alert = {**alert, "status": "resolved", "resolved_at": timestamp}
            receivers = list(self._outbox.queues)
        elif alert["severity"] not in severities:
            alert = {**alert, "severity": "info" if "info" in severities else "warning"}
        self._known_alerts[alert["id"]] = alert
        notice = Notice(type=notice_type, timestamp=timestamp, data=alert)
        message = Message(id=message_id, notice=notice)
        self._monitor.alerts.adopt_message(message)
        self._outbox.route_message(message, receivers)

    def _recover_alert(self, message_id: str) -> tuple[Alert, NoticeType] | None:
        """Find the alert and the notice type that hash to `message_id`."""
        last_message = self._outbox.message_count + _MAX_COUNTER_LEAD
        suffixes = list(product(_NOTICE_TYPES, range(self._first_message + 1, last_message)))
        for alert_id, incident_number, time in self._iterate_candidates():
            for notice_type, message_number in suffixes:
                identity = f"{self._monitor.name} {alert_id} {notice_type} {message_number}"
                if message_id == f"msg_{_compute_id(identity)}":
                    self._last_incident = max(self._last_incident, incident_number)
                    # The replay's later messages then get the same ids as the writer's.
                    self._outbox.message_count = max(self._outbox.message_count, message_number)
                    alert = self._known_alerts.get(alert_id) or self._build_alert(alert_id, time)
                    return alert, notice_type
        return None

    def _iterate_candidates(self) -> Iterator[tuple[str, int, float]]:
        """Yield (alert id, incident number, opening time), with the most likely first."""
        yield from ((alert_id, 0, 0.0) for alert_id in self._known_alerts)
        first = self._first_incident + 1
        last = max(self._last_incident, self._incidents.opened_count) + _MAX_COUNTER_LEAD
        times = list(dict.fromkeys(reversed(self._times)))
        for time, number in chain(
            product(times, range(first, last)),
            product(times[:_RECENT_TIME_COUNT], range(last, last + _MAX_RECENT_INCIDENT_LEAD)),
        ):
            identity = f"{self._monitor.name} {self._incidents.created_at!r} {number} {time!r}"
            yield _compute_id(identity), number, time

    def _build_alert(self, alert_id: str, time: float) -> Alert:
        """Describe an alert that opened at `time`, by the replay's own version of it if any."""
        started_at, firing = format_rfc3339(time), self._incidents.list_firing()
        unsent = [a for a in firing if a["id"] == alert_id or a["id"] not in self._known_alerts]
        for alert in chain(
            (alert for alert in unsent if alert["id"] == alert_id),
            (alert for alert in unsent if alert["started_at"] == started_at),
            (alert for alert in unsent if alert["kind"] in DRIFT_KINDS),
        ):
            return {**alert, "id": alert_id, "started_at": started_at}
        factor_name = self._monitor.task and self._monitor.task.factor_name
        likeliest = f"stale_{factor_name}" if factor_name else "coverage"
        free_kinds = [kind for kind in DRIFT_KINDS if all(a["kind"] != kind for a in firing)]
        return Alert(
            id=alert_id,
            monitor=self._monitor.name,
            kind=min(free_kinds, key=lambda kind: kind != likeliest),
            status="firing",
            severity="info",
            summary="An earlier version raised this alert, and this one has not confirmed it yet.",
            action="wait",
            direction=None,
            overall=True,
            segments=[],
            at_unit=self._monitor.detectors.released_count,
            started_at=started_at,
            resolved_at=None,
            drift_since=None,
            deployed=None,
            suggested=None,
        )


def _find_message(queue: ReceiverQueue, message_id: str) -> int | None:
    return next((i for i, each in enumerate(queue["messages"]) if each["id"] == message_id), None)


def _compute_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
