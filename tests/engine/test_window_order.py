"""The window and the total when outcomes arrive out of prediction order."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import brier_score_loss

from calibrant.engine.report import history, queries
from tests.support.engine import MonitorDriver, build_rows


def post_predictions(driver, unit_count, bias=0.0):
    """Post predictions without outcomes, and return their probabilities and true outcomes."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, 1.5, unit_count)
    driver.post_rows(build_rows(id=range(unit_count), logit=x))
    return expit(x), (rng.random(unit_count) < expit(x + bias)).astype(int)


def post_outcomes(driver, y, indexes):
    driver.post_outcomes(build_rows(id=indexes, outcome=y[indexes]))


def test_window_waits_for_the_class_that_is_confirmed_later():
    driver = MonitorDriver(window={"blocks": 10, "size": 100})
    p, y = post_predictions(driver, 4_000)
    y[2_000] = 0
    post_outcomes(driver, y, np.arange(2_000))
    late_indexes = 2_000 + np.flatnonzero(y[2_000:] == 0)
    post_outcomes(driver, y, 2_000 + np.flatnonzero(y[2_000:]))
    window = driver.report["window"]
    assert window["brier"] == pytest.approx(brier_score_loss(y[1_000:2_000], p[1_000:2_000]))
    assert queries.build_summary(driver.monitor)["window"]["brier"] == window["brier"]
    assert driver.counts["scored"] == 4_000 - len(late_indexes)
    assert driver.total["brier"] == pytest.approx(brier_score_loss(y[:2_000], p[:2_000]))

    driver.reload_from_snapshot()
    post_outcomes(driver, y, late_indexes)
    assert driver.report["window"]["brier"] == pytest.approx(brier_score_loss(y[3_000:], p[3_000:]))
    assert driver.total["brier"] == pytest.approx(brier_score_loss(y, p))


@pytest.mark.parametrize("logit", [1, -40])
def test_outcome_of_second_prediction_is_shown_at_once_and_counted_once(logit):
    driver = MonitorDriver()
    driver.post_rows(build_rows(id="ab", logit=[0, logit]))
    driver.post_outcomes({"id": "b", "outcome": 1})
    for scores in (driver.report["window"], history.build_history(driver.monitor)[0]["scores"]):
        assert (scores["n"], scores["brier"]) == (1, pytest.approx(expit(-logit) ** 2))
    driver.post_outcomes({"id": "a", "outcome": 0})
    assert (driver.report["window"]["n"], driver.total["n"]) == (2, 2)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_randomly_labelled_units_are_shown_at_once(is_shuffled):
    driver, rng = MonitorDriver(), np.random.default_rng(1)
    p, y = post_predictions(driver, 10_000)
    indexes = rng.permutation(10_000)[:500]
    indexes = indexes if is_shuffled else np.sort(indexes)
    for stop in range(20, 501, 20):
        post_outcomes(driver, y, indexes[stop - 20 : stop])
        report, labelled = driver.report, indexes[:stop]
        for scores in (report["window"], report["total"]):
            assert scores["n"] == stop
            assert scores["brier"] == pytest.approx(brier_score_loss(y[labelled], p[labelled]))


def test_held_units_of_a_biased_model_are_shown():
    driver = MonitorDriver()
    _, y = post_predictions(driver, 2_000, bias=1.5)
    post_outcomes(driver, y, np.delete(np.arange(2_000), 1_000))
    assert driver.report["window"]["n"] == 1_999


@pytest.mark.parametrize("selection", ["all but the first", "random", "highest"])
def test_first_held_units_of_a_biased_model_are_shown(selection):
    driver, rng = MonitorDriver(), np.random.default_rng(1)
    p, y = post_predictions(driver, 2_000, bias=-1.0)
    indexes = {
        "all but the first": np.arange(1, 2_000),
        "random": rng.permutation(2_000)[:1_000],
        "highest": np.argsort(-p)[:500],
    }[selection]
    post_outcomes(driver, y, indexes)
    assert driver.report["window"]["n"] == driver.total["n"] == len(indexes)


@pytest.mark.parametrize(
    ("temperature", "mean_logit", "fast_class"),
    [(0.5, 0, 1), (1, 0, 1), (3, 0, 1), (1, -4, 0)],
)
def test_scores_exclude_held_units_that_are_selected_by_class(temperature, mean_logit, fast_class):
    driver, rng = MonitorDriver(), np.random.default_rng(2)
    x = rng.normal(mean_logit, 1.5, 5_000)
    y = (rng.random(5_000) < expit(x)).astype(int)
    driver.post_rows(build_rows(id=range(5_000), logit=x * temperature))
    is_confirmed = (y == fast_class) | (rng.random(5_000) < 0.2)
    post_outcomes(driver, y, rng.permutation(np.flatnonzero(is_confirmed)))
    assert driver.report["window"]["n"] == driver.total["n"] < 200


def test_one_pending_unit_does_not_hide_outcomes_of_one_class():
    driver = MonitorDriver()
    driver.post_rows(build_rows(id=range(50), prob=[0.5] * 50, outcome=[None] + [1] * 49))
    assert driver.report["window"]["n"] == driver.total["n"] == 49


def test_single_class_outcomes_reach_only_the_total_when_the_others_expire():
    driver = MonitorDriver()
    _, y = post_predictions(driver, 6_000)
    post_outcomes(driver, y, np.flatnonzero(y))
    driver.flush()
    assert "unscored" in driver.list_firing_kinds()
    assert driver.total["n"] < 10
    driver.advance_clock(driver.monitor.settings.outcomes.timeout)
    assert driver.total["n"] == y.sum()
    assert driver.report["window"]["n"] < 10


def test_unit_held_across_deploy_is_not_in_the_new_scores():
    driver = MonitorDriver()
    driver.post_rows(build_rows(id="ab", logit=[0, 1], outcome=[None, 1]))
    driver.deploy_calibration(temperature=2)
    driver.post_outcomes({"id": "a", "outcome": 0})
    assert (driver.report["window"]["n"], driver.total["n"], driver.total["brier"]) == (1, 1, 0.25)
