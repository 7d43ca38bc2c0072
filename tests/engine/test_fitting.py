import json

import numpy as np
import pytest
from scipy.special import expit, logit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss

from calibrant.engine import commands
from calibrant.engine.report import queries
from calibrant.errors import Invalid
from tests.support.engine import MonitorDriver, build_rows
from tests.support.fitting import fit_and_deploy


def sample_binary_rows(true_probability, n=6_000, seed=0, **columns):
    """Return rows whose outcome is 1 with probability `true_probability(logit)`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 3, n)
    return build_rows(logit=x, outcome=(rng.random(n) < true_probability(x)).astype(int), **columns)


def build_gaussian_rows(z):
    std = np.random.default_rng(9).uniform(1, 3, len(z))
    return build_rows(mean=np.full(len(z), 5), std=std, outcome=5 + std * z)


def get_column(rows, name):
    return np.array([row[name] for row in rows])


def compute_step_probability(x):
    return np.select([x < -1, x < 4], [0.02, 0.6], 0.98)


@pytest.mark.parametrize(
    ("true_probability", "method"),
    [
        (lambda x: expit(x / 2), "temperature"),
        (lambda x: expit(x / 2 - 1), "platt"),
        (compute_step_probability, "isotonic"),
    ],
)
def test_simplest_adequate_method_is_recommended_and_calibrates(true_probability, method):
    driver = MonitorDriver()
    report = fit_and_deploy(driver, sample_binary_rows(true_probability))
    assert (
        report["recommended"]
        == queries.build_device_calibration(driver.monitor)["method"]
        == method
    )
    assert "is better than what is deployed" in report["note"]
    driver.post_rows(sample_binary_rows(true_probability, 10_000, seed=1))
    assert driver.total["ece"] < 0.025
    assert driver.list_firing_kinds() == []


def test_drift_from_deployed_curve_fires_alert():
    driver = MonitorDriver()
    fit_and_deploy(driver, sample_binary_rows(compute_step_probability))
    driver.post_rows(sample_binary_rows(lambda x: expit(x / 6), seed=1))
    assert driver.report["state"] == "firing"


def test_holdout_scores_use_later_units_and_other_sources():
    source, ts = np.arange(3_000) % 3, 1.7e9 + np.arange(3_000)
    rows = sample_binary_rows(lambda x: expit(x / 2), 3_000, source=source, ts=ts)
    x, y = get_column(rows, "logit"), get_column(rows, "outcome")
    report = fit_and_deploy(MonitorDriver(), rows[::-1])
    for name, is_held_out in (("later", np.arange(3_000) >= 2_100), ("other_sources", source == 1)):
        model = LogisticRegression(fit_intercept=False, alpha=1e-12, tol=1e-10).fit(
            x[~is_held_out, None], y[~is_held_out]
        )
        after = model.predict_proba(x[is_held_out, None])[:, 1]
        for candidate, p in (
            (report["before"], expit(x[is_held_out])),
            (report["candidates"][0], after),
        ):
            assert candidate[name]["n"] == is_held_out.sum()
            assert candidate[name]["nll"] == pytest.approx(log_loss(y[is_held_out], p), abs=1e-6)
            assert candidate[name]["brier"] == pytest.approx(
                brier_score_loss(y[is_held_out], p), abs=1e-6
            )


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """Passes its input scores unchanged to scikit-learn's calibrators."""

    def fit(self, _, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, scores):
        return scores

    def predict(self, scores):
        return scores.argmax(axis=1)


