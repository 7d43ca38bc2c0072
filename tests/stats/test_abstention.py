import numpy as np
import pytest

from calibrant.stats.abstention import compute_risk_coverage


def test_risk_is_mean_error_of_kept_units():
    curve = compute_risk_coverage(np.array([0.4, 0.1, 0.3, 0.2]), np.array([1.0, 0, 1, 0]))
    assert curve.coverage.tolist() == [0.25, 0.5, 0.75, 1]
    assert curve.threshold.tolist() == [0.1, 0.2, 0.3, 0.4]
    assert curve.risk == pytest.approx([0, 0, 1 / 3, 1 / 2])
    assert curve.area == pytest.approx((1 / 3 + 1 / 2) / 4)


def test_tied_uncertainties_form_one_point():
    uncertainty = np.array([0.1, 0.1, 0.2])
    for error in ([0.0, 1, 0], [1.0, 0, 0]):
        assert compute_risk_coverage(uncertainty, np.array(error)).risk == pytest.approx(
            [1 / 2, 1 / 3]
        )


def test_downsampled_curve_has_exact_area():
    uncertainty, error = np.random.default_rng(0).random((2, 5_003))
    curve = compute_risk_coverage(uncertainty, error)
    assert len(curve.risk) == 100
    assert curve.coverage[-1] == 1
    assert curve.area == pytest.approx(
        (error[uncertainty.argsort()].cumsum() / np.arange(1, 5_004)).mean()
    )
