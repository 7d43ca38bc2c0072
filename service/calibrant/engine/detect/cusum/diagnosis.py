"""Reads the charts to decide what is wrong, where, and which check explains it best."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant.engine.detect.cusum.chart_set import Alarm, ChartSet
from calibrant.engine.detect.cusum.checks import (
    Check,
    CoverageCheck,
    ScaleCheck,
    TemperatureCheck,
)
from calibrant.engine.detect.cusum.update import OVERALL
from calibrant.engine.detect.signals import (
    Evidence,
    ForecastBias,
    HighEce,
    Signal,
    StaleFactor,
)
from calibrant.report import AlertKind, SegmentStatus
from calibrant.stats.cusum import UP

#: A brief ranking includes at most this many firing segments.
_MAX_BRIEF_FIRING_SEGMENTS = 20
#: Once another chart has fired, a chart at this level is rarely there by chance.
_CANDIDATE_LEVEL = 0.5
#: A drift is local if at most the first fraction of units has at least the second fraction of it.
_MAX_LOCAL_UNIT_SHARE, _MIN_LOCAL_DRIFT_SHARE = 0.6, 0.75

#: The active alarms by kind. The ECE limit has no chart, so the list for `high_ece` may be empty.
type AlarmsByKind = dict[AlertKind, list[Alarm]]


class Diagnoser:
    """Read-only queries on `charts`, whose alarms index into `checks`."""

    def __init__(self, checks: Sequence[Check], charts: ChartSet) -> None:
        self._checks, self._charts = checks, charts

    def get_kind(self, alarm: Alarm) -> AlertKind:
        return self._checks[alarm.check].kind

    def group_alarms(self) -> AlarmsByKind:
        by_kind: AlarmsByKind = {}
        for alarm in self._charts.list_active_alarms():
            by_kind.setdefault(self.get_kind(alarm), []).append(alarm)
        if self._charts.header["is_ece_high"]:
            by_kind.setdefault("high_ece", [])
        return by_kind

    def count_overall_units(self, kind: AlertKind) -> int | None:
        """Return how many units the overall alarm of `kind` rests on, if there is one."""
        alarms = [alarm for alarm in self.group_alarms().get(kind, ()) if alarm.scope == OVERALL]
        best = max(alarms, key=self._compute_gain, default=None)
        return int(self._charts.get_leading_chart(best)["unit_count"]) if best else None

    def find_best_explanation(self, scope: int) -> Alarm | None:
        """Return the active or nearly active alarm of `scope` whose correction gains most."""
        candidates = self._charts.list_alarms_above(scope, _CANDIDATE_LEVEL)
        return max(candidates, key=self._compute_gain, default=None)

    def build_signal(
        self, alarms: AlarmsByKind, kind: AlertKind, primary: AlertKind | None, ece_limit: float
    ) -> Signal:
        """Describe `kind` by its alarm with the highest gain. `primary` is the primary kind."""
        ranked = sorted(alarms[kind], key=self._compute_gain, reverse=True)
        overall = next((alarm for alarm in ranked if alarm.scope == OVERALL), None)
        local = [alarm for alarm in ranked if alarm.scope != OVERALL]
        main = local[0] if local and not self._is_widespread(overall, local) else overall
        scope = main.scope if main else OVERALL
        cause = None
        if primary and primary != kind:
            shares_units = any(alarm.scope in (scope, OVERALL) for alarm in alarms[primary])
            cause = primary if shares_units else None
        if main is None:
            header = self._charts.header
            high_ece = HighEce(ece=header["ece"], limit=ece_limit)
            since = float(header["ece_start_ts"])
            return Signal(kind, high_ece, kind == primary, since=since, possible_cause=cause)

        evidence, suspect = self._build_evidence(main), None
        if isinstance(self._checks[main.check], ScaleCheck):
            assert isinstance(evidence, StaleFactor)
            evidence = replace(evidence, mean_residual=self._find_mean_residual(scope))
        elif kind != "stale_temperature":
            suspect = self._find_temperature_suspect(scope)
        return Signal(
            kind,
            evidence,
            is_primary=kind == primary,
            is_overall=scope == OVERALL,
            segments=tuple(dict.fromkeys(self._charts.get_segment(alarm.scope) for alarm in local)),
            since=float(self._charts.get_leading_chart(main)["start_ts"]),
            possible_cause=cause,
            temperature_suspect=suspect,
        )

    def rank_segments(self, limit: int, *, brief: bool) -> dict[int, SegmentStatus]:
        """See `DetectorSet.rank_segments`."""
        kinds: dict[int, set[AlertKind]] = {}
        for alarm in self._charts.list_active_alarms():
            kinds.setdefault(alarm.scope, set()).add(self.get_kind(alarm))
        scopes, pressures, z_scores = self._charts.summarize_segments()
        is_firing = np.isin(scopes, list(kinds))
        max_firing = _MAX_BRIEF_FIRING_SEGMENTS if brief else len(scopes)
        count = max(limit, min(int(is_firing.sum()), max_firing))
        order = np.lexsort((-z_scores, -pressures, ~is_firing))[:count]
        statuses = {}
        for scope, pressure in zip(scopes[order].tolist(), pressures[order].tolist(), strict=True):
            unit_count = self._charts.get_unit_count(scope)
            status = SegmentStatus(
                n=unit_count, pressure=pressure, firing=sorted(kinds.get(scope, ()))
            )
            if not brief:
                self._add_estimate(status, scope)
            statuses[self._charts.get_segment(scope)] = status
        return statuses

    def _compute_gain(self, alarm: Alarm) -> float:
        return self._checks[alarm.check].compute_gain(self._charts.get_leading_chart(alarm))

    def _build_evidence(self, alarm: Alarm) -> Evidence:
        dependence = self._charts.get_check_state(alarm.scope, alarm.check)["dependence"]
        sums = self._charts.get_leading_chart(alarm)
        return self._checks[alarm.check].build_evidence(sums, alarm.direction == UP, dependence)

    def _is_widespread(self, overall: Alarm | None, local: list[Alarm]) -> bool:
        """Return whether the `overall` alarm is active and not explained by the `local` ones."""
        if overall is None:
            return False
        unit_counts = self._charts.scopes["unit_count"]
        share = explained = 0.0
        for alarm in local:
            if (alarm.check, alarm.direction) == (overall.check, overall.direction):
                own_share = unit_counts[alarm.scope] / unit_counts[OVERALL]
                share += own_share
                explained += own_share * self._compute_mean_score(alarm)
        drift_share = explained / self._compute_mean_score(overall)
        return share > _MAX_LOCAL_UNIT_SHARE or drift_share < _MIN_LOCAL_DRIFT_SHARE

    def _compute_mean_score(self, alarm: Alarm) -> float:
        sums = self._charts.get_leading_chart(alarm)
        return float(sums["score_sum"] / sums["unit_count"]) or 1e-9

    def _find_temperature_suspect(self, scope: int) -> StaleFactor | None:
        """A stale temperature also skews class frequencies, and its own chart may fire later."""
        best = self.find_best_explanation(scope)
        evidence = self._build_evidence(best) if best else None
        if isinstance(evidence, StaleFactor) and evidence.name == "temperature":
            return evidence
        return None

    def _find_mean_residual(self, scope: int) -> float | None:
        """A bias also inflates the best scale, so report it even if its chart has not fired."""
        for alarm in self._charts.list_alarms_above(scope, _CANDIDATE_LEVEL):
            if isinstance(evidence := self._build_evidence(alarm), ForecastBias):
                return evidence.mean_residual
        return None

    def _add_estimate(self, status: SegmentStatus, scope: int) -> None:
        """Add the first check's estimate, from the drift's units if it fires, else recent ones."""
        check, sums = self._checks[0], self._charts.get_check_state(scope, 0)
        if check.kind in status["firing"]:
            candidates = self._charts.list_alarms_above(scope, 1e-9)
            alarms = [alarm for alarm in candidates if self.get_kind(alarm) == check.kind]
            highest = max(alarms, key=self._charts.get_level)
            check, sums = self._checks[highest.check], self._charts.get_leading_chart(highest)
        if isinstance(check, TemperatureCheck):
            status["best_temperature"] = check.estimate_factor(sums)
        elif isinstance(check, ScaleCheck):
            status["best_scale"] = check.estimate_factor(sums)
        elif isinstance(check, CoverageCheck):
            status["coverage"] = check.estimate_coverage(sums)
