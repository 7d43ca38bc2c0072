"""Runs the CUSUM charts, and selects which of their signals is primary."""

from collections.abc import Collection, Iterator

from calibrant.engine.detect.base import Detector
from calibrant.engine.detect.cusum.chart_set import ChartSet
from calibrant.engine.detect.cusum.check_sets import CheckSet
from calibrant.engine.detect.cusum.diagnosis import AlarmsByKind, Diagnoser
from calibrant.engine.detect.cusum.inactivity import InactivityTracker
from calibrant.engine.detect.cusum.update import OVERALL
from calibrant.engine.detect.signals import CALIBRATION_KINDS, Detection
from calibrant.engine.units import UnitBatch
from calibrant.report import AlertKind, SegmentStatus
from calibrant.settings import AlertSettings

#: The detector is warm after this many events, or this many single steps.
_WARMUP_EVENTS, _WARMUP_STEPS = 256, 1_000
#: Active signals are evaluated again after a quarter of their age in units, within these bounds.
_MIN_EVALUATION_INTERVAL, _MAX_EVALUATION_INTERVAL = 128, 16_384
#: A secondary signal may only be slower to clear than the primary one was, so it is promoted only
#: at this chart level.
_PROMOTION_LEVEL = 1.25


class CusumDetector(Detector):
    """Detects miscalibration beyond `alerts.tolerance`, overall and in each segment."""

    schema_version = 3
    persistent_fields = (
        "_check_set",
        "_charts",
        "_inactivity",
        "_active_since",
        "_primary_kind",
        "_is_primary_overall",
    )

    def __init__(self, check_set: CheckSet) -> None:
        self._check_set = check_set
        self._charts = ChartSet(check_set.configs, check_set.segment_check_count)
        self._inactivity = InactivityTracker()
        self._diagnoser = Diagnoser(check_set.checks, self._charts)
        #: For each active kind, this detector's unit count when it became active.
        self._active_since: dict[AlertKind, int] = {}
        self._primary_kind: AlertKind | None = None
        self._is_primary_overall = False

    @property
    def is_warm(self) -> bool:
        has_steps = self._charts.scopes["step_count"][OVERALL]
        return self._charts.unit_count >= (_WARMUP_STEPS if has_steps else _WARMUP_EVENTS)

    def update(
        self, units: UnitBatch, settings: AlertSettings, uptime: float
    ) -> Iterator[Detection]:
        metadata, index = units.transitions.metadata, 0
        scores = self._check_set.compute_scores(units)
        while index < len(metadata):
            index, is_due = self._charts.add_units(metadata, scores, index, settings.ece_limit)
            if is_due:
                self._inactivity.reset_inactive_scopes(self._charts, uptime, settings.no_data_after)
                yield self._evaluate_signals(index, settings.ece_limit)

    def get_active_kinds(self) -> Collection[AlertKind]:
        return self._active_since

    def count_drift_units(self) -> int | None:
        """Count the units behind an overall primary signal. Many units may share one `ts`."""
        if self._primary_kind and self._is_primary_overall:
            return self._diagnoser.count_overall_units(self._primary_kind)
        return None

    def rank_segments(self, limit: int, *, brief: bool) -> dict[int, SegmentStatus]:
        return self._diagnoser.rank_segments(limit, brief=brief)

    def _evaluate_signals(self, stop_index: int, ece_limit: float) -> Detection:
        """Update the active and primary kinds from the charts, and schedule the next evaluation."""
        alarms = self._diagnoser.group_alarms()
        if self._primary_kind and self._primary_kind not in alarms:
            self._charts.reset_ece()  # its window still contains the drift that has ended
            self._primary_kind, alarms = None, self._diagnoser.group_alarms()
        cleared = [k for k in CALIBRATION_KINDS if k in self._active_since and k not in alarms]
        for kind in cleared:
            del self._active_since[kind]
        if self._primary_kind is None:
            self._primary_kind = self._select_primary_kind(alarms)
            alarms = self._diagnoser.group_alarms()

        primary, unit_count = self._primary_kind, self._charts.unit_count
        signals = tuple(
            self._diagnoser.build_signal(alarms, kind, primary, ece_limit)
            for kind in sorted(alarms, key=lambda kind: kind != primary)
        )
        self._is_primary_overall = any(each.is_primary and each.is_overall for each in signals)
        ages = [unit_count - self._active_since.setdefault(kind, unit_count) for kind in alarms]
        interval = max(min(ages, default=0) // 4, _MIN_EVALUATION_INTERVAL)
        self._charts.schedule_evaluation(min(interval, _MAX_EVALUATION_INTERVAL) if ages else None)
        return Detection(tuple(cleared), signals, stop_index)

    def _select_primary_kind(self, alarms: AlarmsByKind) -> AlertKind | None:
        """Checks overlap, so activate the one that explains most rather than the first to fire."""
        for kind, own_alarms in alarms.items():
            highest = max(own_alarms, key=self._charts.get_level, default=None)
            was_secondary = kind in self._active_since
            if highest and was_secondary and self._charts.get_level(highest) < _PROMOTION_LEVEL:
                continue
            best = self._diagnoser.find_best_explanation(highest.scope if highest else OVERALL)
            if best is None:
                return kind
            self._charts.activate_alarm(best)
            return self._diagnoser.get_kind(best)
        return None
