"""The memory budget of the service, and the measurement of monitors against it."""

import gc
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

lazy import numpy as np

from calibrant.errors import Unavailable
lazy from calibrant.engine.join.capacity import compute_next_length
lazy from calibrant.engine.join.join import Join
lazy from calibrant.engine.monitor import Monitor
lazy from calibrant.engine.rows import Rows

DEFAULT_MAX_BYTES = 3584 * 2**20
#: The part of the budget for libraries, compiled kernels, request bodies, decoding and fits.
RESERVED_BYTES = 2**30

# Fractions of the rest. A request that enlarges arrays needs room to copy them, so it is refused
# first. A load may use all of it, so that whatever was accepted also fits after a restart.
_GROWTH_LIMIT, _PREDICTION_LIMIT = 0.8, 0.9
#: The size of a monitor's first arrays, before it has been measured.
_NEW_MONITOR_BYTES = 2**20
#: The bytes for each row in the join's entries, indexes and key history.
_ROW_BYTES = 200
#: The bytes that the join stores for each byte of prediction values, if it pools them into events.
_POOLED_FACTOR = 7
#: A load that was refused is not attempted again for this long, unless it then fits.
_LOAD_RETRY_SECONDS = 60.0
#: A larger container is measured from this many of its items.
_SAMPLE_SIZE = 32
_SCALAR_TYPES = (float, int, str, type(None))


class MemoryBudgetError(Unavailable):
    """Nothing was changed."""


