"""Detects the service's downtime, so that it counts toward no monitor's timeouts."""

import asyncio
import time
from contextlib import suppress

import msgspec

from calibrant.engine.records import Record, Resume, Tick
from calibrant.errors import Unavailable
from calibrant.store.journal import Journal

_METADATA_KEY = "uptime"
_MAX_STORED_OUTAGES = 100
#: A gap of more than this many intervals between two heartbeats is an outage.
_MAX_MISSED_INTERVALS = 5
_RETRY_INTERVAL_SECONDS = 1


class _StoredHeartbeat(msgspec.Struct):
    """The latest heartbeat, and the start and end of each outage, in Unix seconds."""

    last_alive_at: float = msgspec.field(name="alive")
    outages: list[tuple[float, float]]


class Heartbeat:
    """A timestamp that is periodically written to the store. A gap in it is an outage.

    Replicas share the timestamp, so it stops only when all of them have. It also stops while the
    store rejects writes, during which clients cannot post either.

    Attributes:
        error: Why the last write failed, if it did.
    """

    def __init__(self, journal: Journal) -> None:
        self.error: str | None = None
        self._journal = journal
        self._interval = 1.0 if journal.is_shared else 10.0
        self._outages: list[tuple[float, float]] = []
        self._valid_until = 0.0
        self._write_task: asyncio.Task[None] | None = None

    def is_current(self) -> bool:
        """Return whether the last write is so recent that no outage can have gone undetected."""
        return time.time() < self._valid_until

    def build_downtime_records(self, since: float) -> list[Record]:
        """Return the records that report the outages after `since`, a monitor's latest time."""
        records: list[Record] = []
        if self._outages and self._outages[-1][1] > since:
            for start, end in self._outages:
                if start > since:
                    records.append(Tick(time=start))
                if end > since:
                    records.append(Resume(time=end))
        return records

    async def write_timestamp(self) -> None:
        """Record that the service is up, or raise `Unavailable`. Concurrent calls share a write."""
        if self._write_task is None or self._write_task.done():
            self._write_task = asyncio.create_task(self._update_stored_heartbeat())
        await asyncio.shield(self._write_task)
        if self.error:
            raise Unavailable(self.error)

    async def run_write_loop(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS if self.error else self._interval)
            with suppress(Unavailable):
                await self.write_timestamp()

    async def _update_stored_heartbeat(self) -> None:
        max_gap = self._interval * _MAX_MISSED_INTERVALS
        # Without other replicas, any gap before this process's first write is an outage.
        is_restart = not (self._journal.is_shared or self._valid_until)
        try:
            data = await self._journal.get_metadata(_METADATA_KEY)
            now = time.time()
            stored = (
                msgspec.json.decode(data, type=_StoredHeartbeat)
                if data
                else _StoredHeartbeat(now, [])
            )
            if now - stored.last_alive_at > (0 if is_restart else max_gap):
                outage = stored.last_alive_at, now
                stored.outages = [*stored.outages, outage][-_MAX_STORED_OUTAGES:]
            stored.last_alive_at = max(stored.last_alive_at, now)
            await self._journal.put_metadata(_METADATA_KEY, msgspec.json.encode(stored))
        except Unavailable as error:
            self.error = str(error)
        else:
            self.error, self._outages, self._valid_until = None, stored.outages, now + max_gap
