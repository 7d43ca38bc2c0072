"""Fits with outliers, extreme factors and degenerate spreads, and the decision to deploy."""

import json

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.calibration import _sigmoid_calibration, _TemperatureScaling

from calibrant.engine import commands
from calibrant.engine.report import history, queries
from calibrant.errors import Conflict
from calibrant.stats.calibrators import fit_scale, fit_temperature
from tests.support.engine import MonitorDriver, build_rows
from tests.support.fitting import fit_and_deploy, parse_rows


def compute_rms(z):
    return np.sqrt(np.mean(np.square(z)))


def sample_logits(unit_count, seed=0, temperature=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 3, unit_count)
    return x * temperature, (rng.random(unit_count) < expit(x)).astype(np.int32)


def fit_reference_temperature(x, y):
    return 1 / _TemperatureScaling().fit(np.c_[0 * x, x], y).beta_


def build_logit_rows(*args, **kwargs):
    x, y = sample_logits(*args, **kwargs)
    return build_rows(logit=x, outcome=y)


def run_fit(driver, rows=None, method=None):
    """Fit and deploy as `?deploy=true` does."""
    report, record = commands.fit_calibration(
        driver.monitor, rows and parse_rows(driver, rows), driver.now, method
    )
    if record:
        driver.apply_record(record)
        commands.mark_applied(report, record)
    json.dumps(report, allow_nan=False)
    return report


@pytest.mark.parametrize(
    ("unit_count", "outliers"),
    [(5_000, [85]), (5_000, [15, -40, 85, 1e4, -1e90]), (4_950, [60] * 49), (200, [-85, 85])],
)
def test_scale_excludes_outliers_in_window_history_and_fit(unit_count, outliers):
    clean = np.random.default_rng(0).normal(size=unit_count)
    z = np.insert(clean, np.linspace(0, unit_count, len(outliers), dtype=int), outliers)
    driver = MonitorDriver(window={"blocks": 1, "size": 10_000})
    rows = build_rows(mean=0 * z, std=0 * z + 1, outcome=z)
    driver.post_rows(rows)
    for scores in (driver.report["window"], history.build_history(driver.monitor)[0]["scores"]):
        assert scores["best_scale"] == pytest.approx(compute_rms(clean))
        assert scores["best_outliers"] == len(outliers)
    report = run_fit(driver, rows)
    assert (report["scale"], report["bias"]) == pytest.approx((compute_rms(clean), clean.mean()))
    assert (report["n"], report["outliers"], report["better"]) == (len(z), len(outliers), False)
    assert f"exclude {len(outliers)} outlier" in report["note"]


@pytest.mark.parametrize(
    "sample_residuals",
    [
        lambda rng: rng.normal(size=60),
        lambda rng: rng.normal(size=5_000),
        lambda rng: rng.standard_t(3, 5_000),
        lambda rng: rng.laplace(size=500),
        lambda rng: rng.lognormal(size=5_000),
        lambda rng: rng.poisson(0.1, 500).astype(float),
        lambda rng: rng.normal(size=5_000) * np.where(np.arange(5_000) < 4_970, 1, 20),
        lambda rng: rng.normal(size=5_000) + np.where(np.arange(5_000) < 4_900, 0, 85),
    ],
)
def test_heavy_tails_and_shifts_are_not_outliers(sample_residuals):
    samples = [sample_residuals(np.random.default_rng(seed)) for seed in range(200)]
    is_exact = [fit_scale(z).value == pytest.approx(compute_rms(z)) for z in samples]
    assert np.mean(is_exact) >= 0.98


@pytest.mark.parametrize("unit_count", [60, 500, 5_000])
def test_calibrated_logits_have_no_outliers(unit_count):
    for seed in range(200):
        x, y = sample_logits(unit_count, seed)
        assert len(fit_temperature(np.c_[0 * x, x], y).outliers) == 0


@pytest.mark.parametrize("wrong_logits", [[80], [-60, 200, 1e4, -1e30]])
def test_temperature_and_platt_exclude_huge_wrong_logits(wrong_logits):
    x, y = sample_logits(3_000, temperature=1.5)
    rows = build_rows(logit=x, outcome=y) + [{"logit": v, "outcome": v < 0} for v in wrong_logits]
    report = run_fit(MonitorDriver(), rows, "platt")
    assert report["outliers"] == len(wrong_logits)
    assert report["temperature"] == pytest.approx(fit_reference_temperature(x, y), abs=1e-4)
    curve, (a, b) = report["calibration"]["curve"], _sigmoid_calibration(x, y)
    assert curve["slope"] + curve["intercept"] == pytest.approx([-a, -b], abs=1e-4)


