import numpy as np
import pytest
from scipy.special import expit
from sklearn.calibration import _sigmoid_calibration
from sklearn.isotonic import IsotonicRegression

from calibrant.stats import curves


@pytest.mark.parametrize(("seed", "slope", "intercept"), [(0, 0.5, 1), (1, 3, -4), (2, 0.1, 0)])
def test_platt_matches_scikit_learn(seed, slope, intercept):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 3, 2_000)
    is_positive = rng.random(2_000) < expit(slope * x + intercept)
    a, b = _sigmoid_calibration(x, is_positive)
    assert curves.fit_platt(x, is_positive)[:2] == pytest.approx((-a, -b), abs=1e-4)


@pytest.mark.parametrize("decimals", [1, 3, 9])
def test_isotonic_matches_scikit_learn(decimals):
    rng = np.random.default_rng(decimals)
    x = rng.uniform(0.1, 0.9, 3_000).round(decimals)
    is_positive = rng.random(3_000) < x**2
    grid = np.linspace(0, 1, 501)
    expected = IsotonicRegression(out_of_bounds="clip").fit(x, is_positive).predict(grid)
    assert np.interp(grid, *curves.fit_isotonic(x, is_positive)) == pytest.approx(
        expected, abs=1e-9
    )


def test_swapped_knots_invert_interpolation_and_extrapolation():
    xs, ys, x = (-3, 0, 1), (-1, 0.5, 4), np.linspace(-9, 9, 37)
    assert curves.interpolate_linear(curves.interpolate_linear(x, xs, ys), ys, xs) == pytest.approx(
        x
    )


def test_normal_scores_invert_quantile_interpolation():
    rng = np.random.default_rng(0)
    quantiles, levels = np.sort(rng.normal(size=(50, 4))), (0.1, 0.4, 0.5, 0.95)
    outcome = rng.normal(0, 3, 50)
    z = curves.compute_normal_scores(quantiles, levels, outcome)
    assert curves.interpolate_quantiles(quantiles, levels, z).diagonal() == pytest.approx(outcome)
