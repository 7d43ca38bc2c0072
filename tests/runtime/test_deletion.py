import resource
import time
from datetime import datetime

import pytest

from calibrant.engine.alert.delivery import Finish, build_delivery_record
from calibrant.engine.alert.outbox import ORPHAN_OUTBOX_NAME
from calibrant.engine.monitor import Monitor
from calibrant.errors import NotFound, Unavailable
from calibrant.runtime.service import RequestKey
from calibrant.runtime.worker_pool import WorkerPool
from calibrant.store.sqlite import FILE_NAME, SqliteJournal
from tests.support.service import build_upload, run_service, simulate_binary_rows, wait_until

pytestmark = pytest.mark.anyio

MISCALIBRATED = build_upload(simulate_binary_rows(5_000, temperature=4))
KEY = RequestKey("key", "digest")


async def read_queue(service, name):
    """Return the messages that the monitor `name` has queued for the receiver "pager"."""
    messages = []

    def copy_messages(monitor, _):
        messages.extend(monitor.alerts.outbox.queues["pager"]["messages"])

    await service.write_record(name, copy_messages)
    return messages


async def announce_alerts(service):
    """Make the monitor "m" fire, record its notices as delivered, and return the alerts' ids."""
    await service.ingest_upload("m", MISCALIBRATED)
    await service.write_record(
        "m",
        lambda monitor, now: build_delivery_record(
            monitor.alerts.outbox.build_route({"pager": ["warning"]}), now
        ),
    )
    messages = await read_queue(service, "m")
    for message in messages:
        record = build_delivery_record(Finish(message["id"], accepted=True), time.time(), "pager")
        await service.write_record("m", lambda *_, record=record: record)
    assert messages
    return {message["notice"]["data"]["id"] for message in messages}


async def get_resolved_ids(service):
    notices = [message["notice"] for message in await read_queue(service, ORPHAN_OUTBOX_NAME)]
    for notice in notices:
        assert notice["type"] == "alert.resolved"
        resolved_at = datetime.fromisoformat(notice["data"]["resolved_at"])
        assert resolved_at >= datetime.fromisoformat(notice["data"]["started_at"])
    return {notice["data"]["id"] for notice in notices}


@pytest.fixture
def skip_background_load(monkeypatch):
    async def load_nothing(*_):
        pass

    monkeypatch.setattr(WorkerPool, "_load_monitors", load_nothing)


@pytest.mark.usefixtures("skip_background_load")
async def test_unloaded_monitor_resolves_its_alerts_without_loading(location, monkeypatch):
    async with run_service(location) as service:
        alert_ids = await announce_alerts(service)
    monkeypatch.setattr(Monitor, "from_state", lambda _: pytest.fail("the monitor was loaded"))
    async with run_service(location) as service:
        await service.delete_monitor("m")
        assert await get_resolved_ids(service) == alert_ids
        assert await service.get_summaries() == []


@pytest.mark.parametrize("is_from_format_2", [False, True])
async def test_monitor_in_error_resolves_its_alerts(location, run_sql, is_from_format_2):
    async with run_service(location) as service:
        alert_ids = await announce_alerts(service)
    if is_from_format_2:
        run_sql("DELETE FROM notes WHERE key = 'handoff/m'")
        async with run_service(location) as service:
            await service.get_report("m")
    for table in ("chunks", "entries"):
        run_sql(f"UPDATE {table} SET data = x'00'")
    async with run_service(location) as service:
        assert (await service.get_report("m"))["state"] == "error"
        await service.delete_monitor("m")
        assert await get_resolved_ids(service) == alert_ids


@pytest.mark.usefixtures("skip_background_load")
async def test_monitor_without_a_stored_handoff_is_loaded_for_it(location, run_sql):
    async with run_service(location) as service:
        alert_ids = await announce_alerts(service)
    run_sql("DELETE FROM notes WHERE key = 'handoff/m'")
    async with run_service(location) as service:
        await service.delete_monitor("m")
        assert await get_resolved_ids(service) == alert_ids


@pytest.mark.parametrize("max_file_bytes", [1_500_000, 12_000_000])
async def test_deletion_on_a_full_disk_lets_writes_resume(location, max_file_bytes):
    """`RLIMIT_FSIZE` simulates a full disk, on which the database or its log fills up first."""
    upload = build_upload([{"logits": [n + 0.1 * k for k in range(50)]} for n in range(500)])

    async def fill_disk(service):
        for batch_count in range(500):
            try:
                await service.ingest_upload("full", upload)
            except Unavailable:
                return batch_count
        pytest.fail("the disk did not fill up")

    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with run_service(location) as service:
        alert_ids = await announce_alerts(service)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, original_limits[1]))
        try:
            first_count = await fill_disk(service)
            await service.delete_monitor("m", KEY)
            for _ in range(2):
                await service.delete_monitor("full")
                assert (location.data_dir / FILE_NAME).stat().st_size < 2_000_000
                assert await fill_disk(service) >= first_count > 0
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        assert await get_resolved_ids(service) == alert_ids


async def test_interrupted_deletion_is_completed_and_not_repeated(location, run_sql, monkeypatch):
    async def raise_failure(*_):
        raise RuntimeError

    async with run_service(location) as service:
        await service.ingest_upload("m", MISCALIBRATED)
    async with run_service(location) as service:
        with monkeypatch.context() as patch:
            patch.setattr(SqliteJournal, "trim_before", raise_failure)
            with pytest.raises(RuntimeError):
                await service.delete_monitor("m", KEY)
    async with run_service(location) as service:
        stored_data = "SELECT data FROM entries UNION SELECT data FROM chunks"
        await wait_until(lambda: run_sql(stored_data) == [(b"",)])
        with pytest.raises(NotFound):
            await service.delete_monitor("m")
        await service.ingest_upload("m", MISCALIBRATED)
        await service.delete_monitor("m", KEY)
        assert await service.list_monitors() == ["m"]
