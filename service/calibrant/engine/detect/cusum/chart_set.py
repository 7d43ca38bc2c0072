"""Owns the arrays of a monitor's CUSUM charts, and addresses them by scope, check and direction."""

from typing import NamedTuple

import numpy as np

from calibrant.engine.detect.cusum.scoring import UnitScores
from calibrant.engine.detect.cusum.update import (
    EVALUATION_DUE,
    HEADER,
    MAX_SOURCE_GROUPS,
    NEEDS_CAPACITY,
    OVERALL,
    ChartArrays,
    update_charts,
)
from calibrant.engine.state import Persistent, State
from calibrant.kernels.arrays import Floats, Int64s, Struct, Structs, grow_array
from calibrant.stats.cusum import (
    CHART_COUNT,
    CHART_STATE,
    CHECK_STATE,
    SCOPE_STATE,
    SMALL_DRIFT_CHART,
    raise_to_threshold,
)
from calibrant.stats.ece import BIN_COUNT, MAX_GROUP_COUNT
from calibrant.stats.long_run_variance import (
    BATCH_SIZE_COUNT,
    BATCH_SUMS,
    GROUP_MOMENTS,
    GROUP_SUMS,
    decay_group_sums,
)
from calibrant.stats.temperature_grid import GRID_SIZE

#: The group sums are halved after about this many units per group, and at least this many in total.
_DECAY_UNITS_PER_GROUP, _MIN_DECAY_INTERVAL = 1_024, 32_768
#: An evaluation's cost grows with the active alarms, so each one above `_MAX_UNTHROTTLED_ALARMS`
#: delays the next evaluation by `_DELAY_UNITS_PER_ALARM` units.
_MAX_UNTHROTTLED_ALARMS, _DELAY_UNITS_PER_ALARM = 20, 64


class Alarm(NamedTuple):
    """The indexes of one direction of one check in one scope, which may or may not be active."""

    scope: int
    check: int
    direction: int


