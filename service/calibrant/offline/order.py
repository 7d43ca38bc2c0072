"""Orders a log's rows as a live service would have received them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from calibrant.engine.join.keys import compute_row_keys
from calibrant.engine.rows import Layout, Rows
from calibrant.errors import Invalid
from calibrant.formats.batches import concatenate_rows, get_key_cells, select_rows
from calibrant.formats.keys import arrow_to_text
from calibrant.formats.table import to_mask
from calibrant.kernels.arrays import Bools, Floats, Int64s, Structs
from calibrant.offline.log import ChunkSource, adopt_classes
from calibrant.report import format_rfc3339
from calibrant.settings import Settings

#: Starts a new pass over the same chunks of rows on each call.
type ChunkReader = Callable[[], Iterable[Rows]]

#: Target size of a sorted chunk, in rows times the numbers in a prediction.
_CHUNK_NUMBERS = 2**16


class UnsortedLogError(Exception):
    """The rows are not in `ts` order. Read them again after `enable_sorting`."""


@dataclasses.dataclass(frozen=True)
class OrderedLog:
    """A log's rows in `ts` order, with `end` set on the last row of each event.

    Attributes:
        outcomes: A second log to merge in, which implies sorting.
        outcome_delay: The number of rows by which each outcome follows its prediction.
        sort_in_memory: Load and sort all rows. Otherwise the log must already be sorted, and only
            one chunk at a time is in memory.
        require_match: Raise `Invalid` if none of `outcomes` has the key of a prediction.
    """

    predictions: ChunkSource
    outcomes: ChunkSource | None = None
    outcome_delay: int = 0
    sort_in_memory: bool = False
    require_match: bool = True

    def enable_sorting(self) -> OrderedLog:
        """Return a copy with `sort_in_memory` set."""
        return dataclasses.replace(self, sort_in_memory=True)

    def read_chunks(self, settings: Settings, layout: Layout | None) -> Iterator[Rows]:
        """Yield the rows in chunks, or raise `UnsortedLogError` partway through."""
        read_sorted = self._build_sorted_reader(settings, layout)
        if not self.outcome_delay:
            return _mark_event_ends(read_sorted, settings)
        return _mark_event_ends(
            lambda: _delay_outcomes(read_sorted, self.outcome_delay, settings), settings
        )

    def _build_sorted_reader(self, settings: Settings, layout: Layout | None) -> ChunkReader:
        if not self.sort_in_memory and not self.outcomes:
            return lambda: _verify_sorted(self.predictions.read_chunks(settings, layout))
        predictions = list(self.predictions.read_chunks(settings, layout))
        first = predictions[0]
        settings = adopt_classes(settings, first)
        outcomes = list(self.outcomes.read_chunks(settings, first.layout)) if self.outcomes else []
        if outcomes and self.require_match:
            _validate_some_match(predictions, concatenate_rows(outcomes), settings)
        return _sort_rows(predictions, outcomes, settings)


def compute_time_order(times: Floats) -> Int64s:
    """Return the permutation by which `OrderedLog` sorts predictions with these `times`."""
    return np.argsort(_forward_fill_times(times), kind="stable")


def get_outcome_keys(rows: Rows, settings: Settings) -> Int64s:
    """Return the key by which each of `rows` joins as an outcome: id, else event, else time."""
    keys = compute_row_keys(rows, settings)
    has_event = (keys["event"] != 0) & ~keys["is_span"]
    return np.where(keys["id"], keys["id"], np.where(has_event, keys["event"], keys["time"]))


def _validate_some_match(predictions: list[Rows], outcomes: Rows, settings: Settings) -> None:
    """Raise `Invalid`, with an example from each side, if no outcome has a prediction's key."""
    keys = np.concatenate([compute_row_keys(rows, settings) for rows in predictions])
    prediction_keys = np.concatenate([keys["id"], keys["event"], keys["time"]])
    if np.isin(get_outcome_keys(outcomes, settings), prediction_keys).any():
        return
    name = next((n for n in ("id", "event") if (text := getattr(outcomes, n)) and text[0]), "ts")
    raise Invalid(
        f"no `{name}` in --outcomes matched a prediction: the first outcome has "
        f"{_describe_first_key(outcomes, name)}, and the first prediction has "
        f"{_describe_first_key(predictions[0], name)}"
    )


