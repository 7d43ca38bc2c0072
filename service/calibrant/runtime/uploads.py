"""Decodes a batch of posted bodies into the records of one journal entry."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

import msgspec

from calibrant import formats
from calibrant.engine import commands
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Ingest, Request
from calibrant.engine.rows import Rows
from calibrant.errors import Refusal
from calibrant.formats.batches import concatenate_rows
from calibrant.formats.header import RowKind
from calibrant.report import Receipt
from calibrant.runtime.idempotency import compute_digest, compute_format_2_digest
from calibrant.runtime.memory import MemoryBudget

#: The limit for a batch. A larger upload is a batch by itself.
_MAX_BATCH_BYTES = 512 * 1024
#: For JSON bodies up to this size, per-call overhead dominates, so they are decoded in one call.
_MAX_SMALL_JSON_BYTES = 4096

_get_format = lru_cache(maxsize=64)(formats.get_format_name)


class Upload(msgspec.Struct, gc=False):
    """A POST of predictions or outcomes."""

    body: bytes
    content_type: str | None
    encoding: str | None = None
    kind: RowKind = "predictions"
    answer: bool = False
    skip_invalid: bool = False
    idempotency_key: str | None = None
    #: These are computed from the other fields. The size is an estimate.
    format_name: str | None = None
    decompressed_size: int = 0

    def __post_init__(self) -> None:
        self.format_name = _get_format(self.content_type)
        self.decompressed_size = formats.estimate_decompressed_size(self.body, self.format_name)

    def is_large(self) -> bool:
        """Return whether the upload is a batch by itself."""
        return self.decompressed_size > _MAX_BATCH_BYTES

    def decompress_body(self) -> Upload:
        """Return the same upload without any compression of its body."""
        body = formats.decompress_body(self.body, self.encoding)
        if body is self.body:
            return self
        return msgspec.structs.replace(self, body=body, encoding=None)

    def decode_body(self, monitor: Monitor) -> formats.ParsedRequest:
        return formats.decode_request(
            self.body,
            content_type=self.content_type,
            encoding=self.encoding,
            kind=self.kind,
            settings=monitor.settings,
            layout=monitor.layout,
            skip_invalid=self.skip_invalid,
        )


class DecodedBatch(NamedTuple):
    """The records to commit, and one reply for each upload.

    A reply is a cached receipt, an error, or None if applying `records` produces the receipt.
    `memory_bytes` estimates the memory that applying them needs.
    """

    records: list[Ingest]
    replies: list[Receipt | Exception | None]
    memory_bytes: int


#: An upload's index in its batch, the upload, and its digest ("" without an idempotency key).
type _BatchItem = tuple[int, Upload, str]


def select_batch(uploads: Iterable[Upload]) -> list[Upload]:
    """Return the longest prefix of `uploads` within `_MAX_BATCH_BYTES`, and at least one upload.

    A repeated idempotency key also ends the batch: its first use must be applied before the check.
    """
    batch: list[Upload] = []
    total_bytes, keys = 0, set()
    for upload in uploads:
        total_bytes += upload.decompressed_size
        if total_bytes > _MAX_BATCH_BYTES or upload.idempotency_key in keys:
            return batch or [upload]
        if upload.idempotency_key is not None:
            keys.add(upload.idempotency_key)
        batch.append(upload)
    return batch


def decode_batch(
    monitor: Monitor, uploads: Sequence[Upload], time: float, memory: MemoryBudget
) -> DecodedBatch:
    """Decode and validate `uploads` without modifying `monitor`. An invalid one fails alone."""
    replies: list[Receipt | Exception | None] = [None] * len(uploads)
    new_items: list[_BatchItem] = []
    for index, upload in enumerate(uploads):
        digest = ""
        if (key := upload.idempotency_key) is not None:
            compute_old_digest = partial(compute_format_2_digest, upload.kind, upload.body)
            try:
                upload = upload.decompress_body()
                operation = f"{upload.kind} {upload.answer} {upload.skip_invalid}"
                digest = compute_digest(operation, upload.body)
                replies[index] = monitor.idempotency.get_receipt(key, digest, compute_old_digest)
            except Refusal as refusal:
                replies[index] = refusal
        if replies[index] is None:
            new_items.append((index, upload, digest))

    records: list[Ingest] = []
    memory_bytes = 0

    def add_record(rows: Rows, requests: list[Request], items: list[_BatchItem]) -> None:
        nonlocal memory_bytes
        record = _build_valid_record(monitor, rows, requests, items, time)
        memory_bytes += memory.admit_rows(monitor, rows)
        records.append(record)

    for kind, group in groupby(new_items, lambda item: _get_kind_if_small_json(item[1])):
        items = list(group)
        if kind and len(items) > 1 and (decoded := _decode_together(monitor, items, kind)):
            with suppress(Refusal):  # decode them separately, to find those that are refused
                add_record(*decoded, items)
                continue
        for item in items:
            index, upload, _ = item
            try:
                rows, request = upload.decode_body(monitor)
                add_record(rows, [request], [item])
            except Exception as error:
                replies[index] = error
    by_layout = groupby(records, lambda record: record.rows.layout)
    return DecodedBatch([_merge_records(list(run)) for _, run in by_layout], replies, memory_bytes)


def _merge_records(records: list[Ingest]) -> Ingest:
    """Merge `records`, to amortize the fixed cost of storing and applying a record."""
    if len(records) == 1:
        return records[0]
    requests = tuple(request for record in records for request in record.requests)
    rows = concatenate_rows([record.rows for record in records])
    return Ingest(time=records[0].time, rows=rows, requests=requests)


def _get_kind_if_small_json(upload: Upload) -> RowKind | None:
    is_small = upload.decompressed_size <= _MAX_SMALL_JSON_BYTES and upload.encoding is None
    return upload.kind if is_small and upload.format_name == "json" else None


def _decode_together(
    monitor: Monitor, items: list[_BatchItem], kind: RowKind
) -> tuple[Rows, list[Request]] | None:
    """Return the rows of all `items`, or None if they must be decoded separately."""
    bodies = [upload.body for _, upload, _ in items]
    return formats.decode_requests(
        bodies, kind=kind, settings=monitor.settings, layout=monitor.layout
    )


def _build_valid_record(
    monitor: Monitor, rows: Rows, requests: list[Request], items: list[_BatchItem], time: float
) -> Ingest:
    """Add each upload's options to its request, and return the record or raise a `Refusal`."""
    requests = [
        msgspec.structs.replace(
            request, answer=upload.answer, idempotency_key=upload.idempotency_key, digest=digest
        )
        for request, (_, upload, digest) in zip(requests, items, strict=True)
    ]
    record = Ingest(time=time, rows=rows, requests=tuple(requests))
    commands.validate_record(monitor, record)
    return record