@pytest.mark.parametrize(
    ("method", "sklearn_method"), [("platt", "sigmoid"), ("isotonic", "isotonic")]
)
def test_multiclass_answers_match_scikit_learn(method, sklearn_method):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (2_000, 3))
    y = (logits / 2 + [1, 0, 0] + rng.gumbel(size=logits.shape)).argmax(axis=1)
    p = softmax(logits, axis=1)
    scores = logit(p) if method == "platt" else p
    identity = IdentityClassifier().fit(scores, y)
    reference = CalibratedClassifierCV(FrozenEstimator(identity), method=sklearn_method).fit(
        scores, y
    )
    driver = MonitorDriver()
    fit_and_deploy(driver, build_rows(logits=logits, outcome=y), method=method)
    probs = get_column(driver.request_answers(build_rows(logits=logits)), "probs")
    assert probs == pytest.approx(reference.predict_proba(scores), abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (sample_binary_rows(expit, 30), "at least 50 units"),
        (sample_binary_rows(lambda x: 1, 500), "same class"),
        (sample_binary_rows(lambda x: x > 0, 500), "no prediction was wrong"),
        (sample_binary_rows(lambda x: expit(-x), 500), "no more often"),
        (sample_binary_rows(lambda x: 0.5, 500), "no more often"),
        (build_gaussian_rows(np.zeros(500)), "equals its forecast"),
        (build_gaussian_rows(np.random.default_rng(0).normal(0, 1e9, 500)), "out of range"),
        (build_rows(**{"q_0.5": range(500)}, outcome=range(500)), "two quantiles"),
    ],
)
def test_degenerate_fit_has_note_and_is_not_deployed(rows, reason):
    driver = MonitorDriver()
    report = fit_and_deploy(driver, rows)
    assert (report["degenerate"], report["recommended"], report["calibration"]) == (
        True,
        None,
        None,
    )
    assert reason in report["note"]
    assert driver.monitor.task is None
    json.dumps(report, allow_nan=False)


def test_scale_is_root_mean_square_and_restores_coverage():
    z = np.random.default_rng(0).normal(0, 2, 4_000)
    report = fit_and_deploy(MonitorDriver(), build_gaussian_rows(z))
    assert report["calibration"] == {
        "method": "scale",
        "scale": pytest.approx(np.mean(z**2) ** 0.5),
    }
    assert report["bias"] == pytest.approx(z.mean())
    before, after = report["before"]["later"], report["candidates"][0]["later"]
    assert before["coverage"] < 0.62
    assert after["coverage"] == pytest.approx(0.9, abs=0.02)
    assert after["width"] == pytest.approx(2 * before["width"], rel=0.05)


@pytest.mark.parametrize("task", ["gaussian", "quantile"])
def test_map_corrects_skew_and_bias_at_every_level(task):
    def sample_rows(seed):
        z = np.random.default_rng(seed).gamma(2, 1, 8_000) - 1
        quantiles = {"q_0.05": -1.6, "q_0.25": -0.7, "q_0.5": 0, "q_0.75": 0.7, "q_0.95": 1.6}
        return (
            build_gaussian_rows(z)
            if task == "gaussian"
            else [quantiles | {"outcome": y} for y in z.tolist()]
        )

    driver = MonitorDriver()
    assert fit_and_deploy(driver, sample_rows(0))["recommended"] == "map"
    driver.post_rows(sample_rows(1))
    for level, below in driver.total["below"].items():
        assert below == pytest.approx(float(level), abs=0.02)
    assert driver.report["conformal"]["coverage"] == pytest.approx(0.9, abs=0.01)
    assert driver.report["conformal"]["unbounded"] == 0
    assert driver.list_firing_kinds() == []


def test_inapplicable_method_is_rejected():
    with pytest.raises(Invalid, match="temperature, platt, isotonic"):
        fit_and_deploy(MonitorDriver(), sample_binary_rows(expit, 100), method="scale")


def sample_spike_events(n, seed):
    """Return events whose outcome depends on their maximum step, not on their mean."""
    rng = np.random.default_rng(seed)
    steps = rng.normal(-2, 1.5, (n, 8))
    y = rng.random(n) < expit(2 * steps.max(axis=1))
    end = np.arange(8 * n) % 8 == 7
    event_ids = (seed * n + np.arange(n)).repeat(8)
    return build_rows(logit=steps.ravel(), event=event_ids, outcome=y.repeat(8), end=end)


