"""Computes an Arrow IPC body's decompressed size, which pyarrow reports only by decompressing."""

import struct
from collections.abc import Iterator
from functools import lru_cache

import pyarrow as pa
from flatbuffers.table import Table as FlatTable

from calibrant.formats import limits

ARROW_FILE_MAGIC = b"ARROW1"
#: The continuation marker that starts every message of a stream.
ARROW_STREAM_MARKER = b"\xff\xff\xff\xff"

# Vtable offsets (4 + 2 * field index) of fields in Arrow's Message.fbs and File.fbs.
_MESSAGE_HEADER = 8
_DICTIONARY_BATCH_DATA = 6
_RECORD_BATCH_BUFFERS, _RECORD_BATCH_COMPRESSION = 8, 10
_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES = 8, 10

_MAX_CACHED_BYTES = 4_096
_BUFFER = struct.Struct("<qq")  # offset, length
_BLOCK = struct.Struct("<qi4xq")  # offset, metadata length, body length


def compute_decompressed_size(body: bytes, min_message_size: int = 0) -> int:
    """Sum the buffer sizes of all messages, stopping once the sum exceeds `MAX_BODY_BYTES`."""
    total = 0
    try:
        for message in _iter_messages(body):
            total += max(_compute_message_size(message), min_message_size)
            if total > limits.MAX_BODY_BYTES:
                break
    except struct.error, TypeError, EOFError:  # flatbuffers raises TypeError for a negative offset
        raise pa.ArrowInvalid("the metadata are corrupt") from None
    return total


def _iter_messages(body: bytes) -> Iterator[pa.Message]:
    buffer = pa.py_buffer(body)
    if not body.startswith(ARROW_FILE_MAGIC):
        yield from pa.MessageReader.open_stream(pa.BufferReader(buffer))
        return
    # A file ends with the footer, the footer's length in 4 bytes, and the magic number.
    footer_end = len(body) - len(ARROW_FILE_MAGIC) - 4
    [footer_length] = struct.unpack_from("<I", body, footer_end)
    footer = _get_root_table(body[footer_end - footer_length : footer_end])
    for field in (_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES):
        for offset, _, _ in _iter_structs(footer, field, _BLOCK):
            if not 0 <= offset < footer_end:
                raise EOFError
            yield pa.ipc.read_message(buffer[offset:])


def _compute_message_size(message: pa.Message) -> int:
    message_type = message.type
    if message_type not in ("dictionary", "record batch"):
        return 0
    metadata = message.metadata.to_pybytes()
    parse = _parse_batch_cached if len(metadata) <= _MAX_CACHED_BYTES else _parse_batch
    is_compressed, buffers = parse(metadata, message_type)
    size = 0
    for offset, length in buffers:
        if is_compressed and length:
            # The buffer starts with its decompressed length, or -1 if it is stored uncompressed.
            length = max(length, *struct.unpack_from("<q", message.body, offset))
        size += max(length, 0)
    return max(size, len(metadata))


def _parse_batch(metadata: bytes, message_type: str) -> tuple[bool, list[tuple[int, ...]]]:
    """Return whether a batch is compressed, and the offset and length of each buffer."""
    batch = _get_child_table(_get_root_table(metadata), _MESSAGE_HEADER)
    if message_type == "dictionary":
        batch = _get_child_table(batch, _DICTIONARY_BATCH_DATA)
    buffers = list(_iter_structs(batch, _RECORD_BATCH_BUFFERS, _BUFFER))
    return bool(batch.Offset(_RECORD_BATCH_COMPRESSION)), buffers


#: A body is sized when it is queued, and again when it is decoded.
_parse_batch_cached = lru_cache(64)(_parse_batch)


def _get_root_table(data: bytes) -> FlatTable:
    return FlatTable(data, *struct.unpack_from("<I", data))


def _get_child_table(table: FlatTable, field: int) -> FlatTable:
    return FlatTable(table.Bytes, table.Indirect(table.Pos + table.Offset(field)))


def _iter_structs(table: FlatTable, field: int, layout: struct.Struct) -> Iterator[tuple[int, ...]]:
    """Unpack a field that is a vector of structs. An absent field is an empty vector."""
    if not (offset := table.Offset(field)):
        return iter(())
    # Cheaper than `Vector` and `VectorLen`, which each resolve the offset.
    vector = table.Indirect(table.Pos + offset)
    [count] = struct.unpack_from("<I", table.Bytes, vector)
    return layout.iter_unpack(table.Bytes[vector + 4 : vector + 4 + count * layout.size])