def test_platt_resists_huge_correct_logit():
    x, y = sample_logits(3_000)
    rows = [*build_rows(logit=x, outcome=y), {"logit": 1e9, "outcome": 1}]
    curve = run_fit(MonitorDriver(), rows, "platt")["calibration"]["curve"]
    assert curve["slope"][0] == pytest.approx(-_sigmoid_calibration(x, y)[0], abs=1e-4)


@pytest.mark.parametrize("factor", [1 / 400, 1 / 40, 40, 400])
def test_fits_are_equivariant_to_logit_scale(factor):
    x, y = sample_logits(3_000)
    driver = MonitorDriver()
    driver.post_rows(build_rows(logit=x * factor, outcome=y))
    expected = pytest.approx(factor * fit_reference_temperature(x, y), rel=1e-4)
    assert driver.report["window"]["best_temperature"] == expected
    report = run_fit(driver, build_rows(logit=x * factor, outcome=y))
    assert (report["deployed"], driver.report["settings"]["temperature"]) == (True, expected)
    slope = report["candidates"][1]["calibration"]["curve"]["slope"][0]
    assert slope * factor == pytest.approx(-_sigmoid_calibration(x, y)[0], abs=1e-4)


@pytest.mark.parametrize("factor", [1 / 400, 1, 400])
def test_uninformative_logits_have_no_temperature_at_any_scale(factor):
    rngs = [np.random.default_rng(seed) for seed in range(100)]
    estimates = [
        fit_temperature(
            factor * rng.normal(size=(1_000, 2)), rng.integers(2, size=1_000, dtype="i4")
        )
        for rng in rngs
    ]
    assert sum(estimate.value is None for estimate in estimates) >= 94


def test_fit_ignores_zero_stds_and_counts_those_that_miss():
    z = np.random.default_rng(0).normal(0, 2, 1_000)
    rows = []
    for index, outcome in enumerate(z.tolist()):
        rows.append({"mean": 0, "std": 1, "outcome": outcome})
        rows.append({"mean": 0, "std": 0, "outcome": float(index < 3)})
    report = run_fit(MonitorDriver(), rows)
    assert report["calibration"]["scale"] == pytest.approx(compute_rms(z))
    assert (report["outliers"], report["deployed"]) == (3, True)
    assert "every std is 0" in run_fit(MonitorDriver(), rows[1::2])["note"]


def test_map_is_fitted_on_bounded_rows_and_leaves_others_unchanged():
    outcome, levels = np.random.default_rng(0).normal(0, 2, 2_000), (0.1, 0.5, 0.9)
    quantiles = np.tile(stats.norm.ppf(levels), (2_000, 1))
    quantiles[::4, 0], quantiles[::8, 2] = -np.inf, np.inf
    driver = MonitorDriver()
    rows = parse_rows(driver, [{"q_0.1": 0, "q_0.5": 0, "q_0.9": 0, "outcome": 0}] * 2_000)
    rows.values[:], rows.outcome[:] = quantiles, outcome
    report, record = commands.fit_calibration(driver.monitor, rows, driver.now)
    json.dumps(report, allow_nan=False)
    driver.apply_record(record)
    calibrated = driver.monitor.calibrations.current.calibrate_quantiles(quantiles, levels)
    assert calibrated[1] == pytest.approx(np.quantile(np.delete(outcome, np.s_[::4]), levels))
    assert (calibrated[::4] == quantiles[::4]).all()


@pytest.mark.parametrize(
    ("unit_count", "temperature", "min_count", "max_count"),
    [(500, 1, 0, 1), (3_000, 1, 0, 0), (1_500, 1.35, 18, 20), (70, 4, 17, 20)],
)
def test_fit_is_better_only_if_deployed_temperature_is_wrong(
    unit_count, temperature, min_count, max_count
):
    reports = [
        run_fit(MonitorDriver(), build_logit_rows(unit_count, seed, temperature))
        for seed in range(20)
    ]
    assert all(report["better"] == report["deployed"] for report in reports)
    assert min_count <= sum(report["better"] for report in reports) <= max_count


