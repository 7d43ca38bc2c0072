import asyncio
import gzip

import msgspec
import pytest

from calibrant.errors import Busy, Invalid, NotFound, Unavailable
from calibrant.runtime import catalog, job_queue
from calibrant.runtime.service import Upload
from tests.support.service import (
    build_upload,
    run_service,
    simulate_binary_rows,
    strip_timestamps,
    wait_until,
)

pytestmark = pytest.mark.anyio

ROW = {"prob": 0.8, "outcome": 1}


@pytest.fixture
async def service(location):
    async with run_service(location) as service:
        yield service


async def get_prediction_count(service, name="m"):
    return (await service.get_report(name))["counts"]["predictions"]


def ingest_concurrently(service, uploads):
    return asyncio.gather(
        *(service.ingest_upload("m", each) for each in uploads), return_exceptions=True
    )


async def test_first_upload_creates_monitor_unless_refused(service, run_sql):
    with pytest.raises(Invalid):
        await service.ingest_upload("m", build_upload({"prob": 7}))
    with pytest.raises(NotFound):
        await service.get_report("m")
    assert await service.list_monitors() == run_sql("SELECT * FROM entries") == []
    await service.ingest_upload("m", build_upload(ROW))
    assert await service.list_monitors() == ["m"]


async def test_fit_on_upload_creates_monitor_only_if_deployed(service):
    rows = build_upload(simulate_binary_rows(2_000, temperature=2))
    with pytest.raises(NotFound):
        await service.fit_calibration("m", None, deploy=True)
    assert not (await service.fit_calibration("m", rows, deploy=False))["deployed"]
    assert await service.list_monitors() == []
    assert (await service.fit_calibration("m", rows, deploy=True, method="temperature"))["deployed"]
    assert (await service.get_report("m"))["settings"]["temperature"] == pytest.approx(2, rel=0.15)


async def test_batched_uploads_share_one_entry_and_match_sequential_receipts(service, run_sql):
    uploads = [
        build_upload(row, answer=index % 3 > 0)
        for index, row in enumerate(simulate_binary_rows(200))
    ]
    batched_receipts = await ingest_concurrently(service, uploads)
    assert len(run_sql("SELECT 1 FROM entries")) == 2
    assert batched_receipts == [await service.ingest_upload("sequential", each) for each in uploads]
    expected = strip_timestamps(await service.get_report("sequential")) | {"name": "m"}
    assert strip_timestamps(await service.get_report("m")) == expected


async def test_invalid_upload_does_not_fail_its_batch(service):
    csv = Upload(b"prob,outcome\n0.3,0\n0.4,1\n", "text/csv")
    gaussian = build_upload({"mean": 1, "std": 1})
    replies = await ingest_concurrently(
        service, [build_upload(ROW), gaussian, build_upload(ROW), build_upload({"prob": 7}), csv]
    )
    assert [type(reply) for reply in replies] == [dict, Invalid, dict, Invalid, dict]
    assert await get_prediction_count(service) == 4


async def test_repeated_idempotency_key_in_queue_applies_once(service):
    await service.ingest_upload("m", build_upload(ROW))
    same = build_upload(ROW, idempotency_key="k")
    other = build_upload({"prob": 0.1}, idempotency_key="k")
    first, second, third = await ingest_concurrently(service, [same, same, other])
    assert first == second
    assert isinstance(third, Invalid)
    assert await get_prediction_count(service) == 2


async def test_idempotency_digest_ignores_gzip_timestamp(service):
    for mtime in (1, 2):
        body = gzip.compress(msgspec.json.encode(ROW), mtime=mtime)
        await service.ingest_upload(
            "m", Upload(body, "application/json", "gzip", idempotency_key="k")
        )
    assert await get_prediction_count(service) == 1


async def test_cancelling_caller_does_not_cancel_job(service):
    ingest_task = asyncio.create_task(
        service.ingest_upload("m", build_upload(simulate_binary_rows(30_000)))
    )
    await asyncio.sleep(0)
    ingest_task.cancel()
    assert await get_prediction_count(service) == 30_000


@pytest.mark.parametrize("limit", ["MAX_JOBS", "MAX_BYTES"])
async def test_full_queue_raises_busy(service, monkeypatch, limit):
    monkeypatch.setattr(
        job_queue, limit, 3 if limit == "MAX_JOBS" else 3 * len(build_upload(ROW).body)
    )
    replies = await ingest_concurrently(service, [build_upload(ROW)] * 4)
    assert [type(reply) for reply in replies] == [dict, dict, dict, Busy]
    await service.ingest_upload("m", build_upload(ROW))
    assert await get_prediction_count(service) == 4


async def test_monitor_limit_holds_under_concurrent_creation(service, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_MONITORS", 3)
    posts = (service.ingest_upload(name, build_upload(ROW)) for name in "abcde")
    replies = await asyncio.gather(*posts, return_exceptions=True)
    assert sum(isinstance(each, Invalid) and "limit" in str(each) for each in replies) == 2
    await service.delete_monitor((await service.list_monitors())[0])
    assert await service.configure_monitor("f", {}, replace=True)


async def test_deletion_leaves_only_tombstone_and_frees_name(location, run_sql):
    async with run_service(location) as service:
        await service.ingest_upload("m", build_upload(ROW, idempotency_key="k"))
    async with run_service(location) as service:
        await service.delete_monitor("m")
        with pytest.raises(NotFound):
            await service.delete_monitor("m")
        assert run_sql("SELECT data FROM entries UNION SELECT data FROM chunks") == [(b"",)]
    async with run_service(location) as service:
        assert await service.list_monitors() == []
        await service.ingest_upload("m", build_upload({"mean": 0, "std": 1}, idempotency_key="k"))
        assert (await service.get_report("m"))["task"] == "gaussian"


async def test_idle_monitor_is_ticked_at_deadline(service):
    await service.configure_monitor("m", {"events": {"timeout": "50ms"}}, replace=True)
    await service.ingest_upload("m", build_upload({**ROW, "event": "fall"}))

    async def get_scored_count():
        return (await service.get_summaries())[0]["counts"]["scored"]

    assert await wait_until(get_scored_count) == 1


async def test_stop_finishes_queued_requests_and_refuses_new_ones(location):
    async with run_service(location) as service:
        queued = ingest_concurrently(
            service, [build_upload(simulate_binary_rows(10, seed)) for seed in range(5)]
        )
        await asyncio.sleep(0)
    assert [receipt["accepted"] for receipt in await queued] == [10] * 5
    with pytest.raises(Unavailable):
        await service.ingest_upload("m", build_upload(ROW))
