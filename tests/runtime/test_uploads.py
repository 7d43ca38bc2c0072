import gzip
import hashlib

import numpy as np
import pyarrow as pa
import pytest

from calibrant.errors import Invalid
from calibrant.runtime.memory import MemoryBudget
from calibrant.runtime.uploads import Upload, decode_batch, select_batch
from tests.support.engine import MonitorDriver
from tests.support.service import build_upload

ARROW_CONTENT_TYPE = "application/vnd.apache.arrow.stream"


def encode_arrow(row_count, compression=None):
    table, sink = pa.table({"prob": np.full(row_count, 0.5)}), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "compressed",
    [
        Upload(gzip.compress(b"prob\n" + b"0.5\n" * 200_000), "text/csv"),
        Upload(encode_arrow(200_000, "zstd"), ARROW_CONTENT_TYPE),
    ],
)
def test_body_that_decompresses_large_is_batched_alone(compressed):
    small = build_upload({"prob": 0.5})
    assert len(compressed.body) < 4_096
    assert compressed.is_large()
    assert select_batch([small, small, compressed]) == [small, small]
    assert select_batch([compressed, small]) == [compressed]


def test_uncompressed_arrow_body_is_batched_by_its_size():
    assert not Upload(encode_arrow(10_000), ARROW_CONTENT_TYPE).is_large()


@pytest.mark.parametrize("body", [encode_arrow(10)[:-20], b"ARROW1", b"\xff" * 99])
def test_malformed_arrow_body_is_refused_when_decoded(body):
    upload = Upload(body, ARROW_CONTENT_TYPE)
    with pytest.raises(Invalid):
        upload.decode_body(MonitorDriver().monitor)


def test_mixed_formats_share_one_record_with_separate_receipts():
    driver = MonitorDriver()
    driver.post_rows({"id": "a", "prob": 0.5})
    uploads = [
        Upload(b"id,prob\na,0.5\nb,0.5\n", "text/csv"),
        Upload(b"prob\n7\n", "text/csv"),
        Upload(encode_arrow(3), ARROW_CONTENT_TYPE, answer=True),
    ]
    (record,), replies, _ = decode_batch(driver.monitor, uploads, driver.now, MemoryBudget())
    first, last = driver.apply_record(record)
    assert [reply is None for reply in replies] == [True, False, True]
    assert (first["accepted"], first["duplicates"], len(last["answers"])) == (1, 1, 3)


@pytest.mark.parametrize(("compress", "header_bytes"), [(bytes, 0), (gzip.compress, 10)])
def test_key_stored_by_format_2_matches_its_retry(compress, header_bytes):
    body, driver = compress(b'{"prob": 0.5}'), MonitorDriver()
    old_digest = hashlib.sha256(b"predictions" + body[header_bytes:]).hexdigest()[:32]
    receipt = driver.post_rows({"prob": 0.5}, answer=True, idempotency_key="k", digest=old_digest)
    retry, other = (
        Upload(each, None, answer=True, idempotency_key="k") for each in (body, b'{"prob": 0.6}')
    )
    records, replies, _ = decode_batch(driver.monitor, [retry, other], driver.now, MemoryBudget())
    assert (records, replies[0], type(replies[1])) == ([], receipt, Invalid)
