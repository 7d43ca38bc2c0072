"""Sums over scored units by block: the window, the total since the last deploy, and the history."""

import math

import numpy as np

from calibrant.engine.score.history import BLOCK_METADATA, History
from calibrant.engine.score.position import (
    NO_INDEX,
    VOTE_COUNT,
    WINDOW_STATE,
    find_window_end,
    vote_for_block,
)
from calibrant.engine.state import Persistent, State
from calibrant.engine.tasks import Task
from calibrant.engine.units import DISCARDED, SCORED, UnitBatch
from calibrant.kernels.arrays import Bytes, Floats, Int32s, Int64s, Struct, Structs, grow_array
from calibrant.kernels.jit import inline, kernel
from calibrant.report import Scores
from calibrant.settings import WindowSettings
from calibrant.stats.batch_means import merge_into_groups

HISTORY_CAPACITY = 256
_TOTAL_HISTORY_CAPACITY = 80
#: Expired blocks are evicted in bulk: when the window is read, or once they hold this many sums
#: and are a quarter of a window.
_MAX_EXPIRED_SUMS = 3_000
#: The row for units that belong to no block. Only the total includes it.
_OUTLIER_ROW = 0
#: A sparse stream has up to 1.5 * `VOTE_COUNT` genuine blocks after the confirmed one.
_MAX_UNCONFIRMED_BLOCKS = 3 * VOTE_COUNT
#: A block at a wrong time is dropped by giving it an index from here up, below `NO_INDEX`.
_FIRST_DROPPED_INDEX = 2 * NO_INDEX


