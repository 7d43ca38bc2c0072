"""The `no_data` and `unscored` alerts, and the release of units to the detectors."""

import numpy as np
import pytest
from scipy.special import expit

from calibrant.engine.report import queries
from tests.support.engine import START_TIME, MonitorDriver, build_rows

CALIBRATION_KINDS = {"stale_temperature", "bias", "high_ece"}


def simulate_stream(n, seed, factor=1.0, offset=0.0):
    """Return ids, logits and outcomes of a binary model whose true temperature is `factor`."""
    rng = np.random.default_rng(seed)
    logit = rng.normal(offset, 2.5, n)
    return np.arange(n), logit, rng.random(n) < expit(logit / factor)


def list_alert_kinds(driver):
    return [alert["kind"] for alert in queries.list_alerts(driver.monitor)]


def test_no_data_names_missing_input_and_resolves_when_it_resumes():
    driver = MonitorDriver(alerts={"no_data_after": "1h"})
    driver.advance_clock(7_200)
    assert driver.list_firing_kinds() == []
    driver.post_rows({"prob": 0.5, "outcome": 1})
    driver.advance_clock(1_800)
    driver.post_rows({"id": "a", "prob": 0.5})
    driver.advance_clock(driver.monitor.get_next_deadline() - driver.now)
    assert driver.report["alerts"][0]["summary"].startswith("No outcomes have arrived for 1h")
    driver.post_outcomes({"id": "a", "outcome": 1})
    assert (driver.list_firing_kinds(), list_alert_kinds(driver)) == ([], ["no_data"])


@pytest.mark.parametrize("timeout", ["30d", "1s"])
@pytest.mark.parametrize("offset", [0, -5])
def test_positive_only_outcomes_raise_unscored_alert_naming_default_setting(timeout, offset):
    driver = MonitorDriver(outcomes={"timeout": timeout})
    ids, logit, y = simulate_stream(30_000, 0, offset=offset)
    for batch in np.array_split(ids, 30):
        driver.post_rows(build_rows(id=batch, logit=logit[batch]))
        driver.post_outcomes(build_rows(id=batch[y[batch]], outcome=y[batch][y[batch]]))
        driver.advance_clock(1)
    assert list_alert_kinds(driver) == ["unscored"]
    assert "outcomes.default" in driver.report["alerts"][0]["summary"]


@pytest.mark.parametrize("order", ["in order", "shuffled", "reversed", "by source"])
def test_delayed_negatives_raise_no_calibration_alert(order):
    driver = MonitorDriver()
    ids, logit, y = simulate_stream(60_000, 1)
    for day in np.array_split(ids, 3):
        for batch in np.array_split(day, 10):
            driver.post_rows(build_rows(id=batch, logit=logit[batch]))
            driver.post_outcomes(build_rows(id=batch[y[batch]], outcome=y[batch][y[batch]]))
        negatives = day[~y[day]]
        negatives = {
            "in order": negatives,
            "shuffled": np.random.default_rng(0).permutation(negatives),
            "reversed": negatives[::-1],
            "by source": negatives[np.argsort(negatives % 20, kind="stable")],
        }[order]
        driver.post_outcomes(build_rows(id=negatives, outcome=y[negatives]))
    assert driver.counts["scored"] == 60_000
    assert list_alert_kinds(driver) == ["unscored"]
    assert driver.list_firing_kinds() == []


@pytest.mark.parametrize(("factor", "expected_kinds"), [(1, []), (2, ["stale_temperature"])])
@pytest.mark.parametrize("request_count", [1, 50])
def test_drift_is_detected_with_sparse_outcomes(factor, expected_kinds, request_count):
    driver = MonitorDriver()
    ids, logit, y = simulate_stream(100_000, 2, factor)
    for batch in np.array_split(ids, request_count):
        driver.post_rows(build_rows(id=batch, logit=logit[batch]))
        labelled = batch[np.random.default_rng(batch[0]).random(len(batch)) < 0.05]
        driver.post_outcomes(build_rows(id=labelled, outcome=y[labelled]))
    assert [
        a["kind"] for a in driver.report["alerts"] if a["severity"] == "warning"
    ] == expected_kinds


