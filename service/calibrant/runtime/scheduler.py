"""Bounded capacity for CPU work off the event loop, shared fairly between monitors."""

import asyncio
import heapq
import os
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import count

from calibrant.errors import Unavailable

#: More threads than this gain nothing under the GIL, and each holds one request's working memory.
_MAX_SLOTS = 4

#: Callers hold a slot, so the slot counts bound the threads in use, and this limit is not reached.
_threads = ThreadPoolExecutor(8 * _MAX_SLOTS, "calibrant")


def run_in_thread[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """Call `function` in a thread. The caller must hold a slot until it returns."""
    return asyncio.get_running_loop().run_in_executor(_threads, function)


class SlotPool:
    """A semaphore that serves the waiter with the lowest virtual start time first.

    This is start-time fair queueing: a `FairShare`'s virtual time advances by the seconds for which
    it holds a slot. So a monitor that used little waits only for the work that is already running.
    """

    def __init__(self, slot_count: int) -> None:
        self.virtual_time = 0.0
        self._free_count = slot_count
        self._waiters: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrival_numbers = count()
        self._closed_reason: str | None = None

    async def acquire_slot(self, start_time: float) -> None:
        """The calling task must not be cancelled, or a slot may be lost."""
        if self._closed_reason:
            raise Unavailable(self._closed_reason)
        if self._free_count:
            self._free_count -= 1
        else:
            future = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiters, (start_time, next(self._arrival_numbers), future))
            await future
        self.virtual_time = max(self.virtual_time, start_time)

    def release_slot(self) -> None:
        while self._waiters:
            if not (future := heapq.heappop(self._waiters)[-1]).cancelled():
                future.set_result(None)
                return
        self._free_count += 1

    def close(self, reason: str) -> None:
        """Raise `Unavailable` in the current and all later waiters."""
        self._closed_reason = reason
        while self._waiters:
            if not (future := self._waiters.pop()[-1]).cancelled():
                future.set_exception(Unavailable(reason))


class FairShare:
    """One monitor's use of a `SlotPool`. It holds at most one slot at a time."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool = pool
        self._lock = asyncio.Lock()
        self._finish_time = 0.0

    @asynccontextmanager
    async def hold_slot(self) -> AsyncIterator[None]:
        async with self._lock:
            start_time = max(self._finish_time, self._pool.virtual_time)
            await self._pool.acquire_slot(start_time)
            acquired_at = time.monotonic()
            try:
                yield
            finally:
                self._finish_time = start_time + time.monotonic() - acquired_at
                self._pool.release_slot()

    async def run_function[T](self, function: Callable[[], T]) -> T:
        async with self.hold_slot():
            return await run_in_thread(function)


class Scheduler:
    """One pool for each kind of work, so that a backlog of one kind delays no other."""

    def __init__(self) -> None:
        slot_count = min(max(os.process_cpu_count() or 1, 2), _MAX_SLOTS)
        self.decoding = SlotPool(slot_count)
        self.applying = SlotPool(slot_count)
        self.fitting = SlotPool(slot_count // 2)
        # A query holds its slot while its monitor finishes a record, so one slot is always left.
        self.querying = SlotPool(slot_count + 1)
        # For the cached views, so that a scrape does not queue behind pages and histories.
        self.viewing = SlotPool(slot_count + 1)
