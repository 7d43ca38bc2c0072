"""The alert stage's state: applies detections to incidents, and their notices to the outbox."""

from collections.abc import Iterable

from calibrant.engine.alert.advice import build_finding
from calibrant.engine.alert.delivery import Message, Route, decode_change, get_alert_id
from calibrant.engine.alert.incidents import IncidentTracker, Timestamp
from calibrant.engine.alert.outbox import Outbox
from calibrant.engine.detect.detector_set import DetectorSet
from calibrant.engine.detect.signals import DRIFT_KINDS, Detection
from calibrant.engine.join.segments import Segments
from calibrant.engine.records import Delivery
from calibrant.engine.state import Persistent
from calibrant.engine.units import UnitBatch
from calibrant.report import Notice, Severity

#: How many units the detectors get to confirm an incident that an earlier version opened.
CONFIRMATION_UNIT_COUNT = 5_000


class AlertManager(Persistent):
    """Call `begin_record` before, and `end_record` after, the other methods for each record.

    After an upgrade, an incident may be open that the current detectors do not signal. It is
    *unconfirmed*: it keeps its id if they signal its kind within `CONFIRMATION_UNIT_COUNT` units,
    and is resolved otherwise.
    """

    schema_version = 2
    persistent_fields = ("incidents", "outbox", "_use_row_time", "_row_time", "_unconfirmed_since")

    def __init__(self, monitor_name: str, *, use_row_time: bool) -> None:
        self.incidents = IncidentTracker(monitor_name)
        self.outbox = Outbox()
        self._now = 0.0
        self._use_row_time = use_row_time
        self._row_time: float | None = None
        #: By alert id, the count of released units at which it was found unconfirmed.
        self._unconfirmed_since: dict[str, int] = {}

    def get_next_deadline(self) -> float:
        """Return the time at which a delayed notice is due, or infinity."""
        return min(self.incidents.get_next_deadline(), self.outbox.get_next_deadline())

    def begin_record(self, now: float) -> None:
        self._now = now
        if self.incidents.created_at is None:
            self.incidents.created_at = now
        self.incidents.send_due_updates(self._get_timestamp())

    def update(
        self, detections: Iterable[Detection], segments: Segments, units: UnitBatch | None = None
    ) -> None:
        """Apply `detections` in order. `units` is the batch that they were made on, if any."""
        row_times = units.transitions.metadata["ts"] if units and self._use_row_time else None
        for cleared_kinds, signals, stop_index, unit_count in detections:
            if row_times is not None:
                self._row_time = float(row_times[stop_index - 1])
            at = self._get_timestamp()
            for kind in cleared_kinds:
                self.incidents.resolve_incident(kind, at)
            for signal in signals:
                finding = build_finding(signal, segments)
                severity: Severity = "warning" if signal.is_primary else "info"
                self.incidents.report_finding(signal.kind, finding, severity, unit_count, at)
        if row_times is not None:
            self._row_time = float(row_times[-1])

    def resolve_drift_incidents(self) -> None:
        """Resolve the incidents about a calibration, when its detectors are reset."""
        for kind in DRIFT_KINDS:
            self.incidents.resolve_incident(kind, self._get_timestamp())

    def apply_delivery(self, record: Delivery) -> None:
        change = decode_change(record)
        if isinstance(change, Route):
            own_ids = {message["id"] for message in self.outbox.unrouted}
            for message in change.messages:
                if message["id"] not in own_ids:
                    self.adopt_message(message)
        self.outbox.apply_change(change, record.receiver, record.time)

    def adopt_message(self, message: Message) -> None:
        """Reconcile the incidents with an announced `message` that this version did not create."""
        self.outbox.discard_unrouted(get_alert_id(message))
        if replaced_id := self.incidents.adopt_alert(message["notice"]["data"], self._now):
            self.outbox.discard_alert(replaced_id)

    def end_record(self, detectors: DetectorSet) -> None:
        self._resolve_unconfirmed(detectors)
        self.outbox.add_notices(_drop_transient_notices(self.incidents.pop_notices()), self._now)

    def _resolve_unconfirmed(self, detectors: DetectorSet) -> None:
        previous, self._unconfirmed_since = self._unconfirmed_since, {}
        for alert in self.incidents.list_firing():
            if alert["kind"] in DRIFT_KINDS and alert["kind"] not in detectors.get_active_kinds():
                since = previous.get(alert["id"], detectors.released_count)
                if detectors.released_count - since >= CONFIRMATION_UNIT_COUNT:
                    self.incidents.resolve_incident(alert["kind"], self._get_timestamp())
                else:
                    self._unconfirmed_since[alert["id"]] = since

    def _get_timestamp(self) -> Timestamp:
        return Timestamp(self._now, self._now if self._row_time is None else self._row_time)


def _drop_transient_notices(notices: list[Notice]) -> list[Notice]:
    """Omit the notices of an `unscored` alert that both opened and resolved within one record."""
    if len(notices) < 2:
        return notices
    opened_ids, resolved_ids = (
        {n["data"]["id"] for n in notices if n["type"] == type_ and n["data"]["kind"] == "unscored"}
        for type_ in ("alert.firing", "alert.resolved")
    )
    return [notice for notice in notices if notice["data"]["id"] not in opened_ids & resolved_ids]
