"""Scores against known values and independent implementations."""

import json

import numpy as np
import pytest
from scipy import integrate, special, stats
from sklearn import calibration, metrics

from calibrant.engine.report import history, queries
from tests.support.engine import START_TIME, MonitorDriver, build_rows


def compute_total_scores(settings=None, **columns):
    driver = MonitorDriver(**(settings or {}))
    driver.post_rows(build_rows(**columns))
    return driver.total


@pytest.mark.parametrize(
    ("columns", "score", "expected"),
    [
        ({"prob": [0.95, 1], "outcome": [1, 0]}, "positive_ece", 0.475),
        ({"prob": [0, 0, 1, 1], "outcome": [1] * 4}, "positive_ece", 0.5),
        ({"prob": [0.25, 0.75], "outcome": [1, 1]}, "positive_ece", 0.5),
        ({"prob": [0.25, 0.75], "outcome": [1, 1]}, "ece", 0.25),
        ({"logit": [0.2, 3], "outcome": [1, 1]}, "brier", 0.1024),
        ({"logit": [40], "outcome": [0]}, "nll", 40),
    ],
)
@pytest.mark.parametrize("row_by_row", [False, True])
def test_scores_match_known_values(columns, score, expected, row_by_row):
    driver, rows = MonitorDriver(), build_rows(**columns)
    for request in rows if row_by_row else [rows]:
        driver.post_rows(request)
    assert driver.total[score] == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("row", "temperature", "name", "expected"),
    [
        ({"logit": 40}, 20, "prob", 0.8808),
        ({"logits": [1000, 998]}, 1, "probs", [0.8808, 0.1192]),
        ({"probs": [0.9, 0.1]}, 2, "probs", [0.75, 0.25]),
    ],
)
def test_probabilities_match_known_values(row, temperature, name, expected):
    assert MonitorDriver(temperature=temperature).request_answers(row)[0][name] == pytest.approx(
        expected, abs=5e-5
    )


def test_classes_keep_declared_order():
    scores = compute_total_scores(
        {"classes": ["ok", "fault"]}, probs=[[0.8, 0.2], [0.3, 0.7]], outcome=["ok", "fault"]
    )
    assert scores["nll"] == pytest.approx(0.2899, abs=5e-5)


def test_reliability_table_includes_empty_bins():
    bins = compute_total_scores(prob=[0.1, 0.85, 0.95], outcome=[0, 1, 1])["reliability"]
    assert [b["count"] for b in bins] == [0] * 12 + [1, 1, 1]
    assert bins[0]["accuracy"] is None


def compute_reference_ece(p, is_positive):
    accuracy, confidence = calibration.calibration_curve(
        is_positive, p, n_bins=15, strategy="uniform"
    )
    counts = np.histogram(p, 15, (0, 1))[0]
    return np.abs(accuracy - confidence) @ counts[counts > 0] / len(p)


@pytest.mark.parametrize("class_count", [2, 3, 12])
def test_class_scores_match_scikit_learn(class_count):
    rng = np.random.default_rng(class_count)
    logits, y = rng.normal(0, 2, (7_000, class_count)), rng.integers(class_count, size=7_000)
    p = special.softmax(logits / 1.7, axis=1)
    scores = compute_total_scores({"temperature": 1.7}, logits=logits, outcome=y)
    assert scores["nll"] == pytest.approx(metrics.log_loss(y, p))
    assert scores["brier"] == pytest.approx(metrics.brier_score_loss(y, p))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(y, p.argmax(1)))
    assert scores["ece"] == pytest.approx(compute_reference_ece(p.max(1), p.argmax(1) == y))
    class_eces = [compute_reference_ece(p[:, k], y == k) for k in range(class_count)]
    assert scores["classwise_ece"] == pytest.approx(np.mean(class_eces))
    assert scores["class_frequencies"]["expected"] == pytest.approx(p.mean(0))
    assert scores["class_frequencies"]["observed"] == pytest.approx(np.bincount(y) / len(y))


