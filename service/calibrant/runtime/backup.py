"""Backup and restore. A backup is a SQLite journal that holds one snapshot of each monitor.

Each monitor is loaded in order to be copied, one at a time, so every snapshot written is loadable.
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from msgspec import structs

from calibrant.engine.alert.outbox import ORPHAN_OUTBOX_NAME
from calibrant.errors import Conflict, Invalid, NotFound, Unavailable
from calibrant.runtime.cluster import SUMMARY_KEY_PREFIX, MonitorSummary
from calibrant.runtime.deletion import HANDOFF_KEY_PREFIX, store_handoff
from calibrant.runtime.page_reconciler import PageReconciler
from calibrant.runtime.replica import MonitorReplica
from calibrant.store import StoreLocation, codec, sqlite
from calibrant.store.journal import CorruptDataError, Journal, WriteConflictError
from calibrant.store.sqlite import SqliteJournal

#: The metadata key of the data directory that a backup was taken from.
_ORIGIN_KEY = "origin"


class BackupResult(NamedTuple):
    """The number of monitors copied and, by name, the error of each monitor that was not."""

    monitor_count: int
    errors: dict[str, str]


class RestoreResult(NamedTuple):
    """`resolved_count` alerts will be resolved. `replaced_directory` is None if none was read."""

    monitor_count: int
    replaced_directory: Path | None
    resolved_count: int


async def create_backup(location: StoreLocation, path: Path) -> BackupResult:
    """Copy the store at `location`, which may be in use, to `path`, replacing it atomically."""
    journal_path = location.data_dir / sqlite.FILE_NAME
    _validate_backup_paths(location, journal_path, path)
    monitor_count, errors = 0, {}
    with TemporaryDirectory(prefix=".calibrant-", dir=path.parent) as temporary:
        directory = Path(temporary)
        source = (
            await location.open_journal()
            if location.nats
            else SqliteJournal.open_read_only(journal_path)
        )
        async with aclosing(source), aclosing(SqliteJournal.open_directory(directory)) as target:
            await _copy_metadata(source, target)
            if not location.nats:
                await target.put_metadata(_ORIGIN_KEY, os.fsencode(location.data_dir.resolve()))
            async for replica in _load_replicas(source):
                if replica.error:
                    errors[replica.name] = replica.error
                else:
                    await _copy_monitor(replica, target)
                    monitor_count += replica.name != ORPHAN_OUTBOX_NAME
        sqlite.export_journal(directory, path)
    return BackupResult(monitor_count, errors)


async def restore_backup(
    path: Path, location: StoreLocation, replaced_directory: Path | None = None
) -> RestoreResult:
    """Copy the backup at `path` into a store without monitors. A corrupt backup changes nothing.

    Args:
        replaced_directory: The data directory whose open pages the restored store takes over. The
            default is the one that the backup was taken from, if that can still be read.
    """
    reconciler = PageReconciler()
    async with aclosing(SqliteJournal.open_read_only(path)) as source:
        async for replica in _load_replicas(source):
            if replica.error:
                raise CorruptDataError(
                    f"the monitor {replica.name!r} in {path} is corrupt: {replica.error}"
                )
        if replaced_directory:
            await _read_replaced_store(replaced_directory, reconciler)
        elif origin := await source.get_metadata(_ORIGIN_KEY):
            with suppress(Unavailable):
                replaced_directory = Path(os.fsdecode(origin))
                await _read_replaced_store(replaced_directory, reconciler)
        async with aclosing(await location.open_journal()) as target:
            async for replica in _load_replicas(target):
                if replica.name != ORPHAN_OUTBOX_NAME:
                    raise Conflict(
                        f"the store already holds the monitor {replica.name!r}; "
                        "restore into an empty store"
                    )
            await target.mark_format()
            await _copy_metadata(source, target)
            monitor_count = 0
            async for replica in _load_replicas(source):
                if replica.name == ORPHAN_OUTBOX_NAME:  # merged, since `target` may have one
                    await reconciler.add_handoff(replica, source)
                else:
                    reconciler.restore_monitor(replica.require_monitor())
                    await _copy_monitor(replica, target)
                    monitor_count += 1
            resolved_count = await reconciler.write_resolutions(target)
    replaced_directory = replaced_directory if reconciler.has_replaced_store else None
    return RestoreResult(monitor_count, replaced_directory, resolved_count)


async def _read_replaced_store(directory: Path, reconciler: PageReconciler) -> None:
    async with aclosing(SqliteJournal.open_read_only(directory / sqlite.FILE_NAME)) as journal:
        async for replica in _load_replicas(journal):
            await reconciler.add_handoff(replica, journal)
            reconciler.has_replaced_store = True


def _validate_backup_paths(location: StoreLocation, journal_path: Path, path: Path) -> None:
    if not location.nats and not journal_path.exists():
        raise NotFound(f"{location.data_dir} holds no calibrant data; check --data-dir")
    if path.is_dir() or not path.parent.is_dir():
        raise Invalid(f"backup path {path} must be a file in an existing directory")


async def _copy_metadata(source: Journal, target: Journal) -> None:
    """Omit what describes the monitors at their positions in `source`."""
    async for key, data in source.read_metadata_updates():
        if not key.startswith((SUMMARY_KEY_PREFIX, HANDOFF_KEY_PREFIX, _ORIGIN_KEY)):
            await target.put_metadata(key, data)


async def _copy_monitor(replica: MonitorReplica, target: Journal) -> None:
    """Write the monitor to `target` as a snapshot between two empty entries.

    A running replica may read the first entry before the snapshot exists. The second advances the
    head, so that it retries its recovery.
    """
    name, empty_entry = replica.name, codec.encode_entry([])
    position = await target.get_head_position(name) + 1
    try:
        await target.append_entry(name, position, empty_entry)
        chunks = codec.encode_snapshot(replica.require_monitor().dump_state())
        await target.save_snapshot(name, position, chunks)
        await target.append_entry(name, position + 1, empty_entry)
    except WriteConflictError:
        raise Conflict(f"the monitor {name!r} was written to during the restore") from None
    await store_handoff(target, name, replica.monitor)
    if target.is_shared:
        summary = structs.replace(MonitorSummary.from_replica(replica), position=position + 1)
        await summary.write_to_journal(name, target)


async def _load_replicas(journal: Journal) -> AsyncIterator[MonitorReplica]:
    for name in await journal.list_monitors():
        replica = MonitorReplica(name, journal)
        await replica.catch_up()
        if replica.exists:
            yield replica
