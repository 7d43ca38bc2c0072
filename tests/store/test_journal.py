"""The contract of `Journal`, tested against SQLite and JetStream."""

import asyncio
import os
import uuid

import pytest

from calibrant.store import StoreLocation
from calibrant.store.journal import TOMBSTONE, WriteConflictError
from tests.support.nats import NatsCluster

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def cluster(require_program, tmp_path_factory):
    with NatsCluster(
        tmp_path_factory.mktemp("nats"), program=require_program("nats-server")
    ) as nats:
        yield nats


@pytest.fixture(params=["sqlite", "jetstream"])
def location(request, tmp_path):
    urls = request.getfixturevalue("cluster").urls if request.param == "jetstream" else ()
    return StoreLocation(tmp_path, nats=urls)


@pytest.fixture
async def journal(location):
    journal = await location.open_journal()
    yield journal
    await journal.aclose()


@pytest.fixture
async def replicas(cluster, tmp_path):
    journals = [
        await StoreLocation(tmp_path, nats=(url,)).open_journal() for url in cluster.urls[:2]
    ]
    yield journals
    for journal in journals:
        await journal.aclose()


@pytest.fixture
def name():
    return uuid.uuid4().hex


async def append_entries(journal, name, positions):
    for position in positions:
        await journal.append_entry(name, position, b"entry %d" % position)


async def read_positions(journal, name, after=0):
    return [entry.position async for entry in journal.read_entries(name, after)]


async def load_chunks(journal, name, position):
    return [chunk async for chunk in journal.load_snapshot(name, position)]


async def test_entries_are_read_in_order_after_position(journal, name):
    assert await journal.get_head_position(name) == 0
    assert await read_positions(journal, name) == []
    await append_entries(journal, name, range(1, 5))
    assert await journal.get_head_position(name) == 4
    assert [entry async for entry in journal.read_entries(name, 2)] == [
        (3, b"entry 3"),
        (4, b"entry 4"),
    ]


@pytest.mark.parametrize("position", [1, 2, 4])
async def test_only_next_position_can_be_appended(journal, name, position):
    await append_entries(journal, name, [1, 2])
    with pytest.raises(WriteConflictError):
        await journal.append_entry(name, position, b"conflicting")
    assert await read_positions(journal, name) == [1, 2]


async def test_names_differing_only_in_punctuation_are_distinct(journal, name):
    names = [name + suffix for suffix in ("", ".", "..b", "-b", "_b", ".B", ".b")]
    await asyncio.gather(*(journal.append_entry(each, 1, each.encode()) for each in names))
    assert set(names) <= set(await journal.list_monitors())
    for each in names:
        assert [entry.data async for entry in journal.read_entries(each, 0)] == [each.encode()]


async def test_multi_megabyte_entries_round_trip(journal, name):
    large = os.urandom(5_000_001)
    for position, data in enumerate([large, b"small", large[1:]], 1):
        await journal.append_entry(name, position, data)
    assert [entry.data async for entry in journal.read_entries(name, 0)] == [
        large,
        b"small",
        large[1:],
    ]


async def test_trim_keeps_snapshot_and_later_entries(journal, name):
    for position in (2, 4, 6):
        await append_entries(journal, name, [position - 1, position])
        await journal.save_snapshot(name, position, [b"first", b"of %d" % position])
    await journal.trim_before(name, 4)
    assert await journal.list_snapshots(name) == [6, 4]
    assert await load_chunks(journal, name, 2) == []
    assert await load_chunks(journal, name, 4) == [b"first", b"of 4"]
    assert await read_positions(journal, name, 4) == [5, 6]
    assert await read_positions(journal, name) == [4, 5, 6]
    await append_entries(journal, name, [7])


async def test_interrupted_snapshot_is_not_listed(journal, name):
    def yield_then_raise():
        yield from (b"one", b"two")
        raise InterruptedError

    await append_entries(journal, name, [1])
    with pytest.raises(InterruptedError):
        await journal.save_snapshot(name, 1, yield_then_raise())
    assert await journal.list_snapshots(name) == []
    await journal.save_snapshot(name, 1, [b"whole"])
    assert await load_chunks(journal, name, 1) == [b"whole"]


async def test_trim_after_deletion_leaves_only_tombstone(journal, name):
    await append_entries(journal, name, [1, 2])
    await journal.save_snapshot(name, 2, [b"state"])
    await journal.append_entry(name, 3, TOMBSTONE)
    await journal.trim_before(name, 3)
    assert await journal.list_snapshots(name) == []
    assert [entry async for entry in journal.read_entries(name, 0)] == [(3, TOMBSTONE)]
    with pytest.raises(WriteConflictError):
        await append_entries(journal, name, [1])
    await append_entries(journal, name, [4])


async def test_metadata_is_replaced_and_update_is_read_once(journal, name):
    key = f"card/{name}.v1"
    assert await journal.get_metadata(key) is None
    await journal.put_metadata(key, b"old")
    await journal.put_metadata(key, b"new")
    assert await journal.get_metadata(key) == b"new"
    assert (key, b"new") in [update async for update in journal.read_metadata_updates()]
    assert [update async for update in journal.read_metadata_updates()] == []


async def test_entries_and_snapshots_survive_reopening(location, name):
    journal = await location.open_journal()
    await append_entries(journal, name, [1])
    await journal.save_snapshot(name, 1, [b"state"])
    await append_entries(journal, name, [2])
    await journal.aclose()
    journal = await location.open_journal()
    assert await load_chunks(journal, name, 1) == [b"state"]
    assert await read_positions(journal, name, 1) == [2]
    await append_entries(journal, name, [3])
    await journal.aclose()


async def test_exactly_one_concurrent_append_wins_each_position(replicas, name):
    winners = []
    for position in range(1, 21):
        appends = (
            each.append_entry(name, position, b"%d" % index) for index, each in enumerate(replicas)
        )
        results = await asyncio.gather(*appends, return_exceptions=True)
        assert {type(result) for result in results} == {type(None), WriteConflictError}
        winners.append(b"%d" % results.index(None))
    assert [entry.data async for entry in replicas[0].read_entries(name, 0)] == winners


async def test_stale_replica_is_fenced_after_trim_and_reads_gap(replicas, name):
    stale, writer = replicas
    await append_entries(stale, name, [1])
    await append_entries(writer, name, [2, 3, 4])
    await writer.save_snapshot(name, 4, [b"state"])
    await writer.trim_before(name, 4)
    with pytest.raises(WriteConflictError):
        await append_entries(stale, name, [2])
    assert await read_positions(stale, name, 1) == [4]
