"""Decides which block a unit belongs to, and at which block a window that is cut by time ends.

The rule is a majority vote on recent units' block indexes, because any one `ts` may be wrong. Old
blocks are evicted only behind the median of `VOTE_COUNT` units. Until then the window is a view,
which follows the median of the last three, and so moves at once and can move back.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Int64s, Struct
from calibrant.kernels.jit import inline

VOTE_COUNT = 100
#: A leap to more than this many seconds after the record time is not a gap in the data.
_MAX_CLOCK_SKEW = 86_400.0
#: Lower than any block index.
NO_INDEX = -(2**61)

WINDOW_STATE = np.dtype(
    [
        ("unit_count", "i8"),  # in the monitor's lifetime
        ("units_since_reset", "i8"),  # since the window was last emptied
        ("row_count", "i8"),  # the rows of the metadata and sums that are in use
        ("deployed", "f8"),  # see `BLOCK_METADATA`
        ("confirmed_index", "i8"),  # the window ends at or after this block
        # The other fields apply only to a window that is cut by time.
        ("latest_index", "i8"),  # the median of the last three votes
        ("newest_index", "i8"),  # the highest vote
        ("vote_count", "i8"),
        ("unconfirmed_count", "i8"),  # at least the blocks a whole window after `confirmed_index`
        ("last_ts", "f8"),  # of the last unit that voted
        ("last_record_time", "f8"),
        ("inlier_count", "i8"),  # votes since the stream last leapt by a whole window
        ("outlier_count", "i8"),  # consecutive units that could not vote
        ("index_offset", "i8"),  # keeps block indexes increasing after a move back in time
    ]
)


@inline
def vote_for_block(
    state: Struct, votes: Int64s, ts: float, block_duration: float, block_count: int, now: float
) -> int:
    """Return the block index of `ts`, or `NO_INDEX` if it is before the window or in the future.

    Row 0 of `votes` is a ring of the last `VOTE_COUNT` indexes, and row 1 is working memory.
    """
    index = int(math.floor(ts / block_duration) + state["index_offset"])
    gap, elapsed = ts - state["last_ts"], now - state["last_record_time"]
    is_future = (
        now > 0  # a replay has no clock
        and state["units_since_reset"] > 0
        and state["last_ts"] <= now + _MAX_CLOCK_SKEW < ts
        and gap >= block_count * block_duration
    )
    if is_future or index <= state["confirmed_index"] - block_count:
        state["outlier_count"] += 1
        support = min(state["inlier_count"], VOTE_COUNT) if is_future else state["inlier_count"]
        if state["outlier_count"] <= VOTE_COUNT * support:
            return NO_INDEX
        # The window itself is at a wrong time. Renumber the blocks so that `ts` starts a new one.
        state["index_offset"] += state["newest_index"] + block_count - index
        index = state["confirmed_index"] = state["newest_index"] + block_count
        state["vote_count"] = state["inlier_count"] = 0

    count = state["vote_count"]
    first, second = votes[0, (count - 2) % VOTE_COUNT], votes[0, (count - 1) % VOTE_COUNT]
    votes[0, count % VOTE_COUNT] = index
    if state["units_since_reset"] and abs(gap - elapsed) < block_duration <= elapsed:
        state["latest_index"] = index  # the record time confirms the gap
    elif count >= 2:
        state["latest_index"] = max(min(first, second), min(max(first, second), index))
    state["vote_count"], state["outlier_count"] = count + 1, 0
    is_leap = index >= state["newest_index"] + block_count
    state["inlier_count"] = 1 if is_leap else state["inlier_count"] + 1
    state["newest_index"] = max(state["newest_index"], index)
    state["last_ts"], state["last_record_time"] = ts, now
    if state["vote_count"] % VOTE_COUNT == 0:
        _confirm_median(state, votes)
    return index


@inline
def _confirm_median(state: Struct, votes: Int64s) -> None:
    ordered = votes[1]
    for i in range(VOTE_COUNT):  # an insertion sort, because the votes are almost in order
        j = i
        while j > 0 and ordered[j - 1] > votes[0, i]:
            ordered[j] = ordered[j - 1]
            j -= 1
        ordered[j] = votes[0, i]
    state["confirmed_index"] = max(state["confirmed_index"], ordered[VOTE_COUNT // 2])


def find_window_end(state: Struct, votes: Int64s, indexes: Int64s, block_count: int) -> int:
    """Return the index of the window's last block. `indexes` are those of all blocks, ascending.

    From the highest of the medians, the window extends over every gap that is usual in the stream.
    """
    end = max(state["confirmed_index"], state["latest_index"])
    if vote_count := min(state["vote_count"], VOTE_COUNT):
        end = max(end, np.sort(votes[0, :vote_count])[vote_count // 2])
    stop = int(np.searchsorted(indexes, end, "right"))
    gaps = np.diff(indexes[:stop])
    usual_gap = gaps[indexes[: len(gaps)] > end - block_count].max(initial=1)
    if len(gaps) > 1:
        usual_gap = max(usual_gap, np.sort(gaps)[(len(gaps) - 1) // 2])
    for index in indexes[stop:]:
        if index - end > 2 * usual_gap:
            break
        end = index
    return int(end)
