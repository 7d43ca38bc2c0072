"""Owns this process's monitor workers, journal and background tasks."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from itertools import batched

from calibrant import formats
from calibrant.engine.alert.outbox import ORPHAN_OUTBOX_NAME
from calibrant.engine.warmup import warm_up
from calibrant.errors import Refusal, Unavailable
from calibrant.runtime.catalog import MonitorCatalog
from calibrant.runtime.cluster import ClusterCoordinator, MonitorSummary
from calibrant.runtime.declarations import Declarations
from calibrant.runtime.heartbeat import Heartbeat
from calibrant.runtime.memory import MemoryBudget, MemoryBudgetError
from calibrant.runtime.replica import MonitorReplica, NotLoadedError
from calibrant.runtime.scheduler import Scheduler
from calibrant.runtime.stored_summaries import StoredSummaries
from calibrant.runtime.worker import MonitorWorker, WorkerContext
from calibrant.settings import validate_monitor_name
from calibrant.store import StoreLocation
from calibrant.store.journal import Journal

log = logging.getLogger(__name__)

SHUTDOWN_DETAIL = "the service is stopping; retry the request"

#: In a cluster, a worker is evicted after this long without a user request.
_IDLE_TIMEOUT_SECONDS = 300.0
_MAX_CONCURRENT_CLOSES = 32
#: The interval between attempts to load the monitors that could not be loaded at startup.
_LOAD_RETRY_SECONDS = 5.0


class WorkerPool:
    """With an embedded store every monitor is loaded. In a cluster they are loaded on demand."""

    journal: Journal
    _stored_summaries: StoredSummaries

    def __init__(
        self, location: StoreLocation, declarations: Declarations, memory: MemoryBudget
    ) -> None:
        self.catalog = MonitorCatalog()
        self.scheduler = Scheduler()
        self.is_serving = False
        self._memory = memory
        self._location = location
        self._declarations = declarations
        #: None unless the pool is open.
        self._context: WorkerContext | None = None
        self._cluster: ClusterCoordinator | None = None
        self._workers: dict[str, MonitorWorker] = {}
        self._background_tasks: list[asyncio.Task[None]] = []

    @property
    def readiness_error(self) -> str | None:
        if self._context and self.is_serving:
            return self._context.heartbeat.error
        return "the service is starting or stopping"

    async def open(self) -> None:
        self.journal = journal = await self._location.open_journal()
        heartbeat, self._stored_summaries = Heartbeat(journal), StoredSummaries(journal)
        try:
            await journal.mark_format()
            await asyncio.to_thread(warm_up)
            await asyncio.to_thread(formats.warm_up)
            with suppress(Unavailable):  # with a full disk, reports can still be read
                await heartbeat.write_timestamp()
            if journal.is_shared:
                self._cluster = ClusterCoordinator(journal, self.catalog, self.get_worker)
                await self._cluster.fetch_summaries()
            else:
                stored_names = await journal.list_monitors()
                self.catalog.names.update(set(stored_names) - {ORPHAN_OUTBOX_NAME})
                await self._stored_summaries.fetch_summaries()
        except BaseException:
            await journal.aclose()
            raise
        self._context = WorkerContext(
            journal,
            heartbeat,
            self.catalog,
            self._declarations,
            self.scheduler,
            self._memory,
            self._handle_job_done,
        )
        self._start_task(heartbeat.run_write_loop())
        self._start_task(self._trim_deleted_monitors())
        if self._cluster:
            self._start_task(self._cluster.run_publish_loop())
            self._start_task(self._cluster.run_audit_loop())
            self._start_task(self._run_eviction_loop())
        else:
            self._start_task(self._load_monitors(stored_names))

    def begin_shutdown(self) -> None:
        self.is_serving = False
        for worker in self._workers.values():
            worker.reject_waiting_jobs(Unavailable(SHUTDOWN_DETAIL))
        self.scheduler.decoding.close(SHUTDOWN_DETAIL)
        self.scheduler.fitting.close(SHUTDOWN_DETAIL)

    async def close(self) -> None:
        if self._context is None:
            return
        self.is_serving = False
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        heartbeat = self._context.heartbeat
        with suppress(Unavailable):  # marks the start of the downtime
            await heartbeat.write_timestamp()
        for workers in batched(list(self._workers.values()), _MAX_CONCURRENT_CLOSES, strict=False):
            await asyncio.gather(
                *(worker.close(save_snapshot=not heartbeat.error) for worker in workers)
            )
        if self._cluster and not heartbeat.error:
            await self._cluster.publish_scheduled()
        elif not heartbeat.error:
            replicas = [worker.replica for worker in self._workers.values()]
            await self._stored_summaries.save_summaries(replicas)
        self._context = None
        await self.journal.aclose()

    def validate_write(self) -> None:
        if not self.is_serving:
            raise Unavailable(str(self.readiness_error))

    def record_request(self, name: str) -> None:
        """Validate the name in a user's request, and restart that monitor's idle timeout."""
        if name not in self.catalog.names:
            validate_monitor_name(name)
        if worker := self._workers.get(name):
            worker.last_used_at = time.monotonic()

    def get_worker_for_request(self, name: str) -> MonitorWorker:
        """Like `get_worker`, for a user's write."""
        self.validate_write()
        self.record_request(name)
        return self.get_worker(name)

    def get_worker(self, name: str) -> MonitorWorker:
        """Return the worker for `name`, whether or not that monitor exists.

        Submit a job before the next await, since an idle worker may be evicted.
        """
        if self._context is None:
            raise Unavailable(str(self.readiness_error))
        if name not in self._workers:
            self._workers[name] = MonitorWorker(name, self._context)
        return self._workers[name]

    async def publish_summary(self, worker: MonitorWorker) -> None:
        """In a cluster, publish the monitor's summary without waiting for the publish loop."""
        if self._cluster:
            await self._cluster.publish_summary(worker)
        elif not worker.replica.exists:
            await self._stored_summaries.erase_summary(worker.replica.name)

    async def list_monitors(self) -> list[str]:
        if self._cluster and not self.readiness_error:
            with suppress(Unavailable):
                await self._cluster.fetch_summaries()
        return sorted(self.catalog.names)

    def get_loaded_replica(self, name: str) -> MonitorReplica | None:
        worker = self._workers.get(name)
        return worker.replica if worker and worker.replica.is_loaded else None

    def get_published_summary(self, name: str) -> MonitorSummary | None:
        """Return the summary in the store, unless this process has a later state."""
        if not self._cluster:
            return self._stored_summaries.unloaded.get(name)
        replica = self.get_loaded_replica(name)
        if replica and replica.position > self._cluster.get_published_position(name):
            return None
        return self._cluster.get_summary(name)

    async def read_replica[T](
        self, name: str, read: Callable[[MonitorReplica], Awaitable[T]], *, catch_up: bool = True
    ) -> T:
        """Call `read` on the loaded replica of `name`, outside its queue.

        With `catch_up`, the replica includes every write that another replica has acknowledged.
        """
        while True:
            replica = self.get_loaded_replica(name) if self._context else None
            if replica is None or (
                catch_up
                and self.journal.is_shared
                and await self.journal.get_head_position(name) > replica.position
            ):
                worker = self.get_worker(name)
                await worker.request_catch_up()
                replica = worker.replica
            with suppress(NotLoadedError):
                return await read(replica)

    def _handle_job_done(self, worker: MonitorWorker) -> None:
        replica = worker.replica
        self._stored_summaries.unloaded.pop(replica.name, None)
        if replica.is_loaded:
            self.catalog.update_monitor(
                replica.name, replica.position, exists=replica.exists, backlog=replica.get_backlog()
            )
            if self._cluster:
                self._cluster.schedule_publication(worker)
        if worker.is_idle and not replica.exists:
            self._evict_worker(worker)

    def _evict_worker(self, worker: MonitorWorker) -> None:
        worker.cancel_timer()
        if self._workers.get(worker.replica.name) is worker:
            del self._workers[worker.replica.name]
            self._memory.set_usage(worker.replica.name, 0)

    def _start_task(self, coroutine: Coroutine[None, None, None]) -> None:
        self._background_tasks.append(task := asyncio.create_task(coroutine))
        task.add_done_callback(_log_task_failure)

    async def _load_monitors(self, names: list[str]) -> None:
        """Load each monitor, for its deadlines and notices. A request loads its monitor sooner."""
        is_first_attempt = True
        while names:
            failed_names = []
            for name in names:
                try:
                    await self.get_worker(name).submit_tick()
                except Refusal as refusal:
                    failed_names.append(name)
                    if is_first_attempt and isinstance(refusal, MemoryBudgetError):
                        log.error("The monitor %s is not loaded: %s", name, refusal)
            names, is_first_attempt = failed_names, False
            await asyncio.sleep(_LOAD_RETRY_SECONDS)

    async def _trim_deleted_monitors(self) -> None:
        with suppress(Unavailable):
            await self.journal.trim_deleted_monitors()

    async def _run_eviction_loop(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_TIMEOUT_SECONDS / 10)
            self._evict_unused_workers()

    def _evict_unused_workers(self) -> None:
        for worker in list(self._workers.values()):
            if worker.is_idle and time.monotonic() - worker.last_used_at > _IDLE_TIMEOUT_SECONDS:
                self._evict_worker(worker)


def _log_task_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("A background task has failed", exc_info=error)
