"""Drains monitors' outboxes. Each receiver has its own worker, so a failing one delays no other."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from calibrant.engine.alert.delivery import Claim, Finish, Message, Postpone, build_delivery_record
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Delivery
from calibrant.errors import Refusal
from calibrant.notify.receiver import Receiver
from calibrant.notify.sender import DeliveryAttempt, Sender, compute_backoff
from calibrant.runtime.service import MonitorService

log = logging.getLogger(__name__)

#: Between scans of all backlogs, sleep for the first, then wait up to the second for a change.
_MIN_SCAN_INTERVAL_SECONDS, _POLL_TIMEOUT_SECONDS = 0.05, 0.5
#: How long a claim outlasts the receiver's timeout, to leave time to record the attempt's result.
_CLAIM_MARGIN_SECONDS = 10.0
#: The longest pause of a failing receiver. It is less than one message's longest backoff, since
#: one message that always fails would delay every new alert by this much.
_MAX_RECEIVER_BACKOFF_SECONDS = 60.0
#: How long attempts in flight have to finish at shutdown.
_SHUTDOWN_TIMEOUT_SECONDS = 2.0


class Dispatcher:
    """Routes new notices to the receivers' queues, and runs a `ReceiverWorker` for each receiver.

    With `is_shared`, other replicas drain the same outboxes, so each attempt is claimed first.
    """

    def __init__(
        self, service: MonitorService, receivers: Sequence[Receiver], *, is_shared: bool
    ) -> None:
        self._service = service
        self.receiver_workers = [
            ReceiverWorker(service, Sender(receiver), is_shared) for receiver in receivers
        ]
        self._stopping = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        loops = [
            self._run_routing_loop(),
            *(worker.run_delivery_loop(self._stopping) for worker in self.receiver_workers),
        ]
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def stop(self) -> None:
        self._stopping.set()
        self._service.backlog_changed.set()
        self._wake_workers()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._tasks), _SHUTDOWN_TIMEOUT_SECONDS)
        for worker in self.receiver_workers:
            await worker.sender.close()

    def _wake_workers(self) -> None:
        for worker in self.receiver_workers:
            worker.wakeup.set()

    async def _run_routing_loop(self) -> None:
        """Route new notices. Also route each backlog once, as the receivers may have changed."""
        routed_names: set[str] = set()
        while not self._stopping.is_set():
            self._service.backlog_changed.clear()
            backlogs = dict(self._service.backlogs)
            routed_names &= backlogs.keys()
            for name, backlog in backlogs.items():
                if backlog["unrouted"] or name not in routed_names:
                    with suppress(Refusal):  # deleted, or the store is down: the next scan retries
                        build_record = partial(self._build_route_record, name not in routed_names)
                        await self._service.write_record(name, build_record)
                        routed_names.add(name)
            self._wake_workers()
            await asyncio.sleep(_MIN_SCAN_INTERVAL_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._service.backlog_changed.wait(), _POLL_TIMEOUT_SECONDS)

    def _build_route_record(self, is_first: bool, monitor: Monitor, now: float) -> Delivery:
        """A receiver that no longer watches the monitor gets only its pending resolutions."""
        receivers = (worker.sender.receiver for worker in self.receiver_workers)
        severities: dict[str, list[str]] = {
            receiver.name: list(receiver.severities)
            if receiver.matches_monitor(monitor.name)
            else []
            for receiver in receivers
        }
        route = monitor.alerts.outbox.build_route(severities, retry_rejected=is_first)
        return build_delivery_record(route, now)


class ReceiverWorker:
    """Sends one receiver its messages, one at a time, round-robin over the monitors.

    A failure postpones its message and pauses the receiver, so the rate of attempts on a receiver
    that is down does not grow with the number of monitors.

    Attributes:
        attempt_counts: The number of attempts, by result.
        last_attempt: The latest attempt.
    """

    def __init__(self, service: MonitorService, sender: Sender, is_shared: bool) -> None:
        self.sender = sender
        self.name = sender.receiver.name
        self.wakeup = asyncio.Event()
        self.attempt_counts: Counter[str] = Counter()
        self.last_attempt: DeliveryAttempt | None = None
        self._service = service
        self._is_shared = is_shared
        self._paused_until = 0.0
        self._consecutive_failure_count = 0
        #: By monitor, the result of an attempt that is not yet in the journal.
        self._unrecorded_results: dict[str, Postpone | Finish] = {}

    def count_queued_messages(self) -> int:
        """Return the number of messages queued for this receiver, over all monitors."""
        backlogs = self._service.backlogs.values()
        return sum(backlog["waiting"].get(self.name, 0) for backlog in backlogs)

    def count_rejected_messages(self) -> int:
        """Return the number of messages that this receiver rejected, over all monitors."""
        backlogs = self._service.backlogs.values()
        return sum(backlog.get("rejected", {}).get(self.name, 0) for backlog in backlogs)

    async def run_delivery_loop(self, stopping: asyncio.Event) -> None:
        while not stopping.is_set():
            await self.wakeup.wait()
            self.wakeup.clear()
            for monitor_name in self._list_due_monitors():
                if stopping.is_set() or time.time() < self._paused_until:
                    break
                try:
                    await self._deliver_next_message(monitor_name)
                except Refusal as refusal:
                    log.debug("Webhooks of %s are delayed: %s", monitor_name, refusal)
                except Exception:
                    log.exception("Could not send a webhook of %s to %s", monitor_name, self.name)
                    self._paused_until = time.time() + _CLAIM_MARGIN_SECONDS

    def _list_due_monitors(self) -> list[str]:
        """Return the monitors that have a message due, those not yet attempted first."""
        now = time.time()
        due_times = {
            monitor_name: backlog["due"][self.name]
            for monitor_name, backlog in self._service.backlogs.items()
            if backlog["waiting"].get(self.name) and backlog["due"][self.name] <= now
        }
        return sorted(due_times, key=due_times.__getitem__)

    async def _deliver_next_message(self, monitor_name: str) -> None:
        """If recording the result fails, the next call retries that write, not the webhook."""
        if monitor_name not in self._unrecorded_results:
            claimed = await self._claim_next_message(monitor_name)
            if claimed is None:
                return
            self._unrecorded_results[monitor_name] = await self._send_message(*claimed)
        result = self._unrecorded_results[monitor_name]
        await self._service.write_record(
            monitor_name, lambda _, now: build_delivery_record(result, now, self.name)
        )
        del self._unrecorded_results[monitor_name]

    async def _claim_next_message(self, monitor_name: str) -> tuple[Message, int] | None:
        """Return the next message and its failure count, or None unless it is due and unclaimed."""
        claimed = None

        def build_claim_record(monitor: Monitor, now: float) -> Delivery | None:
            nonlocal claimed
            queue = monitor.alerts.outbox.queues.get(self.name)
            if queue is None or not queue["messages"] or queue["due_at"] > now:
                claimed = None
                return None
            message = queue["messages"][0]
            claimed = message, queue["failure_count"]
            claim = Claim(message["id"], now + self.sender.receiver.timeout + _CLAIM_MARGIN_SECONDS)
            return build_delivery_record(claim, now, self.name) if self._is_shared else None

        await self._service.write_record(monitor_name, build_claim_record)
        return claimed

    async def _send_message(self, message: Message, failure_count: int) -> Postpone | Finish:
        message_id = message["id"]
        self.last_attempt = attempt = await self.sender.send_notice(message_id, message["notice"])
        self.attempt_counts[attempt.result] += 1
        if attempt.result == "delivered":
            self._consecutive_failure_count = 0
            return Finish(message_id, accepted=True)
        if attempt.result == "rejected":
            log.error(
                "Receiver %s rejected %s (%s); check its url and routing_key, then restart",
                self.name,
                message_id,
                attempt.reason,
            )
            return Finish(message_id, accepted=False)
        now = time.time()
        if attempt.result == "gone":
            log.error("Receiver %s returned HTTP 410, and is disabled until a restart", self.name)
            self._paused_until = float("inf")
        else:
            log.warning("Receiver %s did not take %s: %s", self.name, message_id, attempt.reason)
            pause = compute_backoff(self._consecutive_failure_count, _MAX_RECEIVER_BACKOFF_SECONDS)
            self._paused_until = now + max(pause, attempt.retry_after)
            self._consecutive_failure_count += 1
        return Postpone(message_id, now + max(compute_backoff(failure_count), attempt.retry_after))
