"""Tracks the monitors that this process has not loaded, on a shared journal.

The replica that writes a monitor publishes a `MonitorSummary` in the journal's metadata. These
serve monitor lists and metrics, and tell every replica when an idle monitor needs a tick. They may
be stale, so an audit compares their positions with the journal, in case a writer died before it
published.
"""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any, Self

import msgspec

from calibrant.engine.alert.outbox import Backlog
from calibrant.errors import Refusal
from calibrant.runtime.catalog import MonitorCatalog
from calibrant.runtime.replica import MonitorReplica, build_summary
from calibrant.runtime.worker import MonitorWorker
from calibrant.store.journal import Journal
from calibrant.store.migrations.alerts import upgrade_alert_1

SUMMARY_KEY_PREFIX = "card/"

_POLL_INTERVAL_SECONDS = 0.5
#: Bounds the time that a replica spends building summaries.
_MAX_SUMMARIES_PER_SECOND = 50
#: The number of monitors audited per poll.
_AUDIT_BATCH_SIZE = 25
#: The minimum time between the starts of two audits of all monitors.
_AUDIT_INTERVAL_SECONDS = 5.0


class MonitorSummary(msgspec.Struct):
    """A monitor's published state as of `position`. The field names are stored.

    Attributes:
        deadline: The Unix time at which the monitor next needs a tick.
        summary: The `Summary` that the API returns, or None if the monitor was deleted.
        calibration: The `DeviceCalibration`. Only an embedded store keeps it.
    """

    position: int
    deadline: float | None
    backlog: Backlog | None
    summary: dict[str, Any] | None
    calibration: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        decoded = msgspec.json.decode(data, type=cls)
        if summary := decoded.summary:  # format 1 alerts have no `action`
            summary["alerts"] = [
                alert if "action" in alert else upgrade_alert_1(alert)
                for alert in summary["alerts"]
            ]
        return decoded

    @classmethod
    def from_replica(cls, replica: MonitorReplica) -> Self:
        summary = dict(replica.get_view(build_summary)) if replica.exists else None
        return cls(replica.position, replica.get_next_deadline(), replica.get_backlog(), summary)

    async def write_to_journal(self, name: str, journal: Journal) -> None:
        await journal.put_metadata(SUMMARY_KEY_PREFIX + name, msgspec.json.encode(self))


class ClusterCoordinator:
    """Publishes and fetches summaries, and takes over monitors that no replica is running."""

    def __init__(
        self, journal: Journal, catalog: MonitorCatalog, get_worker: Callable[[str], MonitorWorker]
    ) -> None:
        self._journal = journal
        self._catalog = catalog
        self._get_worker = get_worker
        self._summaries: dict[str, MonitorSummary] = {}
        #: By monitor, the monotonic time at which its latest summary arrived.
        self._updated_at: dict[str, float] = {}
        #: By monitor, the monotonic time at which its summary was found to lag the journal.
        self._stale_since: dict[str, float] = {}
        self._unpublished: dict[str, MonitorWorker] = {}
        self._has_unpublished = asyncio.Event()
        self._fetch_lock = asyncio.Lock()
        self._audit_queue: list[str] = []
        self._next_audit_at = 0.0
        # A replica that has a monitor loaded ticks it on time. The others first wait this many
        # seconds, with jitter so that they do not all take over at once.
        self._takeover_delay = random.uniform(1, 3)

    def get_published_position(self, name: str) -> int:
        return published.position if (published := self._summaries.get(name)) else 0

    def get_summary(self, name: str) -> MonitorSummary | None:
        return self._summaries.get(name)

    def schedule_publication(self, worker: MonitorWorker) -> None:
        if worker.replica.position > self.get_published_position(worker.replica.name):
            self._unpublished[worker.replica.name] = worker
            self._has_unpublished.set()

    async def publish_summary(self, worker: MonitorWorker) -> None:
        """Publish the summary of `worker`'s monitor. After a failure it remains scheduled."""
        replica = worker.replica
        with suppress(Refusal):
            summary = await replica.run_query(lambda: MonitorSummary.from_replica(replica))
            if summary.position > self.get_published_position(replica.name):
                await summary.write_to_journal(replica.name, self._journal)
                self._cache_summary(replica.name, summary)
        if replica.position <= self.get_published_position(replica.name):
            self._unpublished.pop(replica.name, None)

    async def publish_scheduled(self) -> int:
        """Publish the scheduled summaries, and return how many were scheduled."""
        workers = list(self._unpublished.values())
        for worker in workers:
            await self.publish_summary(worker)
        return len(workers)

    async def run_publish_loop(self) -> None:
        while True:
            if not self._unpublished:
                self._has_unpublished.clear()
                await self._has_unpublished.wait()
            min_interval = await self.publish_scheduled() / _MAX_SUMMARIES_PER_SECOND
            await asyncio.sleep(max(_POLL_INTERVAL_SECONDS, min_interval))

    async def fetch_summaries(self) -> None:
        """Read the summaries that were published since the previous call."""
        async with self._fetch_lock:
            async for key, data in self._journal.read_metadata_updates():
                if key.startswith(SUMMARY_KEY_PREFIX):
                    name = key.removeprefix(SUMMARY_KEY_PREFIX)
                    self._cache_summary(name, MonitorSummary.from_json(data))

    async def run_audit_loop(self) -> None:
        while True:
            with suppress(Refusal):
                await self.fetch_summaries()
                for name in await self._select_monitors_to_audit():
                    await self._audit_monitor(name)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _cache_summary(self, name: str, published: MonitorSummary) -> None:
        if published.position > self.get_published_position(name):
            self._summaries[name], self._updated_at[name] = published, time.monotonic()
            self._stale_since.pop(name, None)
            exists = published.summary is not None
            self._catalog.update_monitor(
                name, published.position, exists=exists, backlog=published.backlog
            )

    async def _select_monitors_to_audit(self) -> set[str]:
        """Return the overdue and stale monitors and the next audit batch, except active ones."""
        now = time.monotonic()
        if not self._audit_queue and now >= self._next_audit_at:
            self._audit_queue = await self._journal.list_monitors()
            self._next_audit_at = now + _AUDIT_INTERVAL_SECONDS
        names = {*self._audit_queue[-_AUDIT_BATCH_SIZE:], *self._stale_since}
        del self._audit_queue[-_AUDIT_BATCH_SIZE:]
        names.update(name for name, summary in self._summaries.items() if self._is_overdue(summary))
        return {
            name
            for name in names
            if now - self._updated_at.get(name, -inf) > self._takeover_delay
            and name not in self._unpublished
        }

    def _is_overdue(self, summary: MonitorSummary) -> bool:
        deadline = summary.deadline
        return deadline is not None and deadline + self._takeover_delay < time.time()

    async def _audit_monitor(self, name: str) -> None:
        """Load and tick the monitor if its summary is missing, overdue or persistently stale."""
        summary, now = self._summaries.get(name), time.monotonic()
        if summary is None:
            is_abandoned = True
        elif name in self._stale_since:
            # A live writer publishes each of its summaries within this timeout.
            timeout = self._takeover_delay + len(self._summaries) / _MAX_SUMMARIES_PER_SECOND
            is_abandoned = now - self._stale_since[name] > timeout
        elif await self._journal.get_head_position(name) > summary.position:
            self._stale_since[name], is_abandoned = now, False
        else:
            is_abandoned = self._is_overdue(summary)
        if is_abandoned:
            self._stale_since.pop(name, None)
            await self._get_worker(name).submit_tick()
