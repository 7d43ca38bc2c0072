"""Converts wall-clock times to Unix seconds, through the changes of a zone's UTC offset.

When the clock is set back, an hour is *repeated*. The order of the rows then shows which of them
belong to the second pass.
"""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from calibrant.formats.table import Column
from calibrant.kernels.arrays import Bools, Floats, Int64s

#: Returns, for the rows at these indexes, a string that identifies the series of each.
type SeriesGetter = Callable[[Int64s], pa.Array]

#: UTC offsets change only at multiples of a quarter hour.
_QUARTER_HOUR = 900
#: Rows within this many seconds of a change of offset are the context of a repeated hour.
_CONTEXT_SECONDS = 3 * 3600
#: Concurrent writers put rows this many seconds out of order, which is no change of the clock.
_MAX_DISORDER = 300


class _ContextRows(NamedTuple):
    """Rows in or around a repeated hour.

    Attributes:
        row_indexes: Counted from the first table.
        seconds: Unix seconds, as if no row were in the second pass.
        shifts: The seconds to add if the row is in the second pass; 0 if its time is not repeated.
    """

    row_indexes: Int64s
    seconds: Floats
    shifts: Floats
    series: pa.Array


class LocalTimeConverter:
    """Converts the local times in the tables of one request or file."""

    def __init__(self, timezone: str) -> None:
        self._timezone = timezone
        self._context_by_row_offset: dict[int, _ContextRows] = {}
        self._resolved: tuple[Int64s, Floats] | None = None
        #: Only collect context, so that a pass over many tables does not resolve it for each.
        self.is_collecting = False

    def convert_to_utc(
        self, column: Column, local_seconds: Floats, row_offset: int, get_series: SeriesGetter
    ) -> Floats:
        """Return Unix seconds. Reject skipped times, and repeated ones that cannot be resolved."""
        if self._timezone == "UTC":
            return local_seconds
        earlier = self._get_offsets(local_seconds - _CONTEXT_SECONDS, fold=0)
        later = self._get_offsets(local_seconds + _CONTEXT_SECONDS, fold=1)
        seconds: Floats = local_seconds - earlier
        indexes = np.flatnonzero(earlier != later)
        if not len(indexes):
            return seconds
        first, second = (self._get_offsets(local_seconds[indexes], fold) for fold in (0, 1))
        seconds[indexes] = local_seconds[indexes] - first
        shifts = np.zeros(len(seconds))
        shifts[indexes] = first - second
        hint = "write its UTC offset, or set `timezone` to one without daylight saving"
        column.reject_rows(shifts < 0, f"{{}} never happens in {self._timezone}; {hint}")

        known = self._context_by_row_offset.get(row_offset)
        if known is None or len(known.row_indexes) != len(indexes):
            self._context_by_row_offset[row_offset] = _ContextRows(
                indexes + row_offset, seconds[indexes], shifts[indexes].clip(0), get_series(indexes)
            )
            self._resolved = None
        is_repeated = shifts > 0
        if is_repeated.any() and not self.is_collecting:
            column.locale.needs_later_rows = True
            row_indexes, resolved = self._resolved = self._resolved or self._resolve_context()
            positions = np.searchsorted(row_indexes, np.flatnonzero(is_repeated) + row_offset)
            seconds[is_repeated] = resolved[positions]
            column.reject_rows(
                is_repeated & np.isnan(seconds),
                f"{{}} happens twice in {self._timezone}, "
                f"and the order of the rows does not show which is meant; {hint}",
            )
        return seconds

    def _get_offsets(self, local_seconds: Floats, fold: int) -> Floats:
        quarters = np.nan_to_num(local_seconds) // _QUARTER_HOUR
        distinct_quarters, codes = np.unique(quarters, return_inverse=True)
        epoch = datetime(1970, 1, 1, tzinfo=ZoneInfo(self._timezone))
        offsets = [
            (epoch + timedelta(seconds=quarter * _QUARTER_HOUR)).replace(fold=fold).utcoffset()
            for quarter in distinct_quarters.tolist()
        ]
        offset_seconds: Floats = np.array(offsets, "m8[s]").astype(np.float64)[codes]
        return offset_seconds

    def _resolve_context(self) -> tuple[Int64s, Floats]:
        """Return the row indexes and their Unix seconds, by each series' order or else by all."""
        parts = [rows for _, rows in sorted(self._context_by_row_offset.items())]
        *arrays, series = zip(*parts, strict=True)
        row_indexes, seconds, shifts = map(np.concatenate, arrays)
        series_codes = pa.concat_arrays(series).dictionary_encode().indices.to_numpy()
        ordered = np.sort(seconds)
        changes = np.searchsorted(ordered[1:][np.diff(ordered) > 86_400], seconds, "right")
        by_series = _resolve_groups(changes * len(seconds) + series_codes, seconds, shifts)
        by_change = _resolve_groups(changes, seconds, shifts)
        return row_indexes, np.where(np.isnan(by_series), by_change, by_series)


def _resolve_groups(keys: Int64s, seconds: Floats, shifts: Floats) -> Floats:
    """Add `shifts` to the second pass of each group of rows with equal `keys`.

    The second pass starts where the time goes back. In hourly data it never does, and the
    repeated time has twice the rows of the hour before or after it. A group that shows neither, or
    is not in order after the shift, gets NaN.
    """
    order = np.argsort(keys, kind="stable")
    _, starts, groups = np.unique(keys[order], return_index=True, return_inverse=True)
    seconds, shifts = seconds[order], shifts[order]
    is_repeated = shifts > 0

    def count_in_group(mask: Bools) -> Int64s:
        return np.bincount(groups[mask], minlength=len(starts))[groups]

    def count_so_far(mask: Bools) -> Int64s:
        counts = np.cumsum(mask)
        return np.asarray(counts - (counts - mask)[starts][groups])

    def find_reversals(times: Floats) -> Bools:
        return np.append(False, (np.diff(times) < -_MAX_DISORDER) & (np.diff(groups) == 0))

    is_reversal = find_reversals(seconds)
    latest = np.maximum.reduceat(np.where(is_repeated, seconds, -np.inf), starts)[groups]
    shift = np.maximum.reduceat(shifts, starts)[groups]
    hourly_count = np.maximum(
        count_in_group(seconds == latest - shift), count_in_group(seconds == latest + 2 * shift)
    )
    is_hourly = count_in_group(is_repeated & (seconds != latest)) == 0
    is_hourly &= count_in_group(is_repeated) == 2 * hourly_count
    is_second_pass = np.where(
        is_hourly, count_so_far(is_repeated) > hourly_count, count_so_far(is_reversal) > 0
    )
    shifted = seconds + shifts * is_second_pass
    is_resolved = is_hourly | (count_in_group(is_reversal) == 1)
    is_resolved &= count_in_group(find_reversals(shifted)) == 0
    resolved = np.empty(len(order))
    resolved[order] = np.where(is_resolved, shifted, np.nan)
    return resolved