def test_gaussian_scores_match_scipy():
    rng = np.random.default_rng(0)
    mean, std, y = rng.normal(size=40), rng.uniform(0.5, 2, 40), rng.normal(0.5, 2, 40)
    scores = compute_total_scores({"scale": 1.3}, mean=mean, std=std, outcome=y)
    forecast = stats.norm(mean, 1.3 * std)
    grid = np.linspace(0, 30, 6_001)[:, None]
    crps = integrate.simpson(forecast.cdf(y - grid) ** 2 + forecast.sf(y + grid) ** 2, grid, axis=0)
    assert scores["nll"] == pytest.approx(-forecast.logpdf(y).mean())
    assert scores["crps"] == pytest.approx(crps.mean())
    assert scores["bias"] == pytest.approx(((y - mean) / std / 1.3).mean())
    assert list(scores["coverage"]) == ["0.5", "0.68", "0.8", "0.9", "0.95"]
    for level, coverage in scores["coverage"].items():
        lower, upper = forecast.interval(float(level))
        assert coverage == pytest.approx(((lower <= y) & (y <= upper)).mean())
        assert scores["width"][level] == pytest.approx((upper - lower).mean())


def test_quantile_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    q, y = np.sort(rng.normal(size=(3, 500)), axis=0), rng.normal(size=500)
    taus = dict(zip((0.05, 0.5, 0.95), q, strict=True))
    scores = compute_total_scores(**{f"q_{tau}": column for tau, column in taus.items()}, outcome=y)
    losses = [metrics.mean_pinball_loss(y, column, alpha=tau) for tau, column in taus.items()]
    assert scores["pinball"] == pytest.approx(np.mean(losses))
    assert scores["below"] == pytest.approx({str(t): (y <= c).mean() for t, c in taus.items()})
    assert scores["coverage"] == pytest.approx({"0.9": ((q[0] <= y) & (y <= q[2])).mean()})


def test_interval_uses_configured_coverage_and_includes_bounds():
    scores = compute_total_scores({"coverage": 0.995}, lower=[0, 0], upper=[1, 1], outcome=[1, 1.5])
    assert scores["coverage"] == {"0.995": 0.5}


def test_point_scores_match_known_values():
    scores = compute_total_scores(point=[1, 1], outcome=[4, -3])
    assert (scores["bias"], scores["mae"], scores["rmse"]) == pytest.approx((-0.5, 3.5, 12.5**0.5))


@pytest.mark.parametrize(
    ("repeat_count", "min_size", "max_size"), [(1, 2_500, 5_000), (50, 50, 200)]
)
def test_effective_n_counts_repeated_units_once(repeat_count, min_size, max_size):
    rng = np.random.default_rng(1)
    p = rng.random(5_000 // repeat_count)
    y = rng.random(len(p)) < p
    scores = compute_total_scores(prob=p.repeat(repeat_count), outcome=y.repeat(repeat_count))
    assert min_size <= scores["effective_n"] <= max_size
    assert scores["ece_low"] == 0
    assert scores["ece_debiased"] < scores["ece"]


def test_evicted_outlier_does_not_affect_window_scores():
    rows = build_rows(mean=range(20), std=[1] * 20, outcome=[x + 0.3 for x in range(20)])
    reference, with_outlier = (MonitorDriver(window={"blocks": 2, "size": 10}) for _ in range(2))
    with_outlier.post_rows([{"mean": 0, "std": 1e-9, "outcome": 1e90}] * 10)
    for driver in (reference, with_outlier):
        driver.post_rows(rows)
    assert with_outlier.report["window"] == reference.report["window"]


def test_empty_time_block_produces_no_nan():
    driver = MonitorDriver(window={"blocks": 3, "every": "1h"})
    driver.post_rows(
        build_rows(ts=[START_TIME, START_TIME + 7200], prob=[0.8, 0.8], outcome=[1, 0])
    )
    assert driver.report["window"]["accuracy"] == 0.5
    json.dumps(
        [driver.report, history.build_trend(driver.monitor), queries.build_summary(driver.monitor)],
        allow_nan=False,
    )
