"""The summaries that an embedded store keeps over a restart, for reads while monitors load."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from calibrant.errors import Refusal
from calibrant.runtime.cluster import SUMMARY_KEY_PREFIX, MonitorSummary
from calibrant.runtime.replica import MonitorReplica, build_calibration
from calibrant.store.journal import Journal

#: Limits the delay of a shutdown. A monitor whose summary was not saved must load to be listed.
_SAVE_TIMEOUT_SECONDS = 5.0


class StoredSummaries:
    """Saved at shutdown, and valid for as long as their monitors' journals are unchanged.

    Attributes:
        unloaded: The valid summaries of the monitors that no job has accessed yet.
    """

    def __init__(self, journal: Journal) -> None:
        self.unloaded: dict[str, MonitorSummary] = {}
        self._journal = journal
        self._positions: dict[str, int] = {}

    async def fetch_summaries(self) -> None:
        async for key, data in self._journal.read_metadata_updates():
            if key.startswith(SUMMARY_KEY_PREFIX) and data:
                name, summary = key.removeprefix(SUMMARY_KEY_PREFIX), MonitorSummary.from_json(data)
                self._positions[name] = summary.position
                if summary.position == await self._journal.get_head_position(name):
                    self.unloaded[name] = summary

    async def save_summaries(self, replicas: Iterable[MonitorReplica]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_TIMEOUT_SECONDS):
                for replica in replicas:
                    if replica.monitor and replica.position != self._positions.get(replica.name):
                        with suppress(Refusal):
                            summary = await replica.run_query(partial(_build_summary, replica))
                            await summary.write_to_journal(replica.name, self._journal)

    async def erase_summary(self, name: str) -> None:
        if self._positions.pop(name, None):
            with suppress(Refusal):
                await self._journal.put_metadata(SUMMARY_KEY_PREFIX + name, b"")


def _build_summary(replica: MonitorReplica) -> MonitorSummary:
    summary = MonitorSummary.from_replica(replica)
    with suppress(Exception):  # a request for the calibration then loads the monitor, and fails
        summary.calibration = dict(replica.get_view(build_calibration))
    return summary
