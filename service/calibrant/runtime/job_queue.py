"""The bounded queue of one monitor's requests."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from calibrant.errors import Busy
from calibrant.runtime.uploads import Upload

MAX_JOBS = 10_000
MAX_BYTES = 128 * 2**20

_BATCH_TIMEOUT_SECONDS = 0.002
#: With this many bytes queued, waiting for a larger batch gains nothing.
_FULL_BATCH_BYTES = 256 * 1024


class FunctionJob(NamedTuple):
    """Without `load`, a monitor that is not loaded remains so."""

    run: Callable[[], Awaitable[Any]]
    load: bool


type Job = Upload | FunctionJob


class JobQueue:
    """A FIFO queue. A job remains in it, and counts toward its limits, until it is completed."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[tuple[Job, asyncio.Future[Any]]] = deque()
        self._queued_bytes = 0
        #: How many jobs at the front of the queue are running.
        self.started_count = 0
        #: The queue's length at the last completion, which estimates the number of clients.
        self._expected_job_count = 0
        self._batch_ready = asyncio.Event()

    def __len__(self) -> int:
        return len(self._jobs)

    def put_job(self, job: Job) -> asyncio.Future[Any]:
        """Return the future of the job's result, or raise `Busy` if the queue is full."""
        size = _get_body_size(job)
        if len(self._jobs) >= MAX_JOBS or self._queued_bytes + size > MAX_BYTES:
            raise Busy(
                f"at most {MAX_JOBS:,} requests, or {MAX_BYTES >> 20} MiB, can wait for one monitor"
            )
        self._jobs.append((job, future := self._loop.create_future()))
        self._queued_bytes += size
        if len(self._jobs) >= self._expected_job_count:
            self._batch_ready.set()
        return future

    def peek_job(self) -> Job:
        return self._jobs[0][0]

    def peek_uploads(self) -> Iterator[Upload]:
        """Yield the consecutive uploads at the front of the queue."""
        for job, _ in self._jobs:
            if not isinstance(job, Upload):
                return
            yield job

    async def wait_for_batch(self) -> None:
        """Wait up to `_BATCH_TIMEOUT_SECONDS` for the expected number of jobs.

        A commit costs far more than one row, so batching raises throughput. A client that sends
        one request at a time never waits.
        """
        if len(self._jobs) < self._expected_job_count and self._queued_bytes < _FULL_BATCH_BYTES:
            self._batch_ready.clear()
            timer = self._loop.call_later(_BATCH_TIMEOUT_SECONDS, self._batch_ready.set)
            await self._batch_ready.wait()
            timer.cancel()

    def complete_jobs(self, results: Sequence[object]) -> None:
        """Remove the first `len(results)` jobs, and give each future its value or exception."""
        self._expected_job_count, self.started_count = len(self._jobs), 0
        for result in results:
            job, future = self._jobs.popleft()
            self._queued_bytes -= _get_body_size(job)
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def reject_waiting_jobs(self, error: Exception) -> None:
        """Remove the jobs that have not started, and fail their futures with `error`."""
        while len(self._jobs) > self.started_count:
            job, future = self._jobs.pop()
            self._queued_bytes -= _get_body_size(job)
            if not future.cancelled():
                future.set_exception(error)


def _get_body_size(job: Job) -> int:
    return len(job.body) if isinstance(job, Upload) else 0
