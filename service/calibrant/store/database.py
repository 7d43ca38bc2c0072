"""A SQLite connection on a dedicated thread, with group commit of concurrent writes."""

import asyncio
import queue
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from calibrant.errors import Unavailable
from calibrant.store.file_space import FileSpace
from calibrant.store.journal import CorruptDataError

#: SQL text and its parameters.
type Statement = tuple[str, Sequence[object]]
type ResultRows = list[Any]

CHECKPOINT: Statement = ("PRAGMA wal_checkpoint", ())

_MAX_GROUP_COMMIT_SIZE = 64


class _Job(NamedTuple):
    statements: Sequence[Statement]
    is_write: bool
    use_reserve: bool
    future: asyncio.Future[ResultRows]


def translate_error(error: sqlite3.Error | OSError) -> Unavailable:
    """Return the error that reports a SQLite failure to the operator."""
    if isinstance(error, OSError):
        return Unavailable(
            f"the disk may be full ({error.strerror}): make room or delete a monitor"
        )
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary result code
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return CorruptDataError(f"the database is corrupt: {error}")
    if code == sqlite3.SQLITE_IOERR:
        return Unavailable("the disk failed to read or write, and may be full")
    return Unavailable(f"the database cannot be used: {error}")


class Database:
    def __init__(self, connection: sqlite3.Connection, space: FileSpace | None = None) -> None:
        """`space` is required for writes."""
        self._connection = connection
        self._space = space
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_jobs, name="sqlite", daemon=True)
        self._thread.start()

    def run_query(self, sql: str, *parameters: object) -> asyncio.Future[ResultRows]:
        return self._submit_job([(sql, parameters)], is_write=False, use_reserve=False)

    def run_write(
        self, *statements: Statement, use_reserve: bool = False
    ) -> asyncio.Future[ResultRows]:
        """Run `statements` atomically. The future's result is the rows of the last statement."""
        return self._submit_job(statements, is_write=True, use_reserve=use_reserve)

    async def close(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    def _submit_job(
        self, statements: Sequence[Statement], *, is_write: bool, use_reserve: bool
    ) -> asyncio.Future[ResultRows]:
        job = _Job(statements, is_write, use_reserve, self._loop.create_future())
        self._jobs.put(job)
        return job.future

    def _process_jobs(self) -> None:
        writes: list[_Job] = []
        while (job := self._jobs.get()) is not None:
            if job.is_write:
                writes.append(job)
            else:
                self._run_transaction([job])
            if writes and (self._jobs.empty() or len(writes) == _MAX_GROUP_COMMIT_SIZE):
                self._run_transaction(writes)
                writes = []
        if writes:
            self._run_transaction(writes)
        self._connection.close()

    def _run_transaction(self, jobs: list[_Job], *, is_retry: bool = False) -> None:
        results: list[ResultRows] | sqlite3.Error | OSError
        try:
            results = self._execute_jobs(jobs)
        except (sqlite3.Error, OSError) as error:
            if jobs[0].is_write and not is_retry:
                # After a checkpoint the write-ahead log is reused, so it need not grow.
                with suppress(sqlite3.Error):
                    self._execute_jobs([jobs[0]._replace(statements=[CHECKPOINT])])
                for job in jobs:  # separately, so that one monitor's error fails no other
                    self._run_transaction([job], is_retry=True)
                return
            results = error
        self._loop.call_soon_threadsafe(_resolve_futures, jobs, results)

    def _execute_jobs(self, jobs: list[_Job]) -> list[ResultRows]:
        space = self._space if jobs[0].is_write else None
        if space:
            blob_sizes = [
                len(value)
                for job in jobs
                for _, parameters in job.statements
                for value in parameters
                if isinstance(value, bytes)
            ]
            space.allocate_blobs(blob_sizes, use_reserve=all(job.use_reserve for job in jobs))
        if len(jobs) == len(jobs[0].statements) == 1:
            results = [self._execute_job(jobs[0])]
        else:
            with self._connection:
                self._connection.execute("BEGIN")
                results = [self._execute_job(job) for job in jobs]
        if space:
            space.restore_reserve()
        return results

    def _execute_job(self, job: _Job) -> ResultRows:
        return [self._connection.execute(*statement).fetchall() for statement in job.statements][-1]


def _resolve_futures(jobs: list[_Job], results: list[ResultRows] | sqlite3.Error | OSError) -> None:
    for index, job in enumerate(jobs):
        if job.future.cancelled():
            continue
        if isinstance(results, list):
            job.future.set_result(results[index])
        else:
            job.future.set_exception(translate_error(results))
