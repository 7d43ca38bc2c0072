"""Online conformal prediction: the thresholds of one stream of nonconformity scores.

Side 0 bounds the score, and side 1 its negative. A stream with one side, as for classes, spends the
whole miss rate on side 0. These functions share their parameters:

    config      a `CONFIG`
    stream      a `STREAM`
    ensembles   the stream's `tracking.TRACKER_ENSEMBLE` for each side
    window      the stream's latest scores; see `split.insert_into_window`
    thresholds  a `tracking.THRESHOLD` for each side

A stream's thresholds are order statistics of its window until it is initialized. From then on
`tracking` uses its trackers and `split` a constant. Adaptive conformal inference (`aci`) is never
initialized: it keeps the window, and adjusts the rank.
"""

import math
from fractions import Fraction

import numpy as np

from calibrant.kernels.arrays import Floats, Struct, Structs
from calibrant.kernels.jit import inline, kernel, noinline
from calibrant.stats import tracking
from calibrant.stats.split import compute_conformal_rank, insert_into_window, select_absolute_score

METHODS = ("tracking", "split", "aci")
TRACKING, SPLIT, ACI = range(3)

_MIN_SCORE_COUNT = 100
#: The window size of `split` and `aci`, unless the target coverage needs a larger one.
_DEFAULT_WINDOW_SIZE = 1_000
_MAX_WINDOW_SIZE = 200_000
#: `mean_delay` is the exact mean of up to this many delays, and then is exponentially smoothed.
_DELAY_SMOOTHING_COUNT = 256
_STUCK_REPEAT_COUNT = 50

CONFIG = np.dtype(
    [
        ("method", "i8"),  # an index into `METHODS`
        ("coverage_numerator", "i8"),  # the target coverage, as an exact fraction
        ("coverage_denominator", "i8"),
        ("miss_rate", "f8"),  # 1 - coverage
        ("aci_step", "f8"),
        ("min_score_count", "i8"),  # see `has_enough_scores`
        ("window_size", "i8"),
    ]
)

STREAM = np.dtype(
    [
        ("score_count", "i8"),  # never reset, because delays are measured by it
        ("inserted_count", "i8"),  # scores inserted into the window since the last restart
        ("mean_delay", "f8"),
        ("delay_count", "i8"),
        ("max_time_constant", "f8"),  # the largest under which `excess_misses` accumulated
        ("aci_offset", "f8"),  # added to the target miss rate
        ("split_threshold", "f8"),
        ("last_score", "f8"),
        ("repeat_count", "i8"),  # consecutive repeats of `last_score`
        ("is_initialized", "?"),
        ("side_count", "i1"),
    ],
    align=True,
)


def build_config(method: str, coverage: float, aci_step: float, side_count: int) -> Structs:
    """Return an array of one `CONFIG`."""
    target = Fraction(str(coverage))
    count_for_finite_threshold = math.ceil(side_count / (1 - target)) - 1
    min_count = min(max(_MIN_SCORE_COUNT, count_for_finite_threshold), _MAX_WINDOW_SIZE)
    window_size = min_count if method == "tracking" else max(min_count, _DEFAULT_WINDOW_SIZE)
    ratio = target.limit_denominator(10**9).as_integer_ratio()
    fields = (METHODS.index(method), *ratio, 1 - coverage, aci_step, min_count, window_size)
    return np.array([fields], CONFIG)


@inline
def has_enough_scores(config: Struct, stream: Struct) -> bool:
    """Return whether the stream's own thresholds can be issued instead of a fallback's."""
    return bool(stream.inserted_count >= config.min_score_count)


@inline
def get_time_constant(stream: Struct) -> float:
    return float(tracking.BASE_TIME_CONSTANT + stream.mean_delay)


@inline
def record_delay(stream: Struct, delay: int) -> None:
    """Record that `delay` other scores arrived between a prediction and its outcome.

    Counting scores instead of predictions excludes the outcomes that never arrive.
    """
    stream.delay_count += 1
    smoothing_count = min(stream.delay_count, _DELAY_SMOOTHING_COUNT)
    stream.mean_delay += (delay - stream.mean_delay) / smoothing_count


@inline
def detect_stuck_score(stream: Struct, score: float) -> bool:
    """Record `score`, and return whether it has repeated `_STUCK_REPEAT_COUNT` times in a row.

    Updating on a stuck sensor's scores would shrink the intervals to 0 by the time it recovers.
    """
    stream.repeat_count = stream.repeat_count + 1 if score == stream.last_score else 0
    stream.last_score = score
    return bool(stream.repeat_count >= _STUCK_REPEAT_COUNT)


@inline
def compute_thresholds(
    config: Struct, stream: Struct, ensembles: Structs, window: Floats, thresholds: Structs
) -> None:
    """Write the current thresholds to `thresholds`. May modify `stream` and `ensembles`."""
    if stream.is_initialized and config.method == TRACKING:
        _compute_tracked_thresholds(stream, ensembles, thresholds[: stream.side_count])
    else:
        value = _compute_rank_threshold(config, stream, window)
        for side in range(len(thresholds)):
            thresholds[side].value = value
    if stream.side_count < len(thresholds):
        thresholds[1].value = math.inf