class ChartSet(Persistent):
    """The charts of every scope. `ChartArrays` describes the arrays.

    The overall scope runs every check in `check_configs`, and each segment's scope runs the first
    `segment_check_count`.
    """

    persistent_fields = (
        "_header",
        "scopes",
        "_checks",
        "_batch_sums",
        "_charts",
        "_group_moments",
        "_group_sums",
        "_ece_residuals",
        "_ece_counts",
        "_next_decay_unit",
    )

    def __init__(self, check_configs: Structs, segment_check_count: int) -> None:
        self._check_configs, self._segment_check_count = check_configs, segment_check_count
        check_count = len(check_configs)
        self._header: Structs = np.zeros(1, HEADER)
        self.scopes: Structs = np.zeros(1, SCOPE_STATE)
        self._checks: Structs = np.zeros(check_count, CHECK_STATE)
        self._batch_sums: Structs = np.zeros((check_count, BATCH_SIZE_COUNT), BATCH_SUMS)
        self._charts: Structs = np.zeros((check_count, 2, CHART_COUNT), CHART_STATE)
        self._group_moments: Structs = np.zeros((2, segment_check_count), GROUP_MOMENTS)
        self._group_sums: Structs = np.zeros((1, 2, segment_check_count), GROUP_SUMS)
        self._ece_residuals: Floats = np.zeros((MAX_GROUP_COUNT, BIN_COUNT))
        self._ece_counts: Floats = np.zeros(MAX_GROUP_COUNT)
        self._scratch = np.empty((2, GRID_SIZE))
        self._next_decay_unit = self._header["next_evaluation_unit"] = _MIN_DECAY_INTERVAL
        self._arrays = self._pack_arrays()

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._arrays = self._pack_arrays()

    @property
    def header(self) -> Struct:
        return self._header[0]

    @property
    def unit_count(self) -> int:
        return self.get_unit_count(OVERALL)

    def add_units(
        self, transitions: Structs, scores: UnitScores, start: int, ece_limit: float
    ) -> tuple[int, bool]:
        """Process `transitions[start:]` until an evaluation is due.

        Returns:
            The index of the first unprocessed transition, and whether an evaluation is due. If
            so, call `schedule_evaluation` before adding more units.
        """
        while True:
            start, reason = update_charts(self._arrays, transitions, *scores, start, ece_limit)
            if reason != NEEDS_CAPACITY:
                return start, reason == EVALUATION_DUE
            self._grow_arrays(int(transitions["segment"][start]), int(transitions["source"][start]))
            self._arrays = self._pack_arrays()

    def schedule_evaluation(self, interval: int | None) -> None:
        """Make the next evaluation due after `interval` units, an alarm change or a group decay."""
        unit_count = self.unit_count
        if unit_count == self._next_decay_unit:
            decay_group_sums(self._group_moments, self._group_sums)
            decay_interval = _DECAY_UNITS_PER_GROUP * len(self._group_sums)
            self._next_decay_unit += max(decay_interval, _MIN_DECAY_INTERVAL)
        alarm_count = int(self._checks["is_active"].sum())
        delay = _DELAY_UNITS_PER_ALARM * max(0, alarm_count - _MAX_UNTHROTTLED_ALARMS)
        due_unit = self._next_decay_unit if interval is None else unit_count + max(interval, delay)
        self._header["has_changed"] = False
        self._header["min_evaluation_unit"] = unit_count + delay
        self._header["next_evaluation_unit"] = min(due_unit, self._next_decay_unit)

    def activate_alarm(self, alarm: Alarm) -> None:
        """Activate `alarm` as if its highest chart had fired."""
        check, charts = (
            self.get_check_state(alarm.scope, alarm.check),
            self._get_alarm_charts(alarm),
        )
        if not check["is_active"][alarm.direction]:
            check["is_active"][alarm.direction] = True
            check["trigger_chart"][alarm.direction] = charts["level"].argmax()
            raise_to_threshold(charts[SMALL_DRIFT_CHART])

    def reset_alarms(self, scope: int) -> None:
        """Deactivate the alarms of `scope`, and reset its charts."""
        rows = self._get_rows(scope)
        self._checks["is_active"][rows] = False
        self._charts[["level", "lagged_level", "unit_count"]][rows] = 0

    def reset_ece(self) -> None:
        self._ece_residuals[:] = self._ece_counts[:] = 0
        self._header["ece_group_count"], self._header["is_ece_high"] = 0, False

    def list_active_alarms(self) -> list[Alarm]:
        overall_count, segment_count = len(self._check_configs), self._segment_check_count
        alarms = []
        for row, direction in np.argwhere(self._checks["is_active"]).tolist():
            if row < overall_count:
                alarms.append(Alarm(OVERALL, row, direction))
            else:
                segment, check = divmod(row - overall_count, segment_count)
                alarms.append(Alarm(segment + 1, check, direction))
        return alarms

    def list_alarms_above(self, scope: int, min_level: float) -> list[Alarm]:
        """Return the alarms of `scope`, active or not, with a chart at `min_level` or higher."""
        levels = self._charts["level"][self._get_rows(scope)].max(axis=2)
        return [Alarm(scope, *indexes) for indexes in np.argwhere(levels >= min_level).tolist()]

    def get_unit_count(self, scope: int) -> int:
        return int(self.scopes["unit_count"][scope])

    def get_segment(self, scope: int) -> int:
        """Return the segment of `scope`. `OVERALL` represents the only segment if there is one."""
        return int(self.header["first_segment"]) if scope == OVERALL else scope - 1

    def get_check_state(self, scope: int, check: int) -> Struct:
        return self._checks[self._get_first_row(scope) + check]

    def get_level(self, alarm: Alarm) -> float:
        """Return the highest level of the charts of `alarm`."""
        return float(self._get_alarm_charts(alarm)["level"].max())

    def get_leading_chart(self, alarm: Alarm) -> Struct:
        """Return the chart that activated `alarm`, or its highest chart if it is inactive."""
        check, charts = (
            self.get_check_state(alarm.scope, alarm.check),
            self._get_alarm_charts(alarm),
        )
        if check["is_active"][alarm.direction]:
            return charts[check["trigger_chart"][alarm.direction]]
        return charts[charts["level"].argmax()]

    def summarize_segments(self) -> tuple[Int64s, Floats, Floats]:
        """Return three arrays with one entry for each segment that has had a unit.

        Returns:
            The segment's scope, its highest chart level, and the highest z-score of its recent
            scores in any enabled direction.
        """
        check_count = self._segment_check_count
        if self.header["has_segment_scopes"]:
            scopes = np.flatnonzero(self.scopes["unit_count"][1:]) + 1
            first_rows = len(self._check_configs) + (scopes - 1) * check_count
        else:
            scopes = first_rows = np.flatnonzero(self.scopes["unit_count"])
        rows, checks = first_rows[:, None] + np.arange(check_count), self._checks
        standard_errors = np.sqrt(checks["information_sum"][rows] * checks["dependence"][rows] + 1)
        signs = (self._check_configs["tolerance"][:check_count] > 0) * [1, -1]
        z_scores = (checks["score_sum"][rows] / standard_errors)[:, :, None] * signs
        return scopes, self._charts["level"][rows].max(axis=(1, 2, 3)), z_scores.max(axis=(1, 2))

    def _pack_arrays(self) -> ChartArrays:
        """Return the kernel's argument. It must be packed again whenever an array is replaced."""
        return ChartArrays(
            self._check_configs, self._header, self.scopes, self._checks, self._batch_sums,
            self._charts, self._group_moments, self._group_sums, self._ece_residuals,
            self._ece_counts, self._scratch,
        )  # fmt: skip

    def _grow_arrays(self, segment: int, source: int) -> None:
        """Allocate the group sums and the scope that a unit of `segment` and `source` needs."""
        group_count = max(segment, source % MAX_SOURCE_GROUPS) + 1
        self._group_sums = grow_array(self._group_sums, group_count)
        first_segment = int(self.header["first_segment"])
        if segment == first_segment:
            return
        self.scopes = grow_array(self.scopes, max(segment, first_segment) + 2)
        row_count = self._get_first_row(len(self.scopes))
        self._checks = grow_array(self._checks, row_count, row_count)
        self._batch_sums = grow_array(self._batch_sums, row_count, row_count)
        self._charts = grow_array(self._charts, row_count, row_count)
        if not self.header["has_segment_scopes"]:
            # Every unit so far was from the first segment, so it starts as a copy of `OVERALL`.
            self._header["has_segment_scopes"] = True
            self.scopes[first_segment + 1] = self.scopes[OVERALL]
            for array in (self._checks, self._batch_sums, self._charts):
                array[self._get_rows(first_segment + 1)] = array[: self._segment_check_count]

    def _get_first_row(self, scope: int) -> int:
        if scope == OVERALL:
            return 0
        return len(self._check_configs) + (scope - 1) * self._segment_check_count

    def _get_rows(self, scope: int) -> slice:
        return slice(self._get_first_row(scope), self._get_first_row(scope + 1))

    def _get_alarm_charts(self, alarm: Alarm) -> Structs:
        row = self._get_first_row(alarm.scope) + alarm.check
        charts: Structs = self._charts[row, alarm.direction]
        return charts
