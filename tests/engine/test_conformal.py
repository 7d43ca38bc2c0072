import math

import numpy as np
import pytest
from scipy.special import expit

from calibrant.engine.report import queries
from calibrant.formats.batches import select_rows
from tests.support.engine import MonitorDriver, build_rows
from tests.support.fitting import answer_rows, fit_and_deploy, interleave_outcomes
from tests.support.imperfect import compute_issued_coverage, get_bounds


def sample_normal(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def run_stream(driver, outcome, delay=0, **columns):
    """Return the answers to rows whose outcomes are `delay` rows late. `point` defaults to 0."""
    n = len(outcome)
    if not columns.keys() & {"mean", "logit", "q_0.05"}:
        columns["point"] = np.zeros(n)
    if not delay:
        return driver.request_answers(build_rows(**columns, outcome=outcome))
    columns["id"] = driver.counts["predictions"] + np.arange(n)
    outcomes = build_rows(id=columns["id"], outcome=outcome)
    return answer_rows(driver, interleave_outcomes(driver, build_rows(**columns), outcomes, delay))


def compute_coverage_mask(answers, outcome):
    if "set" in answers[0]:
        return np.array([y in a["set"] for a, y in zip(answers, outcome, strict=True)])
    lower, upper = get_bounds(answers)
    return (lower <= outcome) & (outcome <= upper)


def sample_binary(n, temperature=1.0, seed=0):
    rng = np.random.default_rng(seed)
    logit = rng.normal(0, 1.5, n)
    return logit * temperature, (rng.random(n) < expit(logit)).astype(int)


@pytest.mark.parametrize("method", ["tracking", "split", "aci"])
def test_cold_start_uses_split_conformal(method):
    answers = run_stream(MonitorDriver(conformal={"method": method}), np.arange(1.0, 21))
    assert answers[8] == {"lower": None, "upper": None, "abstain": False}
    assert answers[9] == {"lower": -9, "upper": 9, "abstain": False}
    assert answers[19]["upper"] == 18


def test_cold_start_sets_contain_every_class():
    driver = MonitorDriver(classes=["ok", "fall"])
    assert driver.request_answers([{"prob": 1}]) == [
        {"prob": 1, "set": ["ok", "fall"], "abstain": False}
    ]
    assert driver.request_answers([{"probs": [0.75, 0.25]}])[0]["probs"] == [0.75, 0.25]


def compute_reference_thresholds(calibration_scores, scores, delay, a):
    """Implement one side of `tracking` in numpy, with the symbols of docs/conformal.md."""
    rates, v0 = 4.0 ** -np.arange(6), np.abs(calibration_scores - calibration_scores.mean()).mean()
    split = np.sort(calibration_scores)[math.ceil((len(calibration_scores) + 1) * (1 - a)) - 1]
    m, v, loss = np.full(6, calibration_scores.mean()), np.full(6, v0), np.full(6, a * v0)
    k, excess_misses, mean_delay, issued = (split - m) / v0, 0.0, 0.0, []
    for t in range(len(scores)):
        theta, w = m + k * v, loss**-8 / (loss**-8).sum()
        issued.append((w @ (theta + v * np.sinh(excess_misses / (50 + mean_delay))), m, v, theta))
        if (i := t - delay) >= 0:
            q, old_m, old_v, old_theta = issued[i]
            mean_delay += (min(i, delay) - mean_delay) / min(i + 1, 256)
            time_constant = 50 + mean_delay
            excess_misses += (scores[i] > q) - a
            x = np.clip(scores[i], m[2] - 20 * v.max(), m[2] + 20 * v.max())
            pinball = np.maximum((1 - a) * (x - old_theta), a * (old_theta - x))
            loss = loss + (pinball - loss) / (10 * time_constant)
            k = k + ((x - old_m > k * old_v) - a) / (2 * time_constant)
            v = v + np.minimum(rates, 1 / 16) * (np.abs(x - old_m) - v)
            m = m + rates * (x - m)
    return np.array([q for q, *_ in issued])


def build_calibrated_driver(outcome, **settings):
    driver = MonitorDriver(**settings)
    fit_and_deploy(driver, build_rows(point=np.zeros(len(outcome)), outcome=outcome))
    return driver


@pytest.mark.parametrize("delay", [0, 10])
def test_tracking_matches_documented_formulas(delay):
    calibration_scores, z = sample_normal(505, 1), sample_normal(2_000) + np.linspace(0, 6, 2_000)
    lower, upper = get_bounds(run_stream(build_calibrated_driver(calibration_scores), z, delay))
    assert upper == pytest.approx(
        compute_reference_thresholds(calibration_scores, z, delay, 0.05), abs=1e-4
    )
    assert lower == pytest.approx(
        -compute_reference_thresholds(-calibration_scores, -z, delay, 0.05), abs=1e-4
    )


def test_split_threshold_is_fixed_by_calibration_set():
    calibration_scores = sample_normal(2_999)
    driver = build_calibrated_driver(calibration_scores, conformal={"method": "split"})
    _, upper = get_bounds(run_stream(driver, 5 * sample_normal(3_000)))
    assert set(upper) == {np.sort(np.abs(calibration_scores))[2_699]}


def test_aci_matches_gibbs_and_candes_update():
    calibration_scores, z = sample_normal(1_000, 1), sample_normal(1_500) * np.linspace(1, 3, 1_500)
    _, upper = get_bounds(
        run_stream(
            build_calibrated_driver(calibration_scores, conformal={"method": "aci", "step": 0.01}),
            z,
        )
    )
    scores, alpha = list(np.abs(calibration_scores)), 0.1
    for threshold, score in zip(upper, np.abs(z), strict=True):
        sorted_scores = [*sorted(scores[-1_000:]), *[math.inf] * 100]
        rank = 1_001 * (1 - alpha)
        assert threshold in (
            sorted_scores[math.ceil(rank - 1e-9) - 1],
            sorted_scores[math.ceil(rank + 1e-9) - 1],
        )
        alpha += 0.01 * (0.1 - (score > threshold))
        scores.append(score)


@pytest.mark.parametrize("delay", [0, 24, 200])
def test_report_matches_issued_intervals_under_drift(delay):
    driver, std = MonitorDriver(), np.random.default_rng(1).uniform(1, 3, 12_000)
    y = std * (sample_normal(12_000) + np.linspace(0, 5, 12_000))
    answers = run_stream(driver, y, delay, mean=np.zeros(12_000), std=std)
    lower, upper = get_bounds(answers)
    score = upper - lower + 20 * np.maximum(np.maximum(lower - y, y - upper), 0)
    report, is_bounded = driver.report["conformal"], np.isfinite(upper)
    assert report["coverage"] == compute_issued_coverage(answers, y) == pytest.approx(0.9, abs=0.01)
    assert report["mean_size"] == pytest.approx((upper - lower)[is_bounded].mean())
    assert report["interval_score"] == pytest.approx(score[is_bounded].mean())
    assert report["unbounded"] == (~is_bounded).sum() == 9 + delay
    assert (upper - lower)[is_bounded].mean() < 1.15 * 2 * 1.645 * std.mean()


def test_coverage_reaches_target_with_three_decimals():
    driver = MonitorDriver(coverage=0.995)
    run_stream(driver, sample_normal(40_000))
    assert driver.report["conformal"]["coverage"] == pytest.approx(0.995, abs=0.001)


def test_coverage_per_horizon_and_shared_thresholds_for_new_horizon():
    driver, horizon = MonitorDriver(), np.arange(9_000) % 3
    y = sample_normal(9_000) * 30.0**horizon
    is_covered = compute_coverage_mask(run_stream(driver, y, 30, horizon=horizon), y)
    for h in range(3):
        assert is_covered[horizon == h][500:].mean() == pytest.approx(0.9, abs=0.015)
    assert driver.request_answers([{"point": 0, "horizon": 9}])[0]["upper"] is not None


def test_intervals_are_scale_equivariant():
    y = sample_normal(3_000) + np.linspace(0, 3, 3_000)
    expected = np.array(get_bounds(run_stream(MonitorDriver(), y, 5)))
    for factor in (1e6, 1e-6):
        assert get_bounds(run_stream(MonitorDriver(), y * factor, 5)) == pytest.approx(
            expected * factor, rel=1e-6
        )


@pytest.mark.parametrize("prefix_count", [0, 1_000])
def test_coverage_and_width_robust_to_constant_scores(prefix_count):
    y = np.r_[sample_normal(prefix_count), np.full(3_000, 0.25), sample_normal(1_000, 1)]
    answers = run_stream(MonitorDriver(), y)
    lower, upper = get_bounds(answers[9:])
    assert ((upper - lower >= 0) & (upper - lower < 8)).all()
    assert compute_coverage_mask(answers, y)[-3_900:-1_000].all()
    assert compute_coverage_mask(answers, y)[-1_000:].mean() > 0.88


@pytest.mark.parametrize("outlier_index", [30, 99, 1_000])
def test_coverage_and_width_robust_to_outlier(outlier_index):
    y = sample_normal(3_000)
    y[outlier_index] = 1e12
    answers = run_stream(MonitorDriver(), y)
    lower, upper = get_bounds(answers[outlier_index + 1 :])
    assert (upper - lower).max() < 9
    assert (upper - lower).mean() < 3.6
    assert compute_coverage_mask(answers, y).mean() == pytest.approx(0.9, abs=0.015)


def test_width_recovers_after_backfill():
    driver = build_calibrated_driver(sample_normal(500))
    run_stream(driver, 10 * sample_normal(10_000, 1), delay=10_000)
    y = 10 * sample_normal(5_000, 2)
    lower, upper = get_bounds(run_stream(driver, y))
    assert (upper - lower).max() < 150
    assert (upper - lower)[-1_000:].mean() < 38


def test_missing_outcomes_keep_coverage_and_release_snapshots():
    driver, y = (
        MonitorDriver(outcomes={"timeout": "1h"}),
        sample_normal(30_000) * np.linspace(1, 4, 30_000),
    )
    has_outcome = np.random.default_rng(1).random(30_000) < 0.2
    answers = run_stream(driver, np.where(has_outcome, y, None), id=range(30_000))
    assert compute_coverage_mask(answers, y).mean() == pytest.approx(0.9, abs=0.01)
    driver.advance_clock(3_601)
    assert driver.report["conformal"]["n"] == has_outcome.sum()
    assert driver.monitor.stages.conformal.pool["live_count"] <= 2


def test_pending_units_share_threshold_snapshots():
    driver = MonitorDriver()
    run_stream(driver, sample_normal(300))
    run_stream(driver, [None] * 20_000, id=range(20_000))
    assert driver.monitor.stages.conformal.pool["live_count"] <= 2


def test_sets_pending_at_deploy_are_evaluated_as_issued():
    driver, (logit, y) = MonitorDriver(), sample_binary(9_000, temperature=4)
    answers = run_stream(driver, y[:3_000], logit=logit[:3_000])
    answers += driver.request_answers(build_rows(logit=logit[3_000:4_000], id=range(1_000)))
    driver.deploy_calibration(temperature=4)
    driver.reload_from_snapshot()
    driver.post_outcomes(build_rows(id=range(1_000), outcome=y[3_000:4_000]))
    answers += run_stream(driver, y[4_000:], logit=logit[4_000:])
    is_covered, report = compute_coverage_mask(answers, y), driver.report["conformal"]
    assert report["coverage"] == is_covered[9:].mean()
    assert report["mean_size"] == pytest.approx(np.mean([len(a["set"]) for a in answers[9:]]))
    assert is_covered[4_000:5_000].mean() == pytest.approx(0.9, abs=0.025)


def test_intervals_invariant_to_deployed_scale():
    baseline, rescaled, y = MonitorDriver(), MonitorDriver(), 3 * sample_normal(2_000)
    forecasts = {"mean": np.zeros(1_000), "std": np.ones(1_000)}
    for driver in (baseline, rescaled):
        run_stream(driver, y[:1_000], **forecasts)
    rescaled.deploy_calibration(scale=3)
    assert run_stream(baseline, y[1_000:], **forecasts) == run_stream(
        rescaled, y[1_000:], **forecasts
    )


def test_coverage_change_seeds_thresholds_and_resets_counts():
    driver, y = MonitorDriver(), sample_normal(4_000, 1)
    run_stream(driver, sample_normal(1_000))
    driver.request_answers([{"point": 0, "id": "old"}])
    driver.patch_settings(coverage=0.5)
    driver.post_outcomes([{"id": "old", "outcome": 0}])
    driver.reload_from_snapshot()
    is_covered = compute_coverage_mask(run_stream(driver, y), y)
    assert driver.report["conformal"]["n"] == 4_000
    assert driver.report["conformal"]["unbounded"] == 0
    assert is_covered.mean() == pytest.approx(0.5, abs=0.015)


def test_event_is_evaluated_by_answer_to_last_step():
    driver, (logit, y) = MonitorDriver(), sample_binary(1_500)
    rows = build_rows(
        logit=logit.repeat(3) + sample_normal(4_500), event=np.arange(1_500).repeat(3)
    )
    for row, outcome in zip(rows[2::3], y.tolist(), strict=True):
        row |= {"end": True, "outcome": outcome}
    is_covered = compute_coverage_mask(driver.request_answers(rows)[2::3], y)[9:]
    assert (
        driver.report["conformal"]["coverage"] == is_covered.mean() == pytest.approx(0.9, abs=0.015)
    )
    assert driver.monitor.stages.conformal.pool["live_count"] <= 2


@pytest.mark.parametrize("method", ["tracking", "split", "aci"])
def test_answers_invariant_to_batching_restore_and_queries(method):
    rng, (logit, y) = np.random.default_rng(2), sample_binary(2_500)
    source = rng.integers(0, 3, 2_500)
    keys = {"id": range(2_500), "source": source}
    unsplit, restarted = (
        MonitorDriver(conformal={"method": method}, abstain={"quantile": 0.8}) for _ in "ab"
    )
    delays = rng.uniform(0, 300, 2_500)
    rows = interleave_outcomes(
        unsplit, build_rows(logit=logit, **keys), build_rows(outcome=y, **keys), delays
    )
    answers = []
    for indexes in np.split(np.arange(5_000), np.unique(rng.integers(1, 5_000, 25))):
        answers += answer_rows(restarted, select_rows(rows, indexes))
        queries.build_device_calibration(restarted.monitor)
        restarted.reload_from_snapshot()
    assert answers == answer_rows(unsplit, rows)
    for section in ("conformal", "abstention"):
        assert restarted.report[section] == unsplit.report[section]