def test_learned_pooling_is_trained_by_fit_and_kept_by_deploy():
    learned, mean = MonitorDriver(events={"pooling": "learned"}), MonitorDriver()
    for driver in (learned, mean):
        fit_and_deploy(driver, sample_spike_events(1_000, 0))
        driver.post_rows(sample_spike_events(2_000, 1))
    assert learned.total["nll"] < mean.total["nll"] - 0.01
    head = queries.build_device_calibration(learned.monitor)["pooling"]
    assert np.argmax(head["weights"]) == 1

    learned.deploy_calibration(temperature=2)
    steps = np.array([-1.0, 3.0, 0.5])
    summary = [logit(expit(steps).mean()), 3, -1, 0.5, np.log(3)]
    answer = learned.request_answers(build_rows(logit=steps, event="aaa"))[-1]
    assert answer["prob"] == pytest.approx(
        expit((head["intercept"] + np.dot(head["weights"], summary)) / 2)
    )


def test_learned_pooling_can_be_deployed_from_few_events():
    driver = MonitorDriver(events={"pooling": "learned"})
    assert fit_and_deploy(driver, sample_spike_events(70, 0))["better"]
    assert driver.monitor.calibrations.current.pooling


def test_learned_pooling_requires_events():
    assert (
        "50 events"
        in fit_and_deploy(
            MonitorDriver(events={"pooling": "learned"}), sample_binary_rows(expit, 500)
        )["note"]
    )


def test_calibration_set_uses_default_outcome():
    rng = np.random.default_rng(0)
    logit = rng.normal(-2, 2, 4_000)
    confirmed = np.where(rng.logistic(size=4_000) < logit / 2, 1, None)
    driver = MonitorDriver(outcomes={"default": 0})
    fit_and_deploy(driver, build_rows(logit=logit, outcome=confirmed), "temperature")
    assert driver.report["settings"]["temperature"] == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("seed", range(8))
def test_fit_locates_drift_onset_with_tied_timestamps(seed):
    driver = MonitorDriver()
    for day in range(6):
        true_probability = expit if day < 5 else lambda x: expit(x / 3)
        driver.post_rows(
            sample_binary_rows(
                true_probability, 1_000, (seed, day), ts=[1.7e9 + 86_400 * day] * 1_000
            )
        )
    report, _ = commands.fit_calibration(driver.monitor, None, driver.now)
    assert report["temperature"] == pytest.approx(3, rel=0.25)


def test_fit_note_reports_unreleased_units():
    driver, rows = MonitorDriver(), sample_binary_rows(expit, 1_200, id=range(1_200))
    driver.post_rows([row | {"outcome": None} for row in rows])
    driver.post_outcomes(
        [rows[index] for index in np.random.default_rng(0).permutation(1_200)[:1_000]]
    )
    assert (
        "flush the monitor" in commands.fit_calibration(driver.monitor, None, driver.now)[0]["note"]
    )
    driver.flush()
    assert commands.fit_calibration(driver.monitor, None, driver.now)[0]["n"] > 990


def test_deploy_seeds_thresholds_from_units_after_drift_onset():
    def sample_rows(factor, n, seed):
        return [
            row | {"logit": row["logit"] * factor} for row in sample_binary_rows(expit, n, seed)
        ]

    driver = MonitorDriver(abstain={"quantile": 0.9})
    driver.post_rows(sample_rows(1, 10_000, 0) + sample_rows(3, 1_000, 1))
    driver.apply_record(
        commands.fit_calibration(driver.monitor, None, driver.now, "temperature")[1]
    )
    later_rows = sample_rows(3, 5_000, 2)
    answers = driver.request_answers([row | {"outcome": None} for row in later_rows])
    is_covered = [
        row["outcome"] in answer["set"] for row, answer in zip(later_rows, answers, strict=True)
    ]
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.025)
    assert get_column(answers, "abstain").mean() == pytest.approx(0.1, abs=0.03)
