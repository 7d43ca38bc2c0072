"""A pool of reference-counted snapshots of the thresholds that were issued.

A unit is evaluated by the thresholds that answered it, so those are kept until it is scored or
expires. A pending unit stores only the index of a snapshot, which it shares with the units that
got the same thresholds. Index 0 is never allocated, and means no snapshot.
"""

import numpy as np

from calibrant.kernels.arrays import Struct, Structs
from calibrant.kernels.jit import inline

#: The conformal thresholds themselves are in the same row of `ConformalState.thresholds`.
THRESHOLD_SNAPSHOT = np.dtype(
    [
        ("score_count", "i8"),  # the stream's, when the snapshot was taken
        ("abstain_threshold", "f8"),
        ("stream_index", "i4"),
        ("reference_count", "i4"),  # in a free snapshot, the next index of the free list
        ("generation", "i4"),  # see `state.CONTROL`
        ("is_tracked", "?"),  # whether trackers computed the thresholds
    ],
    align=True,
)

POOL = np.dtype(
    [
        ("max_index", "i8"),  # the highest index ever allocated
        ("live_count", "i8"),
        ("free_list_head", "i8"),  # 0 if the free list is empty
    ]
)


@inline
def allocate_snapshot(pool: Struct, snapshots: Structs) -> int:
    """Return the index of a snapshot with one reference.

    Requires ``pool.live_count + 1 < len(snapshots)``.
    """
    index = int(pool.free_list_head)
    if index:
        pool.free_list_head = snapshots[index].reference_count
    else:
        pool.max_index += 1
        index = pool.max_index
    pool.live_count += 1
    snapshots[index].reference_count = 1
    return index


@inline
def release_snapshot(pool: Struct, snapshot: Struct, index: int) -> None:
    """Drop a reference to `snapshot`, and free it if that was the last. Ignores `index` 0."""
    if index:
        snapshot.reference_count -= 1
        if not snapshot.reference_count:
            snapshot.reference_count = pool.free_list_head
            pool.free_list_head = index
            pool.live_count -= 1


@inline
def get_refresh_interval(pool: Struct, mean_delay: float) -> int:
    """Return the number of scores after which a stream must take a new snapshot.

    Staleness of 1/32 of the delay has no measurable cost, and avoids one snapshot per unit. The
    last term limits memory when most outcomes never arrive.
    """
    return 1 + int(mean_delay / 32) + int(pool.live_count / 16_384) ** 2
