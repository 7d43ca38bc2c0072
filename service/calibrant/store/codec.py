"""Serializes records and snapshots, as MessagePack and raw array data.

Each journal entry and each snapshot chunk is one frame: a CRC-32 of the remaining bytes, one byte
for the format version, and the payload.
"""

import struct
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from calibrant.engine.records import Record
from calibrant.engine.state import State
from calibrant.errors import Invalid
from calibrant.store.journal import FORMAT, CorruptDataError, NewerFormatError

#: The payload limit of a snapshot chunk: half of the default NATS message limit.
MAX_CHUNK_BYTES = 512 * 1024

_CHECKSUM = struct.Struct("<I")
_HEADER_LENGTH = struct.Struct("<Q")
#: The MessagePack extension type of an array placeholder in a snapshot header.
_ARRAY_EXT_CODE = 1
#: For a shorter column, narrowing saves too few bytes to justify the check.
_MIN_NARROWED_SIZE = 500
_UINT8_VALUES = frozenset(range(256))


def _build_frame(*buffers: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(version := bytes([FORMAT]))
    for buffer in buffers:
        checksum = zlib.crc32(buffer, checksum)
    return b"".join((_CHECKSUM.pack(checksum), version, *buffers))


def verify_frame(data: bytes) -> tuple[int, memoryview]:
    """Return the format version and the payload of a frame, or raise if it cannot be read."""
    body = memoryview(data)[_CHECKSUM.size :]
    if not body or _CHECKSUM.unpack_from(data)[0] != zlib.crc32(body):
        raise CorruptDataError("stored data does not match its checksum")
    if body[0] > FORMAT:
        raise NewerFormatError("stored data", body[0])
    return body[0], body[1:]


def _encode_column(column: NDArray[Any]) -> tuple[str, tuple[int, ...], str, bytes]:
    """Return the dtype, shape, stored dtype and stored bytes of `column`.

    A constant column is stored as one value. A float64 column that converts to uint8 without
    loss, as class indexes do, is stored as uint8.
    """
    raw, item_size, dtype = column.tobytes(), column.itemsize, column.dtype.str
    if raw.startswith(memoryview(raw)[item_size:]):  # each item equals the next
        return dtype, column.shape, dtype, raw[:item_size]
    if dtype == "<f8" and column.size >= _MIN_NARROWED_SIZE and column.item(0) in _UINT8_VALUES:
        with np.errstate(invalid="ignore"):
            narrowed = column.astype(np.uint8)
        if narrowed.astype(np.float64).tobytes() == raw:
            return dtype, column.shape, narrowed.dtype.str, narrowed.tobytes()
    return dtype, column.shape, dtype, raw


def _decode_column(_: type, encoded: Any) -> NDArray[Any]:
    dtype, shape, stored_dtype, raw = encoded
    column = np.empty(shape, dtype)
    column.reshape(-1)[:] = np.frombuffer(raw, stored_dtype)
    return column


_encode_records = msgspec.msgpack.Encoder(enc_hook=_encode_column).encode
_decode_records = msgspec.msgpack.Decoder(list[Record], dec_hook=_decode_column).decode


def encode_entry(records: Sequence[Record]) -> bytes:
    """Return the data of one journal entry."""
    try:
        return _build_frame(_encode_records(records))
    except OverflowError, UnicodeEncodeError:
        raise Invalid("integers must fit in 64 bits, and text must be valid Unicode") from None


def decode_entry(data: bytes) -> tuple[int, list[Record]]:
    """Return the format that an entry was written in, and its records as they were written."""
    format_version, payload = verify_frame(data)
    return format_version, _decode_records(payload)


def _view_bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@cache
def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    return dtype_to_descr(dtype)


def encode_snapshot(state: State) -> Iterator[bytes]:
    """Yield the chunks of a snapshot. Array data is copied only one chunk at a time.

    The payloads concatenate to the header's length, the header, and the data of each array. The
    header is `state` with each array replaced by a placeholder that holds its dtype and shape.
    """
    arrays: list[NDArray[Any]] = []

    def encode_placeholder(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(value)
        placeholder = msgspec.msgpack.encode((_describe_dtype(value.dtype), value.shape))
        return msgspec.msgpack.Ext(_ARRAY_EXT_CODE, placeholder)

    header = msgspec.msgpack.encode(state, enc_hook=encode_placeholder)
    buffers: list[memoryview] = []
    free_bytes = MAX_CHUNK_BYTES
    for remaining in (
        memoryview(_HEADER_LENGTH.pack(len(header)) + header),
        *map(_view_bytes, arrays),
    ):
        while len(remaining) > free_bytes:
            yield _build_frame(*buffers, remaining[:free_bytes])
            buffers, remaining, free_bytes = [], remaining[free_bytes:], MAX_CHUNK_BYTES
        buffers.append(remaining)
        free_bytes -= len(remaining)
    yield _build_frame(*buffers)


async def decode_snapshot(
    chunks: AsyncIterator[bytes], reserve_bytes: Callable[[int], None] | None = None
) -> tuple[int, State]:
    """Return the format that a snapshot was written in, and its state as it was written.

    `reserve_bytes` is called with the size of the arrays before any is filled, and may raise.
    """
    arrays: list[NDArray[Any]] = []
    format_version, remaining = verify_frame(await anext(chunks, b""))

    def allocate_array(_: int, placeholder: memoryview) -> NDArray[Any]:
        description, shape = msgspec.msgpack.decode(placeholder)
        arrays.append(np.empty(shape, descr_to_dtype(description)))
        return arrays[-1]

    async def read_into(target: memoryview) -> memoryview:
        nonlocal remaining
        offset = 0
        while offset < len(target):
            remaining = remaining or verify_frame(await anext(chunks, b""))[1]
            size = min(len(remaining), len(target) - offset)
            target[offset : offset + size] = remaining[:size]
            remaining, offset = remaining[size:], offset + size
        return target

    (header_length,) = _HEADER_LENGTH.unpack(
        await read_into(memoryview(bytearray(_HEADER_LENGTH.size)))
    )
    header = await read_into(memoryview(bytearray(header_length)))
    state: State = msgspec.msgpack.decode(header, ext_hook=allocate_array)
    if reserve_bytes:
        reserve_bytes(sum(array.nbytes for array in arrays))
    for array in arrays:
        await read_into(_view_bytes(array))
    return format_version, state
