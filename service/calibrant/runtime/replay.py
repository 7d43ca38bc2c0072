"""Rebuilds a monitor from its snapshots and journal entries, migrating older formats."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial

from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Configure, Ingest, Record
from calibrant.errors import Unavailable
from calibrant.report import Receipt
from calibrant.runtime.memory import MemoryBudget, measure_bytes
from calibrant.runtime.scheduler import FairShare, run_in_thread
from calibrant.store import codec, migrations
from calibrant.store.journal import (
    FORMAT,
    TOMBSTONE,
    CorruptDataError,
    Entry,
    Journal,
    NewerFormatError,
)
from calibrant.store.migrations.format_1_journal import Format1Replay

log = logging.getLogger(__name__)

#: The fixed cost of replaying an entry, as the bytes of rows that take equally long.
_ENTRY_OVERHEAD_BYTES = 4096
_REPLAY_BATCH_BYTES = 1024 * 1024
#: The memory of a monitor's worker and cached views.
_WORKER_BYTES = 32 * 1024
#: Between two measurements, a monitor is assumed to grow by this many times its entries' bytes.
_GROWTH_PER_ENTRY_BYTE = 4
#: A measurement is due when that growth is a quarter of its size, within these bounds. While
#: memory is ample, it is left to `refresh_memory_usage` for up to the upper bound more.
_MIN_UNMEASURED_BYTES, _MAX_UNMEASURED_BYTES = 2**17, 2**23


class JournalReplayer:
    """Holds the result of applying one monitor's journal up to `position`. It never writes.

    Attributes:
        monitor: None if the monitor was never created, was deleted, or cannot be rebuilt.
        error: Why the monitor cannot be rebuilt, if it cannot.
        has_newer_format: Whether that is because a later version has written to it.
        snapshot_position: The position of the snapshot last loaded or saved, or 0.
        snapshot_bytes: The size of that snapshot.
        replay_bytes: The cost of replaying the entries since then, including their overhead.
        is_dirty: Whether this process is responsible for a new snapshot: it has appended since
            that one, or found a newer one corrupt.
        memory_bytes: An upper estimate of the size of `monitor`.
        lock: Held while a record is applied, or a query runs.
    """

    def __init__(self, name: str, journal: Journal, share: FairShare, memory: MemoryBudget) -> None:
        self.lock = asyncio.Lock()
        self._share = share
        self._memory = memory
        self._name = name
        self._journal = journal
        self.reset_state(0)

    def reset_state(self, position: int) -> None:
        self.position = position
        self.monitor: Monitor | None = None
        self.error: str | None = None
        self.has_newer_format = False
        self.snapshot_position = self.snapshot_bytes = self.replay_bytes = 0
        self.is_dirty = False
        self.memory_bytes = self._next_measurement_bytes = 0
        self._measured_capacity = (0, 0, 0)
        self._format_1_replay: Format1Replay | None = None

    def mark_failed(self, error: Unavailable, head_position: int) -> None:
        log.error("The monitor %s is in error: %s", self._name, error)
        self.reset_state(head_position)
        self._memory.set_usage(self._name, 0)
        self.error, self.has_newer_format = str(error), isinstance(error, NewerFormatError)

    async def run_in_thread[T](self, function: Callable[[], T]) -> T:
        """Call `function` off the event loop, with exclusive access to the monitor."""
        async with self._share.hold_slot(), self.lock:
            return await run_in_thread(function)

    async def recover_monitor(self) -> None:
        """Rebuild the monitor from the store, or set `error` if its data is unusable."""
        error: Unavailable | None = None
        self._memory.reserve_load(self._name, 0)
        try:
            # A concurrent trim by another replica looks like corruption, but it follows a new
            # snapshot. So retry for as long as the list of snapshots changes.
            positions = None
            while positions != (positions := await self._journal.list_snapshots(self._name)):
                if not (error := await self._rebuild_from_snapshots(positions)):
                    break
        except (CorruptDataError, NewerFormatError) as fatal_error:
            error = fatal_error
        if error:
            self.mark_failed(error, await self._journal.get_head_position(self._name))

    async def replay_new_entries(self) -> None:
        """Apply the entries after `position`, in batches, off the event loop."""
        entries, batch_bytes = [], 0
        async for entry in self._journal.read_entries(self._name, self.position):
            entries.append(entry)
            batch_bytes += len(entry.data) + _ENTRY_OVERHEAD_BYTES
            if batch_bytes >= _REPLAY_BATCH_BYTES:
                await self._replay_batch(entries)
                entries, batch_bytes = [], 0
        if entries:
            await self._replay_batch(entries)

    def apply_records(
        self, records: Sequence[Record], entry_bytes: int, format_version: int = FORMAT
    ) -> list[Receipt]:
        """Apply the records of the entry at `position + 1`, or raise `CorruptDataError`."""
        if self.monitor is None:
            if not (records and isinstance(records[0], Configure)):
                raise CorruptDataError(
                    f"journal entry {self.position + 1} of {self._name!r} must start with a "
                    "Configure record"
                )
            self.monitor = Monitor(self._name)
        upgraded: Iterable[Record] = records
        if format_version == 1:
            self._format_1_replay = self._format_1_replay or Format1Replay(self.monitor)
            upgraded = self._format_1_replay.upgrade_records(records)
        else:
            self._format_1_replay = None
        try:
            receipts = [
                receipt for record in upgraded for receipt in self.monitor.apply_record(record)
            ]
        except Exception as error:
            raise log_engine_error(self._name, f"entry {self.position + 1}", error) from error
        self.position += 1
        self.replay_bytes += entry_bytes + _ENTRY_OVERHEAD_BYTES
        self.memory_bytes += _GROWTH_PER_ENTRY_BYTE * entry_bytes
        slack_bytes = _MAX_UNMEASURED_BYTES if self._memory.is_ample else 0
        if (
            self.memory_bytes > self._next_measurement_bytes + slack_bytes
            or _get_capacity(self.monitor) != self._measured_capacity
            or not (records and isinstance(records[0], Ingest))
        ):
            self._measure_monitor(self.monitor)
        return receipts

    def refresh_memory_usage(self) -> None:
        """Measure the monitor if that is due. `lock` must be free."""
        if self.monitor and self.memory_bytes > self._next_measurement_bytes:
            self._measure_monitor(self.monitor)
            self._memory.set_usage(self._name, self.memory_bytes)

    def _measure_monitor(self, monitor: Monitor) -> None:
        size = self.memory_bytes = measure_bytes(monitor) + _WORKER_BYTES
        interval = min(max(size // 4, _MIN_UNMEASURED_BYTES), _MAX_UNMEASURED_BYTES)
        self._next_measurement_bytes = size + interval
        self._measured_capacity = _get_capacity(monitor)

    async def _replay_batch(self, entries: list[Entry]) -> None:
        await self.run_in_thread(partial(self._apply_entries, entries))
        self._memory.reserve_load(self._name, self.memory_bytes)

    async def _rebuild_from_snapshots(self, positions: list[int]) -> CorruptDataError | None:
        """Try each snapshot, then the start of the journal. If all fail, return the first error."""
        errors = []
        for position in (*positions, 0):
            self.reset_state(position)
            try:
                if position:
                    await self._load_snapshot(position)
                await self.replay_new_entries()
            except CorruptDataError as error:
                errors.append(error)
            else:
                if errors:
                    log.warning("%s was rebuilt from an earlier point: %s", self._name, errors[0])
                    self.is_dirty = True
                return None
        return errors[0]

    async def _load_snapshot(self, position: int) -> None:
        async def read_chunks() -> AsyncIterator[bytes]:
            async for chunk in self._journal.load_snapshot(self._name, position):
                self.snapshot_bytes += len(chunk)
                yield chunk

        reserve_bytes = partial(self._memory.reserve_load, self._name)
        format_version, state = await codec.decode_snapshot(read_chunks(), reserve_bytes)
        try:
            self.monitor = await self.run_in_thread(
                lambda: Monitor.from_state(migrations.upgrade_snapshot(state, format_version))
            )
        except Exception as error:
            raise log_engine_error(self._name, f"snapshot {position}", error) from error
        self.snapshot_position = position
        self._measure_monitor(self.monitor)
        self._memory.set_usage(self._name, self.memory_bytes)

    def _apply_entries(self, entries: list[Entry]) -> None:
        for position, data in entries:
            if data == TOMBSTONE:
                self.reset_state(position)
            elif position == self.position + 1:
                format_version, records = codec.decode_entry(data)
                self.apply_records(records, len(data), format_version)
            else:
                raise CorruptDataError(
                    f"journal entry {self.position + 1} is missing; the next is {position}"
                )


def _get_capacity(monitor: Monitor) -> tuple[int, int, int]:
    """Return the sizes whose change can enlarge `monitor` by far more than one entry's bytes."""
    return monitor.join.slot_count, len(monitor.join.events), len(monitor.join.segments)


def log_engine_error(monitor_name: str, subject: str, error: Exception) -> CorruptDataError:
    """Log the traceback of `error`, and return an error for clients that names only its type."""
    log.error("%s: the engine failed on %s", monitor_name, subject, exc_info=error)
    return CorruptDataError(f"the engine failed on {subject} with {type(error).__name__}")