class MemoryBudget:
    """Adds up the bytes of the loaded monitors, and refuses what would exceed `max_bytes`."""

    def __init__(self, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self._available_bytes = max_bytes - RESERVED_BYTES
        self._total_bytes = 0
        self._monitor_bytes: dict[str, int] = {}
        #: By monitor, the size at which its load was refused, and when that refusal expires.
        self._refused_loads: dict[str, tuple[int, float]] = {}

    @property
    def used_bytes(self) -> int:
        return RESERVED_BYTES + self._total_bytes

    @property
    def is_ample(self) -> bool:
        """Whether every monitor could grow at once."""
        return 3 * self._total_bytes <= _GROWTH_LIMIT * self._available_bytes

    def set_usage(self, name: str, byte_count: int) -> None:
        self._total_bytes += byte_count - self._monitor_bytes.pop(name, 0)
        if byte_count:
            self._monitor_bytes[name] = byte_count

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        """Count `byte_count` as used within the block."""
        self._total_bytes += byte_count
        try:
            yield
        finally:
            self._total_bytes -= byte_count

    def reserve_load(self, name: str, byte_count: int) -> None:
        """Set the usage of a monitor that is being read from the store, or raise."""
        refused_bytes, expires_at = self._refused_loads.pop(name, (0, 0.0))
        if time.monotonic() < expires_at:
            required_bytes = max(byte_count, refused_bytes)
        else:
            required_bytes, expires_at = byte_count, time.monotonic() + _LOAD_RETRY_SECONDS
        other_bytes = self._total_bytes - self._monitor_bytes.get(name, 0)
        if required_bytes and other_bytes + required_bytes > self._available_bytes:
            self._refused_loads[name] = required_bytes, expires_at
            raise self._build_error(f"loading {name!r}", required_bytes, "delete a monitor")
        self.set_usage(name, byte_count)

    def forget_monitor(self, name: str) -> None:
        self.set_usage(name, 0)
        self._refused_loads.pop(name, None)

    def admit_monitor(self, name: str) -> None:
        """Raise unless there is room for a new monitor."""
        if self._total_bytes + _NEW_MONITOR_BYTES > _GROWTH_LIMIT * self._available_bytes:
            raise self._build_error(f"creating {name!r}", _NEW_MONITOR_BYTES, "delete a monitor")

    def admit_rows(self, monitor: Monitor, rows: Rows) -> int:
        """Return the bytes to reserve while `rows` are committed, or raise. It changes nothing.

        Outcomes free the slots of pending units, so they pass unless they need slots themselves.
        """
        is_pooled = rows.event is not None or monitor.settings.events.every
        row_bytes = rows.values.nbytes * (_POOLED_FACTOR if is_pooled else 1)
        row_bytes += len(rows) * _ROW_BYTES
        growth_limit = _GROWTH_LIMIT * self._available_bytes
        if self.is_ample and self._total_bytes + row_bytes <= growth_limit:
            return row_bytes
        if growth_bytes := _estimate_growth(monitor.join, rows, is_pooled=bool(is_pooled)):
            row_bytes = max(row_bytes, growth_bytes)
            is_admitted = self._total_bytes + row_bytes <= growth_limit
        else:
            limit = _PREDICTION_LIMIT * self._available_bytes
            is_admitted = rows.layout is None or self._total_bytes <= limit
        if not is_admitted:
            advice = "send the outcomes of pending rows, flush, delete a monitor"
            raise self._build_error(f"adding these rows to {monitor.name!r}", row_bytes, advice)
        return row_bytes

    def _build_error(self, action: str, byte_count: int, advice: str) -> MemoryBudgetError:
        return MemoryBudgetError(
            f"{action} needs {max(byte_count >> 20, 1):,} MiB, which the memory budget cannot "
            f"spare ({self.used_bytes >> 20:,} of {self.max_bytes >> 20:,} MiB are in use): "
            f"{advice}, or raise max_memory"
        )


def _estimate_growth(join: Join, rows: Rows, *, is_pooled: bool) -> int:
    """Return the bytes by which `join` may have to enlarge its arrays for `rows`."""
    limits = join.header[0]["config"][["max_pending", "max_entries", "max_events"]]
    max_pending, max_entries, max_events = limits.item()
    pending, held, steps, early, events = map(
        join.get_counter, ("pending_units", "held", "event_steps", "early_outcomes", "events")
    )

    def count_added_rows(length: int, used_count: int, new_count: int, max_length: int) -> int:
        required = min(used_count + new_count, max_length)
        if new_count <= 0 or required <= length:
            return 0
        return compute_next_length(length, required, max_length, max_pending) - length

    new_entries, new_events = len(rows), 0
    if rows.layout is None:  # outcomes in excess of the pending rows cannot all match
        new_entries = min(new_entries, new_entries + early - pending - steps)
    elif is_pooled:
        new_events = len(rows)
    else:  # a labelled row does not wait, and at `max_pending` each row expires another
        new_entries = min(int(np.isnan(rows.outcome).sum()), max_pending - pending)
    entry_count = pending + held + steps + early
    added_entries = count_added_rows(join.slot_count, entry_count, new_entries, max_entries)
    added_events = count_added_rows(len(join.events), events, new_events, max_events)
    entry_bytes, event_bytes = (
        _ROW_BYTES + each[0].nbytes for each in (join.values, join.accumulators)
    )
    return int(added_entries * entry_bytes + added_events * event_bytes)


def measure_bytes(value: object, seen_ids: set[int] | None = None) -> int:
    """Return the size of `value`, with the arrays, containers and calibrant objects under it."""
    if isinstance(value, _SCALAR_TYPES):
        return sys.getsizeof(value)
    seen_ids = set() if seen_ids is None else seen_ids
    if id(value) in seen_ids:
        return 0
    seen_ids.add(id(value))
    if isinstance(value, np.ndarray):
        return np.ndarray.__basicsize__ + value.nbytes
    size = sys.getsizeof(value)
    if isinstance(value, dict):
        sample = list(chain.from_iterable(islice(value.items(), _SAMPLE_SIZE)))
    elif isinstance(value, list | tuple | set | deque):
        sample = list(islice(value, 0, None, max(len(value) // _SAMPLE_SIZE, 1)))
    elif type(value).__module__.startswith("calibrant.engine"):
        # Reading `__dict__` would create it, which slows the object's attribute access.
        return size + sum(measure_bytes(each, seen_ids) for each in gc.get_referents(value))
    else:
        return size
    item_count = len(value) * (2 if isinstance(value, dict) else 1)
    sample_bytes = sum(measure_bytes(item, seen_ids) for item in sample)
    return size + sample_bytes * item_count // max(len(sample), 1)
