"""Makes receivers agree with a restored backup, which knows nothing of the pages after it."""

import time
from collections.abc import Iterator

from calibrant.engine import commands
from calibrant.engine.alert.delivery import (
    Handoff,
    Message,
    build_delivery_record,
    decode_change,
    get_alert_id,
)
from calibrant.engine.alert.outbox import DELETION_SUMMARY, ORPHAN_OUTBOX_NAME
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Record
from calibrant.runtime.deletion import fetch_handoff
from calibrant.runtime.replica import MonitorReplica
from calibrant.store.journal import Journal

_SUMMARY = "The service was restored from a backup, and no longer tracks this alert."


class PageReconciler:
    """Resolves the pages that only the replaced store knows, and reopens those that it closed.

    Call `add_handoff` for each replaced monitor, `restore_monitor` for each restored one, and then
    `write_resolutions`.

    Attributes:
        has_replaced_store: Whether the replaced store was read. If not, nothing is known of what
            receivers were told, so every firing alert is announced again.
    """

    def __init__(self) -> None:
        self.has_replaced_store = False
        self._now = time.time()
        self._handoffs: dict[str, list[Handoff]] = {}
        self._firing_ids: set[str] = set()

    async def add_handoff(self, replica: MonitorReplica, journal: Journal) -> None:
        """Take over the open pages and unsent messages of `replica`, which may be in error."""
        if replica.monitor:
            record = replica.monitor.alerts.outbox.build_handoff_record(self._now)
            handoff = record and decode_change(record)
        else:
            handoff = await fetch_handoff(journal, replica.name, self._now)
        if isinstance(handoff, Handoff):
            self._handoffs.setdefault(replica.name, []).append(handoff)
            for _, message in _iter_messages([handoff]):
                alert = message["notice"]["data"]
                if replica.name != ORPHAN_OUTBOX_NAME and alert["summary"] == DELETION_SUMMARY:
                    alert["summary"] = _SUMMARY

    def restore_monitor(self, monitor: Monitor) -> None:
        """Make `monitor` announce its firing alerts to receivers that may not have them open."""
        self._firing_ids |= {alert["id"] for alert in monitor.alerts.incidents.list_firing()}
        open_pages = None
        if self.has_replaced_store:
            # A page is open if the handoff resolves it, but has no earlier message that opens it.
            pages: dict[str, set[tuple[str, str]]] = {}
            for receiver, message in _iter_messages(self._handoffs.get(monitor.name, [])):
                page = receiver, get_alert_id(message)
                pages.setdefault(message["notice"]["type"], set()).add(page)
            open_pages = pages.get("alert.resolved", set()) - pages.get("alert.firing", set())
        monitor.alerts.outbox.reannounce_alerts(open_pages, self._now)

    async def write_resolutions(self, target: Journal) -> int:
        """Queue the messages about alerts that no restored monitor has. Count those alerts."""
        handoffs = [handoff for each in self._handoffs.values() for handoff in each]
        for queue in (queue for handoff in handoffs for queue in handoff.queues.values()):
            queue["messages"] = [
                each for each in queue["messages"] if get_alert_id(each) not in self._firing_ids
            ]
        alert_ids = {get_alert_id(message) for _, message in _iter_messages(handoffs)}
        if alert_ids:
            orphan = MonitorReplica(ORPHAN_OUTBOX_NAME, target)
            await orphan.catch_up()
            for handoff in handoffs:
                records: list[Record] = [build_delivery_record(handoff, self._now)]
                if not orphan.exists:
                    records.insert(0, commands.create_monitor(ORPHAN_OUTBOX_NAME, {}, self._now)[1])
                await orphan.commit_records(records)
        return len(alert_ids)


def _iter_messages(handoffs: list[Handoff]) -> Iterator[tuple[str, Message]]:
    """Yield each message with the name of its receiver."""
    for handoff in handoffs:
        for receiver, queue in handoff.queues.items():
            yield from ((receiver, message) for message in queue["messages"])
