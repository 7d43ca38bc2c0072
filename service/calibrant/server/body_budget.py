"""Shares the memory for request bodies fairly between monitors."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

#: The total size of the request bodies that may be in memory at once.
MAX_BUFFERED_BYTES = 128 * 2**20
#: Each waiting request holds up to about 0.5 MiB of socket reads outside the budget.
MAX_WAITING_REQUESTS = 128
#: A body is stalled when it falls `STALL_SECONDS` behind the rate that would deliver it in
#: `TRANSFER_SECONDS`. It then loses its reservation if another request needs the memory.
TRANSFER_SECONDS = 120.0
STALL_SECONDS = 1.0


@dataclass(eq=False)
class Reservation:
    """The memory for one body. Expiring `read_timeout` interrupts the task that reads it."""

    monitor_name: str
    read_timeout: asyncio.Timeout
    size: int = 0
    last_progress_at: float = field(default_factory=monotonic)

    def record_progress(self, byte_count: int) -> None:
        extended_time = self.last_progress_at + TRANSFER_SECONDS * byte_count / self.size
        self.last_progress_at = min(extended_time, monotonic())


class BodyBudget:
    """A monitor may hold no more bytes than remain free (a dynamic threshold).

    So one monitor holds at most half of the budget, n busy monitors hold about 1/(n + 1) each, and
    the rest is free for a monitor that holds nothing.
    """

    def __init__(self, max_bytes: int = MAX_BUFFERED_BYTES) -> None:
        self.max_bytes = max_bytes
        self._free_bytes = max_bytes
        self._bytes_by_monitor: Counter[str] = Counter()
        #: The reservations of the bodies that are still arriving.
        self._incomplete: set[Reservation] = set()
        #: The size that each waiting reservation needs, and the event that reports its admission.
        self._waiting: dict[Reservation, tuple[int, asyncio.Event]] = {}

    async def reserve_bytes(self, reservation: Reservation, size: int, max_wait: float) -> bool:
        """Grow `reservation` to `size` within `max_wait` seconds, or return False."""
        if self._try_reserve(reservation, size):
            return True
        self._interrupt_stalled_bodies(reservation)
        if not max_wait or len(self._waiting) >= MAX_WAITING_REQUESTS:
            return False
        admitted, deadline = asyncio.Event(), monotonic() + max_wait
        self._waiting[reservation] = (size, admitted)
        try:
            while not admitted.is_set() and monotonic() < deadline:
                self._interrupt_stalled_bodies(reservation)
                with suppress(TimeoutError):
                    await asyncio.wait_for(admitted.wait(), STALL_SECONDS / 4)
        finally:
            self._waiting.pop(reservation, None)
        return admitted.is_set()

    def finish_reservation(self, reservation: Reservation, kept_bytes: int) -> None:
        """Release all but `kept_bytes`, which the caller later passes to `release_bytes`."""
        self._incomplete.discard(reservation)
        self.release_bytes(reservation.monitor_name, reservation.size - kept_bytes)

    def release_bytes(self, monitor_name: str, size: int) -> None:
        self._add_bytes(monitor_name, -size)
        for reservation in sorted(self._waiting, key=self._get_priority):
            needed_size, admitted = self._waiting[reservation]
            if self._try_reserve(reservation, needed_size):
                del self._waiting[reservation]
                admitted.set()

    def _get_priority(self, reservation: Reservation) -> tuple[int, int]:
        """Monitors that hold less go first, then smaller bodies. Similar sizes keep their order."""
        size, _ = self._waiting[reservation]
        return self._bytes_by_monitor[reservation.monitor_name], size.bit_length()

    def _try_reserve(self, reservation: Reservation, size: int) -> bool:
        added_bytes = size - reservation.size
        monitor_bytes = self._bytes_by_monitor[reservation.monitor_name] + added_bytes
        if monitor_bytes > self._free_bytes - added_bytes:
            return False
        self._add_bytes(reservation.monitor_name, added_bytes)
        reservation.size, reservation.last_progress_at = size, monotonic()
        self._incomplete.add(reservation)
        return True

    def _add_bytes(self, monitor_name: str, size: int) -> None:
        self._free_bytes -= size
        self._bytes_by_monitor[monitor_name] += size
        if not self._bytes_by_monitor[monitor_name]:
            del self._bytes_by_monitor[monitor_name]

    def _interrupt_stalled_bodies(self, claimant: Reservation) -> None:
        """Interrupt the stalled bodies of monitors that hold at least as much as `claimant`'s."""
        claimant_bytes = self._bytes_by_monitor[claimant.monitor_name]
        cutoff = monotonic() - STALL_SECONDS
        for reservation in list(self._incomplete):
            is_stalled = reservation.last_progress_at < cutoff
            if is_stalled and self._bytes_by_monitor[reservation.monitor_name] >= claimant_bytes:
                self._incomplete.remove(reservation)
                reservation.read_timeout.reschedule(0)
