"""The actor for one monitor. It runs each queued job as: catch up, validate, append, apply."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from calibrant.engine import commands
from calibrant.engine.alert.outbox import ORPHAN_OUTBOX_NAME
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Configure, Record, Tick
from calibrant.errors import Busy, Refusal, Unavailable
from calibrant.report import Receipt
from calibrant.runtime.catalog import MonitorCatalog
from calibrant.runtime.costs import DecodingCost
from calibrant.runtime.declarations import Declarations
from calibrant.runtime.deletion import store_handoff
from calibrant.runtime.heartbeat import Heartbeat
from calibrant.runtime.idempotency import Reply, RequestKey, build_reply_record, get_stored_reply
from calibrant.runtime.job_queue import FunctionJob, Job, JobQueue
from calibrant.runtime.memory import MemoryBudget
from calibrant.runtime.replica import MonitorReplica
from calibrant.runtime.scheduler import FairShare, Scheduler
from calibrant.runtime.uploads import Upload, decode_batch, select_batch
from calibrant.store.journal import Journal, WriteConflictError

log = logging.getLogger(__name__)

_MAX_WRITE_ATTEMPTS = 20
_MIN_TIMER_SECONDS = 0.25
#: Timers use the monotonic clock, but deadlines use the wall clock, which may be stepped.
_MAX_TIMER_SECONDS = 60.0


class WorkerContext(NamedTuple):
    """The dependencies that all workers share."""

    journal: Journal
    heartbeat: Heartbeat
    catalog: MonitorCatalog
    declarations: Declarations
    scheduler: Scheduler
    memory: MemoryBudget
    on_job_done: Callable[[MonitorWorker], None]


class MonitorWorker:
    """Runs jobs one at a time in its own task, so cancelling a caller does not cancel its job.

    Attributes:
        last_used_at: The monotonic time of the last user request for the monitor.
    """

    def __init__(self, name: str, context: WorkerContext) -> None:
        # The orphan outbox is small, and deletions need it when memory is short.
        memory = None if name == ORPHAN_OUTBOX_NAME else context.memory
        self.replica = MonitorReplica(name, context.journal, context.scheduler, memory)
        self.last_used_at = time.monotonic()
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._queue = JobQueue()
        self._catch_up_waiters: list[asyncio.Future[None]] = []
        self._decoding = FairShare(context.scheduler.decoding)
        self._decoding_cost = DecodingCost()
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_at = 0.0
        #: Whether the last catch-up found no entries. If so, uploads skip the catch-up and rely
        #: on the append to detect a conflict.
        self._is_sole_writer = False
        #: Whether the replica has caught up during the current job.
        self._has_caught_up = False

    @property
    def is_idle(self) -> bool:
        return self._task is None

    def submit_upload(self, upload: Upload) -> asyncio.Future[Receipt]:
        return self._enqueue_job(upload)

    def submit_job[T](
        self, job: Callable[[], Awaitable[T]], *, load: bool = True
    ) -> asyncio.Future[T]:
        """Queue `job` to run after a catch-up. It runs again after a `WriteConflictError`."""
        return self._enqueue_job(FunctionJob(job, load))

    def submit_command(
        self, build_command: Callable[[float], tuple[list[Record], Reply]], key: RequestKey | None
    ) -> asyncio.Future[Reply]:
        """Queue a job that commits a command's records with its `key`, unless that is a repeat.

        `build_command` takes the record time, and returns the validated records and the reply.
        """

        async def commit_command() -> Reply:
            if (stored_reply := get_stored_reply(self.replica.monitor, key)) is not None:
                return stored_reply
            now = await self.advance_clock()
            async with self.replica.lock:
                records, reply = build_command(now)
            if key and (records or self.replica.exists):
                records.append(build_reply_record(key, reply, now))
            if records:
                await self.replica.commit_records(records)
            return reply

        return self.submit_job(commit_command)

    def submit_tick(self) -> asyncio.Future[None]:
        """Queue a job that loads the monitor and processes its due deadlines.

        If the tick is refused, the timer retries it.
        """

        async def commit_tick() -> None:
            with suppress(Refusal):
                if self._is_tick_due(time.time()):
                    now = await self.advance_clock()
                    if self._is_tick_due(now):  # downtime may have postponed the deadline
                        await self.replica.commit_records([Tick(time=now)])

        return self.submit_job(commit_tick)

    def request_catch_up(self) -> asyncio.Future[None]:
        """Load the monitor, or catch up, directly after the current job and before those queued."""
        self._catch_up_waiters.append(future := self._loop.create_future())
        self._start_task()
        return future

    async def advance_clock(self) -> float:
        """Commit any downtime that the monitor has not seen, and return the next record's time."""
        monitor, heartbeat = self.replica.monitor, self._context.heartbeat
        if monitor is None:
            return time.time()
        if monitor.name == ORPHAN_OUTBOX_NAME:  # it has no timeouts, and must work on a full disk
            return max(time.time(), monitor.time)
        if not heartbeat.is_current():
            await heartbeat.write_timestamp()
        if records := heartbeat.build_downtime_records(monitor.time):
            await self.replica.commit_records(records)
        return max(time.time(), monitor.time)

    def prepare_creation(self, settings: dict[str, Any], now: float) -> tuple[Monitor, Configure]:
        """Reserve the name. Return a temporary monitor for validation, and its first record."""
        if self.replica.name != ORPHAN_OUTBOX_NAME:
            self._context.memory.admit_monitor(self.replica.name)
        self._context.catalog.reserve_name(self.replica.name)
        return commands.create_monitor(self.replica.name, settings, now)

    def get_or_prepare_monitor(self, now: float) -> tuple[Monitor, list[Record]]:
        """Return the monitor to validate rows against, and any record needed to create it."""
        if self.replica.exists:
            return self.replica.require_monitor(), []
        settings = self._context.declarations.get(self.replica.name, {})
        monitor, record = self.prepare_creation(settings, now)
        return monitor, [record]

    def reject_waiting_jobs(self, error: Unavailable) -> None:
        self._queue.reject_waiting_jobs(error)

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def close(self, *, save_snapshot: bool) -> None:
        """Finish the queued jobs, and stop the timer."""
        self.cancel_timer()
        while self._task:
            await self._task
            self.cancel_timer()
        if save_snapshot:
            await self.replica.save_snapshot()

    def _enqueue_job(self, job: Job) -> asyncio.Future[Any]:
        future = self._queue.put_job(job)
        self._start_task()
        return future

    def _start_task(self) -> None:
        if self._task is None:
            self._task = self._loop.create_task(self._drain_queue())

    async def _drain_queue(self) -> None:
        while self._queue or self._catch_up_waiters:
            try:
                if self._queue:
                    self._queue.complete_jobs(await self._run_next_jobs())
                    self._publish_state()
                if self._catch_up_waiters:
                    await self._serve_catch_up_waiters()
                    self._publish_state()
                if self.replica.is_snapshot_due(
                    self._context.catalog.get_snapshot_interval_bytes()
                ):
                    await self.replica.save_snapshot()
            except Exception:
                log.exception("Maintenance of %s failed after a job", self.replica.name)
        self._task = None
        if self.replica.monitor is None:
            self._context.on_job_done(self)  # now that this worker is idle, it can be evicted

    def _publish_state(self) -> None:
        # The job may have moved the next deadline, which costs too much to compute after each one.
        if self._timer is None or self._timer_due_at > time.monotonic() + _MIN_TIMER_SECONDS:
            self._start_timer(_MIN_TIMER_SECONDS)
        self._context.on_job_done(self)

    async def _serve_catch_up_waiters(self) -> None:
        waiters, self._catch_up_waiters = self._catch_up_waiters, []
        error = None
        try:
            await self._catch_up()
            await self._store_handoff()
        except Exception as caught:
            error = caught
        for waiter in waiters:
            if not waiter.cancelled():
                waiter.set_exception(error) if error else waiter.set_result(None)

    async def _run_next_jobs(self) -> Sequence[object]:
        """Run the first job, or a batch of uploads, and return each one's result or exception."""
        job, self._has_caught_up = self._queue.peek_job(), False
        self._queue.started_count = 1
        try:
            if not isinstance(job, Upload):
                catch_up = job.load or self.replica.is_loaded
                return [await self._retry_on_conflict(job.run, catch_up=catch_up)]
            await self._queue.wait_for_batch()
            is_likely_current = self._is_sole_writer and self.replica.monitor is not None
            return await self._retry_on_conflict(self._ingest_batch, catch_up=not is_likely_current)
        except Unavailable as error:
            # Fail the following uploads too, or each would wait for the same timeout.
            return [error for _ in self._queue.peek_uploads()] or [error]
        except Exception as error:
            return [error]

    async def _retry_on_conflict[T](self, job: Callable[[], Awaitable[T]], *, catch_up: bool) -> T:
        """Run `job`. `catch_up` applies to the first attempt; a retry catches up if loaded."""
        for _ in range(_MAX_WRITE_ATTEMPTS):
            if catch_up:
                await self._catch_up()
            with suppress(WriteConflictError):
                result = await job()
                if self.replica.is_handoff_stale:
                    await self._store_handoff()
                return result
            catch_up = self.replica.is_loaded
        raise Busy(
            f"{_MAX_WRITE_ATTEMPTS} writes to {self.replica.name!r} conflicted with other "
            "replicas; route requests by monitor name"
        )

    async def _catch_up(self) -> None:
        old_position, self._is_sole_writer = self.replica.position, False
        await self.replica.catch_up()
        self._is_sole_writer = self.replica.position == old_position
        self._has_caught_up = True

    async def _store_handoff(self) -> None:
        """This precedes the job's result, so a message is in the handoff before it is sent."""
        replica = self.replica
        if replica.is_handoff_stale and replica.monitor and replica.name != ORPHAN_OUTBOX_NAME:
            with suppress(Unavailable):  # the next job retries
                await store_handoff(self._context.journal, replica.name, replica.monitor)
                replica.is_handoff_stale = False

    async def _ingest_batch(self) -> list[Receipt | Exception]:
        """Commit the uploads at the front of the queue as one entry, and return their replies."""
        replica, now = self.replica, await self.advance_clock()
        monitor, creation_records = self.get_or_prepare_monitor(now)

        # The first predictions determine the layout that later uploads are validated against.
        uploads = select_batch(islice(self._queue.peek_uploads(), None if monitor.layout else 1))
        self._queue.started_count = len(uploads)
        memory, cost = self._context.memory, self._decoding_cost
        decode = partial(
            cost.measure_decoding, uploads, partial(decode_batch, monitor, uploads, now, memory)
        )
        is_inline = cost.can_run_inline(uploads)
        batch = decode() if is_inline else await self._decoding.run_function(decode)

        receipts: list[Receipt] = []
        if batch.records:
            with memory.reserve_bytes(batch.memory_bytes):
                receipts = await replica.commit_records([*creation_records, *batch.records])
        elif self._context.journal.is_shared and not self._has_caught_up:
            raise WriteConflictError  # no append verified `position`; catch up and retry
        else:
            await asyncio.sleep(0)  # or a queue of refused uploads would never yield
        new_receipts = iter(receipts)
        return [next(new_receipts) if reply is None else reply for reply in batch.replies]

    def _is_tick_due(self, now: float) -> bool:
        deadline = self.replica.get_next_deadline()
        return deadline is not None and deadline <= now

    def _start_timer(self, delay: float) -> None:
        self.cancel_timer()
        self._timer_due_at = time.monotonic() + delay
        self._timer = self._loop.call_later(delay, self._handle_timer)

    def _handle_timer(self) -> None:
        """Queue a tick if a deadline is due, and otherwise wait for the next one."""
        self._timer = None
        if self.replica.lock.locked():
            self._start_timer(_MIN_TIMER_SECONDS)
            return
        self.replica.refresh_memory_usage()
        if (deadline := self.replica.get_next_deadline()) is None:
            return
        if (delay := deadline - time.time()) > 0:
            self._start_timer(min(max(delay, _MIN_TIMER_SECONDS), _MAX_TIMER_SECONDS))
        else:
            with suppress(Busy):
                self.submit_tick().cancel()  # discards the result; the job still runs
