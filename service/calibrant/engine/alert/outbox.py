"""The transactional outbox of webhook notices.

It is part of a monitor's state, so a notice is as durable as its alert. It holds no addresses:
the sender journals the receivers and the result of each attempt as `Delivery` records, so any
replica can continue where another stopped.
"""

import hashlib
import math
from collections.abc import Iterable
from copy import deepcopy
from typing import NotRequired, TypedDict

from calibrant.engine.alert.delivery import (
    Change,
    Handoff,
    Message,
    ReceiverQueue,
    Route,
    build_delivery_record,
    get_alert_id,
)
from calibrant.engine.alert.receiver_queue import (
    apply_attempt,
    create_queue,
    enqueue_message,
    offer_message,
    remove_alert,
    requeue_rejected,
)
from calibrant.engine.records import Delivery
from calibrant.engine.state import Persistent
from calibrant.report import Notice, format_rfc3339

#: The internal monitor that sends the remaining notices of deleted monitors.
ORPHAN_OUTBOX_NAME = "_deleted"
DELETION_SUMMARY = "The monitor was deleted."
#: The seconds for which the queue of a receiver that is no longer configured is kept.
REMOVED_RECEIVER_RETENTION = 7 * 86_400


class Backlog(TypedDict):
    """The count of unrouted messages, and the state of each receiver's queue by its name.

    Attributes:
        waiting: The length of the queue.
        due: The time of the next attempt.
        rejected: The count of rejected messages, where there are any.
    """

    unrouted: int
    waiting: dict[str, int]
    due: dict[str, float]
    rejected: NotRequired[dict[str, int]]


