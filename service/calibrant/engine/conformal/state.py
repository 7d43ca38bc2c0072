"""The arrays that `ConformalPredictor` stores and the update kernel modifies.

The first `SCORE_KIND_COUNT` streams are shared, one for each kind of score: they learn from all
segments, and answer for each one that has too few scores of its own. A segment gets its own stream
for a kind with its first score of that kind.
"""

from typing import NamedTuple

import numpy as np

from calibrant.engine.conformal.nonconformity import SCORE_KIND_COUNT
from calibrant.kernels.arrays import Floats, Int32s, Structs

CONTROL = np.dtype(
    [
        ("generation", "i8"),  # incremented whenever the thresholds restart
        ("min_counted_generation", "i8"),  # earlier ones had another target coverage or method
        ("stream_count", "i8"),  # streams in use
        ("max_stream_count", "i8"),  # streams from this index on have no thresholds of their own
        ("abstain_threshold", "f8"),  # a unit abstains if its uncertainty is above this
        # If not 0, `uncertainty_window` is filling, and its value of this rank (from 1) will
        # become `abstain_threshold`.
        ("freeze_rank", "i8"),
        ("uncertainty_count", "i8"),  # values in `uncertainty_window`
        # Whether the forecasts state no uncertainty, so the conformal interval's width is used.
        ("is_width_uncertainty", "?"),
    ],
    align=True,
)

#: Sums over scored units.
COVERAGE_SUMS = np.dtype(
    [
        ("unit_count", "i8"),
        ("informative_count", "i8"),  # units that were issued a finite threshold
        ("covered_count", "i8"),  # of those
        ("bounded_count", "i8"),  # those with an answer of finite size; the rest sum only these
        ("size", "f8"),  # the classes in the set, or the width of the interval
        ("miss_distance", "f8"),  # from the interval to an outcome outside it
    ]
)

#: `error` sums over the `error_count` units whose error is finite.
ABSTENTION_SUMS = np.dtype([("unit_count", "i8"), ("error_count", "i8"), ("error", "f8")])

SEGMENT = np.dtype(
    [
        ("informative_count", "i8"),  # the segment's part of `COVERAGE_SUMS`
        ("covered_count", "i8"),
        ("stream_indexes", "i8", SCORE_KIND_COUNT),  # by kind of score; 0 if it has no stream
    ]
)


class ConformalState(NamedTuple):
    """The state as one kernel argument. A struct with no shape given is an array of one."""

    config: Structs  # `conformal.CONFIG`
    control: Structs  # `CONTROL`
    streams: Structs  # `conformal.STREAM`, shape (streams,)
    ensembles: Structs  # `TRACKER_ENSEMBLE`, shape (streams, sides)
    windows: Floats  # shape (streams, 2, window size); see `insert_into_window`
    snapshot_by_stream: Int32s  # the snapshot index that each stream currently issues
    segments: Structs  # `SEGMENT`, shape (segments,)
    pool: Structs  # `POOL`
    snapshots: Structs  # `THRESHOLD_SNAPSHOT`, shape (snapshots,)
    thresholds: Structs  # `THRESHOLD`, shape (snapshots, sides); row 0 is scratch space
    snapshot_by_slot: Int32s  # the snapshot index of each pending unit
    uncertainty_window: Floats  # shape (2, window size)
    coverage_sums: Structs  # `COVERAGE_SUMS`
    abstention_sums: Structs  # `ABSTENTION_SUMS` of the kept units, then of the rejected ones
