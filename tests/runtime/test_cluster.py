"""Two replicas in one event loop, on a real three-node cluster."""

import asyncio
import gc
import uuid
import weakref
from contextlib import aclosing

import pytest

from calibrant.engine.records import Flush
from calibrant.errors import Invalid, NotFound
from calibrant.runtime import backup, cluster, worker_pool
from calibrant.runtime.catalog import MonitorCatalog
from calibrant.runtime.replay import JournalReplayer
from calibrant.runtime.replica import MonitorReplica
from calibrant.runtime.service import RequestKey
from calibrant.store import StoreLocation
from tests.support.nats import NatsCluster
from tests.support.service import (
    build_upload,
    run_service,
    simulate_binary_rows,
    strip_timestamps,
    wait_until,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def cluster_location(require_program, tmp_path_factory):
    directory = tmp_path_factory.mktemp("nats")
    with NatsCluster(directory, program=require_program("nats-server")) as nats:
        yield StoreLocation(directory, nats=nats.urls)


@pytest.fixture
async def replicas(cluster_location):
    async with run_service(cluster_location) as first, run_service(cluster_location) as second:
        yield first, second


@pytest.fixture
def name():
    return f"{uuid.uuid4().hex}..v1."


async def get_summary(service, name):
    return next((each for each in await service.get_summaries() if each["name"] == name), None)


async def test_alternating_replicas_match_embedded_store(replicas, location, name):
    uploads = [
        build_upload(simulate_binary_rows(300, seed, 2.5), answer=True) for seed in range(12)
    ]
    async with run_service(location) as embedded:
        for index, upload in enumerate(uploads):
            receipt = await replicas[index % 2].ingest_upload(name, upload)
            assert receipt == await embedded.ingest_upload(name, upload)
        expected = strip_timestamps(await embedded.get_report(name))
    assert expected["state"] == "firing"
    for service in replicas:
        assert strip_timestamps(await service.get_report(name)) == expected


async def test_concurrent_writes_are_applied_exactly_once(replicas, name, monkeypatch):
    monkeypatch.setattr(MonitorCatalog, "get_snapshot_interval_bytes", lambda _: 0)

    async def post_batches(service, client):
        for batch_index in range(25):
            rows = simulate_binary_rows(200, batch_index)
            await service.ingest_upload(
                name, build_upload(rows, idempotency_key=f"{client} {batch_index}")
            )

    await asyncio.gather(
        *(
            post_batches(service, client)
            for client, service in zip("aabc", replicas * 2, strict=True)
        )
    )
    reports = [await service.get_report(name) for service in replicas]
    assert reports[0] == reports[1]
    assert reports[0]["counts"]["scored"] == 3 * 25 * 200


async def test_stale_replica_catches_up_before_refusing(replicas, name):
    first, second = replicas
    for _ in range(2):
        await first.ingest_upload(name, build_upload({"prob": 0.5}))
    await second.delete_monitor(name)
    assert await get_summary(first, name) is None
    await first.ingest_upload(name, build_upload({"mean": 0, "std": 1}))
    with pytest.raises(Invalid):
        await second.ingest_upload(name, build_upload({"prob": 0.5}))
    await first.delete_monitor(name)
    with pytest.raises(NotFound):
        await second.get_report(name)


async def test_idle_monitor_is_evicted_and_reloaded(cluster_location, name, monkeypatch):
    monkeypatch.setattr(worker_pool, "_IDLE_TIMEOUT_SECONDS", 0.1)
    async with run_service(cluster_location) as service:
        await service.ingest_upload(name, build_upload(simulate_binary_rows(5)))
        monitor_ref = await service.query_monitor(name, weakref.ref)

        async def is_evicted():
            gc.collect()
            return monitor_ref() is None

        await wait_until(is_evicted)
        await service.ingest_upload(name, build_upload(simulate_binary_rows(5)))
        assert (await service.get_report(name))["counts"]["scored"] == 10


async def test_live_cluster_backup_restores_into_embedded_store(
    cluster_location, location, name, tmp_path
):
    async with run_service(cluster_location) as service:
        await service.ingest_upload(name, build_upload(simulate_binary_rows(500)))
        await backup.create_backup(cluster_location, tmp_path / "backup")
        await backup.restore_backup(tmp_path / "backup", location)
        async with run_service(location) as embedded:
            assert await embedded.list_monitors() == await service.list_monitors()
            assert await embedded.get_report(name) == await service.get_report(name)


async def test_monitor_of_stopped_replica_is_listed_and_ticked(cluster_location, name):
    async with run_service(cluster_location) as second:
        async with run_service(cluster_location) as first:
            await first.configure_monitor(name, {"events": {"timeout": "1s"}}, replace=True)
            assert (await get_summary(second, name))["state"] == "warming"
            await first.ingest_upload(
                name, build_upload({"prob": 0.5, "outcome": 1, "event": "fall"})
            )

        async def get_scored_count():
            return (await get_summary(second, name))["counts"]["scored"]

        assert await wait_until(get_scored_count) == 1


async def test_audit_finds_write_without_published_summary(cluster_location, name, monkeypatch):
    monkeypatch.setattr(cluster, "_AUDIT_INTERVAL_SECONDS", 0)
    async with run_service(cluster_location) as service:
        await service.ingest_upload(
            name, build_upload({"prob": 0.5, "outcome": 1, "event": "fall"})
        )
    async with aclosing(await cluster_location.open_journal()) as journal:
        replica = MonitorReplica(name, journal)
        await replica.catch_up()
        await replica.commit_records([Flush(time=replica.monitor.time)])
    async with run_service(cluster_location) as service:

        async def get_scored_count():
            return (await get_summary(service, name))["counts"]["scored"]

        assert await wait_until(get_scored_count) == 1


async def test_keys_of_commands_hold_across_replicas(replicas, name):
    first, second = replicas
    put_key, delete_key = RequestKey("put", "digest"), RequestKey("delete", "digest")
    for service in replicas:
        assert await service.configure_monitor(name, {}, replace=True, key=put_key)
    await first.delete_monitor(name, delete_key)
    await first.configure_monitor(name, {"temperature": 2}, replace=True)
    await second.delete_monitor(name, delete_key)
    assert (await second.get_calibration(name))["temperature"] == 2


async def test_replica_deletes_a_monitor_that_it_has_not_loaded(replicas, name, monkeypatch):
    first, second = replicas
    await first.ingest_upload(name, build_upload(simulate_binary_rows(5)))
    with monkeypatch.context() as patch:
        patch.setattr(JournalReplayer, "recover_monitor", lambda _: pytest.fail("it was loaded"))
        await second.delete_monitor(name)
    with pytest.raises(NotFound):
        await first.get_report(name)