class Outbox(Persistent):
    """Gives each receiver one `alert.firing`, any updates and one `alert.resolved` per alert.

    A notice becomes an unrouted message, which a `Route` copies to the receivers' `queues`.

    Attributes:
        message_count: How many messages have been created. Their ids derive from it.
    """

    persistent_fields = (
        "silenced_until",
        "message_count",
        "unrouted",
        "queues",
        "_suppressed",
        "_firing",
    )

    def __init__(self) -> None:
        self.silenced_until: float | None = None
        self.message_count = 0
        self.unrouted: list[Message] = []
        self.queues: dict[str, ReceiverQueue] = {}
        # By alert id: the latest notice that a silence delays, and the latest routed message.
        self._suppressed: dict[str, Notice] = {}
        self._firing: dict[str, Message] = {}

    def get_silence_end(self, now: float) -> float | None:
        """Return when the silence ends, or None if none is active at `now`."""
        is_active = self.silenced_until is not None and now < self.silenced_until
        return self.silenced_until if is_active else None

    def add_notices(self, notices: Iterable[Notice], now: float) -> None:
        """Add new notices, and release suppressed ones if the silence has ended.

        A silence suppresses everything but resolutions.
        """
        for notice in map(deepcopy, notices):
            alert_id = notice["data"]["id"]
            is_known = alert_id in self._firing or alert_id in map(get_alert_id, self.unrouted)
            if notice["type"] == "alert.resolved":
                self._suppressed.pop(alert_id, None)
                if is_known:
                    self._create_message(notice)
            else:
                notice["type"] = "alert.updated" if is_known else "alert.firing"
                self._suppressed[alert_id] = notice
                self._release_suppressed(now)
        self._release_suppressed(now)

    def get_next_deadline(self) -> float:
        """Return the time at which the silence ends, or infinity."""
        return self.silenced_until or math.inf

    def get_backlog(self) -> Backlog | None:
        """Return None if no message is unsent and no routed alert is firing."""
        lengths = {name: len(queue["messages"]) for name, queue in self.queues.items()}
        rejected = {
            name: len(messages)
            for name, queue in self.queues.items()
            if (messages := queue.get("rejected"))
        }
        if not (self.unrouted or self._firing or rejected or any(lengths.values())):
            return None
        due = {name: queue["due_at"] for name, queue in self.queues.items()}
        return Backlog(unrouted=len(self.unrouted), waiting=lengths, due=due, rejected=rejected)

    def build_route(
        self, receivers: dict[str, list[str]], *, retry_rejected: bool = False
    ) -> Route:
        """Return the change that announces every unrouted message to `receivers`."""
        return Route(receivers, list(self.unrouted), retry_rejected)

    def build_handoff_record(self, now: float) -> Delivery | None:
        """Return the record for `ORPHAN_OUTBOX_NAME` that resolves every announced alert."""
        final = deepcopy(self)
        final._apply_route(final.build_route({}), now)
        for message in list(final._firing.values()):
            alert, timestamp = message["notice"]["data"].copy(), format_rfc3339(now)
            alert["status"], alert["resolved_at"] = "resolved", timestamp
            alert["summary"] = DELETION_SUMMARY
            final._create_message(Notice(type="alert.resolved", timestamp=timestamp, data=alert))
        final._apply_route(final.build_route({}), now)
        for queue in final.queues.values():
            requeue_rejected(queue)
        unsent = {name: queue for name, queue in final.queues.items() if queue["messages"]}
        return build_delivery_record(Handoff(unsent), now) if unsent else None

    def reannounce_alerts(self, open_pages: set[tuple[str, str]] | None, now: float) -> None:
        """After a restore, announce the firing alerts that receivers may have seen resolved.

        Args:
            open_pages: The receiver name and alert id of every page that is still open, or None if
                that is unknown. Receivers then get an update, which reopens a closed page.
        """
        # Receivers drop a repeated id, and the ids that follow the backup's count have been used.
        self.message_count = max(self.message_count, int(now * 1000))
        for alert_id, message in list(self._firing.items()):
            stale_queues = [
                queue
                for name, queue in self.queues.items()
                if alert_id in queue["open_alert_ids"]
                and (name, alert_id) not in (open_pages or ())
            ]
            is_resolving = any(
                get_alert_id(each) == alert_id and each["notice"]["type"] == "alert.resolved"
                for each in self.unrouted
            )
            if stale_queues and not is_resolving:
                for queue in stale_queues if open_pages is not None else ():
                    remove_alert(queue, alert_id)
                del self._firing[alert_id]  # or the next route would offer it under its used id
                self._create_message(message["notice"])

    def apply_change(self, change: Change, receiver: str, now: float) -> None:
        """Apply a sender's `change`. `receiver` is the one that an attempt was made on."""
        if isinstance(change, Route):
            self._apply_route(change, now)
        elif isinstance(change, Handoff):
            self._apply_handoff(change)
        elif queue := self.queues.get(receiver):
            apply_attempt(queue, change)

    def route_message(self, message: Message, receivers: Iterable[str]) -> None:
        """Queue `message` for those of the known `receivers` that it concerns."""
        for name in receivers:
            offer_message(self.queues[name], message)
        self._firing[get_alert_id(message)] = message
        if message["notice"]["type"] == "alert.resolved":
            del self._firing[get_alert_id(message)]

    def discard_unrouted(self, alert_id: str) -> None:
        """Drop the notices about an alert that have not been routed."""
        self._suppressed.pop(alert_id, None)
        self.unrouted = [each for each in self.unrouted if get_alert_id(each) != alert_id]

    def discard_alert(self, alert_id: str) -> None:
        """Drop every message about an alert that no receiver has been sent."""
        self.discard_unrouted(alert_id)
        self._firing.pop(alert_id, None)
        for queue in self.queues.values():
            remove_alert(queue, alert_id)

    def _release_suppressed(self, now: float) -> None:
        if self.get_silence_end(now) is None:
            for notice in self._suppressed.values():
                self._create_message(notice)
            self._suppressed, self.silenced_until = {}, None

    def _create_message(self, notice: Notice) -> None:
        self.message_count += 1
        alert = notice["data"]
        identity = f"{alert['monitor']} {alert['id']} {notice['type']} {self.message_count}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:24]
        enqueue_message(self.unrouted, Message(id=f"msg_{digest}", notice=notice))

    def _apply_route(self, route: Route, now: float) -> None:
        for name, severities in route.receivers.items():
            queue = self.queues.setdefault(name, create_queue())
            queue["severities"], queue["removed_at"] = severities, None
            if route.retry_rejected:
                requeue_rejected(queue)
            for alert_id, message in self._firing.items():
                if alert_id not in queue["open_alert_ids"]:
                    offer_message(queue, message)
        for message in route.messages:
            self.route_message(message, self.queues)
        routed_ids = {message["id"] for message in route.messages}
        self.unrouted = [each for each in self.unrouted if each["id"] not in routed_ids]
        for name in self.queues.keys() - route.receivers if route.receivers else ():
            removed_at = self.queues[name]["removed_at"] = self.queues[name]["removed_at"] or now
            if now - removed_at >= REMOVED_RECEIVER_RETENTION:
                del self.queues[name]

    def _apply_handoff(self, handoff: Handoff) -> None:
        for name, orphaned in handoff.queues.items():
            queue = self.queues.setdefault(name, create_queue())
            if orphaned["is_claimed"]:
                queue["due_at"] = max(queue["due_at"], orphaned["due_at"])
            for message in orphaned["messages"]:
                enqueue_message(queue["messages"], message)