def test_fit_that_is_no_better_changes_nothing():
    driver = MonitorDriver()
    driver.post_rows(build_logit_rows(3_000))
    before, report = driver.report, run_fit(driver)
    assert (report["better"], report["deployed"], report["degenerate"]) == (False, False, False)
    assert "no better than what is deployed" in report["note"]
    assert driver.report == before


def test_calibration_set_seeds_thresholds_even_if_fit_is_no_better():
    driver, (x, y) = MonitorDriver(abstain={"quantile": 0.9}), sample_logits(1_000)
    driver.post_rows(build_logit_rows(20, seed=1))
    report = run_fit(driver, build_rows(logit=x, outcome=y))
    assert (report["deployed"], report["seeded"], driver.total["n"]) == (False, True, 20)
    exported = queries.build_device_calibration(driver.monitor)
    assert exported["temperature"] == 1
    assert exported["abstain_threshold"] == pytest.approx(np.sort(expit(-abs(x)))[899])
    true_probabilities = expit(np.where(y, x, -x))
    assert np.mean(true_probabilities >= exported["conformal"]["min_prob"]) == pytest.approx(
        0.9, abs=0.02
    )


@pytest.mark.parametrize("method", ["temperature", "isotonic"])
def test_deploying_the_deployed_calibration_changes_nothing(method):
    driver, calibration_set = MonitorDriver(), build_logit_rows(2_000, temperature=2)
    body = fit_and_deploy(driver, calibration_set, method)["calibration"]
    x, y = sample_logits(3_000, 1, temperature=8)
    driver.post_rows(build_rows(logit=x, outcome=y, source=np.arange(3_000) % 3))
    before = queries.build_details(driver.monitor)
    assert before.report["state"] == "firing"
    driver.deploy_calibration(**body)
    driver.deploy_calibration(**queries.build_device_calibration(driver.monitor))
    driver.patch_settings(temperature=before.report["settings"]["temperature"])
    assert queries.build_details(driver.monitor) == before
    assert "already deployed" in run_fit(driver, calibration_set, method)["note"]
    assert (driver.report["state"], driver.total) == ("firing", before.report["total"])


def test_fit_is_refused_if_calibration_changed_while_it_ran():
    driver = MonitorDriver()
    driver.post_rows(build_logit_rows(1_000, temperature=3))
    job = commands.prepare_fit(driver.monitor, None)
    driver.deploy_calibration(temperature=3)
    with pytest.raises(Conflict, match="changed during the fit"):
        commands.build_fit_record(driver.monitor, job, job.compute_report(), driver.now)


@pytest.mark.parametrize("is_fit_deployed", [True, False], ids=["fit", "setting"])
def test_fit_after_a_deploy_excludes_the_units_before_the_drift(is_fit_deployed):
    driver = MonitorDriver()
    driver.post_rows(build_logit_rows(4_000))
    driver.post_rows(build_logit_rows(600, seed=1, temperature=3))
    assert "stale_temperature" in driver.list_firing_kinds()
    if is_fit_deployed:
        assert run_fit(driver)["deployed"]
    else:
        driver.patch_settings(temperature=3)
    driver.reload_from_snapshot()
    report = run_fit(driver)
    assert (report["deployed"], report["n"] < 1_000) == (False, True)
    assert driver.report["settings"]["temperature"] == pytest.approx(3, rel=0.25)


def test_deploying_the_deployed_calibration_keeps_the_abstention_quantile():
    driver = MonitorDriver(temperature=2, abstain={"quantile": 0.9})
    for seed in range(3):
        driver.post_rows(build_logit_rows(100, seed))
        driver.deploy_calibration(**queries.build_device_calibration(driver.monitor))
    frozen = driver.report["abstention"]["threshold"]
    assert frozen > 0.4
    driver.post_rows(build_logit_rows(1_000, temperature=10))
    driver.deploy_calibration(temperature=2)
    assert driver.report["abstention"]["threshold"] == frozen
    driver.deploy_calibration(temperature=2, abstain_threshold=None)
    assert driver.report["abstention"]["threshold"] < 0.4
