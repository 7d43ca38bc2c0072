"""Snapshots, trimming and recovery."""

import zlib

import pytest

from calibrant.engine.monitor import Monitor
from calibrant.engine.report import queries
from calibrant.errors import Unavailable
from calibrant.runtime.catalog import MonitorCatalog
from calibrant.store.journal import FORMAT
from tests.support.service import build_upload, run_service, simulate_binary_rows

pytestmark = pytest.mark.anyio

NEWEST_SNAPSHOT = (
    "position = (SELECT max(position) FROM snapshots WHERE monitor = 'm') AND monitor = 'm'"
)


@pytest.fixture
async def report(location):
    """The report of the monitor `m` after three runs, each of which ended with a snapshot."""
    for seed in range(3):
        async with run_service(location) as service:
            await service.ingest_upload("other", build_upload(simulate_binary_rows(5, seed)))
            await service.ingest_upload(
                "m", build_upload(simulate_binary_rows(500, seed, 3), idempotency_key=str(seed))
            )
            report = await service.get_report("m")
    return report


async def test_restart_preserves_report_and_idempotency_keys(location, report):
    async with run_service(location) as service:
        receipt = await service.ingest_upload(
            "m", build_upload(simulate_binary_rows(500, 0, 3), idempotency_key="0")
        )
        assert receipt["accepted"] == 500
        assert await service.get_report("m") == report


@pytest.mark.parametrize(
    "corrupting_sql",
    [
        f"UPDATE chunks SET data = zeroblob(length(data)) WHERE {NEWEST_SNAPSHOT}",
        f"UPDATE chunks SET data = substr(data, 1, 100) WHERE {NEWEST_SNAPSHOT}",
        f"DELETE FROM chunks WHERE {NEWEST_SNAPSHOT}",
    ],
)
async def test_corrupt_snapshot_falls_back_to_previous(
    location, report, run_sql, corrupting_sql, caplog
):
    for warning_count in (1, 2):  # the second pass verifies that the snapshot was replaced
        run_sql(corrupting_sql)
        async with run_service(location) as service:
            assert await service.get_report("m") == report
        assert caplog.text.count("rebuilt from an earlier point") == warning_count


async def test_unrecoverable_monitor_is_isolated_and_deletable(location, report, run_sql):
    run_sql("UPDATE chunks SET data = x'00' WHERE monitor = 'm'")
    async with run_service(location) as service:
        assert "checksum" in (await service.get_report("m"))["error"]
        assert [each["state"] for each in await service.get_summaries()] == ["error", "warming"]
        with pytest.raises(Unavailable, match="in error"):
            await service.ingest_upload("m", build_upload(simulate_binary_rows(5)))
        await service.delete_monitor("m")
        assert (await service.ingest_upload("m", build_upload(simulate_binary_rows(5))))[
            "accepted"
        ] == 5


async def test_snapshot_in_newer_format_is_not_modified(location, report, run_sql):
    body = bytes([FORMAT + 1]) + b"payload"
    run_sql(
        f"UPDATE chunks SET data = ? WHERE {NEWEST_SNAPSHOT}",
        zlib.crc32(body).to_bytes(4, "little") + body,
    )
    stored = run_sql("SELECT * FROM chunks WHERE monitor = 'm'")
    async with run_service(location) as service:
        assert "upgrade calibrant" in (await service.get_report("m"))["error"]
        with pytest.raises(Unavailable, match="upgrade calibrant"):
            await service.delete_monitor("m")
    assert run_sql("SELECT * FROM chunks WHERE monitor = 'm'") == stored


async def test_record_that_crashes_engine_is_replayed_after_restart(location, monkeypatch):
    async with run_service(location) as service:
        await service.ingest_upload("m", build_upload(simulate_binary_rows(5)))
        with monkeypatch.context() as patch:
            patch.setattr(Monitor, "apply_record", lambda *_: 1 / 0)
            with pytest.raises(Unavailable, match="ZeroDivisionError"):
                await service.ingest_upload("m", build_upload(simulate_binary_rows(5)))
        assert (await service.get_report("m"))["state"] == "error"
    async with run_service(location) as service:
        assert (await service.get_report("m"))["counts"]["predictions"] == 10


async def test_summary_error_does_not_affect_other_monitors(location, monkeypatch):
    build_summary = queries.build_summary

    def fail_for_one_monitor(monitor):
        assert not monitor.task or monitor.name != "m"
        return build_summary(monitor)

    monkeypatch.setattr(queries, "build_summary", fail_for_one_monitor)
    async with run_service(location) as service:
        for name in ("m", "other"):
            await service.ingest_upload(name, build_upload(simulate_binary_rows(5)))
        assert [each["state"] for each in await service.get_summaries()] == ["error", "warming"]


async def test_journal_is_trimmed_to_two_snapshots(location, run_sql, monkeypatch):
    monkeypatch.setattr(MonitorCatalog, "get_snapshot_interval_bytes", lambda _: 0)
    rows = build_upload(simulate_binary_rows(2_000))
    async with run_service(location) as service:
        for _ in range(200):
            await service.ingest_upload("m", rows)
        report = await service.get_report("m")
        older, newer = (position for (position,) in run_sql("SELECT position FROM snapshots"))
        assert run_sql("SELECT min(position) FROM entries") == [(older,)]
        assert 1 < older < newer - 1
    run_sql(f"DELETE FROM snapshots WHERE {NEWEST_SNAPSHOT}")
    async with run_service(location) as service:
        assert await service.get_report("m") == report


@pytest.mark.parametrize(
    "row",
    [
        {"probs": [0.2, 0.3, 0.5], "outcome": 2},
        {"mean": 1.0, "std": 2.0, "outcome": 0.5},
        {"q_0.05": 0, "q_0.5": 1, "q_0.95": 2, "outcome": 0.5},
        {"lower": 0, "upper": 1, "outcome": 3},
        {"point": 1, "outcome": 0.5},
    ],
)
async def test_every_task_resumes_from_snapshot(location, row):
    rows = [{**row, "ts": 1.7e9 + n, "source": n % 3, "event": n // 6} for n in range(600)]
    async with run_service(location) as service:
        await service.ingest_upload("m", build_upload(rows[:301]))
    async with run_service(location) as service:
        await service.ingest_upload("uninterrupted", build_upload(rows[:301]))
        replies = []
        for name in ("m", "uninterrupted"):
            receipt = await service.ingest_upload(name, build_upload(rows[301:], answer=True))
            await service.flush_monitor(name)
            replies.append((receipt, (await service.get_report(name))["total"]))
        assert replies[0] == replies[1]
