"""Kernels that compute each check's score for the released units of a batch.

`null_ratio` is `CheckSet.null_ratio`. If it is not 1, the temperature or scale check has two
columns, for up and down. The kernels write to `features` and `scores`; see `UnitScores`.
"""

import math
from typing import NamedTuple

import numpy as np

from calibrant.engine.units import RELEASED
from calibrant.kernels.arrays import Floats, Structs
from calibrant.kernels.jit import kernel
from calibrant.stats.score_functions import (
    MIN_LOGIT_GAP,
    clear_score,
    get_interval_location,
    score_bias,
    score_distortion,
    score_rate,
    score_scale,
    score_temperature,
    score_zero_spread,
)
from calibrant.stats.temperature_grid import MIN_GRID_LOGIT_GAP

#: The first two fields are for `stats.warmup`. The others are set only for a task with classes.
#: An `expected_outcome` of NaN marks a forecast that claims nothing, which the charts skip.
UNIT_FEATURES = np.dtype(
    [
        ("expected_outcome", "f8"),
        ("logit_summary", "f8"),
        ("confidence", "f8"),
        ("top_label_residual", "f8"),  # is_correct - confidence
        ("top_class", "i8"),
    ]
)


class UnitScores(NamedTuple):
    """The input of the charts, by transition. Only the rows of released units are initialised."""

    features: Structs  # `UNIT_FEATURES`
    scores: Structs  # `SCORE`, with one column for each check
    log_p: Floats = np.empty((0, 0))  # one column for each class, if the task has classes


@kernel
def score_classes(
    transitions: Structs,
    p: Floats,
    log_p: Floats,
    null_ratio: float,
    regression: Structs,
    features: Structs,
    scores: Structs,
) -> None:
    """The columns of `scores` are the temperature, the distortion, and each class's frequency."""
    class_count = p.shape[1]
    distortion_column = 1 if null_ratio == 1 else 2
    for i in range(len(transitions)):
        if not transitions[i].flags & RELEASED:
            continue
        top_class, log_p_sum, mean_class = 0, 0.0, 0.0
        for k in range(class_count):
            log_p_sum += max(log_p[i, k], MIN_LOGIT_GAP)
            mean_class += k * p[i, k]
            if p[i, k] > p[i, top_class]:
                top_class = k
        label, confidence, unit = int(transitions[i].outcome), p[i, top_class], features[i]
        is_correct = label == top_class
        unit.expected_outcome = mean_class
        unit.logit_summary = log_p_sum - class_count * log_p[i, top_class]
        unit.confidence, unit.top_class = confidence, top_class
        unit.top_label_residual = is_correct - confidence

        mean_gap = score_temperature(scores[i, 0], p, log_p, i, top_class, label, 1.0)
        distortion = scores[i, distortion_column]
        score_distortion(distortion, regression[0], scores[i, 0], mean_gap, confidence, is_correct)
        if null_ratio != 1:
            score_temperature(scores[i, 0], p, log_p, i, top_class, label, 1 / null_ratio)
            score_temperature(scores[i, 1], p, log_p, i, top_class, label, null_ratio)
        # `observed` is the gradient at the deployed temperature; see `stats.temperature_grid`.
        gradient = mean_gap - max(log_p[i, label] - log_p[i, top_class], MIN_GRID_LOGIT_GAP)
        scores[i, 0].observed = scores[i, distortion_column - 1].observed = gradient
        # Index from the end, because a binary task has no column for class 0.
        for k in range(1, scores.shape[1] - distortion_column):
            score_rate(scores[i, -k], label == class_count - k, p[i, class_count - k])


@kernel
def score_gaussians(
    transitions: Structs,
    centre: Floats,
    spread: Floats,
    z: Floats,
    null_ratio: float,
    null_miss_rate: float,
    features: Structs,
    scores: Structs,
) -> None:
    """The columns of `scores` are the scale, the bias, and the misses of a std of 0."""
    for i in range(len(transitions)):
        if not transitions[i].flags & RELEASED:
            continue
        features[i].expected_outcome = features[i].logit_summary = centre[i]
        is_miss = transitions[i].outcome != centre[i]
        score_zero_spread(scores[i, -1], spread[i] == 0, is_miss, null_miss_rate)
        if spread[i] == 0:
            for k in range(scores.shape[1] - 1):
                clear_score(scores[i, k])
            continue
        score_scale(scores[i, 0], z[i], null_ratio)
        if null_ratio != 1:
            score_scale(scores[i, 1], z[i], 1 / null_ratio)
        score_bias(scores[i, -2], z[i])


@kernel
def score_intervals(
    transitions: Structs,
    quantiles: Floats,
    lower_column: int,
    upper_column: int,
    null_miss_rates: Floats,
    features: Structs,
    scores: Structs,
) -> None:
    """The columns of `scores` test for too many misses, too few, and too many at zero width.

    `null_miss_rates` has the rates for too many and for too few. An outcome equal to a bound is
    evidence for neither, because correct quantiles of a discrete variable have many such ties.
    """
    for i in range(len(transitions)):
        if not transitions[i].flags & RELEASED:
            continue
        lower, upper = quantiles[i, lower_column], quantiles[i, upper_column]
        location, outcome = get_interval_location(lower, upper), transitions[i].outcome
        features[i].expected_outcome = features[i].logit_summary = location
        is_miss = not lower <= outcome <= upper
        score_zero_spread(scores[i, 2], lower == upper, is_miss, null_miss_rates[0])
        if lower == upper:
            clear_score(scores[i, 0])
            clear_score(scores[i, 1])
            continue
        score_rate(scores[i, 0], is_miss, null_miss_rates[0])
        score_rate(scores[i, 1], not lower < outcome < upper, null_miss_rates[1])
        scores[i, 1].observed = scores[i, 0].observed
        if math.isinf(upper - lower):
            # The finite bound may stand for the whole miss rate, or only for its own tail's half.
            scores[i, 1].value += null_miss_rates[1] / 2
