import numpy as np
import pytest

from calibrant.engine.report import queries
from tests.support.engine import MonitorDriver, build_rows
from tests.support.fitting import fit_and_deploy


def sample_calibrated_columns(n, low=0.0, high=1.0, seed=0):
    rng = np.random.default_rng(seed)
    prob = rng.uniform(low, high, n)
    return {"prob": prob, "outcome": (rng.random(n) < prob).astype(int)}


def post_and_get_abstentions(driver, rows):
    return np.array([answer["abstain"] for answer in driver.request_answers(rows)])


def test_report_splits_error_by_issued_abstention():
    driver, units = MonitorDriver(abstain={"threshold": 0.3}), sample_calibrated_columns(3_000)
    is_rejected = post_and_get_abstentions(driver, build_rows(**units))
    is_wrong = (units["prob"] > 0.5) != units["outcome"]
    assert (is_rejected == (np.abs(units["prob"] - 0.5) < 0.2)).all()
    assert driver.report["abstention"] == pytest.approx(
        {
            "threshold": 0.3,
            "n": 3_000,
            "rate": is_rejected.mean(),
            "kept_error": is_wrong[~is_rejected].mean(),
            "rejected_error": is_wrong[is_rejected].mean(),
        }
    )
    curve = queries.build_risk_coverage(driver.monitor)
    assert curve["risk"][-1] == pytest.approx(is_wrong.mean())
    assert curve["area"] == pytest.approx(0.125, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"scale": 2}, [{"mean": 0, "std": 1.4}, {"mean": 0, "std": 1.6}]),
        ({}, [{"lower": 0, "upper": 2.9}, {"lower": 0, "upper": 3.1}]),
    ],
)
def test_uncertainty_is_calibrated_std_or_interval_width(settings, rows):
    assert post_and_get_abstentions(
        MonitorDriver(abstain={"threshold": 3}, **settings), rows
    ).tolist() == [False, True]


@pytest.mark.parametrize("column", ["point", "q_0.5"])
def test_uncertainty_of_point_forecast_is_conformal_width(column):
    driver, is_noisy = MonitorDriver(abstain={"threshold": 10}), np.arange(2_000) % 2
    outcome = np.random.default_rng(0).normal(size=2_000) * np.where(is_noisy, 10, 1)
    rows = build_rows(**{column: np.zeros(2_000)}, outcome=outcome, source=is_noisy)
    is_rejected = post_and_get_abstentions(driver, rows)
    assert (is_rejected == is_noisy)[300:].all()


def test_quantile_threshold_stays_frozen_under_shift():
    driver, initial_probs = (
        MonitorDriver(abstain={"quantile": 0.9}),
        sample_calibrated_columns(300)["prob"],
    )
    assert not post_and_get_abstentions(driver, build_rows(prob=initial_probs)).any()
    threshold = np.sort(1 - np.maximum(initial_probs, 1 - initial_probs))[269]
    assert post_and_get_abstentions(driver, build_rows(prob=np.full(2_000, 0.5))).all()
    assert driver.report["abstention"]["threshold"] == threshold


def test_calibration_set_freezes_quantile_under_new_calibration():
    driver, units = MonitorDriver(abstain={"quantile": 0.8}), sample_calibrated_columns(1_000)
    fit_and_deploy(driver, build_rows(**units))
    assert post_and_get_abstentions(driver, build_rows(prob=units["prob"])).mean() == 0.2


def test_unit_is_evaluated_by_issued_abstain_threshold():
    driver = MonitorDriver()
    driver.deploy_calibration(abstain_threshold=0.1)
    assert post_and_get_abstentions(driver, [{"prob": 0.8, "id": 1}]).all()
    driver.deploy_calibration(abstain_threshold=0.4)
    assert not post_and_get_abstentions(driver, [{"prob": 0.8, "id": 2}]).any()
    driver.post_outcomes([{"id": 1, "outcome": 0}, {"id": 2, "outcome": 1}])
    report = driver.report["abstention"]
    assert (report["rate"], report["rejected_error"], report["kept_error"]) == (0.5, 1, 0)


def test_empty_set_is_abstention():
    driver = MonitorDriver()
    answers = driver.request_answers(build_rows(**sample_calibrated_columns(3_000, low=0.96)))
    is_empty = [not answer["set"] for answer in answers]
    assert is_empty == [answer["abstain"] for answer in answers]
    assert driver.report["abstention"]["rate"] == np.mean(is_empty) > 0.03


@pytest.mark.parametrize("abstain", [{"quantile": 0.9}, {"threshold": 3.2}])
def test_equal_widths_do_not_abstain_from_rounding_error(abstain):
    driver, centre = MonitorDriver(abstain=abstain), np.random.default_rng(0).normal(0, 50, 2_000)
    answers = driver.request_answers(
        build_rows(lower=centre - 1.6, upper=centre + 1.6, outcome=centre)
    )
    assert not any(answer["abstain"] for answer in answers)
