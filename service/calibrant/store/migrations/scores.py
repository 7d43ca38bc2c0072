"""Migrations of the part `scores`."""

import numpy as np
from numpy.lib.recfunctions import append_fields

from calibrant.engine.state import State
from calibrant.store.migrations.fields import rename_fields
from calibrant.store.migrations.number_sums import upgrade_number_sums_2

_HISTORY_RENAMES_1 = {
    "stretches": "metadata",
    "stretches.place": "block_index",
    "count": "row_count",
    "stride": "blocks_per_row",
    "filled": "open_block_count",
}
_RING_RENAMES_1 = {"count": "added_count", "units": "metadata", "units.pooled": "is_pooled"}
_RENAMES_1 = {
    "blocks.cursor": "state",
    "blocks.cursor.units": "unit_count",
    "blocks.cursor.placed": "units_since_reset",
    "blocks.cursor.count": "row_count",
    "blocks.cursor.newest": "newest_index",
    "blocks.cursor.newest_at": "newest_record_time",
    "blocks.cursor.settled": "inlier_count",
    "blocks.cursor.missed": "outlier_count",
    "blocks.cursor.shift": "index_offset",
    "blocks.blocks": "metadata",
    "blocks.blocks.place": "block_index",
    "blocks.retired": "evicted_sums",
    "blocks.total": "total_history",
    "blocks.history": "lifetime_history",
    **{f"blocks.total.{old}": new for old, new in _HISTORY_RENAMES_1.items()},
    **{f"blocks.history.{old}": new for old, new in _HISTORY_RENAMES_1.items()},
    **{f"in_window.{old}": new for old, new in _RING_RENAMES_1.items()},
    **{f"recent.{old}": new for old, new in _RING_RENAMES_1.items()},
    "in_window": "window_units",
    "recent": "recent_units",
    "trail": "factor_trend",
    "trail_step": "trend_interval",
    "last_scored": "last_scored_at",
}


def upgrade_scores_1(state: State) -> State:
    return dict(rename_fields(state, _RENAMES_1))


def upgrade_scores_2(state: State) -> State:
    """Version 2 added units when they were scored, so none is held, and it kept no sample."""
    state = upgrade_number_sums_2(state)
    blocks, old = dict(state["blocks"]), state["blocks"]["state"]
    blocks |= _add_last_units(blocks)
    for name in ("total_history", "lifetime_history"):
        blocks[name] = blocks[name] | _add_last_units(blocks[name])
    renames = {"newest_ts": "last_ts", "newest_record_time": "last_record_time"}
    index = np.where(old["units_since_reset"], old["newest_index"], -(2**61))
    blocks["state"] = append_fields(
        rename_fields(old, renames),
        ("confirmed_index", "latest_index", "vote_count", "unconfirmed_count"),
        (index, index, 0 * index, 0 * index),
        usemask=False,
    )
    blocks["state"]["newest_index"] = index
    blocks["votes"] = np.zeros((2, 100), np.int64)
    blocks["dropped_sums"] = np.zeros_like(blocks["evicted_sums"])
    unit_fields = [("number", "i8"), ("ts", "f8"), ("outcome", "f8"), ("is_logit", "?")]
    values = np.zeros((0, state["recent_units"]["values"].shape[1]))
    return {name: state[name] for name in ("window_units", "recent_units", "last_scored_at")} | {
        "blocks": blocks,
        "sample": {"level": 0, "count": 0, "units": np.zeros(0, unit_fields), "values": values},
        "is_held": np.zeros(0, np.bool_),
    }


def _add_last_units(table: State) -> State:
    """Give each row of metadata a `last_unit`, as if its units were consecutive."""
    metadata, counts = table["metadata"], table["sums"][:, 0].astype(np.int64)
    last_units = metadata["first_unit"] - 1
    last_units[: len(counts)] += counts[: len(metadata)]
    return {"metadata": append_fields(metadata, "last_unit", last_units, usemask=False)}
