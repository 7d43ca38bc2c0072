"""Decides which work is cheap enough for the event loop, where it saves a thread switch."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Ingest, Record
from calibrant.runtime.uploads import Upload

#: Applying this many prediction values takes a few milliseconds.
_MAX_INLINE_VALUES = 20_000
_MAX_INLINE_SECONDS = 0.005
#: Up to this size, a body is quick to decode whatever it holds.
_MAX_TRIVIAL_BYTES = 16 * 1024
#: After a slow body, the estimate falls by at most this factor with each faster one.
_RATE_DECAY = 0.8


class DecodingCost:
    """Predicts the time to decode one monitor's uploads from its earlier ones of the same type.

    The size alone does not: the time per byte varies tenfold with the columns and their notation.
    """

    def __init__(self) -> None:
        self._seconds_per_byte: dict[str | None, float] = {}

    def can_run_inline(self, uploads: Sequence[Upload]) -> bool:
        if uploads[0].is_large():
            return False
        seconds = sum(
            upload.decompressed_size * self._seconds_per_byte.get(upload.format_name, np.inf)
            for upload in uploads
            if upload.decompressed_size > _MAX_TRIVIAL_BYTES
        )
        return seconds <= _MAX_INLINE_SECONDS

    def measure_decoding[T](self, uploads: Sequence[Upload], decode: Callable[[], T]) -> T:
        """Call `decode`, and update the estimate for the formats of `uploads`."""
        measured = [upload for upload in uploads if upload.decompressed_size > _MAX_TRIVIAL_BYTES]
        if not measured or uploads[0].is_large():
            return decode()
        started_at = time.thread_time()
        result = decode()
        rate = (time.thread_time() - started_at) / sum(each.decompressed_size for each in measured)
        for name in {upload.format_name for upload in measured}:
            old_rate = self._seconds_per_byte.get(name, 0)
            self._seconds_per_byte[name] = max(rate, _RATE_DECAY * old_rate)
        return result


def has_few_values(records: Sequence[Record]) -> bool:
    """Return whether `records` hold nothing but a few rows, and so are quick to encode."""
    value_count = 0
    for record in records:
        if not isinstance(record, Ingest):
            return False
        value_count += max(record.rows.values.size, len(record.rows))
    return value_count <= _MAX_INLINE_VALUES


def can_score_many_units(monitor: Monitor, records: Sequence[Record]) -> bool:
    """Return whether a few rows in `records` could score, release or expire many waiting units."""
    join = monitor.join
    max_unit_count = _MAX_INLINE_VALUES // max(join.values.shape[1], 1)
    if join.slot_count <= max_unit_count:
        return False
    held_count = join.get_counter("held")
    if held_count + join.get_counter("pending") <= max_unit_count:
        return False
    uptime = records[-1].time - monitor.downtime
    if held_count > max_unit_count or join.get_next_deadline() <= uptime:
        return True
    return any(not isinstance(record, Ingest) or _has_shared_key(record) for record in records)


def _has_shared_key(record: Ingest) -> bool:
    """Return whether a row has an outcome but no `id`. It applies to every row that it matches."""
    rows = record.rows
    has_outcome = ~np.isnan(rows.outcome)
    if rows.id is not None:
        has_outcome &= rows.id.offsets[1:] == rows.id.offsets[:-1]
    return bool(has_outcome.any())
