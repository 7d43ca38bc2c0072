"""An in-memory monitor that is kept consistent with its journal."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

from calibrant.engine import commands
from calibrant.engine.alert.outbox import ORPHAN_OUTBOX_NAME, Backlog
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Delivery, Record
from calibrant.engine.report import queries
from calibrant.errors import NotFound, Unavailable
from calibrant.report import DeviceCalibration, Receipt, Report, Summary
from calibrant.runtime import costs
from calibrant.runtime.memory import MemoryBudget, MemoryBudgetError
from calibrant.runtime.replay import JournalReplayer, log_engine_error
from calibrant.runtime.scheduler import FairShare, Scheduler, run_in_thread
from calibrant.store import codec
from calibrant.store.journal import TOMBSTONE, CorruptDataError, Journal, NewerFormatError

log = logging.getLogger(__name__)

#: Builds a reply that is cached until the monitor's next record.
type View[T] = Callable[[MonitorReplica], T]


class NotLoadedError(Unavailable):
    """The replica was unloaded while a query waited for it."""


class MonitorReplica:
    """Appends records to the journal before applying them, saves snapshots, and caches views.

    Calls must not overlap, except `run_query` and `read_view`. `JournalReplayer` describes
    `monitor`, `position`, `error` and `lock`.

    Attributes:
        is_handoff_stale: Whether the outbox may differ from the handoff in the metadata.
    """

    def __init__(
        self,
        name: str,
        journal: Journal,
        scheduler: Scheduler | None = None,
        memory: MemoryBudget | None = None,
    ) -> None:
        """Without `memory`, the monitor is loaded whatever its size."""
        scheduler = scheduler or Scheduler()
        self.name = name
        self.is_loaded = False
        self.is_handoff_stale = True
        self._journal = journal
        self._memory = memory or MemoryBudget(2**63)
        self._applying = FairShare(scheduler.applying)
        self._querying = FairShare(scheduler.querying)
        self._viewing = FairShare(scheduler.viewing)
        self._replayer = JournalReplayer(name, journal, self._applying, self._memory)
        self.lock = self._replayer.lock
        #: By view, the position that it was last built at, and its result.
        self._views: dict[object, tuple[int, object]] = {}

    @property
    def monitor(self) -> Monitor | None:
        return self._replayer.monitor

    @property
    def position(self) -> int:
        return self._replayer.position

    @property
    def error(self) -> str | None:
        return self._replayer.error

    @property
    def has_newer_format(self) -> bool:
        return self._replayer.has_newer_format

    @property
    def exists(self) -> bool:
        return self.monitor is not None or self.error is not None

    def require_monitor(self) -> Monitor:
        """Return the monitor, or raise if it is in error or does not exist."""
        if self.error:
            raise Unavailable(f"the monitor {self.name!r} is in error: {self.error}")
        if self.monitor is None:
            raise NotFound(f"there is no monitor named {self.name!r}")
        return self.monitor

    def get_next_deadline(self) -> float | None:
        return self.monitor.get_next_deadline() if self.monitor else None

    def get_backlog(self) -> Backlog | None:
        return self.monitor.alerts.outbox.get_backlog() if self.monitor else None

    def refresh_memory_usage(self) -> None:
        self._replayer.refresh_memory_usage()

    def get_view[T](self, view: View[T]) -> T:
        """Build `view` at most once per position. The caller must have exclusive access."""
        position, result = self._views.get(view, (None, None))
        if position != self.position:
            self._views[view] = self.position, (result := view(self))
        return cast(T, result)

    async def read_view[T](self, view: View[T]) -> T:
        """Return `view` as of the last applied record, without waiting if it is cached."""
        position, result = self._views.get(view, (None, None))
        if self.is_loaded and position == self.position:
            return cast(T, result)
        return await self._run_exclusively(self._viewing, partial(self.get_view, view))

    async def run_query[T](self, query: Callable[[], T]) -> T:
        """Call `query` in a thread, after the record that is being applied, if there is one."""
        return await self._run_exclusively(self._querying, query)

    async def catch_up(self) -> None:
        """Load the monitor, or apply the entries that other replicas have appended.

        Raises:
            MemoryBudgetError: If the monitor does not fit. It is then not loaded.
        """
        if self.is_loaded and not self._journal.is_shared:
            return
        if self.error:
            if await self._journal.get_head_position(self.name) == self.position:
                return
        elif self.is_loaded:
            with suppress(CorruptDataError, NewerFormatError, MemoryBudgetError):
                await self._replayer.replay_new_entries()
                return
        await self._reset_state(0, is_loaded=False)
        try:
            await self._replayer.recover_monitor()
        except Unavailable:
            await self._reset_state(0, is_loaded=False)
            raise
        self.is_loaded = True

    async def commit_records(self, records: Sequence[Record]) -> list[Receipt]:
        """Append validated `records` as one entry, then apply them.

        Raises:
            WriteConflictError: If another replica has appended since the last `catch_up`.
        """
        is_small = costs.has_few_values(records)
        encode = partial(codec.encode_entry, records)
        data = encode() if is_small else await self._applying.run_function(encode)
        # A deletion's handoff must be stored on a full disk too.
        use_reserve = self.name == ORPHAN_OUTBOX_NAME
        await self._journal.append_entry(
            self.name, self.position + 1, data, use_reserve=use_reserve
        )
        apply = partial(self._replayer.apply_records, records, len(data))
        try:
            if is_small and self.monitor and not costs.can_score_many_units(self.monitor, records):
                async with self.lock:
                    receipts = apply()
            else:
                receipts = await self._replayer.run_in_thread(apply)
        except CorruptDataError as error:
            self._replayer.mark_failed(error, self.position + 1)
            self.require_monitor()  # raises the same error as later requests get
            raise
        self._memory.set_usage(self.name, self._replayer.memory_bytes)
        self._replayer.is_dirty = True
        self.is_handoff_stale |= isinstance(records[0], Delivery)
        return receipts

    async def append_tombstone(self, position: int) -> None:
        """Mark the monitor as deleted. It need not be loaded."""
        await self._journal.append_entry(self.name, position, TOMBSTONE, use_reserve=True)
        await self._reset_state(position, is_loaded=True)
        self._memory.forget_monitor(self.name)

    def is_snapshot_due(self, min_bytes: int) -> bool:
        """Return whether the journal since the last snapshot exceeds its size and `min_bytes`."""
        replayer = self._replayer
        return replayer.is_dirty and replayer.replay_bytes > max(min_bytes, replayer.snapshot_bytes)

    async def save_snapshot(self) -> None:
        """Save the monitor if it is dirty, and trim the journal. Queries continue meanwhile.

        The previous snapshot and the entries after it are kept, in case the new one is corrupt.
        """
        replayer = self._replayer
        if self.monitor is None or not replayer.is_dirty:
            return
        previous_position, chunk_sizes = replayer.snapshot_position, []

        def measure_chunk(chunk: bytes) -> bytes:
            chunk_sizes.append(len(chunk))
            return chunk

        replayer.replay_bytes = 0  # so that a failed save is not retried after every job
        # The chunks are read lazily from the live arrays, which no query modifies after a dump.
        chunks = codec.encode_snapshot(await replayer.run_in_thread(self.monitor.dump_state))
        try:
            await self._journal.save_snapshot(self.name, self.position, map(measure_chunk, chunks))
            replayer.snapshot_position, replayer.snapshot_bytes = self.position, sum(chunk_sizes)
            replayer.is_dirty = False
            if previous_position:
                await self._journal.trim_before(self.name, previous_position)
        except Unavailable as error:
            log.warning("Could not snapshot and trim the journal of %s: %s", self.name, error)

    async def _run_exclusively[T](self, share: FairShare, query: Callable[[], T]) -> T:
        async def run_locked() -> T:
            async with share.hold_slot(), self.lock:
                if not self.is_loaded:
                    raise NotLoadedError(f"the monitor {self.name!r} is being loaded")
                return await run_in_thread(query)

        return await asyncio.shield(run_locked())  # a cancellation must not release the lock

    async def _reset_state(self, position: int, *, is_loaded: bool) -> None:
        async with self.lock:
            self._replayer.reset_state(position)
            self._memory.set_usage(self.name, 0)
            self._views.clear()
            self.is_loaded, self.is_handoff_stale = is_loaded, True


def build_report(replica: MonitorReplica) -> Report:
    return _run_or_report_error(replica, queries.build_report)


def build_summary(replica: MonitorReplica) -> Summary:
    return _run_or_report_error(replica, queries.build_summary)


def build_calibration(replica: MonitorReplica) -> DeviceCalibration:
    return queries.build_device_calibration(replica.require_monitor())


def build_error_result[R: (Report, Summary)](
    name: str, query: Callable[[Monitor], R], reason: str
) -> R:
    """Return the result of `query` for an empty monitor, in the state "error"."""
    empty_monitor, _ = commands.create_monitor(name, {}, 0.0)
    return cast(R, {**query(empty_monitor), "state": "error", "error": reason})


def _run_or_report_error[R: (Report, Summary)](
    replica: MonitorReplica, query: Callable[[Monitor], R]
) -> R:
    """A failure yields a result in the state "error", so that it cannot fail a list of monitors."""
    try:
        return query(replica.require_monitor())
    except NotFound:
        raise
    except Exception as error:
        subject = f"its {query.__name__.removeprefix('build_')}"
        reason = replica.error or str(log_engine_error(replica.name, subject, error))
        return build_error_result(replica.name, query, reason)
