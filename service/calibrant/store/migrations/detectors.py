"""Migrations of the parts `detectors`, `cusum` and `shift`."""

import numpy as np

from calibrant.engine.state import State
from calibrant.kernels.arrays import Structs
from calibrant.store.migrations.fields import rename_fields

_DETECTORS_RENAMES_1 = {
    "no_data.counts": "row_counts",
    "no_data.heard": "last_seen",
    "no_data.silent": "stopped_streams",
}
_CUSUM_RENAMES_1 = {
    "panel": "check_set",
    "absence": "inactivity",
    "absence._heard": "last_activity",
    "banks": "charts",
    "banks.heads": "header",
    "banks.heads.segments": "segment_count",
    "banks.heads.calm": "independent_unit_count",
    "banks.heads.stop_at": "next_evaluation_unit",
    "banks.heads.busy_until": "min_evaluation_unit",
    "banks.heads.ece_groups": "ece_group_count",
    "banks.heads.ece_since": "ece_start_ts",
    "banks.heads.ece_high": "is_ece_high",
    "banks.heads.split": "has_segment_scopes",
    "banks.heads.woven": "is_grouping_used",
    "banks.heads.changed": "has_changed",
    "banks.banks": "scopes",
    "banks.banks.units": "unit_count",
    "banks.banks.steps": "step_count",
    "banks.banks.born": "restarted_at_unit",
    "banks.banks.leans": "block_expected_outcomes",
    "banks.banks.mean_lean": "mean_expected_outcome",
    "banks.banks.between": "between_block_squares",
    "banks.banks.within": "within_block_squares",
    "banks.banks.position": "previous_logit_summary",
    "banks.banks.travel": "variation",
    "banks.banks.last_travel": "previous_variation",
    "banks.banks.usual_travel": "mean_variation",
    "banks.banks.reach": "magnitude",
    "banks.banks.last_reach": "previous_magnitude",
    "banks.banks.usual_reach": "mean_magnitude",
    "banks.banks.slopes": "block_gradients",
    "banks.banks.source": "first_source",
    "banks.banks.mixed": "has_multiple_sources",
    "banks.gauges": "checks",
    "banks.gauges.block_total": "block_score_sum",
    "banks.gauges.block_squares": "block_square_sum",
    "banks.gauges.block_information": "block_information_sum",
    "banks.gauges.block_observed": "block_observed_sum",
    "banks.gauges.short": "short_range_dependence",
    "banks.gauges.serial": "serial_dependence",
    "banks.gauges.usual": "mean_serial_dependence",
    "banks.gauges.across": "group_dependence",
    "banks.gauges.units": "unit_count",
    "banks.gauges.total": "score_sum",
    "banks.gauges.information": "information_sum",
    "banks.gauges.observed": "observed_sum",
    "banks.gauges.slopes": "gradients",
    "banks.gauges.on": "is_active",
    "banks.gauges.opener": "trigger_chart",
    "banks.levels": "batch_sums",
    "banks.levels.total": "previous_score_sum",
    "banks.levels.squares": "previous_square_sum",
    "banks.levels.spread": "squared_differences",
    "banks.levels.expected": "expected_differences",
    "banks.levels.batches": "batch_count",
    "banks.charts.gate": "lagged_level",
    "banks.charts.since": "start_ts",
    "banks.charts.units": "unit_count",
    "banks.charts.total": "score_sum",
    "banks.charts.information": "information_sum",
    "banks.charts.observed": "observed_sum",
    "banks.charts.slopes": "gradients",
    "banks.braids": "group_moments",
    "banks.braids.power": "squared_score_sums",
    "banks.braids.cross": "cross_products",
    "banks.braids.weight": "squared_unit_counts",
    "banks.braids.squares": "square_sums",
    "banks.strands": "group_sums",
    "banks.strands.total": "score_sum",
    "banks.strands.squares": "square_sum",
    "banks.strands.units": "unit_count",
    "banks.residuals": "ece_residuals",
    "banks.counts": "ece_counts",
    "banks.fade_at": "next_decay_unit",
}
#: Only the checks for classes have state.
_CLASS_CHECKS_RENAMES_1 = {"panel._overlap": "regression"}
_SHIFT_RENAMES_1 = {
    "_means": "state",
    "_means.units": "unit_count",
    "_means.total": "block_mean",
    "_means.squares": "block_mean_square",
    "_means.first": "first_means",
    "_means.first_squares": "first_mean_squares",
    "_means.latest": "latest_means",
    "_means.starts": "latest_start_ts",
    "_means.baseline": "baseline_mean",
    "_means.present": "current_mean",
    "_means.patience": "min_exceedance_count",
    "_means.looks": "exceedance_count",
    "_means.shifted": "is_active",
}


def upgrade_detectors_1(state: State) -> State:
    return dict(rename_fields(state, _DETECTORS_RENAMES_1))


def upgrade_cusum_1(state: State) -> State:
    renames = _CUSUM_RENAMES_1 | (_CLASS_CHECKS_RENAMES_1 if state["panel"] else {})
    return dict(rename_fields(state, renames))


def upgrade_shift_1(state: State) -> State:
    return dict(rename_fields(state, _SHIFT_RENAMES_1))


def upgrade_cusum_2(state: State) -> State:
    """Widen the temperature grid, and for numbers append the check of zero-spread forecasts."""
    charts = dict(state["charts"])
    charts["checks"] = _widen_grid(charts["checks"], "gradients", ("observed_bound", "f8"))
    charts["charts"] = _widen_grid(charts["charts"], "gradients")
    charts["scopes"] = _widen_grid(charts["scopes"], "block_gradients")
    if "regression" in state["check_set"]:
        return state | {"charts": charts}
    check_count = charts["group_moments"].shape[1]
    scope_stops = list(range(check_count, len(charts["checks"]) + 1, check_count))
    for name in ("checks", "batch_sums", "charts"):
        charts[name] = np.insert(charts[name], scope_stops, np.zeros((), charts[name].dtype), 0)
    for name in ("group_moments", "group_sums"):
        charts[name] = np.insert(charts[name], [check_count], np.zeros((), charts[name].dtype), -1)
    return state | {"charts": charts}


def _widen_grid(array: Structs, grid_name: str, *new_fields: tuple[str, str]) -> Structs:
    """Repeat the field `grid_name`'s end values twice on each side, and add zero `new_fields`."""
    fields = {name: array[name] for name in array.dtype.names or ()}
    fields[grid_name] = fields[grid_name][..., np.arange(-2, 12).clip(0, 9)]
    dtype = [(name, value.dtype, value.shape[array.ndim :]) for name, value in fields.items()]
    widened = np.zeros(array.shape, [*dtype, *new_fields])
    for name, value in fields.items():
        widened[name] = value
    return widened
