"""The facade through which the server accesses monitors."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary, ref

from msgspec import structs

from calibrant.engine import commands
from calibrant.engine.alert.outbox import ORPHAN_OUTBOX_NAME, Backlog
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Checkpoint, Delivery, Flush, Record, Silence
from calibrant.errors import Conflict
from calibrant.report import DeviceCalibration, FitReport, Receipt, Report, Summary
from calibrant.runtime import deletion, summaries
from calibrant.runtime.declarations import Declarations, apply_declaration
from calibrant.runtime.idempotency import Reply, RequestKey, get_stored_reply
from calibrant.runtime.memory import DEFAULT_MAX_BYTES, MemoryBudget
from calibrant.runtime.replica import MonitorReplica, build_report
from calibrant.runtime.scheduler import FairShare, run_in_thread
from calibrant.runtime.uploads import Upload
from calibrant.runtime.worker import MonitorWorker
from calibrant.runtime.worker_pool import SHUTDOWN_DETAIL, WorkerPool
from calibrant.store import StoreLocation

__all__ = ["SHUTDOWN_DETAIL", "MonitorService", "RequestKey", "Upload"]

#: Given a monitor and the record time, returns the record to write, if any. It must not modify
#: the monitor, and is called again after a write conflict.
type RecordBuilder = Callable[[Monitor, float], Record | None]


class _FitResult(NamedTuple):
    """`source` is the monitor whose recent units were fitted, or None for posted rows."""

    job: commands.FitJob
    report: FitReport
    source: ref[Monitor] | None


class MonitorService:
    """Every method raises only a `Refusal`, and its changes are durable when it returns.

    A write that repeats a `key` changes nothing, and returns what it returned the first time. A
    read reflects every write that has returned, and waits for none that is queued.

    Attributes:
        backlog_changed: Set whenever `backlogs` changes.
    """

    def __init__(
        self,
        location: StoreLocation,
        declarations: Declarations | None = None,
        max_memory: int = DEFAULT_MAX_BYTES,
    ) -> None:
        self.memory = MemoryBudget(max_memory)
        self._declarations = declarations or {}
        self._pool = WorkerPool(location, self._declarations, self.memory)
        self._fit_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.backlog_changed = self._pool.catalog.backlog_changed

    async def start(self) -> None:
        """Open the store and compile the kernels. Monitors continue to load in the background."""
        await self._pool.open()
        try:
            for name, declaration in self._declarations.items():
                await apply_declaration(name, declaration, self._pool.journal, self._apply_settings)
        except BaseException:
            await self.stop()
            raise
        self._pool.is_serving = True

    def begin_shutdown(self) -> None:
        """Refuse new writes and fits, and those that have not started, with `Unavailable`.

        Reads continue, so that a write that was applied can build its reply. So does
        `write_record`, so that webhooks in flight can record their results.
        """
        self._pool.begin_shutdown()

    async def stop(self) -> None:
        """Finish the queued requests, snapshot the changed monitors, and close the store."""
        await self._pool.close()

    @property
    def readiness_error(self) -> str | None:
        """Why the service is not ready for requests, or None if it is ready."""
        return self._pool.readiness_error

    @property
    def backlogs(self) -> Mapping[str, Backlog]:
        """The outbox backlog of each monitor that has one."""
        return self._pool.catalog.backlogs

    async def list_monitors(self) -> list[str]:
        return await self._pool.list_monitors()

    async def get_summaries(
        self, names: Iterable[str] | None = None, *, load_timeout: float | None = None
    ) -> list[Summary]:
        """With `load_timeout`, omit the monitors that are still loading after that many seconds."""
        names = await self.list_monitors() if names is None else names
        return await summaries.read_summaries(self._pool, names, load_timeout)

    async def get_report(self, name: str) -> Report:
        self._pool.record_request(name)
        return await self._pool.read_replica(name, lambda replica: replica.read_view(build_report))

    async def get_calibration(self, name: str) -> DeviceCalibration:
        self._pool.record_request(name)
        return await summaries.read_calibration(self._pool, name)

    async def query_monitor[T](self, name: str, query: Callable[[Monitor], T]) -> T:
        """Call `query` in a thread, with exclusive access to the monitor."""
        return await self._query_replica(name, lambda replica: query(replica.require_monitor()))

    async def run_decoding[T](self, decode: Callable[[], T]) -> T:
        """Call `decode` in a thread, within the capacity for decoding request bodies."""
        return await asyncio.shield(FairShare(self._pool.scheduler.decoding).run_function(decode))

    async def ingest_upload(self, name: str, upload: Upload) -> Receipt:
        """Ingest posted rows. A missing monitor is created, unless `upload` is refused."""
        return await self._pool.get_worker_for_request(name).submit_upload(upload)

    async def configure_monitor(
        self, name: str, settings: dict[str, Any], *, replace: bool, key: RequestKey | None = None
    ) -> bool:
        """Replace (PUT) or patch (PATCH) the settings. Return whether that created the monitor."""
        self._pool.validate_write()
        self._pool.record_request(name)
        return await self._apply_settings(name, settings, replace=replace, key=key)

    async def flush_monitor(self, name: str, key: RequestKey | None = None) -> None:
        worker = self._pool.get_worker_for_request(name)
        await _submit_record(worker, lambda _, now: Flush(time=now), key)

    async def silence_monitor(
        self, name: str, until: float | None, key: RequestKey | None = None
    ) -> None:
        worker = self._pool.get_worker_for_request(name)
        await _submit_record(worker, lambda _, now: Silence(time=now, until=until), key)

    async def deploy_calibration(
        self, name: str, calibration: dict[str, Any], key: RequestKey | None = None
    ) -> None:
        await _submit_record(
            self._pool.get_worker_for_request(name),
            lambda monitor, now: commands.build_deploy_record(monitor, calibration, now),
            key,
        )

    async def write_checkpoints(
        self,
        name: str,
        counts: dict[str, int],
        after_key: str | None,
        key: RequestKey | None = None,
    ) -> None:
        """Write a `Checkpoint`. A missing monitor is created, as it is by an upload."""
        worker = self._pool.get_worker_for_request(name)

        def build_command(now: float) -> tuple[list[Record], Reply]:
            _, creation_records = worker.get_or_prepare_monitor(now)
            return [*creation_records, Checkpoint(time=now, counts=counts, after_key=after_key)], {}

        await worker.submit_command(build_command, key)

    async def write_record(self, name: str, build_record: RecordBuilder) -> None:
        """Write an internal record. Unlike a user request, this may name `ORPHAN_OUTBOX_NAME`."""
        await _submit_record(self._pool.get_worker(name), build_record, None)

    async def fit_calibration(
        self,
        name: str,
        upload: Upload | None,
        *,
        deploy: bool,
        method: str | None = None,
        key: RequestKey | None = None,
    ) -> FitReport:
        """Fit a calibration on `upload`, or on recent units. A degenerate fit is never deployed.

        With `upload` the monitor need not exist, and is created only if the fit is deployed. The
        fit runs outside the monitor's queue. One monitor's fits run in turn, each with its deploy.
        """

        async def run_fit() -> FitReport:
            async with self._fit_locks.setdefault(name, asyncio.Lock()):
                self._pool.validate_write()
                # This also loads the monitor, which must not occupy a slot for fitting.
                reply = await self._query_replica(
                    name, lambda replica: get_stored_reply(replica.monitor, key if deploy else None)
                )
                if reply is None:
                    fit = await self._compute_fit(name, upload, method)
                    if not deploy:
                        return fit.report
                    reply = await self._deploy_fit(name, fit, key)
            if not reply:
                raise Conflict("this fit was already applied, and its report is no longer stored")
            return cast(FitReport, reply)

        return await asyncio.shield(run_fit())

    async def delete_monitor(self, name: str, key: RequestKey | None = None) -> None:
        """Delete a monitor without loading it. The orphan outbox resolves its alerts."""
        worker = self._pool.get_worker_for_request(name)

        async def submit_handoff(record: Delivery) -> None:
            await self._apply_settings(ORPHAN_OUTBOX_NAME, {}, replace=True)
            await self.write_record(
                ORPHAN_OUTBOX_NAME, lambda _, now: structs.replace(record, time=now)
            )

        await worker.submit_job(
            lambda: deletion.delete_monitor(
                self._pool.journal, worker.replica, key and key.value, time.time(), submit_handoff
            ),
            load=False,
        )
        await self._pool.publish_summary(worker)

    async def _query_replica[T](self, name: str, query: Callable[[MonitorReplica], T]) -> T:
        self._pool.record_request(name)
        return await self._pool.read_replica(
            name, lambda replica: replica.run_query(partial(query, replica))
        )

    async def _compute_fit(
        self, name: str, upload: Upload | None, method: str | None
    ) -> _FitResult:
        def get_monitor(replica: MonitorReplica) -> Monitor:
            if replica.exists or upload is None:
                return replica.require_monitor()
            return commands.create_monitor(name, self._declarations.get(name, {}), time.time())[0]

        def prepare_fit(replica: MonitorReplica) -> tuple[commands.FitJob, ref[Monitor]]:
            monitor = get_monitor(replica)
            return commands.prepare_fit(monitor, rows, method), ref(monitor)

        # The inputs are copied within the slot, so that waiting fits hold no memory.
        async with FairShare(self._pool.scheduler.fitting).hold_slot():
            rows = None
            if upload:
                monitor = await self._query_replica(name, get_monitor)
                rows = (await run_in_thread(partial(upload.decode_body, monitor))).rows
            job, source = await self._query_replica(name, prepare_fit)
            return _FitResult(
                job, await run_in_thread(job.compute_report), None if upload else source
            )

    async def _deploy_fit(self, name: str, fit: _FitResult, key: RequestKey | None) -> Reply:
        worker = self._pool.get_worker_for_request(name)
        job, report, source = fit

        def build_command(now: float) -> tuple[list[Record], Reply]:
            monitor, creation_records = (
                (worker.replica.require_monitor(), [])
                if source
                else worker.get_or_prepare_monitor(now)
            )
            is_replaced = source is not None and source() is not monitor
            if is_replaced or monitor.settings.events != job.settings.events:
                raise Conflict(
                    "the monitor was replaced, or its events settings changed, during the fit: "
                    "fit again"
                )
            if not (record := commands.build_fit_record(monitor, job, report, now)):
                return [], dict(report)
            commands.validate_record(monitor, record)
            commands.mark_applied(applied_report := report.copy(), record)
            return [*creation_records, record], dict(applied_report)

        return await worker.submit_command(build_command, key)

    async def _apply_settings(
        self, name: str, settings: dict[str, Any], *, replace: bool, key: RequestKey | None = None
    ) -> bool:
        worker = self._pool.get_worker(name)

        def build_command(now: float) -> tuple[list[Record], Reply]:
            if replace and not worker.replica.exists:
                return [worker.prepare_creation(settings, now)[1]], {"is_created": True}
            monitor = worker.replica.require_monitor()
            return [commands.build_configure_record(monitor, settings, now, replace=replace)], {}

        reply = await worker.submit_command(build_command, key)
        await self._pool.publish_summary(worker)
        return "is_created" in reply


async def _submit_record(
    worker: MonitorWorker, build_record: RecordBuilder, key: RequestKey | None
) -> None:
    def build_command(now: float) -> tuple[list[Record], Reply]:
        monitor = worker.replica.require_monitor()
        if not (record := build_record(monitor, now)):
            return [], {}
        commands.validate_record(monitor, record)
        return [record], {}

    await worker.submit_command(build_command, key)