def _describe_first_key(rows: Rows, name: str) -> str:
    """Describe the first row's key `name`, with the columns that scope it."""
    scope = ("source", "segment") if name == "ts" else (name, "source")
    cells = [f"{n} {text[0][:60]!r}" for n in scope if (text := getattr(rows, n)) and text[0]]
    if name == "ts" and not np.isnan(rows.ts[0]):
        cells.insert(0, f"ts {format_rfc3339(rows.ts[0])}")
    return " with ".join(cells) or f"no {name}"


def _verify_sorted(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Yield `chunks` unchanged, raising `UnsortedLogError` at the first in which `ts` decreases."""
    latest_time = -np.inf
    for rows in chunks:
        times = np.append(latest_time, rows.ts[~np.isnan(rows.ts)])
        if (times[1:] < times[:-1]).any():
            raise UnsortedLogError
        latest_time = times[-1]
        yield rows


def _sort_rows(predictions: list[Rows], outcomes: list[Rows], settings: Settings) -> ChunkReader:
    """Sort stably by `ts`, so that an outcome follows the predictions with the same `ts`.

    A prediction without a `ts` stays after the row before it. An outcome without one follows the
    prediction with its `id` or `event`.
    """
    rows = concatenate_rows(predictions + outcomes)
    times = rows.ts.copy()
    prediction_count = sum(map(len, predictions))
    times[:prediction_count] = _forward_fill_times(times[:prediction_count])
    order = np.argsort(times, kind="stable")  # NaN sorts last
    if untimed_count := int(np.isnan(times).sum()):
        keys = compute_row_keys(rows, settings)[order]
        order = order[_order_untimed_outcomes(keys, untimed_count)]
    size = max(_CHUNK_NUMBERS // max(rows.values.shape[1], 1), 1_024)
    return lambda: (select_rows(rows, order[i : i + size]) for i in range(0, len(order), size))


def _order_untimed_outcomes(keys: Structs, untimed_count: int) -> Int64s:
    """Return a permutation that moves the last `untimed_count` rows forward.

    Each moves to just after the last timed row with its `id`, or with its `event` if it has no
    `id`. Those without a match stay at the end.
    """
    timed = keys[:-untimed_count]
    untimed_keys = np.where(keys["id"], keys["id"], keys["event"])[-untimed_count:]
    ranks = np.arange(len(keys))
    timed_keys, last_indexes = _find_last_occurrences(
        np.append(timed["id"], timed["event"]), np.tile(ranks[:-untimed_count], 2)
    )
    matches = np.searchsorted(timed_keys, untimed_keys).clip(max=len(timed_keys) - 1)
    is_matched = timed_keys[matches] == untimed_keys
    ranks[-untimed_count:] = np.where(is_matched, last_indexes[matches], len(keys))
    return np.argsort(ranks, kind="stable")


def _forward_fill_times(times: Floats) -> Floats:
    """Replace each NaN with the previous time, or with -inf if there is none."""
    indexes = np.maximum.accumulate(np.where(np.isnan(times), 0, np.arange(1, len(times) + 1)))
    return np.append(-np.inf, times)[indexes]


def _delay_outcomes(read_chunks: ChunkReader, delay: int, settings: Settings) -> Iterator[Rows]:
    """Move each outcome to a row of its own, `delay` rows later, that joins by `id`.

    A prediction without an `id` gets a synthetic one. If `events.pooling` is "none", an outcome
    that appears only on an event's last step labels the whole event, so it joins by `event`.
    """
    is_unpooled = settings.events.pooling == "none"
    step_labelled_events = np.empty(0, np.int64)  # open events with an outcome before their end
    deferred: list[Rows] = []  # outcomes that are due in a later chunk
    deferred_indexes = np.empty(0, np.int64)
    row_count = 0
    for rows in _mark_event_ends(read_chunks, settings) if is_unpooled else read_chunks():
        indexes = np.arange(row_count, row_count + len(rows))
        row_count += len(rows)
        has_prediction = ~np.isnan(rows.values).all(axis=1)
        has_outcome = ~np.isnan(rows.outcome)
        rows = assign_missing_ids(rows, has_prediction & has_outcome, "\0", indexes)

        predictions = replace(rows, outcome=np.full(len(rows), np.nan), end=rows.end & ~has_outcome)
        outcomes = replace(rows, values=np.full_like(rows.values, np.nan))
        if is_unpooled:
            events = compute_row_keys(rows, settings)["event"]
            # The key 0 means no event, and such a row always joins by `id`.
            newly_labelled = np.append(0, events[has_outcome & ~rows.end])
            step_labelled_events = np.union1d(step_labelled_events, newly_labelled)
            is_event_outcome = has_prediction & rows.end & ~np.isin(events, step_labelled_events)
            step_labelled_events = np.setdiff1d(step_labelled_events, events[rows.end])
            ids = pc.if_else(is_event_outcome, "", get_key_cells(rows, "id"))
            outcomes = replace(outcomes, id=arrow_to_text(ids))
        is_kept = has_prediction | ~has_outcome
        merged = concatenate_rows(
            [select_rows(predictions, is_kept), *deferred, select_rows(outcomes, has_outcome)]
        )
        due_indexes = np.concatenate(
            [indexes[is_kept], deferred_indexes, indexes[has_outcome] + delay]
        )
        order = np.argsort(due_indexes, kind="stable")
        due_now, due_later = np.split(order, [np.count_nonzero(due_indexes < row_count)])
        deferred, deferred_indexes = [select_rows(merged, due_later)], due_indexes[due_later]
        yield select_rows(merged, due_now)
    yield from deferred


def assign_missing_ids(rows: Rows, mask: Bools, prefix: str, numbers: NDArray[Any]) -> Rows:
    """Give each row in `mask` without an `id` one made of `prefix` and its number."""
    synthetic_ids = pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")
    ids = get_key_cells(rows, "id")
    needs_id = mask & to_mask(pc.equal(ids, ""))
    return replace(rows, id=arrow_to_text(pc.if_else(needs_id, synthetic_ids, ids)))


def _mark_event_ends(read_chunks: ChunkReader, settings: Settings) -> Iterator[Rows]:
    """Set `end` on the last row of each event and of each `events.every` span.

    Finding those rows takes a second pass, which starts only when a chunk has events.
    """
    end_indexes = None
    start = 0
    for rows in read_chunks():
        if rows.event is not None or settings.events.every:
            if end_indexes is None:
                end_indexes = _find_event_ends(read_chunks(), settings)
            low, high = np.searchsorted(end_indexes, [start, start + len(rows)])
            end = rows.end.copy()
            end[end_indexes[low:high] - start] = True
            rows = replace(rows, end=end)
        start += len(rows)
        yield rows


def _find_event_ends(chunks: Iterable[Rows], settings: Settings) -> Int64s:
    """Return the index of each event's last row, in ascending order."""
    ends_by_chunk = []
    start = 0
    for rows in chunks:
        events = compute_row_keys(rows, settings)["event"]
        step_indexes = np.flatnonzero(events)
        ends_by_chunk.append(_find_last_occurrences(events[step_indexes], start + step_indexes))
        start += len(rows)
    events, indexes = map(np.concatenate, zip(*ends_by_chunk, strict=True))
    del ends_by_chunk  # lowers peak memory
    return np.sort(_find_last_occurrences(events, indexes)[1])


def _find_last_occurrences(keys: Int64s, indexes: Int64s) -> tuple[Int64s, Int64s]:
    """Return the sorted distinct `keys`, and the element of `indexes` at each one's last use."""
    distinct_keys, offsets_from_end = np.unique(keys[::-1], return_index=True)
    return distinct_keys, indexes[::-1][offsets_from_end]
