"""Migrations of the part `conformal`."""

from typing import Any

import numpy as np
from numpy.lib.recfunctions import assign_fields_by_name

from calibrant.engine.state import State
from calibrant.kernels.arrays import Structs
from calibrant.store.migrations.fields import rename_fields

_RENAMES_1 = {
    "rule": "config",
    "rule.numerator": "coverage_numerator",
    "rule.denominator": "coverage_denominator",
    "rule.miss": "miss_rate",
    "rule.step": "aci_step",
    "rule.enough": "min_score_count",
    "rule.window": "window_size",
    "desk": "control",
    "desk.counted_from": "min_counted_generation",
    "desk.own_streams": "max_stream_count",
    "desk.limit": "abstain_threshold",
    "desk.doubts": "uncertainty_count",
    "desk.by_width": "is_width_uncertainty",
    "streams.seen": "score_count",
    "streams.taken": "inserted_count",
    "streams.delay": "mean_delay",
    "streams.delays": "delay_count",
    "streams.longest": "max_time_constant",
    "streams.shift": "aci_offset",
    "streams.frozen": "split_threshold",
    "streams.last": "last_score",
    "streams.repeats": "repeat_count",
    "streams.settled": "is_initialized",
    "trackers": "ensembles",
    "trackers.multiple": "multiplier",
    "trackers.least_spread": "min_spread",
    "trackers.ledger": "excess_misses",
    "counters": "stream_info",
    "counters.n": "unit_count",
    "counters.covered": "covered_count",
    "counters.ticket": "snapshot_index",
    "pool.made": "max_index",
    "pool.live": "live_count",
    "pool.free": "free_list_head",
    "tickets": "snapshots",
    "tickets.seen": "score_count",
    "tickets.limit": "abstain_threshold",
    "tickets.stream": "stream_index",
    "tickets.holders": "reference_count",
    "tickets.tracked": "is_tracked",
    "issues": "thresholds",
    "issues.threshold": "value",
    "issues.proposal": "quantile",
    "held": "snapshot_by_slot",
    "doubts": "uncertainty_window",
    "tally": "coverage_sums",
    "tally.n": "unit_count",
    "tally.covered": "covered_count",
    "tally.bounded": "bounded_count",
    "tally.outside": "miss_distance",
    "verdicts": "abstention_sums",
    "verdicts.n": "unit_count",
    "scored_by": "score_calibration",
}


def upgrade_conformal_1(state: State) -> State:
    return dict(rename_fields(state, _RENAMES_1))


def upgrade_conformal_2(state: State) -> State:
    """Insert shared streams 1 and 2 for two new kinds of score, and index the segments' streams.

    Version 2 counted an answer with an infinite threshold as covered. Those are subtracted where
    their number was stored, which is only for all the intervals of a monitor together.
    """
    info, sums, abstention = state["stream_info"], state["coverage_sums"], state["abstention_sums"]
    names = ("streams", "ensembles", "windows")
    streams, ensembles, windows, snapshot_by_stream = (
        np.insert(array, [1, 1], np.zeros((), array.dtype), axis=0)
        for array in (*(state[name] for name in names), info["snapshot_index"])
    )
    side_counts = np.full(len(streams), ensembles.shape[1], np.int8)
    side_counts[2] = 1
    snapshots = state["snapshots"].copy()
    snapshots["stream_index"][snapshots["stream_index"] > 0] += 2
    control = _add_field(state["control"], "stream_count", np.array([len(streams)]))
    control["max_stream_count"] += 2
    segments = np.zeros(
        len(info) - 1,
        [("informative_count", "i8"), ("covered_count", "i8"), ("stream_indexes", "i8", 3)],
    )
    segments["informative_count"] = info["unit_count"][1:]
    segments["covered_count"] = info["covered_count"][1:]
    segments["stream_indexes"][:, 0] = np.arange(3, len(streams))
    sums = _add_field(sums, "informative_count", sums["bounded_count"])
    sums["covered_count"] -= sums["unit_count"] - sums["bounded_count"]
    return {name: value for name, value in state.items() if name != "stream_info"} | {
        "control": control,
        "streams": _add_field(streams, "side_count", side_counts),
        "ensembles": ensembles,
        "windows": windows,
        "snapshot_by_stream": snapshot_by_stream.astype(np.int32),
        "segments": segments,
        "snapshots": snapshots,
        "coverage_sums": sums,
        "abstention_sums": _add_field(abstention, "error_count", abstention["unit_count"]),
    }


def _add_field(array: Structs, name: str, values: np.ndarray[Any, Any]) -> Structs:
    fields = [(field, array.dtype[field]) for field in array.dtype.names or ()]
    extended = np.zeros(array.shape, [*fields, (name, values.dtype)])
    assign_fields_by_name(extended, array)
    extended[name] = values
    return extended
