import numpy as np
import pytest
from scipy import stats

from calibrant.stats.batch_means import compute_wilson_interval, merge_into_groups
from calibrant.stats.ece import BIN_COUNT, compute_ece_interval, get_bin_index


def test_bins_are_closed_on_the_right():
    assert [get_bin_index(p) for p in (0.0, 0.2, 0.2001, 0.6, 1.0)] == [0, 2, 3, 8, 14]


def test_interval_matches_vectorized_formula():
    residuals, n = np.random.default_rng(0).normal(1.0, 3.0, (20, BIN_COUNT)), 2_000
    gaps = residuals.sum(0) / n
    deviations = (residuals - residuals.mean(0)) * np.sqrt(20 / 19) / n
    standard_errors = np.linalg.norm(deviations, axis=0)
    ece = np.abs(gaps).sum()
    debiased = np.sqrt(ece**2 - (stats.halfnorm.mean() * standard_errors.sum()) ** 2)
    errors = [deviations @ np.sign(gaps), standard_errors, deviations.sum(1)]
    margin = stats.t.ppf(0.975, 19) * max(map(np.linalg.norm, errors))
    min_gaps = np.maximum(0, np.abs(gaps) - 2 * standard_errors)
    bias = (stats.foldnorm.mean(min_gaps / standard_errors, scale=standard_errors) - min_gaps).sum()
    expected = (ece, debiased, ece - bias - margin, debiased + margin)
    assert compute_ece_interval(residuals, np.full(20, 100.0)) == pytest.approx(expected)


@pytest.mark.parametrize("gap", [0.0, 0.1])
@pytest.mark.parametrize("repeat_count", [1, 25])
def test_interval_covers_true_ece_on_dependent_data(gap, repeat_count):
    rng, covered_count = np.random.default_rng(repeat_count), 0
    for _ in range(1_000):
        confidence = rng.uniform(0.5, 1, (20, 250 // repeat_count))
        residual = (rng.random(confidence.shape) < confidence - gap) - confidence
        bins = (confidence * BIN_COUNT).astype(int)
        sums = [
            np.bincount(b, r, BIN_COUNT) * repeat_count for b, r in zip(bins, residual, strict=True)
        ]
        *_, low, high = compute_ece_interval(np.array(sums), np.full(20, 250.0))
        covered_count += low <= gap <= high
    assert covered_count >= 900


def test_intervals_are_nan_with_too_few_groups():
    ece, _, low, high = compute_ece_interval(np.ones((4, BIN_COUNT)), np.full(4, 100.0))
    assert ece == pytest.approx(0.15)
    assert np.isnan([low, high, *compute_wilson_interval(np.ones(4), np.full(4, 100.0))]).all()


def test_merging_into_groups_preserves_sums_and_order():
    sums = np.column_stack([np.full(50, 100.0), np.arange(50.0)])
    groups = merge_into_groups(sums)
    assert (len(groups), set(groups[:, 0])) == (20, {200, 300})
    assert groups.sum(0).tolist() == sums.sum(0).tolist()
    assert (np.diff(groups[:, 1] / groups[:, 0]) > 0).all()
