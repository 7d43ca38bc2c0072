"""Online estimates of the *dependence* of scores: their long-run variance over their variance.

That ratio is the number of units that carry the evidence of one independent unit: 1 for
independent scores, and about the run length for scores that repeat. The serial estimate uses
differences of batch sums. The group estimate uses the variance between interleaved sources or
segments. A shift in the mean cancels in both, so that drift is not mistaken for dependence.
"""

import numpy as np

from calibrant.kernels.arrays import Struct, Structs
from calibrant.kernels.jit import inline

#: The units in a block. Alarms change only between blocks, whatever the request boundaries are.
BLOCK_SIZE = 16
#: Batch size k, for k below this count, is 2**k blocks.
BATCH_SIZE_COUNT = 12
#: Batch sizes up to this index give the short-range estimate. Those from this index up are frozen
#: during an alarm, because the start and end of a drift resemble long-range dependence.
_SHORT_RANGE_INDEX = 4
_BATCH_DECAY = 31 / 32
_GROUP_DECAY = 255 / 256

#: The statistics of one batch size. The last three are decayed sums over pairs of batches.
BATCH_SUMS = np.dtype(
    [
        ("previous_score_sum", "f4"),
        ("previous_square_sum", "f4"),
        ("squared_differences", "f4"),  # between the score sums of consecutive batches
        ("expected_differences", "f4"),  # the expectation of that under independence
        ("batch_count", "f4"),
    ]
)

#: Decayed sums over the units of one group, which is a source or a segment.
GROUP_SUMS = np.dtype([("score_sum", "f8"), ("square_sum", "f8"), ("unit_count", "f8")])

#: Sums over all the groups' `GROUP_SUMS`.
GROUP_MOMENTS = np.dtype(
    [
        ("squared_score_sums", "f8"),  # of score_sum ** 2
        ("cross_products", "f8"),  # of score_sum * unit_count
        ("squared_unit_counts", "f8"),  # of unit_count ** 2
        ("square_sums", "f8"),  # of square_sum
    ]
)


@inline
def update_batch_sums(
    batch_sums: Structs,
    block_count: int,
    score_sum: float,
    square_sum: float,
    expected_dependence: float,
    is_alarm_active: bool,
) -> None:
    """Add a block, and every longer batch that it completes.

    Args:
        batch_sums: The `BATCH_SUMS` of each batch size.
        block_count: The number of blocks so far, including this one.
        score_sum: The sum of the block's scores.
        square_sum: The sum of their squares.
        expected_dependence: A squared difference is clipped at 6 times its expectation under this
            dependence, which bounds the effect of a change point.
        is_alarm_active: Whether to freeze the statistics of long batches.
    """
    for k in range(BATCH_SIZE_COUNT):
        sums = batch_sums[k]
        if block_count >> k > 1 and not (is_alarm_active and k >= _SHORT_RANGE_INDEX):
            expected = square_sum + sums.previous_square_sum
            squared_difference = min(
                (score_sum - sums.previous_score_sum) ** 2, 6 * expected_dependence * expected
            )
            sums.squared_differences = _BATCH_DECAY * sums.squared_differences + squared_difference
            sums.expected_differences = _BATCH_DECAY * sums.expected_differences + expected
            sums.batch_count = _BATCH_DECAY * sums.batch_count + 1
        pair_score_sum = score_sum + sums.previous_score_sum
        pair_square_sum = square_sum + sums.previous_square_sum
        sums.previous_score_sum, sums.previous_square_sum = score_sum, square_sum
        if (block_count >> k) & 1:  # the first half of the next larger batch
            break
        score_sum, square_sum = pair_score_sum, pair_square_sum


@inline
def estimate_serial_dependence(batch_sums: Structs, prior_count: float) -> tuple[float, float]:
    """Return the dependence within 256 units, and at any observable range.

    Each batch size with a higher variance ratio raises the estimate towards that ratio, halfway
    if it has `prior_count` batches. Batches far longer than the dependence only add noise.
    """
    dependence = short_range_dependence = 1.0
    for k in range(BATCH_SIZE_COUNT):
        sums = batch_sums[k]
        if BLOCK_SIZE << k > max(2048.0, 64 * dependence):
            break
        if sums.squared_differences > dependence * sums.expected_differences > 0:
            weight = sums.batch_count / (sums.batch_count + prior_count)
            ratio = sums.squared_differences / sums.expected_differences
            dependence += (ratio - dependence) * weight
        if k <= _SHORT_RANGE_INDEX:
            short_range_dependence = dependence
    return short_range_dependence, dependence


@inline
def update_group_sums(moments: Struct, group: Struct, score: float) -> None:
    """Add `score` to one group's `GROUP_SUMS`, and update the `GROUP_MOMENTS` to match."""
    score_sum = _GROUP_DECAY * group.score_sum + score
    unit_count = _GROUP_DECAY * group.unit_count + 1
    square_sum = _GROUP_DECAY**2 * group.square_sum + score * score
    moments.squared_score_sums += score_sum * score_sum - group.score_sum * group.score_sum
    moments.cross_products += score_sum * unit_count - group.score_sum * group.unit_count
    moments.squared_unit_counts += unit_count * unit_count - group.unit_count * group.unit_count
    moments.square_sums += square_sum - group.square_sum
    group.score_sum, group.unit_count, group.square_sum = score_sum, unit_count, square_sum


@inline
def estimate_group_dependence(moments: Struct) -> float:
    """Return the variance between the groups' sums, over its expectation under independence."""
    if moments.square_sums < 1e-6:
        return 1.0
    explained_by_mean = moments.cross_products**2 / moments.squared_unit_counts
    return float(max(1.0, (moments.squared_score_sums - explained_by_mean) / moments.square_sums))


def decay_group_sums(moments: Structs, groups: Structs) -> None:
    """Halve the weight of every past score, so that a group that has stopped loses influence."""
    groups["score_sum"] /= 2
    groups["unit_count"] /= 2
    groups["square_sum"] /= 4
    for name in GROUP_MOMENTS.names or ():
        moments[name] /= 4