@inline
def _compute_tracked_thresholds(stream: Struct, ensembles: Structs, thresholds: Structs) -> None:
    time_constant = get_time_constant(stream)
    # Anti-windup: the excess misses of a backfill would dominate once the delay is short again.
    limit = 4 * time_constant
    decay = limit / stream.max_time_constant if stream.max_time_constant > limit else 1.0
    stream.max_time_constant = max(decay * stream.max_time_constant, time_constant)
    for side in range(len(thresholds)):
        ensembles[side].excess_misses *= decay
        tracking.compute_threshold(ensembles[side], time_constant, thresholds[side])
    if len(thresholds) == 2 and thresholds[0].value + thresholds[1].value < 0:
        # The bounds have crossed, so collapse the interval to their midpoint.
        thresholds[0].value = (thresholds[0].value - thresholds[1].value) / 2
        thresholds[1].value = -thresholds[0].value


@noinline
def _compute_rank_threshold(config: Struct, stream: Struct, window: Floats) -> float:
    """Return the split conformal or ACI threshold, which is the same on every side."""
    if stream.is_initialized:
        return float(stream.split_threshold)
    n = min(stream.inserted_count, config.window_size)
    rank = compute_conformal_rank(n, config.coverage_numerator, config.coverage_denominator)
    if stream.aci_offset != 0:
        rank = math.ceil((n + 1) * (1 - config.miss_rate - stream.aci_offset))
    return _select_score(stream, window[1, :n], rank) if rank > 0 else 0.0


@inline
def _select_score(stream: Struct, sorted_scores: Floats, rank: int) -> float:
    """Return the threshold that covers `rank` of the scores, or infinity if there are fewer."""
    if stream.side_count == 1 and rank <= len(sorted_scores):
        return float(sorted_scores[rank - 1])
    return select_absolute_score(sorted_scores, rank)


@inline
def update_excess_misses(
    config: Struct, ensembles: Structs, thresholds: Structs, misses: tuple[bool, bool]
) -> None:
    """Count the `misses` of the issued `thresholds`. `ensembles` has only the stream's sides."""
    # An interval of width 0 cannot shrink, so covering with it must not lower `excess_misses`.
    is_point = len(thresholds) == 2 and thresholds[0].value + thresholds[1].value == 0
    miss_rate = 0.0 if is_point else config.miss_rate / len(ensembles)
    for side in range(len(ensembles)):
        ensembles[side].excess_misses += misses[side] - miss_rate


@inline
def update_trackers(
    config: Struct,
    ensembles: Structs,
    thresholds: Structs,
    score: float,
    time_constant: float,
    multiplier_time_constant: float,
) -> None:
    """Call `tracking.update_ensemble` for each of `ensembles`: the stream's sides."""
    miss_rate = config.miss_rate / len(ensembles)
    for side in range(len(ensembles)):
        tracking.update_ensemble(
            ensembles[side], thresholds[side], _get_sign(side) * score, miss_rate, time_constant,
            multiplier_time_constant,
        )  # fmt: skip


@noinline
def update_trackers_without_delay(
    config: Struct, ensembles: Structs, scratch: Structs, score: float, time_constant: float
) -> None:
    """Update trackers that issued no thresholds for `score`, as if they had just done so.

    Those thresholds are written to `scratch`.
    """
    for side in range(len(ensembles)):
        tracking.compute_threshold(ensembles[side], time_constant, scratch[side])
    update_trackers(config, ensembles, scratch, score, time_constant, tracking.BASE_TIME_CONSTANT)


@noinline
def insert_score(
    config: Struct, stream: Struct, ensembles: Structs, window: Floats, score: float
) -> None:
    """Insert `score` into the window of an uninitialized stream."""
    insert_into_window(window, stream.inserted_count, score)
    stream.inserted_count += 1
    if stream.inserted_count >= config.window_size:
        try_initialize_stream(config, stream, ensembles, window[1])


@kernel
def try_initialize_stream(
    config: Struct, stream: Struct, ensembles: Structs, sorted_scores: Floats
) -> None:
    """Fix the split threshold or start the trackers, if `sorted_scores` suffice."""
    n, side_count = len(sorted_scores), int(stream.side_count)
    numerator, denominator = config.coverage_numerator, config.coverage_denominator
    if config.method == SPLIT:
        rank = compute_conformal_rank(n, numerator, denominator)
        stream.split_threshold = _select_score(stream, sorted_scores, rank)
        stream.is_initialized = rank <= n
    elif (
        config.method == TRACKING
        and n >= config.min_score_count
        # Nearly constant scores have no spread to track, so the window stays in use.
        and sorted_scores[n // 10] < sorted_scores[-1 - n // 10]
    ):
        # Each side has the coverage 1 - miss_rate / side_count.
        side_denominator = side_count * denominator
        side_numerator = side_denominator - denominator + numerator
        rank = compute_conformal_rank(n, side_numerator, side_denominator)
        stream.is_initialized = rank <= n
        if stream.is_initialized:
            miss_rate = config.miss_rate / side_count
            for side in range(side_count):
                sign = float(_get_sign(side))
                tracking.initialize_ensemble(ensembles[side], sorted_scores, sign, rank, miss_rate)


@inline
def _get_sign(side: int) -> int:
    return 1 - 2 * side
