"""Online conformal prediction and abstention for one monitor."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

import numpy as np

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.conformal.device import export_thresholds
from calibrant.engine.conformal.nonconformity import (
    ONE_SIDED,
    SCORE_KIND_COUNT,
    compute_nonconformity,
)
from calibrant.engine.conformal.state import (
    ABSTENTION_SUMS,
    CONTROL,
    COVERAGE_SUMS,
    SEGMENT,
    ConformalState,
)
from calibrant.engine.conformal.threshold_pool import POOL, THRESHOLD_SNAPSHOT
from calibrant.engine.conformal.update import ANSWER_BOUNDS, apply_transitions, ensure_stream
from calibrant.engine.state import Persistent
from calibrant.engine.tasks import Task
from calibrant.engine.tasks.base import to_finite_or_none
from calibrant.engine.units import ClassForecast, UnitBatch
from calibrant.kernels.arrays import Floats, Int32s, Structs, grow_array
from calibrant.report import AbstentionReport, ConformalReport, DeviceCalibration
from calibrant.settings import Settings
from calibrant.stats import conformal
from calibrant.stats.abstention import select_abstain_threshold
from calibrant.stats.tracking import THRESHOLD, TRACKER_ENSEMBLE

#: Without a calibration set, an abstention quantile is frozen from at least this many units.
_FREEZE_UNIT_COUNT = 300
#: The capacity of the score windows of all segments. Those beyond it use the shared streams.
_MAX_WINDOW_SCORE_COUNT = 4_000_000
_EMPTY_LOG_P = np.empty((0, 0))
_get_state_arrays = attrgetter(*ConformalState._fields)


class ConformalPredictor(Persistent):
    """Issues conformal and abstention thresholds, and evaluates each unit by those it was issued.

    Attributes:
        score_calibration: The calibration that the streams' scores were computed under, as JSON.
            None if the task's scores do not depend on the calibration.

    `ConformalState` describes the arrays.
    """

    schema_version = 3
    persistent_fields = (*ConformalState._fields, "score_calibration")
    windows: Floats

    def __init__(self, task: Task, settings: Settings) -> None:
        self.task, self.settings = task, settings
        self.side_count = 1 if task.class_count else 2
        self.score_calibration: dict[str, Any] | None = None
        self.control = np.zeros(1, CONTROL)
        self.control["is_width_uncertainty"] = not (task.class_count or task.primary_interval)
        self.control["stream_count"] = SCORE_KIND_COUNT
        self.streams = np.zeros(SCORE_KIND_COUNT, conformal.STREAM)
        self.streams["side_count"] = self.side_count
        self.streams["side_count"][ONE_SIDED] = 1
        self.ensembles = np.zeros((SCORE_KIND_COUNT, self.side_count), TRACKER_ENSEMBLE)
        self.snapshot_by_stream: Int32s = np.zeros(SCORE_KIND_COUNT, np.int32)
        self.segments = np.zeros(0, SEGMENT)
        self.pool = np.zeros(1, POOL)
        self.snapshots = np.zeros(4, THRESHOLD_SNAPSHOT)
        self.thresholds = np.zeros((4, self.side_count), THRESHOLD)
        self.snapshot_by_slot: Int32s = np.zeros(0, np.int32)
        self._reset_coverage()
        self._reset_abstention()

    def apply_settings(self, settings: Settings, recent_units: UnitBatch | None) -> None:
        """Apply new settings. Thresholds that they invalidate restart from `recent_units`."""
        old, self.settings = self.settings, settings
        if (old.coverage, old.conformal) != (settings.coverage, settings.conformal):
            self._reset_coverage()
            self._restart_streams(recent_units, is_calibration_set=False)
        if old.abstain != settings.abstain:
            self._reset_abstention()
            self._freeze_abstain_threshold(recent_units, _FREEZE_UNIT_COUNT)

    def apply_deploy(
        self, calibration: Calibration, sample: UnitBatch | None, is_calibration_set: bool
    ) -> None:
        """Update the thresholds for a deploy. `sample` is a calibration set or the recent units."""
        if is_calibration_set:
            self._reset_miss_feedback()
        old = self.score_calibration
        if self.task.curve_types and not self.task.has_raw_conformal_scores:
            self.score_calibration = calibration.model_dump(
                mode="json", exclude={"abstain_threshold"}
            )
        if is_calibration_set or self.score_calibration != old:
            self._restart_streams(sample, is_calibration_set)
        if self.settings.abstain.threshold is None and calibration.abstain_threshold is not None:
            self.control["abstain_threshold"] = calibration.abstain_threshold
            self.control["freeze_rank"] = 0
        else:
            self._freeze_abstain_threshold(sample, 1 if is_calibration_set else _FREEZE_UNIT_COUNT)

    def update(self, units: UnitBatch, segment_count: int, slot_count: int) -> Structs:
        """Apply `units`. Return their `ANSWER_BOUNDS`, valid where a transition answers a row."""
        self.segments = grow_array(self.segments, segment_count)
        self.snapshot_by_slot = grow_array(self.snapshot_by_slot, slot_count)
        transitions, as_issued = units.transitions, units.as_issued
        issued = current = compute_nonconformity(self.task, transitions, units.forecast)
        if as_issued is not units.forecast:
            issued = compute_nonconformity(self.task, transitions, as_issued)
        log_p = as_issued.log_p if isinstance(as_issued, ClassForecast) else _EMPTY_LOG_P
        bounds = np.empty(len(current), ANSWER_BOUNDS)
        index = 0
        while True:
            state = ConformalState._make(_get_state_arrays(self))
            index = apply_transitions(
                state, index, transitions.metadata, issued, current, log_p, bounds
            )
            if index == len(bounds):
                return bounds
            self._reserve_streams(1)
            self.snapshots = grow_array(self.snapshots, int(self.pool["live_count"][0]) + 2)
            self.thresholds = grow_array(self.thresholds, len(self.snapshots))

    def build_conformal_report(self) -> ConformalReport:
        sums = self.coverage_sums[0].item()
        unit_count, informative_count, covered_count, bounded_count, size, miss_distance = sums
        winkler_sum = size + 2 / (1 - self.settings.coverage) * miss_distance
        interval_score = _compute_mean(winkler_sum, bounded_count)
        return {
            "method": self.settings.conformal.method,
            "target": self.settings.coverage,
            "n": unit_count,
            "coverage": _compute_mean(covered_count, informative_count),
            "mean_size": _compute_mean(size, bounded_count),
            "interval_score": None if self.task.class_count else interval_score,
            "unbounded": unit_count - informative_count,
        }

    def build_abstention_report(self) -> AbstentionReport:
        kept_count, rejected_count = self.abstention_sums["unit_count"].tolist()
        kept_error, rejected_error = (
            _compute_mean(error, count) for _, count, error in self.abstention_sums.tolist()
        )
        return {
            "threshold": to_finite_or_none(self.control[0]["abstain_threshold"]),
            "n": kept_count + rejected_count,
            "rate": _compute_mean(rejected_count, kept_count + rejected_count),
            "kept_error": kept_error,
            "rejected_error": rejected_error,
        }

    def get_segment_coverage(self, segment_index: int) -> float | None:
        if segment_index >= len(self.segments):
            return None
        informative_count, covered_count, _ = self.segments[segment_index].item()
        return _compute_mean(covered_count, informative_count)

    def build_device_calibration(
        self,
        calibration: Calibration,
        get_segment_label: Callable[[int], dict[str, str]],
        segment_count: int,
    ) -> DeviceCalibration:
        """Return the calibration and thresholds that reproduce the monitor's current answers."""
        state = ConformalState._make(_get_state_arrays(self))
        result = {
            "task": self.task.name,
            **calibration.to_json(self.task),
            "abstain_threshold": to_finite_or_none(self.control[0]["abstain_threshold"]),
            "conformal": {
                "method": self.settings.conformal.method,
                "target": self.settings.coverage,
                **export_thresholds(state, get_segment_label, segment_count),
            },
        }
        return cast(DeviceCalibration, result)

    def _reserve_streams(self, new_count: int) -> None:
        """Make room for `new_count` more streams."""
        stream_count, max_count = self.control[["stream_count", "max_stream_count"]][0].item()
        self.streams = grow_array(self.streams, stream_count + new_count)
        self.ensembles = grow_array(self.ensembles, len(self.streams))
        self.snapshot_by_stream = grow_array(self.snapshot_by_stream, len(self.streams))
        self.windows = grow_array(self.windows, min(len(self.streams), max_count), max_count)

    def _reset_coverage(self) -> None:
        """Apply the target coverage and the method, and discard the state that depends on them."""
        method, step = self.settings.conformal.method, self.settings.conformal.step
        self.config = conformal.build_config(method, self.settings.coverage, step, self.side_count)
        window_size = int(self.config[0]["window_size"])
        self.control["max_stream_count"] = SCORE_KIND_COUNT + _MAX_WINDOW_SCORE_COUNT // window_size
        self.control["generation"] += 1
        self.control["min_counted_generation"] = self.control["generation"]
        self.windows = np.zeros((0, 2, window_size))
        self.coverage_sums = np.zeros(1, COVERAGE_SUMS)
        self.segments["informative_count"] = self.segments["covered_count"] = 0
        self._reset_miss_feedback()
        self._reserve_streams(0)

    def _reset_miss_feedback(self) -> None:
        self.ensembles["excess_misses"] = self.streams["aci_offset"] = 0

    def _restart_streams(self, sample: UnitBatch | None, is_calibration_set: bool) -> None:
        """Restart the shared streams from `sample`, and each segment's from its own units in it."""
        self.control["generation"] += 1
        self.streams["inserted_count"], self.streams["is_initialized"] = 0, False
        if sample is None or not len(sample.transitions.metadata):
            return
        units = compute_nonconformity(self.task, sample.transitions, sample.forecast)
        for kind in range(SCORE_KIND_COUNT):
            if (mask := units["kind"] == kind).any():
                self._seed_stream(kind, units["score"][mask], is_calibration_set)
                segment_indexes = sample.transitions.metadata["segment"][mask]
                self._seed_segment_streams(kind, units["score"][mask], segment_indexes)

    def _seed_segment_streams(self, kind: int, scores: Floats, segment_indexes: Int32s) -> None:
        order = np.argsort(segment_indexes, kind="stable")
        unique_indexes, starts = np.unique(segment_indexes[order], return_index=True)
        self.segments = grow_array(self.segments, int(unique_indexes[-1]) + 1)
        for segment, group in zip(unique_indexes, np.split(scores[order], starts[1:]), strict=True):
            self._reserve_streams(1)
            index = ensure_stream(self.control[0], self.streams, self.segments[segment], kind)
            if index < len(self.windows):
                self._seed_stream(index, group, is_calibration_set=False)

    def _seed_stream(self, index: int, scores: Floats, is_calibration_set: bool) -> None:
        """Fill a stream's window. A calibration set may initialize it with few `scores`."""
        config, stream, window = self.config[0], self.streams[index], self.windows[index]
        latest = scores[-window.shape[1] :]
        window[:, : len(latest)] = latest, np.sort(latest)
        stream["inserted_count"] = len(latest)
        if is_calibration_set or len(scores) >= config["min_score_count"]:
            conformal.try_initialize_stream(config, stream, self.ensembles[index], np.sort(scores))

    def _reset_abstention(self) -> None:
        self.abstention_sums = np.zeros(2, ABSTENTION_SUMS)
        window_size = _FREEZE_UNIT_COUNT if self.settings.abstain.quantile else 0
        self.uncertainty_window = np.zeros((2, window_size))
        self._freeze_abstain_threshold(None, _FREEZE_UNIT_COUNT)

    def _freeze_abstain_threshold(self, sample: UnitBatch | None, min_unit_count: int) -> None:
        """Set the abstention threshold to `abstain.threshold`, or from `abstain.quantile`.

        The quantile is of the uncertainties in `sample` if that has `min_unit_count` units, and
        otherwise of the next `_FREEZE_UNIT_COUNT` units.
        """
        threshold, quantile = self.settings.abstain.threshold, self.settings.abstain.quantile
        control = self.control[0]
        control["abstain_threshold"] = math.inf if threshold is None else threshold
        control["freeze_rank"] = control["uncertainty_count"] = 0
        if quantile is None:
            return
        if (
            sample is None
            or len(sample.transitions.metadata) < min_unit_count
            or control["is_width_uncertainty"]  # a sample has no conformal intervals
        ):
            control["freeze_rank"] = _compute_quantile_rank(quantile, _FREEZE_UNIT_COUNT)
        else:
            uncertainties = np.sort(
                compute_nonconformity(self.task, sample.transitions, sample.forecast)["uncertainty"]
            )
            rank = _compute_quantile_rank(quantile, len(uncertainties))
            control["abstain_threshold"] = select_abstain_threshold(uncertainties, rank)


def _compute_quantile_rank(quantile: float, count: int) -> int:
    """Return the rank from 1. Rounding keeps floating-point error from raising it by one."""
    return max(math.ceil(round(quantile * count, 6)), 1)


def _compute_mean(total: float, count: int) -> float | None:
    return to_finite_or_none(total / count) if count else None
