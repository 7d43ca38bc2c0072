"""What waits for what. Work is blocked with events, so no test depends on a duration."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from calibrant.engine import commands
from calibrant.engine.monitor import Monitor
from calibrant.engine.report import queries
from calibrant.errors import Conflict, NotFound, Unavailable
from calibrant.runtime import costs, scheduler
from calibrant.runtime.catalog import MonitorCatalog
from calibrant.runtime.scheduler import FairShare, SlotPool
from calibrant.runtime.uploads import Upload
from calibrant.store import codec
from calibrant.store.sqlite import SqliteJournal
from tests.support.engine import MonitorDriver
from tests.support.service import build_upload, run_service, simulate_binary_rows, wait_until

pytestmark = pytest.mark.anyio

SMALL = build_upload(simulate_binary_rows(300, temperature=3))
LARGE = Upload(b"prob,outcome\n" + b"0.5,1\n" * 100_000, "text/csv")


@contextmanager
def block_calls(owner, attribute, condition=lambda *_: True):
    """Block the threads that call `owner.attribute` until the block ends. Yield their arguments."""
    original, calls, released = getattr(owner, attribute), [], threading.Event()

    def call_when_released(*arguments):
        if condition(*arguments):
            calls.append(arguments)
            assert threading.current_thread() is not threading.main_thread()
            released.wait()
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, attribute, call_when_released)
        try:
            yield calls
        finally:
            released.set()


async def read_prediction_counts(service):
    return {each["name"]: each["counts"]["predictions"] for each in await service.get_summaries()}


async def test_share_that_used_least_gets_the_next_slot(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(scheduler, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    pool = SlotPool(1)

    async def run_jobs(name, seconds):
        share = FairShare(pool)
        for _ in range(3):
            async with share.hold_slot():
                await asyncio.sleep(0)
                clock[0] += seconds
                order.append(name)

    await asyncio.gather(run_jobs("a", 10), run_jobs("b", 10), run_jobs("1", 1), run_jobs("2", 1))
    assert "".join(order) == "ab121212abab"


async def test_backlog_of_one_monitor_delays_no_read_and_no_other_monitor(location):
    async with run_service(location) as service:
        await service.ingest_upload("busy", SMALL)
        with block_calls(Upload, "decode_body", lambda upload, _: upload is LARGE) as calls:
            backlog = asyncio.gather(*(service.ingest_upload("busy", LARGE) for _ in range(3)))
            await wait_until(lambda: calls)
            await service.ingest_upload("other", Upload(LARGE.body, "text/csv"))
            assert await read_prediction_counts(service) == {"busy": 300, "other": 100_000}
            assert (await service.get_calibration("busy"))["task"] == "binary"
            assert (await service.get_report("busy"))["counts"]["scored"] == 300
            assert len(calls) == 1
        await backlog
        assert (await read_prediction_counts(service))["busy"] == 300_300


async def test_fits_delay_no_ingest_and_no_read(location):
    names = list("abcde")
    async with run_service(location) as service:
        for name in names:
            await service.ingest_upload(name, SMALL)
        with block_calls(commands.FitJob, "compute_report") as calls:
            fits = asyncio.gather(*(service.fit_calibration(n, None, deploy=True) for n in names))
            await wait_until(lambda: calls)
            for name in names:
                await service.ingest_upload(name, SMALL)
            assert await read_prediction_counts(service) == dict.fromkeys(names, 600)
            assert len(calls) <= 2
        assert all(report["deployed"] for report in await fits)


async def test_queries_of_other_monitors_delay_no_summary(location):
    names, started, released = list("abcde"), threading.Event(), threading.Event()

    def block_query(_):
        started.set()
        released.wait()

    async with run_service(location) as service:
        for name in [*names, "other"]:
            await service.ingest_upload(name, SMALL)
        results = asyncio.gather(*(service.query_monitor(name, block_query) for name in names))
        try:
            await wait_until(started.is_set)
            (summary,) = await asyncio.wait_for(service.get_summaries(["other"]), 30)
            assert summary["counts"]["predictions"] == 300
        finally:
            released.set()
        await results


@pytest.mark.parametrize(("is_recreated", "error"), [(False, NotFound), (True, Conflict)])
async def test_fit_of_a_deleted_monitor_is_not_deployed(location, is_recreated, error):
    async with run_service(location) as service:
        await service.ingest_upload("m", SMALL)
        with block_calls(commands.FitJob, "compute_report") as calls:
            fit = asyncio.create_task(service.fit_calibration("m", None, deploy=True))
            await wait_until(lambda: calls)
            await service.delete_monitor("m")
            if is_recreated:
                await service.ingest_upload("m", build_upload(simulate_binary_rows(300)))
        with pytest.raises(error):
            await fit
        assert await service.list_monitors() == ["m"] * is_recreated


async def test_fit_is_not_deployed_after_the_pooling_changed(location):
    async with run_service(location) as service:
        with block_calls(commands.FitJob, "compute_report") as calls:
            fit = asyncio.create_task(service.fit_calibration("m", SMALL, deploy=True))
            await wait_until(lambda: calls)
            await service.configure_monitor("m", {"events": {"pooling": "max"}}, replace=True)
        with pytest.raises(Conflict, match="events"):
            await fit


async def test_shutdown_refuses_what_has_not_started_and_still_reads(location):
    async with run_service(location) as service:
        await service.ingest_upload("m", SMALL)
        is_large = lambda _, record: len(getattr(record, "rows", ())) > 300  # noqa: E731
        with block_calls(Monitor, "apply_record", is_large) as calls:
            running = asyncio.create_task(service.ingest_upload("m", LARGE))
            await wait_until(lambda: calls)
            queued = asyncio.create_task(service.ingest_upload("m", SMALL))
            await asyncio.sleep(0)
            service.begin_shutdown()
            fit = service.fit_calibration("m", None, deploy=False)
            for request in (queued, service.flush_monitor("m"), fit):
                with pytest.raises(Unavailable, match="stopping"):
                    await request
        assert (await running)["accepted"] == 100_000
        assert (await service.get_report("m"))["counts"]["predictions"] == 100_300


async def test_reads_do_not_wait_for_a_snapshot(location, monkeypatch):
    monkeypatch.setattr(MonitorCatalog, "get_snapshot_interval_bytes", lambda _: 0)
    save_snapshot, started, released = SqliteJournal.save_snapshot, asyncio.Event(), asyncio.Event()

    async def save_when_released(*arguments):
        started.set()
        await released.wait()
        await save_snapshot(*arguments)

    monkeypatch.setattr(SqliteJournal, "save_snapshot", save_when_released)
    async with run_service(location) as service:
        await service.ingest_upload("m", SMALL)
        await started.wait()
        assert await read_prediction_counts(service) == {"m": 300}
        released.set()


def test_queries_do_not_modify_a_dumped_state():
    driver = MonitorDriver(window={"size": 500})
    rows = simulate_binary_rows(4_000, temperature=3)
    driver.post_rows([row | {"source": f"s{index % 7}"} for index, row in enumerate(rows)])
    state = driver.monitor.dump_state()
    original = list(codec.encode_snapshot(state))
    for query in (queries.build_details, queries.build_summary, queries.build_device_calibration):
        query(driver.monitor)
    commands.prepare_fit(driver.monitor, None).compute_report()
    assert list(codec.encode_snapshot(state)) == original


async def test_reads_after_a_restart_do_not_wait_for_the_load(location):
    async with run_service(location) as service:
        await service.ingest_upload("m", SMALL)
        expected = await service.get_summaries(), await service.get_calibration("m")
    with block_calls(Monitor, "load_state") as calls:
        service = type(service)(location)
        await service.start()
        await wait_until(lambda: calls)
        assert (await service.get_summaries(), await service.get_calibration("m")) == expected
    await service.ingest_upload("m", SMALL)
    assert await read_prediction_counts(service) == {"m": 600}
    await service.stop()


async def test_outdated_stored_summary_is_not_served(location, run_sql):
    async with run_service(location) as service:
        await service.ingest_upload("m", SMALL)
    ((outdated,),) = run_sql("SELECT data FROM notes WHERE key = 'card/m'")
    async with run_service(location) as service:
        await service.ingest_upload("m", SMALL)
    run_sql("UPDATE notes SET data = ? WHERE key = 'card/m'", outdated)  # as after a crash
    with block_calls(Monitor, "load_state"):
        service = type(service)(location)
        await service.start()
        assert await service.get_summaries(load_timeout=0) == []
    assert await read_prediction_counts(service) == {"m": 600}
    await service.stop()


async def test_summary_is_built_only_when_read_and_once_per_position(location, monkeypatch):
    async with run_service(location) as service:
        build_summary, calls = queries.build_summary, []
        monkeypatch.setattr(queries, "build_summary", lambda m: calls.append(m) or build_summary(m))
        for _ in range(3):
            await service.ingest_upload("m", SMALL)
        assert not calls
        await asyncio.gather(*(service.get_summaries() for _ in range(3)))
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("row", "kind", "is_inline"),
    [
        ({"prob": 0.5, "ts": 1.8e9}, "predictions", True),
        ({"id": "unknown", "outcome": 1}, "outcomes", True),
        ({"ts": 1.7e9, "outcome": 1}, "outcomes", False),
    ],
)
async def test_one_row_leaves_the_loop_if_it_can_score_many(
    location, monkeypatch, row, kind, is_inline
):
    apply_record, threads = Monitor.apply_record, []

    def apply_and_log(*arguments):
        threads.append(threading.current_thread())
        return apply_record(*arguments)

    async with run_service(location) as service:
        pending = Upload(b"ts,prob\n" + b"1700000000,0.5\n" * 30_000, "text/csv")
        await service.ingest_upload("m", pending)
        monkeypatch.setattr(Monitor, "apply_record", apply_and_log)
        await service.ingest_upload("m", build_upload(row, kind=kind))
    assert (threads[0] is threading.main_thread()) == is_inline


def test_decoding_is_inline_only_after_it_was_measured_as_fast(monkeypatch):
    clock, cost = [0.0], costs.DecodingCost()
    monkeypatch.setattr(costs, "time", type("Clock", (), {"thread_time": lambda: clock[0]}))
    csv, json = ([Upload(b" " * 100_000, each)] for each in ("text/csv", "application/json"))

    def decode_for(seconds):
        cost.measure_decoding(csv, lambda: clock.append(clock.pop() + seconds))
        return cost.can_run_inline(csv)

    assert cost.can_run_inline([build_upload({"prob": 0.5})])
    assert not cost.can_run_inline(csv)
    assert decode_for(0.001)
    assert not cost.can_run_inline(json)
    assert [decode_for(0.1), decode_for(0.001)] == [False, False]
