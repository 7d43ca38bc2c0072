"""The journal in one SQLite file."""

import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

from calibrant.errors import Conflict, Unavailable
from calibrant.store.database import CHECKPOINT, Database, Statement, translate_error
from calibrant.store.file_space import FileSpace
from calibrant.store.journal import FORMAT, Entry, NewerFormatError, WriteConflictError

FILE_NAME = "journal.sqlite"

_APPLICATION_ID = int.from_bytes(b"CLBR")
# 16 KiB pages have the lowest write cost over entries of 1 to 10,000 rows.
_SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE entries (monitor TEXT, position INTEGER, data BLOB, UNIQUE (monitor, position));
CREATE TABLE snapshots (monitor TEXT, position INTEGER, UNIQUE (monitor, position));
CREATE TABLE chunks (
    monitor TEXT, position INTEGER, part INTEGER, data BLOB, UNIQUE (monitor, position, part)
);
CREATE TABLE notes (revision INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, data BLOB);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_WRITER_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = OFF;
PRAGMA wal_autocheckpoint = 512;
PRAGMA journal_size_limit = 16777216;
"""
_READ_ONLY_DIRECTORY_CODES = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
# Long reads and deletions run in batches, so that other monitors' appends can interleave.
_BATCH_BYTES = 4 * 1024 * 1024
_MAX_BATCH_ENTRIES = 512
#: Few enough that the pages which a vacuum moves fit in a write-ahead log that cannot grow.
_VACUUM_BATCH_PAGES = 32


class SqliteJournal:
    """Implements `Journal` for a single process. The table `notes` holds the metadata."""

    is_shared = False

    def __init__(
        self, connection: sqlite3.Connection, resources: ExitStack, space: FileSpace | None = None
    ) -> None:
        heads = connection.execute("SELECT monitor, max(position) FROM entries GROUP BY monitor")
        self._head_positions: dict[str, int] = dict(heads)
        self._last_read_revision = 0
        self._database = Database(connection, space)
        self._resources = resources.pop_all()

    @classmethod
    def open_directory(cls, directory: Path) -> Self:
        """Open or create the journal in `directory`, and lock out other processes."""
        with ExitStack() as resources:
            try:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                resources.enter_context(closing(_lock_directory(directory)))
                files = resources.enter_context(ExitStack())  # closed after the connection
                connection = resources.enter_context(
                    closing(_open_connection(directory / FILE_NAME, "rwc"))
                )
                if not connection.execute("SELECT 1 FROM sqlite_schema").fetchone():
                    connection.executescript(_SCHEMA)
                _validate_format(connection, directory / FILE_NAME)
                connection.executescript(_WRITER_PRAGMAS)
                file = (directory / FILE_NAME).open("ab", buffering=0)
                files.enter_context(file)
                return cls(connection, resources, FileSpace(connection, file))
            except OSError as error:
                raise Unavailable(
                    f"cannot use {directory} as the data directory: {error.strerror}"
                ) from None
            except sqlite3.Error as error:
                raise Unavailable(f"{directory}: {translate_error(error)}") from None

    @classmethod
    def open_read_only(cls, path: Path) -> Self:
        """Open the file `path` in a read transaction, which later writes do not affect."""
        with ExitStack() as resources:
            try:
                connection = resources.enter_context(closing(_open_connection(path, "ro")))
                try:
                    connection.execute("PRAGMA schema_version")
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode & 0xFF not in _READ_ONLY_DIRECTORY_CODES:
                        raise
                    connection = resources.enter_context(_open_without_locks(path))
                connection.execute("BEGIN")
                _validate_format(connection, path)
                return cls(connection, resources)
            except sqlite3.Error as error:
                raise Unavailable(f"{path}: {translate_error(error)}") from None

    async def mark_format(self) -> None:
        if await self._database.run_query("PRAGMA user_version") != [(FORMAT,)]:
            await self._database.run_write((f"PRAGMA user_version = {FORMAT}", ()))

    async def list_monitors(self) -> list[str]:
        rows = await self._database.run_query(
            "SELECT monitor FROM entries WHERE length(data) > 0 AND (monitor, position) IN "
            "(SELECT monitor, max(position) FROM entries GROUP BY monitor)"
        )
        return [name for (name,) in rows]

    async def get_head_position(self, name: str) -> int:
        return self._head_positions.get(name, 0)

    async def append_entry(
        self, name: str, position: int, data: bytes, *, use_reserve: bool = False
    ) -> None:
        if self._head_positions.get(name, 0) != position - 1:
            raise WriteConflictError
        await self._database.run_write(
            ("INSERT INTO entries VALUES (?, ?, ?)", (name, position, data)),
            use_reserve=use_reserve,
        )
        self._head_positions[name] = position

    async def read_entries(self, name: str, after: int) -> AsyncIterator[Entry]:
        while batch_end := await self._find_batch_end(
            name, after, self._head_positions.get(name, 0)
        ):
            for row in await self._database.run_query(
                "SELECT position, data FROM entries "
                "WHERE monitor = ? AND position > ? AND position <= ? ORDER BY position",
                name,
                after,
                batch_end,
            ):
                yield Entry(*row)
            after = batch_end

    async def save_snapshot(self, name: str, position: int, chunks: Iterable[bytes]) -> None:
        key = (name, position)
        delete_statements: list[Statement] = [
            ("DELETE FROM snapshots WHERE monitor = ? AND position = ?", key),
            ("DELETE FROM chunks WHERE monitor = ? AND position = ?", key),
        ]
        # One transaction per chunk. The first also deletes any earlier attempt, and the last also
        # inserts the `snapshots` row that makes the snapshot visible.
        statements = delete_statements
        try:
            for chunk_index, chunk in enumerate(chunks):
                if chunk_index:
                    await self._database.run_write(*statements)
                    statements = []
                insert = ("INSERT INTO chunks VALUES (?, ?, ?, ?)", (*key, chunk_index, chunk))
                statements = [*statements, insert]
            await self._database.run_write(
                *statements, ("INSERT INTO snapshots VALUES (?, ?)", key)
            )
        except Unavailable:
            with suppress(Unavailable):
                await self._database.run_write(*delete_statements)
            raise

    async def list_snapshots(self, name: str) -> list[int]:
        rows = await self._database.run_query(
            "SELECT position FROM snapshots WHERE monitor = ? ORDER BY position DESC", name
        )
        return [position for (position,) in rows]

    async def load_snapshot(self, name: str, position: int) -> AsyncIterator[bytes]:
        sql = "SELECT data FROM chunks WHERE monitor = ? AND position = ? AND part = ?"
        for chunk_index in count():
            if not (rows := await self._database.run_query(sql, name, position, chunk_index)):
                return
            yield rows[0][0]

    async def trim_before(self, name: str, position: int) -> None:
        await self._database.run_write(
            ("DELETE FROM snapshots WHERE monitor = ? AND position < ?", (name, position))
        )
        while batch_end := await self._find_batch_end(name, 0, position - 1):
            await self._database.run_write(
                ("DELETE FROM entries WHERE monitor = ? AND position <= ?", (name, batch_end))
            )
        delete_chunk_batch = (
            "DELETE FROM chunks WHERE rowid IN (SELECT rowid FROM chunks "
            "WHERE monitor = ? AND position < ? LIMIT 8) RETURNING 1"
        )
        while await self._database.run_write((delete_chunk_batch, (name, position))):
            pass
        if await self._database.run_query(
            "SELECT 1 FROM entries WHERE monitor = ? AND position = ? AND length(data) = 0",
            name,
            position,
        ):
            await self._release_free_pages()

    async def trim_deleted_monitors(self) -> None:
        for name, position in await self._database.run_query(
            "SELECT monitor, position FROM entries AS head WHERE length(data) = 0 "
            "AND position = (SELECT max(position) FROM entries WHERE monitor = head.monitor) "
            "AND (EXISTS (SELECT 1 FROM chunks WHERE monitor = head.monitor) OR EXISTS "
            "(SELECT 1 FROM entries WHERE monitor = head.monitor AND position < head.position))"
        ):
            await self.trim_before(name, position)

    async def get_metadata(self, key: str) -> bytes | None:
        rows = await self._database.run_query("SELECT data FROM notes WHERE key = ?", key)
        return rows[0][0] if rows else None

    async def put_metadata(self, key: str, data: bytes, *, use_reserve: bool = False) -> None:
        await self._database.run_write(
            ("REPLACE INTO notes (key, data) VALUES (?, ?)", (key, data)), use_reserve=use_reserve
        )

    async def read_metadata_updates(self) -> AsyncIterator[tuple[str, bytes]]:
        sql = "SELECT revision, key, data FROM notes WHERE revision > ? ORDER BY revision"
        for revision, key, data in await self._database.run_query(sql, self._last_read_revision):
            self._last_read_revision = revision
            yield key, data

    async def aclose(self) -> None:
        await self._database.close()
        self._resources.close()

    async def _release_free_pages(self) -> None:
        """Shrink the file. One that was created before format 3 cannot, and reuses its pages."""
        vacuum = (f"PRAGMA incremental_vacuum({_VACUUM_BATCH_PAGES})", ())
        ((free_count,),) = await self._database.run_query("PRAGMA freelist_count")
        if await self._database.run_query("PRAGMA auto_vacuum") != [(0,)]:
            for _ in range(0, free_count, _VACUUM_BATCH_PAGES):
                await self._database.run_write(vacuum)
            await self._database.run_write(CHECKPOINT)

    async def _find_batch_end(self, name: str, after: int, until: int) -> int:
        """Return the last position of the first batch in (`after`, `until`], or 0 if none."""
        sizes = await self._database.run_query(
            "SELECT position, length(data) FROM entries "
            "WHERE monitor = ? AND position > ? AND position <= ? ORDER BY position LIMIT ?",
            name,
            after,
            until,
            _MAX_BATCH_ENTRIES,
        )
        batch_end = total_bytes = 0
        for position, size in sizes:
            batch_end, total_bytes = position, total_bytes + size
            if total_bytes >= _BATCH_BYTES:
                break
        return batch_end


def export_journal(directory: Path, path: Path) -> None:
    """Move the closed journal in `directory` to `path`, as one file that needs no WAL."""
    with closing(_open_connection(directory / FILE_NAME, "rw")) as connection:
        connection.execute("PRAGMA journal_mode = DELETE")
    (directory / FILE_NAME).chmod(0o600)
    (directory / FILE_NAME).replace(path)


def _open_connection(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


@contextmanager
def _open_without_locks(path: Path) -> Iterator[sqlite3.Connection]:
    """Read a store that no process has open, in a directory where no lock file can be created.

    Raises:
        Conflict: On exit, if a process wrote to the store meanwhile.
    """
    wal_path = path.with_name(f"{path.name}-wal")

    def get_modification_times() -> list[int]:
        return [each.stat().st_mtime_ns for each in (path, wal_path) if each.exists()]

    original_times = get_modification_times()
    # An immutable database ignores its write-ahead log, which a crash leaves. An exclusive
    # connection reads that log without a shared-memory file.
    mode = "ro&vfs=unix-none" if wal_path.exists() else "ro&immutable=1"
    with closing(_open_connection(path, mode)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        yield connection
    if get_modification_times() != original_times:
        raise Conflict(f"{path} changed while it was read; run the command again")


def _lock_directory(directory: Path) -> sqlite3.Connection:
    """Take SQLite's exclusive lock on a lock file: it is portable, and is released at exit."""
    lock = _open_connection(directory / "lock", "rwc")
    try:
        lock.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        lock.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise Conflict(f"another calibrant is using the data directory {directory}") from None
        raise
    return lock


def _validate_format(connection: sqlite3.Connection, path: Path) -> None:
    """Raise unless calibrant wrote the file, in a format that this version reads."""
    application_id, version = connection.execute(
        "SELECT * FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application_id != _APPLICATION_ID:
        raise Unavailable(f"{path} was not written by calibrant")
    if version > FORMAT:
        raise NewerFormatError(str(path), version)
