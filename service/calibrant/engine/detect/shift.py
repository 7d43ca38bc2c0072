"""Detects a shift in the distribution of the predictions, which needs no outcomes.

The statistic is the confidence, or for numbers the log spread. Its latest block means are compared
with the first ones under the deployed calibration. If they differ by more than a margin, river's
ADWIN tests whether that is significant. Each test replays the stored means through a new ADWIN, so
no ADWIN state is in a snapshot.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np
lazy from river.drift import ADWIN  # takes over a second, and is needed only after a shift

from calibrant.engine.detect.base import Detector
from calibrant.engine.detect.signals import Detection, PredictionShift, Signal
from calibrant.engine.units import FINALIZED, ClassForecast, UnitBatch
from calibrant.kernels.arrays import Floats, Struct, Structs
from calibrant.kernels.jit import kernel, noinline
from calibrant.report import AlertKind
from calibrant.settings import AlertSettings

_BLOCK_SIZE = 100
#: This many of the first blocks are stored, as the baseline, and this many of the latest.
_STORED_BLOCK_COUNT = 64
#: The current mean is over `_CURRENT_BLOCK_COUNT` blocks, and is compared every `_TEST_INTERVAL`.
_CURRENT_BLOCK_COUNT, _TEST_INTERVAL = 12, 4
#: The margin is at least this many standard deviations of single units, and of block means.
_UNIT_STD_MARGIN, _BLOCK_STD_MARGIN = 0.3, 2.5
_MIN_CONFIDENCE_MARGIN, _MIN_LOG_SPREAD_MARGIN = 0.025, math.log(1.15)
#: If the block means vary more than independent units would, the margin must be exceeded in this
#: many consecutive comparisons.
_DEPENDENT_EXCEEDANCE_COUNT = 6

_SHIFT_STATE = np.dtype(
    [
        ("unit_count", "i8"),
        ("block_mean", "f8"),  # these two accumulate over the current block
        ("block_mean_square", "f8"),
        ("first_means", "f8", _STORED_BLOCK_COUNT),
        ("first_mean_squares", "f8", _STORED_BLOCK_COUNT),
        ("latest_means", "f8", _STORED_BLOCK_COUNT),  # these two are ring buffers
        ("latest_start_ts", "f8", _STORED_BLOCK_COUNT),
        ("baseline_mean", "f8"),
        ("margin", "f8"),
        ("current_mean", "f8"),
        ("min_exceedance_count", "i8"),
        ("exceedance_count", "i8"),  # consecutive comparisons that exceeded `margin`
        ("is_active", "?"),
    ],
    align=True,
)


class ShiftDetector(Detector):
    """Signals `prediction_shift`, which is informational and never primary."""

    schema_version = 2
    persistent_fields = ("_state",)

    def __init__(self, *, has_classes: bool) -> None:
        self._has_classes = has_classes
        self._state: Structs = np.zeros(1, _SHIFT_STATE)

    def update(
        self, units: UnitBatch, settings: AlertSettings, uptime: float
    ) -> Iterator[Detection]:
        metadata, forecast, index = units.transitions.metadata, units.forecast, 0
        values = forecast.p if isinstance(forecast, ClassForecast) else forecast.spread[:, None]
        values = np.ascontiguousarray(values)
        while index < len(metadata):
            index, is_due = _update_means(self._state, metadata, values, index, self._has_classes)
            if is_due:
                yield self._evaluate_shift(index)

    def get_active_kinds(self) -> Collection[AlertKind]:
        return ["prediction_shift"] if self._state[0]["is_active"] else []

    def _evaluate_shift(self, stop_index: int) -> Detection:
        """A shift starts when ADWIN confirms it, and ends when it is within half the margin."""
        state, previous_kinds = self._state[0], tuple(self.get_active_kinds())
        if abs(state["current_mean"] - state["baseline_mean"]) < state["margin"] / 2:
            state["is_active"] = False
        elif not state["is_active"]:
            state["is_active"] = self._is_confirmed_by_adwin()
        if not state["is_active"]:
            return Detection(cleared_kinds=previous_kinds, stop_index=stop_index)
        evidence = PredictionShift(
            is_confidence=self._has_classes,
            baseline=float(state["baseline_mean"]),
            current=float(state["current_mean"]),
        )
        first_current_block = state["unit_count"] // _BLOCK_SIZE - _CURRENT_BLOCK_COUNT
        since = float(state["latest_start_ts"][first_current_block % _STORED_BLOCK_COUNT])
        signal = Signal("prediction_shift", evidence, is_primary=False, since=since)
        return Detection(signals=(signal,), stop_index=stop_index)

    def _is_confirmed_by_adwin(self) -> bool:
        state = self._state[0]
        block_count = int(state["unit_count"]) // _BLOCK_SIZE
        baseline_count = min(block_count // 2, _STORED_BLOCK_COUNT)
        blocks = np.arange(max(baseline_count, block_count - _STORED_BLOCK_COUNT), block_count)
        latest_means = state["latest_means"][blocks % _STORED_BLOCK_COUNT]
        means = np.concatenate([state["first_means"][:baseline_count], latest_means])
        adwin = ADWIN(clock=_TEST_INTERVAL)
        # ADWIN's bound has an additive term of order 1. Rescale so that one margin exceeds it.
        for value in (3 * (means - state["baseline_mean"]) / state["margin"]).tolist():
            adwin.update(value)
            if adwin.drift_detected:
                return True
        return False


@kernel
def _update_means(
    states: Structs, transitions: Structs, values: Floats, start: int, has_classes: bool
) -> tuple[int, bool]:
    """Add the finalized units in `transitions[start:]`, until an evaluation is due.

    `values` has a row for each transition: its class probabilities, or its spread.

    Returns:
        The index of the first unprocessed transition, and whether an evaluation is due.
    """
    state = states[0]
    min_margin = _MIN_CONFIDENCE_MARGIN if has_classes else _MIN_LOG_SPREAD_MARGIN
    for i in range(start, len(transitions)):
        if not transitions[i].flags & FINALIZED:
            continue
        statistic = values[i, 0] if has_classes else math.log(values[i, 0])
        for k in range(1, values.shape[1]):
            statistic = max(statistic, values[i, k])
        if not math.isfinite(statistic):  # the spread is 0 or infinite
            continue
        block = state.unit_count // _BLOCK_SIZE
        if state.unit_count % _BLOCK_SIZE == 0:
            state.latest_start_ts[block % _STORED_BLOCK_COUNT] = transitions[i].ts
        state.unit_count += 1
        state.block_mean += statistic / _BLOCK_SIZE
        state.block_mean_square += statistic**2 / _BLOCK_SIZE
        if state.unit_count % _BLOCK_SIZE == 0:
            state.latest_means[block % _STORED_BLOCK_COUNT] = state.block_mean
            if block < _STORED_BLOCK_COUNT:
                state.first_means[block] = state.block_mean
                state.first_mean_squares[block] = state.block_mean_square
            state.block_mean = state.block_mean_square = 0.0
            has_baseline = block + 1 >= 2 * _CURRENT_BLOCK_COUNT
            is_test_due = has_baseline and (block + 1) % _TEST_INTERVAL == 0
            if is_test_due and _compare_means(state, min_margin):
                return i + 1, True
    return len(transitions), False


@noinline
def _compare_means(state: Struct, min_margin: float) -> bool:
    """Update the means. Return whether a shift may have started, ended or changed in size."""
    block_count = state.unit_count // _BLOCK_SIZE
    if not state.is_active:
        baseline_count = min(block_count // 2, _STORED_BLOCK_COUNT)
        mean = unit_mean_square = block_mean_square = 0.0
        for b in range(baseline_count):
            mean += state.first_means[b] / baseline_count
            unit_mean_square += state.first_mean_squares[b] / baseline_count
            block_mean_square += state.first_means[b] ** 2 / baseline_count
        unit_margin = _UNIT_STD_MARGIN * math.sqrt(max(unit_mean_square - mean**2, 0.0))
        block_margin = _BLOCK_STD_MARGIN * math.sqrt(max(block_mean_square - mean**2, 0.0))
        state.baseline_mean, state.margin = mean, max(min_margin, unit_margin, block_margin)
        is_dependent = block_margin > unit_margin
        state.min_exceedance_count = _DEPENDENT_EXCEEDANCE_COUNT if is_dependent else 1
    previous_mean, state.current_mean = state.current_mean, 0.0
    for b in range(block_count - _CURRENT_BLOCK_COUNT, block_count):
        state.current_mean += state.latest_means[b % _STORED_BLOCK_COUNT] / _CURRENT_BLOCK_COUNT
    distance = abs(state.current_mean - state.baseline_mean)
    if not state.is_active:
        state.exceedance_count = state.exceedance_count + 1 if distance > state.margin else 0
        return bool(state.exceedance_count >= state.min_exceedance_count)
    has_moved = abs(state.current_mean - previous_mean) > state.margin / 4
    return bool(distance < state.margin / 2 or has_moved or block_count % _STORED_BLOCK_COUNT == 0)
