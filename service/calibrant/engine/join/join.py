"""The join's Python interface: it owns and grows the arrays, and calls the kernels."""

import math
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from calibrant.engine.join import state
from calibrant.engine.join.capacity import MAX_BYTES, compute_max_lengths, compute_next_length
from calibrant.engine.join.early_outcomes import compact_early_outcomes, remap_early_outcomes
from calibrant.engine.join.keys import compute_row_keys
from calibrant.engine.join.lifecycle import MAX_TRANSITIONS_PER_OPERATION
from calibrant.engine.join.main_loop import (
    DONE,
    Context,
    compute_next_deadline,
    compute_required_capacity,
    run_join,
)
from calibrant.engine.join.segments import Segments
from calibrant.engine.join.slots import MAX_HISTORY_KEYS
from calibrant.engine.join.stall import advance_stalled_watermark
from calibrant.engine.join.state import EVENT_QUEUE_COUNT, KIND_COUNT, JoinState, KeyedRows
from calibrant.engine.join.unscored import CAUSE_CHANGE
from calibrant.engine.join.watermark import get_stall_deadline
from calibrant.engine.rows import NO_ROWS, Rows
from calibrant.engine.state import Persistent, State
from calibrant.engine.tasks import Task
from calibrant.engine.units import POOLING_FEATURES, TRANSITION, UnitTransitions
from calibrant.kernels.arrays import Bools, Bytes, Floats, Structs, allocate_zeros, grow_array
from calibrant.kernels.hash_index import NODE, grow_index
from calibrant.kernels.jit import kernel
from calibrant.kernels.queues import create_queues
from calibrant.report import Counts
from calibrant.settings import Settings

#: These bound the memory of one batch of transitions.
_MAX_BATCH_VALUES = 1 << 16
_MAX_BATCH_TRANSITIONS = 16_384

#: The slots and event rows that are not entries or events: the sentinels, and one row's needs.
_RESERVED_SLOTS, _RESERVED_EVENTS = KIND_COUNT + 2, EVENT_QUEUE_COUNT + 1

_get_state_arrays = attrgetter(*JoinState._fields)


@kernel
def _has_crossed_row(values: Floats) -> bool:
    for row in range(len(values)):
        for k in range(1, values.shape[1]):
            if values[row, k] < values[row, k - 1]:
                return True
    return False


def _sort_quantiles(rows: Rows) -> tuple[Floats, Bools | None]:
    """Return the values with ascending quantiles, and a mask of the crossed rows if any are."""
    values = rows.values
    if rows.layout and rows.layout.task == "quantile" and _has_crossed_row(values):
        return np.sort(values, axis=1), (values[:, 1:] < values[:, :-1]).any(axis=1)
    return values, None