def test_one_missing_outcome_does_not_block_detection_of_wrong_model():
    driver = MonitorDriver()
    driver.post_rows([{"prob": 0.9}] + [{"prob": 0.9, "outcome": 0}] * 6_000)
    assert set(driver.list_firing_kinds()) & CALIBRATION_KINDS


def test_mismatched_keys_raise_alert_but_early_outcomes_do_not():
    driver = MonitorDriver()
    driver.post_outcomes(build_rows(id=range(500), outcome=[0, 1] * 250))
    driver.post_rows(build_rows(id=range(500), prob=[0.5] * 500))
    assert list_alert_kinds(driver) == []
    driver.post_rows(build_rows(id=range(500, 700), prob=[0.5] * 200))
    driver.advance_clock(3_601)
    driver.post_outcomes(build_rows(id=[f"x{i}" for i in range(200)], outcome=[1] * 200))
    assert "match no prediction" in driver.report["alerts"][0]["summary"]


def test_surplus_outcomes_by_time_raise_no_alert():
    driver, sensors = MonitorDriver(), range(40)
    for hour in range(6):
        now = START_TIME + 3_600 * hour
        driver.post_rows(
            [{"source": s, "ts": now + 3_600 * h, "point": 1} for s in sensors for h in (1, 2, 3)]
        )
        for ts in range(int(now), int(now) + 3_600, 600):
            driver.post_outcomes([{"source": s, "ts": ts, "outcome": 1} for s in sensors])
            driver.advance_clock(600)
    assert driver.counts["scored"] > 0
    assert list_alert_kinds(driver) == []


@pytest.mark.parametrize("label_rate", [0.05, 0.5])
@pytest.mark.parametrize("seed", range(5))
def test_sparse_autocorrelated_labels_raise_no_unscored_alert(label_rate, seed):
    rng = np.random.default_rng(seed)
    prob, lengths = rng.beta(1, 2, 150), rng.geometric(0.01, 150)
    y = (rng.random(150) < prob).repeat(lengths)
    driver = MonitorDriver()
    driver.post_rows(
        build_rows(
            prob=prob.repeat(lengths), outcome=np.where(rng.random(len(y)) < label_rate, y, None)
        )
    )
    assert "unscored" not in list_alert_kinds(driver)


def test_positive_only_outcomes_of_constant_predictor_raise_unscored_alert():
    driver = MonitorDriver()
    driver.post_rows(
        build_rows(prob=[0.15] * 1_000, outcome=[1 if i % 7 == 0 else None for i in range(1_000)])
    )
    assert driver.list_firing_kinds() == ["unscored"]


def test_alert_resolved_within_one_request_sends_no_notice():
    driver = MonitorDriver()
    ids, logit, y = simulate_stream(2_000, 3)
    driver.post_rows(build_rows(id=ids, logit=logit))
    by_class = np.argsort(y, kind="stable")
    driver.post_outcomes(build_rows(id=by_class, outcome=y[by_class]))
    assert (list_alert_kinds(driver), driver.monitor.alerts.outbox.get_backlog()) == (
        ["unscored"],
        None,
    )


def test_late_steps_raise_alert_naming_event_timeout():
    driver = MonitorDriver()
    driver.post_rows([{"event": "e", "prob": 0.5, "outcome": 1, "end": True}] * 100)
    assert "events.timeout" in driver.report["alerts"][0]["summary"]


def test_stall_timeout_releases_held_units():
    driver = MonitorDriver()
    ids, logit, y = simulate_stream(6_000, 4, factor=3)
    driver.post_rows(build_rows(id=ids, logit=logit))
    arrival_order = np.random.default_rng(0).permutation(ids[20:])
    driver.post_outcomes(build_rows(id=arrival_order, outcome=y[arrival_order]))
    driver.advance_clock(driver.monitor.get_next_deadline() - driver.now)
    assert driver.now < START_TIME + 60
    assert "stale_temperature" in driver.list_firing_kinds()