class BlockSums(Persistent):
    """The task's sums for each block of the window, and for the blocks evicted from it.

    A window that is cut by time also holds blocks before and after its end; see `position`.
    """

    persistent_fields = (
        "_state",
        "_votes",
        "_metadata",
        "_sums",
        "_evicted_sums",
        "_dropped_sums",
        "_total_history",
        "_lifetime_history",
    )

    def __init__(self, task: Task, window: WindowSettings) -> None:
        self._task, self.window = task, window
        self._state: Structs = np.zeros(1, WINDOW_STATE)
        self._state["row_count"] = 1
        self._retained_row_count = 1  # after the last eviction
        self._reset_position()
        self._metadata: Structs = np.zeros(1, BLOCK_METADATA)
        self._sums: Floats = np.zeros((1, task.sum_count))
        #: The blocks evicted since the last deploy: all their sums, and their core sums in order.
        self._evicted_sums: Floats = np.zeros(task.sum_count)
        #: The blocks that were at a wrong time. Only the total includes them.
        self._dropped_sums: Floats = np.zeros(task.sum_count)
        self._total_history = History(task.core_sum_count, _TOTAL_HISTORY_CAPACITY)
        self._lifetime_history = History(task.core_sum_count, HISTORY_CAPACITY)

    @property
    def unit_count(self) -> int:
        """The number of units scored in the monitor's lifetime."""
        return int(self._state["unit_count"][0])

    def add_units(self, units: UnitBatch, flags: Bytes, now: float) -> None:
        """Add the units whose `flags` have SCORED, and to the total those with DISCARDED.

        `now` is the record time.
        """
        transitions, window = units.transitions.metadata, self.window
        max_new_blocks = len(transitions) if window.every else len(transitions) // window.size + 1
        self._metadata = grow_array(self._metadata, len(self._sums) + max_new_blocks)
        rows = np.empty(len(transitions), np.int32)
        window_shape = (window.blocks, window.size, window.every or 0.0)
        row_count = _assign_rows(
            transitions, flags, self._state, self._votes, self._metadata, window_shape, now, rows
        )
        max_expired_blocks = max(_MAX_EXPIRED_SUMS // self._task.sum_count, window.blocks // 4)
        max_row_count = max(row_count, window.blocks) + max_expired_blocks
        self._sums = grow_array(self._sums, row_count, max_row_count)
        self._task.accumulate_sums(units.forecast, transitions, rows, self._sums)
        if row_count > self._retained_row_count + max_expired_blocks:
            self._evict_blocks()

    def reset_window(self, window: WindowSettings) -> None:
        """Start an empty window with the settings `window`. The total is unaffected."""
        wrong_blocks = self._metadata[self._find_window_rows().stop : self._row_count]
        wrong_blocks["block_index"] = _FIRST_DROPPED_INDEX + np.arange(len(wrong_blocks))
        self._state["confirmed_index"] = -NO_INDEX
        self._evict_blocks()
        self.window = window
        self._reset_position()

    def reset_totals(self, deployed_factor: float | None) -> None:
        """Empty the window and the total, for a new calibration."""
        self.reset_window(self.window)
        self._lifetime_history.close_row()
        self._total_history = History(self._task.core_sum_count, _TOTAL_HISTORY_CAPACITY)
        self._evicted_sums[:] = self._dropped_sums[:] = self._sums[_OUTLIER_ROW] = 0
        self._state["deployed"] = math.nan if deployed_factor is None else deployed_factor

    def get_window_blocks(self) -> tuple[Structs, Floats]:
        """Return the `BLOCK_METADATA` and sums of the window's blocks, oldest first."""
        rows = self._find_window_rows()
        return self._metadata[rows], self._sums[rows]

    def get_lifetime_blocks(self) -> tuple[Structs, Floats]:
        """Return the `BLOCK_METADATA` and core sums of the history, followed by the window's."""
        rows = slice(1, self._find_window_rows().stop)
        past_metadata, past_sums = self._lifetime_history.get_rows()
        metadata, core_sums = self._metadata[rows], self._sums[rows, : self._task.core_sum_count]
        return np.concatenate([past_metadata, metadata]), np.concatenate([past_sums, core_sums])

    def compute_window_scores(self, *, include_tables: bool) -> Scores:
        _, sums = self.get_window_blocks()
        groups = merge_into_groups(sums[:, : self._task.core_sum_count])
        return self._task.compute_scores(sums.sum(axis=0), groups, include_tables=include_tables)

    def compute_total_scores(self) -> Scores:
        self._evict_blocks()
        sums, core = self._sums[: self._row_count], slice(self._task.core_sum_count)
        _, past_sums = self._total_history.get_rows()
        groups = merge_into_groups(np.vstack([past_sums, self._dropped_sums[core], sums[:, core]]))
        totals = self._evicted_sums + self._dropped_sums + sums.sum(axis=0)
        return self._task.compute_scores(totals, groups, include_tables=True)

    def dump_state(self) -> State:
        # Evict now, or a query would modify the arrays while the snapshot is being written.
        self._evict_blocks()
        return super().dump_state()

    @property
    def _row_count(self) -> int:
        return int(self._state["row_count"][0])

    def _reset_position(self) -> None:
        self._votes: Int64s = np.zeros((2, VOTE_COUNT), np.int64)
        self._state[["units_since_reset", "vote_count", "outlier_count", "index_offset"]] = 0
        self._state["unconfirmed_count"] = 0
        self._state[["confirmed_index", "latest_index", "newest_index"]] = NO_INDEX

    def _find_window_rows(self) -> slice:
        self._evict_blocks()
        if not self.window.every:
            return slice(1, self._row_count)
        indexes, block_count = (
            self._metadata["block_index"][1 : self._row_count],
            self.window.blocks,
        )
        end = find_window_end(self._state[0], self._votes, indexes, block_count)
        start, stop = np.searchsorted(indexes, (end - block_count, end), "right").tolist()
        return slice(1 + start, 1 + stop)

    def _evict_blocks(self) -> None:
        """Sort the blocks, and move those that the window has left for good to the histories."""
        row_count = self._row_count
        if self.window.every:
            order = 1 + np.argsort(self._metadata["block_index"][1:row_count])
            rows = 1 + np.flatnonzero(order != np.arange(1, row_count))
            self._metadata[rows] = self._metadata[order[rows - 1]]
            self._sums[rows] = self._sums[order[rows - 1]]
        metadata = np.empty(row_count, BLOCK_METADATA)
        core_sums = np.empty((row_count, self._task.core_sum_count))
        evicted_count = _evict_rows(
            self._state, self._metadata, self._sums, self.window.blocks,
            self._evicted_sums, self._dropped_sums, metadata, core_sums,
        )  # fmt: skip
        self._retained_row_count = self._row_count
        if evicted_count:
            for history in (self._total_history, self._lifetime_history):
                history.append_blocks(metadata[:evicted_count], core_sums[:evicted_count])


@inline
def _limit_unconfirmed_blocks(state: Struct, metadata: Structs, block_count: int) -> None:
    """Count a new block far after the window. At the limit, drop the least recently used one."""
    state["unconfirmed_count"] += 1
    if state["unconfirmed_count"] <= _MAX_UNCONFIRMED_BLOCKS:
        return
    count = stalest_row = 0
    for row in range(1, state["row_count"]):
        if metadata[row]["block_index"] >= state["confirmed_index"] + block_count:
            if not count or metadata[row]["last_unit"] < metadata[stalest_row]["last_unit"]:
                stalest_row = row
            count += 1
    state["unconfirmed_count"] = min(count + 1, _MAX_UNCONFIRMED_BLOCKS)
    if count >= _MAX_UNCONFIRMED_BLOCKS:
        metadata[stalest_row]["block_index"] = _FIRST_DROPPED_INDEX + state["unit_count"]


@kernel
def _assign_rows(
    transitions: Structs,
    flags: Bytes,
    states: Structs,
    votes: Int64s,
    metadata: Structs,
    window_shape: tuple[int, int, float],
    now: float,
    rows: Int32s,
) -> int:
    """Find or create the block of each scored unit. Return the number of rows in use.

    Args:
        transitions: The batch's `TRANSITION` structs.
        flags: See `BlockSums.add_units`.
        states: One `WINDOW_STATE`.
        votes: See `vote_for_block`.
        metadata: The `BLOCK_METADATA` by row, with capacity for the new blocks.
        window_shape: `window.blocks`, `window.size`, and `window.every` or 0.
        now: The record time.
        rows: Receives each transition's row of `metadata`, or -1 if it is not scored.
    """
    state = states[0]
    block_count, block_size, block_duration = window_shape
    row = state["row_count"] - 1
    for i in range(len(transitions)):
        if not flags[i] & SCORED:
            rows[i] = _OUTLIER_ROW if flags[i] & DISCARDED else -1
            continue
        ts, newest_index = transitions[i]["ts"], state["newest_index"]
        if block_duration:
            index = vote_for_block(state, votes, ts, block_duration, block_count, now)
        else:
            index = state["units_since_reset"] // block_size
            state["confirmed_index"] = state["newest_index"] = index
        if index <= state["confirmed_index"] - block_count or index == NO_INDEX:
            row = _OUTLIER_ROW
        elif row == _OUTLIER_ROW or metadata[row]["block_index"] != index:
            row = _OUTLIER_ROW if index > newest_index else state["row_count"] - 1
            while row != _OUTLIER_ROW and metadata[row]["block_index"] != index:
                row -= 1
            if row == _OUTLIER_ROW:
                if block_duration and index >= state["confirmed_index"] + block_count:
                    _limit_unconfirmed_blocks(state, metadata, block_count)
                row = state["row_count"]
                state["row_count"] += 1
                block = metadata[row]
                block["block_index"], block["first_unit"] = index, state["unit_count"]
                block["start"], block["end"], block["deployed"] = ts, ts, state["deployed"]
        block = metadata[row]
        block["start"], block["end"] = min(block["start"], ts), max(block["end"], ts)
        block["last_unit"] = state["unit_count"]
        rows[i] = row
        state["unit_count"] += 1
        state["units_since_reset"] += 1
    return int(state["row_count"])


@kernel
def _evict_rows(
    states: Structs,
    metadata: Structs,
    sums: Floats,
    block_count: int,
    evicted_sums: Floats,
    dropped_sums: Floats,
    output_metadata: Structs,
    output_core_sums: Floats,
) -> int:
    """Remove the sorted blocks that are `block_count` or more indexes before the confirmed one.

    A dropped block is added to `dropped_sums`. The others are added to `evicted_sums`, and copied
    to the two outputs, oldest first.

    Returns:
        The number of blocks in the outputs.
    """
    state = states[0]
    row_count = state["row_count"]
    removed_count = output_count = 0
    for row in range(1, row_count):
        if metadata[row]["block_index"] > state["confirmed_index"] - block_count:
            break
        removed_count += 1
        is_dropped = metadata[row]["block_index"] < NO_INDEX
        target_sums = dropped_sums if is_dropped else evicted_sums
        for k in range(sums.shape[1]):
            target_sums[k] += sums[row, k]
        if not is_dropped:
            output_metadata[output_count] = metadata[row]
            for k in range(output_core_sums.shape[1]):
                output_core_sums[output_count, k] = sums[row, k]
            output_count += 1
    for row in range(1, row_count if removed_count else 0):
        is_in_use = row + removed_count < row_count
        metadata[row] = metadata[row + removed_count if is_in_use else row]
        for k in range(sums.shape[1]):
            sums[row, k] = sums[row + removed_count, k] if is_in_use else 0.0
    state["row_count"] -= removed_count
    return output_count