class Join(Persistent):
    """Turns rows into unit transitions. `JoinState` describes the array attributes.

    Attributes:
        max_bytes: Bounds the arrays, also while they grow. Set it before the first prediction.
    """

    max_bytes = MAX_BYTES
    schema_version = 3
    persistent_fields = (*JoinState._fields, "segments")

    def __init__(self) -> None:
        self.header: Structs = np.zeros(1, state.HEADER)
        self.entries: Structs = np.zeros(KIND_COUNT, state.ENTRY)
        self.values: Floats = np.zeros((KIND_COUNT, 0))
        self.entry_links = create_queues(KIND_COUNT)
        self.id_index, self.time_index, self.event_index = np.zeros((3, 1), NODE)
        self.events: Structs = np.zeros(EVENT_QUEUE_COUNT, state.EVENT)
        self.accumulators: Structs = np.zeros((EVENT_QUEUE_COUNT, 0), state.ACCUMULATOR)
        self.event_links = create_queues(EVENT_QUEUE_COUNT)
        self.history: Structs = np.zeros(1, state.HISTORY_ENTRY)
        self.history_index: Structs = np.zeros(1, NODE)
        self.segments = Segments()
        self._settings = Settings()
        self._cause_changes: list[tuple[int, int]] = []

    @property
    def slot_count(self) -> int:
        """An upper bound on the `slot` of any transition."""
        return len(self.entries)

    def pop_unscored_changes(self) -> list[tuple[int, int]]:
        """Return and clear the changes in why units go unscored, as (cause flags, unit count)."""
        changes, self._cause_changes = self._cause_changes, []
        return changes

    def apply_settings(self, settings: Settings, task: Task | None) -> None:
        """Apply `settings`, and `task` once it is known."""
        if settings.classes and not self._settings.classes and not self.values.shape[1]:
            remap_early_outcomes(self.entries, settings.classes)
        self._settings = settings
        width, class_count = (task.layout.width, task.class_count) if task else (0, 0)
        default_outcome = task.get_default_outcome(settings) if task else math.nan
        if width != self.values.shape[1]:
            max_slots, _ = compute_max_lengths(self.max_bytes, width, class_count or width)
            if 2 * self.slot_count > max_slots:
                self.entries, self.entry_links, self.id_index = compact_early_outcomes(
                    self.get_state(), max_slots, max_slots - _RESERVED_SLOTS
                )
                self.time_index, self.event_index = np.zeros((2, 1), NODE)
            self.values = allocate_zeros((self.slot_count, width), self.values.dtype)
            shape = (len(self.events), class_count or width)
            self.accumulators = np.zeros(shape, state.ACCUMULATOR)
        config = self.header[0]["config"]
        config["outcome_timeout"] = settings.outcomes.timeout
        config["event_timeout"] = settings.events.timeout
        config["default_outcome"] = default_outcome
        config["class_count"] = class_count
        config["pooling"] = state.POOLING_CODES[settings.events.pooling]
        self._apply_limits()

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._apply_limits()

    def _apply_limits(self) -> None:
        """Set the limits on entries. Arrays that an earlier release grew further stay usable."""
        config, widths = (
            self.header[0]["config"],
            (self.values.shape[1], self.accumulators.shape[1]),
        )
        max_slots, max_events = compute_max_lengths(self.max_bytes, *widths)
        config["max_pending"] = self._settings.outcomes.max_pending
        config["max_entries"] = max(max_slots, self.slot_count) - _RESERVED_SLOTS
        config["max_events"] = max(max_events, len(self.events)) - _RESERVED_EVENTS

    def get_counter(self, name: str) -> int:
        """Return one field of `COUNTERS`."""
        return int(self.header["counters"][name][0])

    def get_counts(self) -> Counts:
        """Return the `counts` of a report."""
        return {
            "predictions": self.get_counter("predictions"),
            "scored": self.get_counter("scored"),
            "pending": self.get_counter("pending"),
            "expired": self.get_counter("expired"),
            "late": self.get_counter("late"),
            "open_events": self.get_counter("open_events"),
            "duplicates": self.get_counter("duplicates"),
            "conflicts": self.get_counter("conflicts"),
            "unmatched_outcomes": self.get_counter("unmatched"),
            "crossed": self.get_counter("crossed"),
        }

    def get_pending_versions(self) -> set[int]:
        """Return the calibration versions of the units that are pending or held."""
        is_unit = np.isin(self.entries["kind"], (state.ORDERED, state.SKIPPED))
        return set(np.unique(self.entries["calibration_version"][is_unit]).tolist())

    def get_next_deadline(self) -> float:
        """Return the uptime of the next timeout, or infinity if there is none."""
        return compute_next_deadline(
            self.header, self.entries, self.entry_links, self.events, self.event_links
        )

    def process_rows(
        self,
        rows: Rows | None,
        statuses: Bytes | None = None,
        *,
        time: float,
        uptime: float,
        calibration_version: int = 0,
        flush: bool = False,
    ) -> Iterator[UnitTransitions]:
        """Process the due deadlines and then `rows`, and yield the transitions in batches.

        Args:
            statuses: Receives the status of each row, such as `DUPLICATE`.
            time: The record time, which is the default `ts`.
            flush: Whether to close every open event and advance the watermark first.
        """
        context = (float(time), float(uptime), calibration_version)
        if flush or (self.get_counter("held") and get_stall_deadline(self.header) <= uptime):
            yield from self._run_kernel(NO_ROWS, None, context, flush)
            if flush or get_stall_deadline(self.header) <= uptime:  # unless a unit was just scored
                advance_stalled_watermark(self.get_state(), flush=flush)
        yield from self._run_kernel(NO_ROWS if rows is None else rows, statuses, context, False)

    def _run_kernel(
        self, rows: Rows, statuses: Bytes | None, context: Context, flush: bool
    ) -> Iterator[UnitTransitions]:
        statuses = np.empty(len(rows), np.uint8) if statuses is None else statuses
        keys = compute_row_keys(rows, self._settings, default_ts=context[0])
        segment, source = self.segments.encode_rows(rows, keys, self._settings.segment_by)
        values, crossed_rows = _sort_quantiles(rows)
        keyed_rows = KeyedRows(
            keys, values, rows.is_logit, rows.outcome, rows.ts, rows.end, segment, source
        )
        cause_changes = np.empty(8, CAUSE_CHANGE)
        row, batch_size = 0, 2 * len(rows) + 8 * MAX_TRANSITIONS_PER_OPERATION
        while row != DONE:
            output = self.allocate_transitions(batch_size)
            row, transition_count, change_count = run_join(
                self.get_state(), context, output, keyed_rows, row, flush, statuses, cause_changes
            )
            if change_count:
                self._cause_changes += cause_changes[:change_count].tolist()
            if transition_count:
                yield UnitTransitions(
                    output.metadata[:transition_count],
                    output.values[:transition_count],
                    output.is_logit[:transition_count],
                    output.summary[:transition_count],
                )
            if 0 <= row < len(rows):
                self._ensure_capacity(keyed_rows, row)
            batch_size = max(batch_size, 4 * transition_count)
        if crossed_rows is not None:
            is_repeated = np.isin(statuses[crossed_rows], (state.DUPLICATE, state.CONFLICT))
            self.header["counters"]["crossed"] += np.count_nonzero(~is_repeated)

    def get_state(self) -> JoinState:
        return JoinState(*_get_state_arrays(self))

    def allocate_transitions(self, size: int) -> UnitTransitions:
        width = self.values.shape[1]
        size = min(size, _MAX_BATCH_TRANSITIONS, _MAX_BATCH_VALUES // max(width, 1))
        has_features = self._settings.events.pooling == "learned"
        return UnitTransitions(
            np.empty(size, TRANSITION),
            np.empty((size, width)),
            np.empty(size, np.bool_),
            np.empty((size if has_features else 0, width, len(POOLING_FEATURES))),
        )

    def _ensure_capacity(self, rows: KeyedRows, row: int) -> None:
        """Grow the arrays so that `row` can be processed. Unused indexes stay small."""
        min_slots, min_events, min_history, uses_id, uses_time, uses_event = (
            compute_required_capacity(self.header, rows.keys, rows.segment, row)
        )
        limits = self.header[0]["config"][["max_pending", "max_entries", "max_events"]]
        max_pending, max_entries, max_events = limits.item()
        if min_slots > self.slot_count:
            max_length, usual_length = max_entries + _RESERVED_SLOTS, max_pending + 2 * KIND_COUNT
            length = compute_next_length(self.slot_count, min_slots, max_length, usual_length)
            self.entries = grow_array(self.entries, length, length)
            self.values = grow_array(self.values, length, length)
            self.entry_links = grow_array(self.entry_links, length, length)
        if min_events > len(self.events):
            max_length, usual_length = max_events + _RESERVED_EVENTS, max_pending + _RESERVED_EVENTS
            length = compute_next_length(len(self.events), min_events, max_length, usual_length)
            self.events = grow_array(self.events, length, length)
            self.accumulators = grow_array(self.accumulators, length, length)
            self.event_links = grow_array(self.event_links, length, length)
        if min_history > len(self.history):
            max_history = MAX_HISTORY_KEYS + 1
            self.history = grow_array(self.history, min(2 * min_history, max_history), max_history)
            self.history_index = grow_index(self.history_index, len(self.history))
        if uses_id:
            self.id_index = grow_index(self.id_index, self.slot_count)
        if uses_time:
            self.time_index = grow_index(self.time_index, self.slot_count)
        if uses_event:
            self.event_index = grow_index(self.event_index, self.slot_count)
