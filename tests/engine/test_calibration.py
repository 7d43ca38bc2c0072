import json

import numpy as np
import pytest
from scipy.special import expit

from calibrant.engine.report import queries
from calibrant.errors import Invalid
from tests.support.engine import MonitorDriver, build_rows
from tests.support.fitting import fit_and_deploy

PLATT = {"method": "platt", "slope": [0.5], "intercept": [-1]}
MAP = {"method": "map", "raw": [-1, 0, 3], "calibrated": [-2, 0, 2]}


def build_isotonic_curve(raw, calibrated):
    return {"method": "isotonic", "classes": [{"raw": raw, "calibrated": calibrated}]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"temperature": 0}, "temperature"),
        ({"temperature": "2"}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temprature": 2}, "temprature"),
        ({"scale": 2}, "binary predictions have none"),
        ({"method": "platt"}, "method"),
        ({"abstain_threshold": -1}, "abstain_threshold"),
        ({"pooling": {"weights": [1, 2]}}, "pooling.weights"),
        ({"curve": {"method": "spline"}}, "curve"),
        ({"curve": MAP}, "does not apply"),
        ({"curve": MAP | {"calibrated": [0, 0, 1]}}, "calibrated must increase"),
        ({"curve": PLATT | {"slope": [-1]}}, "slope"),
        ({"curve": PLATT | {"slope": [1, 1]}}, "does not match predictions of 1 number"),
        ({"curve": build_isotonic_curve([0.2, 0.2], [0.1, 0.3])}, "raw must increase"),
        (
            {"curve": build_isotonic_curve([0.2, 0.4], [0.3, 0.1])},
            "must not decrease, got 0.3 and then 0.1",
        ),
        ({"curve": build_isotonic_curve([0.2, 0.4], [0.3])}, "equal lengths, got 2 and 1"),
        ({"curve": build_isotonic_curve([0.2, 0.4], [0.3, 1.1])}, "calibrated"),
    ],
)
def test_invalid_calibration_error_names_field(body, message):
    driver = MonitorDriver()
    driver.post_rows([{"prob": 0.5}])
    with pytest.raises(Invalid, match=message):
        driver.deploy_calibration(**body)


@pytest.mark.parametrize(
    ("row", "body"),
    [
        (None, {"temperature": 2}),
        ({"prob": 0.3}, {"temperature": 2, "abstain_threshold": 0.2}),
        ({"prob": 0.3}, {"curve": PLATT, "pooling": {"weights": [1, 0, 0, 0, 0.5]}}),
        ({"prob": 0.3}, {"curve": build_isotonic_curve([0.1, 0.9], [0.2, 0.7])}),
        ({"mean": 0, "std": 1}, {"scale": 2}),
        ({"q_0.1": 0, "q_0.9": 1}, {"curve": MAP}),
        ({"point": 0}, {}),
    ],
)
def test_device_calibration_round_trips_through_deploy(row, body):
    driver = MonitorDriver()
    if row:
        driver.post_rows([row])
    driver.deploy_calibration(**body)
    deployed = driver.monitor.calibrations.current
    exported = queries.build_device_calibration(driver.monitor)
    driver.deploy_calibration(**json.loads(json.dumps(exported, allow_nan=False)))
    driver.reload_from_snapshot()
    assert driver.monitor.calibrations.current == deployed
    assert queries.build_device_calibration(driver.monitor) == exported


def test_device_calibration_reproduces_sets():
    rng, driver = np.random.default_rng(0), MonitorDriver(abstain={"quantile": 0.7})
    driver.deploy_calibration(curve=PLATT, temperature=1.5)
    x = rng.normal(0, 3, 1_000)
    driver.post_rows(build_rows(logit=x, outcome=rng.random(1_000) < expit(x)))
    exported = queries.build_device_calibration(driver.monitor)
    curve, min_prob = exported["curve"], exported["conformal"]["min_prob"]
    p = expit((curve["slope"][0] * x + curve["intercept"][0]) / exported["temperature"])
    for prob, answer in zip(p, driver.request_answers(build_rows(logit=x)), strict=True):
        assert answer["prob"] == pytest.approx(prob)
        assert answer["set"] == [
            k for k, class_prob in enumerate((1 - prob, prob)) if class_prob >= min_prob
        ]
        if abs((uncertainty := min(prob, 1 - prob)) - exported["abstain_threshold"]) > 1e-12:
            assert answer["abstain"] == (
                uncertainty > exported["abstain_threshold"] or not answer["set"]
            )


def test_device_calibration_reproduces_intervals_per_segment():
    driver, source = MonitorDriver(scale=2), np.arange(1_000) % 2
    outcome = np.random.default_rng(0).normal(size=1_000) + 9 * source
    driver.post_rows(
        build_rows(mean=np.zeros(1_000), std=np.ones(1_000), outcome=outcome, source=source)
    )
    exported = queries.build_device_calibration(driver.monitor)["conformal"]
    assert [thresholds["segment"] for thresholds in exported["segments"]] == [
        {"source": "0"},
        {"source": "1"},
    ]
    answers = driver.request_answers(
        [{"mean": 5, "std": 3, "source": name} for name in (0, 1, "new")]
    )
    for thresholds, answer in zip([*exported["segments"], exported], answers, strict=True):
        assert (answer["lower"], answer["upper"]) == (
            5 + 3 * thresholds["lower"],
            5 + 3 * thresholds["upper"],
        )


def test_redeploy_keeps_thresholds_of_calibration_set():
    rng, driver = np.random.default_rng(0), MonitorDriver(abstain={"quantile": 0.9})
    x = rng.normal(0, 3, 1_000)
    fit_and_deploy(
        driver, build_rows(logit=x, outcome=rng.random(1_000) < expit(x)), method="isotonic"
    )
    exported = queries.build_device_calibration(driver.monitor)
    driver.reload_from_snapshot()
    driver.deploy_calibration(**exported)
    assert queries.build_device_calibration(driver.monitor) == exported
    assert exported["conformal"]["min_prob"] > 0
