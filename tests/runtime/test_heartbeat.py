import time
from contextlib import aclosing

import pytest

from calibrant.engine.records import Resume, Tick
from calibrant.runtime.heartbeat import Heartbeat
from tests.support.service import build_upload, run_service

pytestmark = pytest.mark.anyio


@pytest.fixture
def clock(monkeypatch):
    """Freeze `time.time()` at the value of `clock[0]`."""
    now = [1_800_000_000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


async def test_timeouts_count_uptime_but_not_downtime(location, clock):
    async def count_open_events(service):
        await service.silence_monitor("m", None)  # any record processes the due deadlines
        return (await service.get_report("m"))["counts"]["open_events"]

    async with run_service(location) as service:
        await service.configure_monitor("m", {"events": {"timeout": "60s"}}, replace=True)
        await service.ingest_upload("m", build_upload({"prob": 0.5, "event": "fall"}))
        clock[0] += 25
    for _ in range(2):
        clock[0] += 3 * 86_400
        async with run_service(location) as service:
            clock[0] += 15
    async with run_service(location) as service:
        assert await count_open_events(service) == 1
        clock[0] += 6
        assert await count_open_events(service) == 0
        assert (await service.get_report("m"))["alerts"] == []


async def test_cluster_outage_requires_gap_in_all_heartbeats(location, clock):
    start = clock[0]
    async with aclosing(await location.open_journal()) as journal:
        journal.is_shared = True
        for _ in range(10):
            await (heartbeat := Heartbeat(journal)).write_timestamp()
            clock[0] += 1
        assert heartbeat.build_downtime_records(start) == []
        clock[0] += 100
        assert not heartbeat.is_current()
        await heartbeat.write_timestamp()
        assert heartbeat.build_downtime_records(start) == [
            Tick(time=start + 9),
            Resume(time=start + 110),
        ]
        assert heartbeat.build_downtime_records(start + 9.5) == [Resume(time=start + 110)]
        assert heartbeat.build_downtime_records(start + 110) == []
