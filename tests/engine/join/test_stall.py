"""The release of held units once outcomes have stopped."""

import numpy as np
import pytest
from scipy.special import expit

from tests.support.engine import START_TIME, MonitorDriver, build_rows

UNIT_COUNT = 4_000


def post_predictions(rng, *, factor=1.0, spread=2.5):
    """Return a driver with pending predictions whose true temperature is `factor`, and outcomes."""
    driver, logit = MonitorDriver(), rng.normal(0, spread, UNIT_COUNT)
    driver.post_rows(build_rows(id=range(UNIT_COUNT), logit=logit))
    return driver, rng.random(UNIT_COUNT) < expit(logit / factor)


def post_outcomes(driver, ids, y):
    driver.post_outcomes(build_rows(id=ids, outcome=y[ids]))


def get_held_count(driver):
    return driver.monitor.join.get_counter("held")


@pytest.mark.parametrize("missing_fraction", [0.1, 0.3, 0.5])
@pytest.mark.parametrize("delay", [0, 86_000])
def test_random_missing_outcomes_delay_alarms_by_30_seconds(missing_fraction, delay):
    rng = np.random.default_rng(0)
    driver, y = post_predictions(rng, factor=3)
    driver.advance_clock(delay)
    post_outcomes(driver, rng.permutation(UNIT_COUNT)[int(missing_fraction * UNIT_COUNT) :], y)
    driver.advance_clock(29)
    assert get_held_count(driver) > 1_000
    driver.advance_clock(1)
    assert get_held_count(driver) == 0
    assert "stale_temperature" in driver.list_firing_kinds()


def test_numeric_units_are_released_after_30_seconds():
    driver, rng = MonitorDriver(), np.random.default_rng(0)
    driver.post_rows(build_rows(id=range(100), point=[0] * 100))
    driver.advance_clock(3_600)
    post_outcomes(driver, rng.permutation(100)[:50], rng.normal(size=100))
    assert get_held_count(driver) > 0
    driver.advance_clock(30)
    assert driver.monitor.detectors.released_count == 50


@pytest.mark.parametrize("spread", [2.5, 0.0])
def test_pauses_between_batches_of_slower_class_release_no_biased_sample(spread):
    rng = np.random.default_rng(1)
    driver, y = post_predictions(rng, spread=spread)
    post_outcomes(driver, np.flatnonzero(y), y)
    for negatives in np.array_split(rng.permutation(np.flatnonzero(~y)), 4):
        post_outcomes(driver, negatives, y)
        driver.advance_clock(3_600)
    assert driver.monitor.detectors.released_count == UNIT_COUNT
    assert {alert["kind"] for alert in driver.report["alerts"]} <= {"unscored"}


def test_skewed_sample_is_released_after_two_days():
    rng = np.random.default_rng(2)
    driver, y = post_predictions(rng)
    post_outcomes(driver, rng.permutation(np.flatnonzero(y | (rng.random(UNIT_COUNT) < 0.4))), y)
    driver.advance_clock(2 * 86_400 - 1)
    assert get_held_count(driver) > 2_000
    driver.advance_clock(1)
    assert get_held_count(driver) == 0


def test_slow_stream_with_class_dependent_delays_raises_no_alert():
    rng, driver, unit_count = np.random.default_rng(3), MonitorDriver(), 700
    logit = rng.normal(0, 1, unit_count)
    y = rng.random(unit_count) < expit(logit)
    issued_at = 100.0 * np.arange(unit_count)
    times = np.append(issued_at, issued_at + rng.exponential(np.where(y, 1_000, 30_000)))
    for index in np.argsort(times).tolist():
        driver.advance_clock(START_TIME + times[index].item() - driver.now)
        if index < unit_count:
            driver.post_rows({"id": index, "logit": logit[index].item()})
        else:
            post_outcomes(driver, np.array([index - unit_count]), y)
    assert driver.monitor.detectors.released_count == unit_count
    assert {alert["kind"] for alert in driver.report["alerts"]} <= {"unscored", "no_data"}
