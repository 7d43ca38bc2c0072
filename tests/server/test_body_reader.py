import asyncio
from functools import wraps

import pytest
from starlette.requests import ClientDisconnect

from calibrant.errors import Busy, TooLarge
from calibrant.server import body_budget, body_reader
from calibrant.server.body_budget import BodyBudget
from calibrant.server.body_reader import MAX_EXEMPT_BYTES, BodyReader

MIB = 2**20


def make_receive(*sizes, ending="end"):
    """Return an ASGI `receive` that yields chunks of `sizes`, then ends, stalls or disconnects."""
    remaining_sizes = list(sizes)

    async def receive():
        if remaining_sizes:
            chunk = bytes(remaining_sizes.pop(0))
            return {
                "type": "http.request",
                "body": chunk,
                "more_body": bool(remaining_sizes) or ending != "end",
            }
        if ending == "stall":
            await asyncio.Event().wait()
        return {"type": "http.disconnect"}

    receive.remaining_sizes = remaining_sizes
    return receive


def create_reader(budget_mib=128):
    return BodyReader(BodyBudget(budget_mib * MIB))


async def start_read(reader, monitor_name, receive, content_length=0):
    """Return a task that reads a body of up to 16 MiB, once it has finished or has to wait."""
    task = asyncio.create_task(reader.read_body(receive, monitor_name, content_length, 16 * MIB))
    await run_pending_tasks()
    return task


async def start_upload(reader, monitor_name, size):
    return await start_read(reader, monitor_name, make_receive(size // 2, size // 2), size)


async def run_pending_tasks():
    for _ in range(10):
        await asyncio.sleep(0)


def run_async(test):
    """Run the coroutine function `test` as a pytest test."""
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@run_async
async def test_oversized_content_length_is_rejected_before_reading():
    receive = make_receive(1)
    with pytest.raises(TooLarge, match="16 MiB"):
        await (await start_read(create_reader(), "m", receive, 16 * MIB + 1))
    assert receive.remaining_sizes == [1]


@run_async
async def test_chunked_body_is_read_only_up_to_the_limit():
    receive = make_receive(*[MIB] * 20)
    with pytest.raises(TooLarge):
        await (await start_read(create_reader(), "m", receive))
    assert len(receive.remaining_sizes) == 3


@run_async
async def test_bodies_past_a_monitors_share_wait_unread_and_in_order():
    reader = create_reader(8)
    receives = [make_receive(MIB, MIB - index) for index in range(1, 5)]
    reads = [await start_read(reader, "m", r, sum(r.remaining_sizes)) for r in receives]
    assert [len(receive.remaining_sizes) for receive in receives] == [0, 0, 1, 1]
    assert len(await (await start_upload(reader, "m", MAX_EXEMPT_BYTES))) == MAX_EXEMPT_BYTES
    reader.release_body("m", reads[0].result())
    await run_pending_tasks()
    assert [read.done() for read in reads] == [True, True, True, False]


@pytest.mark.parametrize("monitor_count", [1, 4, 40])
@pytest.mark.parametrize("content_length", [600_000, 0])
@run_async
async def test_busy_monitors_leave_memory_for_another(monitor_count, content_length):
    reader = create_reader()
    reads = [await start_upload(reader, f"m{i % monitor_count}", 6 * MIB) for i in range(40)]
    assert 60 <= 6 * sum(read.done() for read in reads) <= 128
    other_read = await start_read(reader, "other", make_receive(300_000, 300_000), content_length)
    assert len(other_read.result()) == 600_000


@pytest.mark.parametrize("monitor_names", [["m"] * 4, "abcdefg"], ids=["same", "others"])
@run_async
async def test_stalled_bodies_lose_their_memory_to_a_waiting_one(monkeypatch, monitor_names):
    monkeypatch.setattr(body_budget, "STALL_SECONDS", 0.02)
    reader = create_reader(8)
    stalled_reads = [
        await start_read(reader, name, make_receive(MIB - 1, ending="stall"), MIB)
        for name in monitor_names
    ]
    await asyncio.sleep(0.05)
    assert not any(read.done() for read in stalled_reads)
    assert len(await (await start_upload(reader, "m", MIB))) == MIB
    with pytest.raises(Busy, match="stalled"):
        await stalled_reads[0]


@run_async
async def test_busy_monitor_gets_429_and_does_not_interrupt_anothers_slow_body(monkeypatch):
    monkeypatch.setattr(body_budget, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(body_reader, "BUDGET_TIMEOUT_SECONDS", 0.05)
    reader = create_reader(8)
    slow_read = await start_read(reader, "other", make_receive(MIB - 1, ending="stall"), MIB)
    await start_upload(reader, "m", 3 * MIB)
    with pytest.raises(Busy, match="share of 8 MiB"):
        await (await start_upload(reader, "m", 3 * MIB))
    assert not slow_read.done()


@run_async
async def test_refusal_is_immediate_for_a_full_queue_or_a_growing_chunked_body(monkeypatch):
    monkeypatch.setattr(body_budget, "MAX_WAITING_REQUESTS", 1)
    reader = create_reader(8)
    chunked_read = await start_read(reader, "m", make_receive(*[MIB] * 5))
    assert isinstance(chunked_read.exception(), Busy)
    reads = [await start_upload(reader, "m", 4 * MIB) for _ in range(3)]
    assert [read.done() for read in reads] == [True, False, True]
    assert isinstance(reads[2].exception(), Busy)


@run_async
async def test_every_ending_returns_the_whole_reservation():
    reader = create_reader(32)
    endings = [
        (make_receive(MIB, ending="disconnect"), 2 * MIB),
        (make_receive(MIB, 16 * MIB), 0),
        (make_receive(MIB, ending="stall"), 2 * MIB),
    ]
    reads = [await start_read(reader, "m", *ending) for ending in endings]
    reads[2].cancel()
    errors = await asyncio.gather(*reads, return_exceptions=True)
    assert list(map(type, errors)) == [ClientDisconnect, TooLarge, asyncio.CancelledError]
    reader.release_body("m", await (await start_read(reader, "m", make_receive(100_000, 1))))
    assert len((await start_upload(reader, "m", 16 * MIB)).result()) == 16 * MIB
