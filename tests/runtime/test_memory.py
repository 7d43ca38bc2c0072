import tracemalloc

import numpy as np
import pytest

from calibrant.engine.monitor import Monitor
from calibrant.kernels import arrays
from calibrant.runtime import worker_pool
from calibrant.runtime.memory import RESERVED_BYTES, MemoryBudgetError, measure_bytes
from calibrant.runtime.service import MonitorService
from tests.support.engine import MonitorDriver, restore_snapshot
from tests.support.service import build_upload, simulate_binary_rows, wait_until

pytestmark = pytest.mark.anyio

BATCH_ROWS = 200


def build_predictions(batch_index, **columns):
    logits = np.arange(200).tolist()
    ids = range(batch_index * BATCH_ROWS, (batch_index + 1) * BATCH_ROWS)
    rows = [{"id": n, "logits": logits} | dict.fromkeys(columns, n) for n in ids]
    return build_upload(rows)


@pytest.fixture
async def start_service(location):
    """Return a function that stops the previous service, and starts one with `mebibytes` free."""
    services = []

    async def start_service(mebibytes):
        if services:
            await services.pop().stop()
        services.append(MonitorService(location, max_memory=RESERVED_BYTES + (mebibytes << 20)))
        await services[0].start()
        return services[0]

    yield start_service
    await services.pop().stop()


async def fill_budget(service, name, **columns):
    """Post pending rows until they are refused, and return how many batches were accepted."""
    for batch_index in range(500):
        try:
            await service.ingest_upload(name, build_predictions(batch_index, **columns))
        except MemoryBudgetError:
            return batch_index
        assert service.memory.used_bytes <= service.memory.max_bytes
    pytest.fail("the budget refused nothing")


@pytest.mark.parametrize("key", [None, "id", "event", "source"])
def test_measured_size_matches_the_allocations(key, monkeypatch):
    monkeypatch.setattr(arrays, "_MIN_MMAP_BYTES", 2**60)  # tracemalloc does not see mmap
    driver, rows = MonitorDriver(), simulate_binary_rows(5_000)
    if key:
        rows_per_key = 1 if key == "id" else 9
        rows = [row | {key: f"k{n // rows_per_key}"} for n, row in enumerate(rows)]
    driver.post_rows(rows)
    state = driver.monitor.dump_state()
    restore_snapshot(state)
    tracemalloc.start()
    monitor = restore_snapshot(state)
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert measure_bytes(monitor) == pytest.approx(allocated_bytes, rel=0.2)


async def test_outcomes_make_room_for_predictions(start_service):
    service = await start_service(24)
    batch_count = await fill_budget(service, "m")
    with pytest.raises(MemoryBudgetError, match=r"of 1,048 MiB are in use.*max_memory"):
        await service.ingest_upload("m", build_predictions(batch_count))
    assert (await service.get_report("m"))["counts"]["pending"] == batch_count * BATCH_ROWS > 0
    await service.flush_monitor("m")
    outcomes = [{"id": n, "outcome": 1} for n in range(BATCH_ROWS)]
    receipt = await service.ingest_upload("m", build_upload(outcomes, kind="outcomes"))
    assert (receipt["accepted"], receipt["unmatched"]) == (BATCH_ROWS, 0)
    await service.ingest_upload("m", build_predictions(batch_count))


async def test_unmatched_outcomes_cannot_exceed_the_budget(start_service):
    service = await start_service(24)
    await fill_budget(service, "m")
    outcomes = [{"id": f"unknown{n}", "outcome": 1} for n in range(30_000)]
    with pytest.raises(MemoryBudgetError):
        await service.ingest_upload("m", build_upload(outcomes, kind="outcomes"))


async def test_many_small_monitors_are_bounded_until_one_is_deleted(start_service):
    service, upload = await start_service(4), build_upload(simulate_binary_rows(50))

    async def create_monitors():
        for index in range(500):
            await service.ingest_upload(f"m{index}", upload)

    with pytest.raises(MemoryBudgetError, match="delete a monitor"):
        await create_monitors()
    for name in await service.list_monitors():
        await service.delete_monitor(name)
    assert service.memory.used_bytes == RESERVED_BYTES
    await service.ingest_upload("new", upload)


async def test_accepted_events_load_after_a_restart(start_service):
    service = await start_service(48)
    batch_count = await fill_budget(service, "m", event=True)
    service = await start_service(48)
    assert (await service.get_report("m"))["counts"]["open_events"] == batch_count * BATCH_ROWS > 0


async def test_monitor_that_does_not_fit_is_never_loaded_and_can_be_deleted(
    start_service, monkeypatch
):
    await fill_budget(await start_service(24), "m")
    monkeypatch.setattr(Monitor, "from_state", lambda _: pytest.fail("the monitor was loaded"))
    service = await start_service(4)
    with pytest.raises(MemoryBudgetError, match="loading 'm'"):
        await service.get_report("m")
    (summary,) = await service.get_summaries()
    assert (summary["state"], "max_memory" in summary["error"]) == ("error", True)
    assert service.memory.used_bytes == RESERVED_BYTES
    await service.delete_monitor("m")
    assert await service.list_monitors() == []


async def test_refused_monitor_loads_once_there_is_room(start_service, monkeypatch):
    monkeypatch.setattr(worker_pool, "_LOAD_RETRY_SECONDS", 0.01)
    service = await start_service(100)
    for name in "ab":
        for batch_index in range(20):
            await service.ingest_upload(name, build_predictions(batch_index))
    mebibytes = (service.memory.used_bytes - RESERVED_BYTES) >> 20
    service = await start_service(mebibytes * 2 // 3)
    await service.get_report("a")
    with pytest.raises(MemoryBudgetError):
        await service.get_report("b")
    await service.delete_monitor("a")
    await wait_until(lambda: service.memory.used_bytes > RESERVED_BYTES)
    assert (await service.get_report("b"))["counts"]["pending"] == 20 * BATCH_ROWS
