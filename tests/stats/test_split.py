import math

import numpy as np
import pytest

from calibrant.stats.conformal import build_config
from calibrant.stats.split import compute_conformal_rank, insert_into_window, select_absolute_score


def compute_split_threshold(scores, coverage):
    config = build_config("split", coverage, 0.005, 1)[0]
    ratio = config["coverage_numerator"], config["coverage_denominator"]
    rank = compute_conformal_rank(len(scores), *ratio)
    return select_absolute_score(np.sort(scores).astype(float), rank)


@pytest.mark.parametrize(
    ("n", "coverage", "expected"),
    [
        (0, 0.9, math.inf),
        (8, 0.9, math.inf),
        (9, 0.9, 9),
        (19, 0.9, 18),
        (99, 0.55, 55),
        (198, 0.995, math.inf),
        (999, 0.995, 995),
    ],
)
def test_conformal_rank_is_exact(n, coverage, expected):
    assert compute_split_threshold(np.arange(1, n + 1), coverage) == expected


def test_signed_scores_are_ranked_by_absolute_value():
    scores = np.random.default_rng(0).normal(-0.3, 1, 199)
    assert compute_split_threshold(scores, 0.8) == np.sort(np.abs(scores))[159]


def test_window_keeps_latest_scores_sorted():
    scores, window = np.random.default_rng(0).integers(0, 9, 200), np.zeros((2, 7))
    for count, score in enumerate(scores):
        insert_into_window(window, count, float(score))
        latest = sorted(scores[: count + 1][-7:])
        assert window[1, : len(latest)].tolist() == latest
