"""Hashes the keys by which rows are joined and segmented to 64 bits. 0 means an absent key."""

import math

import numpy as np

from calibrant.engine.rows import Rows, Text
from calibrant.kernels.arrays import Bytes, Floats, Int32s, Structs
from calibrant.kernels.jit import inline, kernel
from calibrant.settings import Settings

#: `is_span` is set if `event` was derived from the time: a tumbling window of `events.every`.
#: `is_numeric_id` is set if the row has a `ts`, and an id that could be a row number.
ROW_KEYS = np.dtype(
    [
        *((name, "i8") for name in ("id", "event", "time", "segment", "source")),
        ("horizon", "i4"),
        ("is_span", "?"),
        ("is_numeric_id", "?"),
    ],
    align=True,
)

# Keys of different kinds share an index, so each kind has a salt.
_ID_SALT, _EVENT_SALT, _TIME_SALT, _SPAN_SALT, _SOURCE_SALT = range(1, 6)

#: The `offsets` and `data` of a `Text`. Both are empty for an absent column.
type _TextBuffers = tuple[Int32s, Bytes]
_ABSENT_COLUMN: _TextBuffers = (np.zeros(0, np.int32), np.zeros(0, np.uint8))


def _get_buffers(text: Text | None) -> _TextBuffers:
    return _ABSENT_COLUMN if text is None else (text.offsets, text.data)


def compute_row_keys(rows: Rows, settings: Settings, default_ts: float = 0.0) -> Structs:
    """Return the `ROW_KEYS` of each row. Id, event and time keys are scoped to the row's source.

    `default_ts` selects the span of a row without a `ts`.
    """
    keys = np.empty(len(rows), ROW_KEYS)
    segment_by, events = settings.segment_by, settings.events
    span_seconds = 0.0 if events.every is None or events.pooling == "none" else events.every
    _hash_rows(
        _get_buffers(rows.id),
        _get_buffers(rows.source),
        _get_buffers(rows.event),
        _get_buffers(rows.segment),
        _get_buffers(rows.horizon),
        rows.ts,
        float(default_ts),
        span_seconds,
        ("source" in segment_by, "segment" in segment_by, "horizon" in segment_by),
        keys,
    )
    return keys


@inline
def combine_hashes(key: int, value: int) -> int:
    """Hash `value` into `key` with the SplitMix64 finaliser. The result is odd, so never 0."""
    x = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(x ^ x >> np.uint64(31) | np.uint64(1)))


@inline
def _hash_text(column: _TextBuffers, row: int) -> int:
    """Hash a row's text, in words of 7 bytes, seeded with its length. Return 0 if it is empty."""
    offsets, data = column
    if not len(offsets) or offsets[row] == offsets[row + 1]:
        return 0
    key, word = int(offsets[row + 1] - offsets[row]), 0
    for offset in range(offsets[row], offsets[row + 1]):
        word = word << 8 | data[offset]
        if word >> 48:
            key, word = combine_hashes(key, word), 0
    return combine_hashes(key, word)


@inline
def _is_row_number(column: _TextBuffers, row: int) -> bool:
    """Return whether a row's text, which must not be empty, is at most 9 ASCII digits."""
    offsets, data = column
    offset, end = offsets[row], offsets[row + 1]
    while offset < end and 0x30 <= data[offset] <= 0x39:
        offset += 1
    return bool(offset == end and end - offsets[row] <= 9)


@kernel
def _hash_rows(
    ids: _TextBuffers,
    sources: _TextBuffers,
    events: _TextBuffers,
    segments: _TextBuffers,
    horizons: _TextBuffers,
    ts: Floats,
    default_ts: float,
    span_seconds: float,
    segment_by: tuple[bool, bool, bool],
    keys: Structs,
) -> None:
    use_source, use_segment, use_horizon = segment_by
    series_key = source_key = segment_key = 0
    for row in range(len(keys)):
        row_keys = keys[row]
        id_, event = _hash_text(ids, row), _hash_text(events, row)
        source, segment = _hash_text(sources, row), _hash_text(segments, row)
        horizon = _hash_text(horizons, row)
        # Without these three columns, the keys below are the same for every row.
        if row == 0 or len(sources[0]) or len(segments[0]) or len(horizons[0]):
            series_key = combine_hashes(source, segment)
            source_key = combine_hashes(_SOURCE_SALT, source)
            segment_key = combine_hashes(source * use_source, segment * use_segment)
            segment_key = combine_hashes(segment_key, horizon * use_horizon)
        row_keys["source"], row_keys["segment"] = source_key, segment_key
        row_keys["id"] = combine_hashes(source + _ID_SALT, id_) if id_ else 0
        row_keys["event"] = combine_hashes(source + _EVENT_SALT, event) if event else 0
        has_ts = not math.isnan(ts[row])
        row_keys["time"] = (
            combine_hashes(series_key + _TIME_SALT, round(ts[row] * 1e6)) if has_ts else 0
        )
        row_keys["horizon"] = horizon & 0x7FFFFFFF
        row_keys["is_numeric_id"] = has_ts and id_ != 0 and _is_row_number(ids, row)
        row_keys["is_span"] = span_seconds > 0 and not event
        if row_keys["is_span"]:
            span_index = math.floor((ts[row] if has_ts else default_ts) / span_seconds)
            horizon_key = combine_hashes(series_key + _SPAN_SALT, horizon)
            row_keys["event"] = combine_hashes(horizon_key, span_index)
