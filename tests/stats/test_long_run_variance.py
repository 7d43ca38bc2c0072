import numpy as np
import pytest
from scipy.signal import lfilter

from calibrant.stats import long_run_variance
from calibrant.stats.long_run_variance import (
    BATCH_SIZE_COUNT,
    BATCH_SUMS,
    BLOCK_SIZE,
    GROUP_MOMENTS,
    GROUP_SUMS,
    decay_group_sums,
)
from tests.support.jit import build_python_wrapper

update_batch_sums = build_python_wrapper(long_run_variance.update_batch_sums)
estimate_serial_dependence = build_python_wrapper(long_run_variance.estimate_serial_dependence)
estimate_group_dependence = build_python_wrapper(long_run_variance.estimate_group_dependence)
update_group_sums = build_python_wrapper(long_run_variance.update_group_sums)

NOISE = np.random.default_rng(0).standard_normal(100_000)


def compute_serial_dependence(scores):
    batch_sums, dependence = np.zeros(BATCH_SIZE_COUNT, BATCH_SUMS), 1.0
    for block_count, block in enumerate(scores.reshape(-1, BLOCK_SIZE), 1):
        update_batch_sums(batch_sums, block_count, block.sum(), block @ block, dependence, False)
        _, dependence = estimate_serial_dependence(batch_sums, 4.0)
    return dependence


def accumulate_groups(scores):
    """`scores` has a column for each group."""
    moments, groups = np.zeros(1, GROUP_MOMENTS), np.zeros(scores.shape[1], GROUP_SUMS)
    for (_, group), score in np.ndenumerate(scores):
        update_group_sums(moments[0], groups[group], score)
    return moments, groups


@pytest.mark.parametrize(
    ("scores", "expected"),
    [(NOISE, 1), (lfilter([1], [1, -0.9], NOISE), 1.9 / 0.1), (np.repeat(NOISE[:1_000], 100), 100)],
    ids=["independent", "autoregressive", "repeated"],
)
def test_serial_dependence_approximates_long_run_variance_ratio(scores, expected):
    assert 0.7 * expected < compute_serial_dependence(scores) < 1.7 * expected


def test_serial_dependence_ignores_mean_shift():
    assert compute_serial_dependence(NOISE + (np.arange(len(NOISE)) > 50_001)) < 2


def test_group_dependence_detects_repeats_in_interleaved_groups():
    moments, _ = accumulate_groups(np.tile(NOISE[:200], (40, 1)))
    assert estimate_group_dependence(moments[0]) == pytest.approx(40, 0.05)


def test_group_dependence_ignores_common_mean_shift():
    moments, _ = accumulate_groups(NOISE[:8_000].reshape(40, 200) + 1)
    assert estimate_group_dependence(moments[0]) < 1.2


def test_group_moments_match_group_sums_after_decay():
    moments, groups = accumulate_groups(NOISE[:3_000].reshape(-1, 5))
    decay_group_sums(moments, groups)
    score_sums, unit_counts = groups["score_sum"], groups["unit_count"]
    expected = (
        score_sums @ score_sums,
        score_sums @ unit_counts,
        unit_counts @ unit_counts,
        groups["square_sum"].sum(),
    )
    assert moments[0].item() == pytest.approx(expected)
