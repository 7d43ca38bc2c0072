import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from calibrant.engine.records import Configure, Ingest, Request, Silence
from calibrant.engine.rows import Layout, Rows, Text
from calibrant.engine.units import TRANSITION
from calibrant.errors import Invalid
from calibrant.store import codec
from calibrant.store.journal import FORMAT, CorruptDataError, NewerFormatError


def build_ingest_record(outcome):
    row_count = len(outcome)
    rows = Rows(
        layout=Layout("binary", 1),
        values=np.linspace(0, 1, row_count).reshape(row_count, 1),
        is_logit=np.zeros(row_count, bool),
        outcome=outcome,
        ts=np.full(row_count, np.nan),
        end=np.zeros(row_count, bool),
        source=Text(np.zeros(row_count + 1, np.int32), np.zeros(0, np.uint8)),
    )
    return Ingest(
        time=1.5, rows=rows, requests=(Request(row_count=row_count, idempotency_key="k"),)
    )


async def decode_chunks(chunks):
    async def iterate_chunks():
        for chunk in chunks:
            yield chunk

    return (await codec.decode_snapshot(iterate_chunks()))[1]


@settings(max_examples=60)
@given(
    arrays(
        np.float64,
        st.sampled_from([0, 1, 2, 600]),
        elements=st.sampled_from([0.0, -0.0, 1.0, 255.0, 256.0, 0.5, -1.0, np.nan, 1e300]),
    )
)
def test_columns_round_trip_bit_for_bit_and_writable(outcome):
    record = build_ingest_record(outcome)
    _, (decoded,) = codec.decode_entry(codec.encode_entry([record]))
    assert (decoded.time, decoded.requests) == (record.time, record.requests)
    assert decoded.rows.layout == record.rows.layout
    pairs = [(getattr(decoded.rows, name), getattr(record.rows, name)) for name in Rows.__slots__]
    pairs.append((decoded.rows.source.offsets, record.rows.source.offsets))
    for actual, expected in pairs:
        if isinstance(expected, np.ndarray):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert actual.tobytes() == expected.tobytes()
            assert actual.flags.writeable


def test_binary_row_without_timestamp_takes_nine_bytes():
    assert len(codec.encode_entry([build_ingest_record(np.arange(10_000) % 2.0)])) < 90_500


def test_records_without_rows_round_trip():
    records = [Configure(time=1.0, settings={"classes": ["a", "é"]}), Silence(time=2.0, until=None)]
    assert codec.decode_entry(codec.encode_entry(records)) == (FORMAT, records)


@pytest.mark.parametrize("value", [10**30, "\ud800"])
def test_unencodable_value_is_refused(value):
    with pytest.raises(Invalid):
        codec.encode_entry([Configure(time=1.0, settings={"default": value})])


def test_any_changed_byte_is_detected():
    data = codec.encode_entry([build_ingest_record(np.ones(3))])
    for index in range(len(data)):
        with pytest.raises(CorruptDataError):
            codec.decode_entry(data[:index] + bytes([data[index] ^ 2]) + data[index + 1 :])


def test_newer_format_is_distinguished_from_corruption():
    body = bytes([FORMAT + 1]) + b"payload"
    with pytest.raises(NewerFormatError):
        codec.decode_entry(zlib.crc32(body).to_bytes(4, "little") + body)


@pytest.mark.anyio
async def test_snapshot_round_trips_across_chunks():
    transitions = np.zeros(3, TRANSITION)
    transitions["slot"] = 1, 2, 3
    nested = np.ones(2, [("sums", "f8", (2, 3)), ("flag", "?")])
    large = np.random.default_rng(0).random((200_000, 2))
    parts = [transitions, nested, large, large[::2], np.zeros((0, 4), np.int32)]
    state = {"text": "x" * 600_000, "count": np.int64(7), "none": None, "parts": parts}
    chunks = list(codec.encode_snapshot(state))
    decoded = await decode_chunks(chunks)
    assert max(map(len, chunks)) <= codec.MAX_CHUNK_BYTES + 5
    assert {**decoded, "parts": parts} == state
    for actual, expected in zip(decoded["parts"], parts, strict=True):
        np.testing.assert_array_equal(actual.view(expected.dtype), expected, strict=True)
    with pytest.raises(CorruptDataError):
        await decode_chunks(chunks[:-1])


def test_snapshot_encoding_does_not_copy_whole_arrays():
    state = {"pending": np.ones(4_000_000)}
    tracemalloc.start()
    size = sum(map(len, codec.encode_snapshot(state)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size > 32_000_000
    assert peak < 4 * codec.MAX_CHUNK_BYTES
