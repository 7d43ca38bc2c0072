"""The temperature or scale that an alert suggests, with outliers and at extreme ratios."""

import numpy as np
import pytest
from sklearn.calibration import _TemperatureScaling

from tests.support.engine import MonitorDriver, build_rows

UNIT_COUNT = 4_000


def get_alert(kind, **columns):
    driver = MonitorDriver()
    driver.post_rows(build_rows(**columns))
    return next(alert for alert in driver.report["alerts"] if alert["kind"] == kind)


def suggest_scale(z):
    return get_alert("stale_scale", mean=0 * z, std=0 * z + 1, outcome=z)["suggested"]


def sample_logits():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 3, UNIT_COUNT)
    y = (rng.logistic(size=UNIT_COUNT) < x).astype(int)
    return x, y, 1 / _TemperatureScaling().fit(np.c_[0 * x, x], y).beta_


@pytest.mark.parametrize(
    "outliers", [np.s_[:0], np.s_[3_000:3_001], np.s_[3_000:3_003], np.s_[::800]]
)
def test_suggestions_resist_outliers(outliers):
    z = np.random.default_rng(0).normal(0, 1.5, UNIT_COUNT)
    expected = np.sqrt(np.mean(z**2))
    z[outliers] = 85
    assert suggest_scale(z) == pytest.approx(expected, rel=0.05)
    x, y, expected = sample_logits()
    x[outliers], y[outliers] = 1e4, 0
    alert = get_alert("stale_temperature", logit=2 * x, outcome=y)
    assert alert["suggested"] == pytest.approx(2 * expected, rel=0.08)


@pytest.mark.parametrize("factor", [1 / 400, 1 / 40, 2, 40, 400])
def test_suggested_scale_follows_heavy_tails_at_any_ratio(factor):
    z = factor * np.random.default_rng(0).standard_t(4, UNIT_COUNT)
    assert suggest_scale(z) == pytest.approx(np.sqrt(np.mean(z**2)), rel=0.05)


@pytest.mark.parametrize("factor", [1 / 40, 40])
def test_temperature_is_suggested_at_extreme_ratios(factor):
    x, y, expected = sample_logits()
    alert = get_alert("stale_temperature", logit=factor * x, outcome=y)
    assert alert["action"] == "deploy"
    assert alert["suggested"] == pytest.approx(factor * expected, rel=0.2)


@pytest.mark.parametrize(
    ("factor", "advice"),
    [(400, "fit the calibration"), (-1, "retrain")],
)
def test_temperature_beyond_the_grid_is_told_from_no_signal(factor, advice):
    x, y, _ = sample_logits()
    alert = get_alert("stale_temperature", logit=factor * x, outcome=y)
    assert alert["suggested"] is None
    assert advice in alert["summary"]


@pytest.mark.parametrize("factor", [1, 40, 400])
def test_uninformative_logits_are_not_deployed_at_any_scale(factor):
    x, y, _ = sample_logits()
    assert get_alert("stale_temperature", logit=factor * x, outcome=y[::-1])["action"] != "deploy"
