"""The alerts that the CUSUM detector raises on simulated streams, through a whole monitor."""

import numpy as np
import pytest

from calibrant.engine import commands
from calibrant.engine.report import queries
from calibrant.engine.rows import Layout
from loadtest.streams import (
    CALIBRATED_STREAMS,
    GAUSSIAN,
    INDEPENDENT,
    Sample,
    Stream,
    create_simulated_monitor,
    ingest_sample,
    ingest_with_delayed_outcomes,
    list_calibration_alerts,
)

CHANGE_POINT = 10_000


def draw_drift_sample(stream=INDEPENDENT, n=20_000, **drift):
    return stream.with_drift(start=CHANGE_POINT, **drift).draw_sample(n, seed=1)


def get_only_warning(monitor):
    """Assert that `monitor` has raised exactly one warning in its lifetime, and return it."""
    [alert] = [alert for alert in queries.list_alerts(monitor) if alert["severity"] == "warning"]
    return alert


@pytest.mark.parametrize("name", CALIBRATED_STREAMS)
def test_calibrated_stream_raises_no_alert(name):
    assert (
        list_calibration_alerts(
            ingest_sample(CALIBRATED_STREAMS[name].draw_sample(100_000, seed=1))
        )
        == []
    )


@pytest.mark.parametrize(
    ("stream", "factor", "kind", "max_delay"),
    [
        (INDEPENDENT, 2, "stale_temperature", 700),
        (INDEPENDENT, 1.5, "stale_temperature", 2_500),
        (INDEPENDENT, 0.6, "stale_temperature", 3_000),
        (INDEPENDENT, 4, "stale_temperature", 400),
        (Stream(rho=0.9), 2, "stale_temperature", 5_000),
        (CALIBRATED_STREAMS["1% positives"], 2, "stale_temperature", 700),
        (CALIBRATED_STREAMS["10 classes"], 2, "stale_temperature", 400),
        (Stream(class_count=40), 1.5, "stale_temperature", 400),
        (GAUSSIAN, 1.5, "stale_scale", 400),
        (GAUSSIAN, 0.5, "stale_scale", 400),
    ],
)
def test_persistent_drift_raises_one_warning_with_accurate_suggestion(
    stream, factor, kind, max_delay
):
    monitor = ingest_sample(draw_drift_sample(stream, 40_000, factor=factor))
    alert = get_only_warning(monitor)
    assert (alert["kind"], alert["status"], alert["overall"]) == (kind, "firing", True)
    assert alert["direction"] == ("overconfident" if factor > 1 else "underconfident")
    assert CHANGE_POINT < alert["at_unit"] <= CHANGE_POINT + max_delay
    assert (alert["deployed"], alert["suggested"]) == (1, pytest.approx(factor, rel=0.12))
    assert f"deploy {kind.removeprefix('stale_')} {alert['suggested']:g}" in alert["summary"]
    assert queries.build_report(monitor)["state"] == "firing"


def test_suggestion_is_provisional_on_few_units():
    early, late = (
        get_only_warning(ingest_sample(draw_drift_sample(n=n, factor=2)))["summary"]
        for n in (10_700, 16_000)
    )
    assert "provisional" in early
    assert "provisional" not in late


def test_deploying_suggested_temperature_resolves_alert():
    stale = INDEPENDENT.with_drift(factor=3)
    monitor = ingest_sample(
        stale.draw_sample(10_000, seed=1), create_simulated_monitor(temperature=1.5)
    )
    alert = get_only_warning(monitor)
    assert (alert["deployed"], alert["suggested"]) == (1.5, pytest.approx(3, rel=0.1))
    monitor.apply_record(
        commands.build_deploy_record(monitor, {"temperature": alert["suggested"]}, monitor.time)
    )
    ingest_sample(stale.draw_sample(30_000, seed=2), monitor)
    assert {alert["status"] for alert in queries.list_alerts(monitor)} == {"resolved"}
    assert get_only_warning(monitor)["id"] == alert["id"]


@pytest.mark.parametrize("drift", [{"factor": 2}, {"label_noise_rate": 1}])
def test_transient_drift_resolves_without_further_warning(drift):
    monitor = ingest_sample(draw_drift_sample(n=30_000, stop=17_000, **drift))
    assert (get_only_warning(monitor)["status"], queries.build_report(monitor)["state"]) == (
        "resolved",
        "ok",
    )


def test_slow_ramp_is_detected_and_suggestion_tracks_it():
    alert = get_only_warning(ingest_sample(draw_drift_sample(n=110_000, factor=2, ramp=100_000)))
    assert alert["at_unit"] < 70_000
    assert alert["suggested"] == pytest.approx(1.9, rel=0.1)


@pytest.mark.parametrize(("is_pooled", "max_delay"), [(True, 700), (False, 3_000)])
def test_miscalibration_from_first_row_is_detected(is_pooled, max_delay):
    sample = (
        INDEPENDENT.with_drift(factor=2)
        .draw_sample(max_delay, seed=1)
        ._replace(is_pooled=is_pooled)
    )
    assert get_only_warning(ingest_sample(sample))["kind"] == "stale_temperature"


@pytest.mark.parametrize("seed", range(5))
def test_shrinking_logits_do_not_restart_warmup(seed):
    sample = INDEPENDENT.draw_sample(CHANGE_POINT + 1_200, seed)
    sample.values[CHANGE_POINT:] /= 4
    assert get_only_warning(ingest_sample(sample))["direction"] == "underconfident"


def test_uninformative_predictions_get_no_suggestion():
    alert = get_only_warning(ingest_sample(draw_drift_sample(label_noise_rate=1)))
    assert (alert["kind"], alert["suggested"]) == ("stale_temperature", None)
    assert "no temperature fixes this" in alert["summary"]


def test_deploy_is_advised_only_once_predictions_are_significantly_informative():
    early, later = (
        get_only_warning(ingest_sample(draw_drift_sample(n=CHANGE_POINT + n, factor=12)))
        for n in (500, 20_000)
    )
    assert "ceased to mean anything" in early["summary"]
    assert ": deploy temperature" in later["summary"]


def test_bias_alert_mentions_temperature_with_higher_gain():
    alert = get_only_warning(
        ingest_sample(
            draw_drift_sample(
                Stream(logit_stds=(1,), logit_offset=0.5), n=14_000, factor=0.3, bias=1
            )
        )
    )
    assert alert["kind"] == "bias"
    assert "perhaps because the model is underconfident" in alert["summary"]


@pytest.mark.parametrize(
    ("stream", "bias", "expected_text"),
    [
        (INDEPENDENT, 1, "Class 1 makes up 6"),
        (Stream(class_count=30), 2, "Class 29 makes up"),
        (GAUSSIAN, 1, "1.0 standard deviations above"),
        (GAUSSIAN, -3, "3.0 standard deviations below"),
    ],
)
def test_bias_is_primary_when_other_checks_also_fire(stream, bias, expected_text):
    alert = get_only_warning(ingest_sample(draw_drift_sample(stream, bias=bias)))
    assert (alert["kind"], alert["suggested"]) == ("bias", None)
    assert expected_text in alert["summary"]


def test_secondary_alert_refers_to_primary_alert():
    warning, info = list_calibration_alerts(
        ingest_sample(draw_drift_sample(CALIBRATED_STREAMS["1% positives"], factor=2))
    )
    assert (warning["kind"], info["kind"], info["severity"]) == (
        "stale_temperature",
        "bias",
        "info",
    )
    assert "see first to the stale_temperature alert" in info["summary"]


def test_single_outlier_neither_raises_nor_delays_alert():
    sample = draw_drift_sample(GAUSSIAN, factor=1.5)
    sample.values[3_000] = 1e100, 1e-100
    assert CHANGE_POINT < get_only_warning(ingest_sample(sample))["at_unit"] < CHANGE_POINT + 700


def test_no_factor_is_suggested_while_curve_is_deployed():
    curve = {"method": "platt", "slope": [1.0], "intercept": [0.0]}
    monitor = ingest_sample(INDEPENDENT.draw_sample(100, seed=2))
    monitor.apply_record(commands.build_deploy_record(monitor, {"curve": curve}, monitor.time))
    alert = get_only_warning(ingest_sample(draw_drift_sample(factor=2), monitor))
    assert alert["suggested"] is None
    assert "fit the calibration again" in alert["summary"]


def test_stale_scale_alert_mentions_concurrent_bias():
    alert = get_only_warning(ingest_sample(draw_drift_sample(GAUSSIAN, factor=3, bias=1)))
    assert alert["kind"] == "stale_scale"
    assert "above the forecasts, which no scale fixes" in alert["summary"]


def test_secondary_signal_is_promoted_when_primary_clears():
    monitor = ingest_sample(draw_drift_sample(GAUSSIAN, factor=3, bias=1))
    monitor = ingest_sample(
        GAUSSIAN.with_drift(factor=0.8, bias=0.6).draw_sample(30_000, seed=2), monitor
    )
    [alert] = [alert for alert in queries.list_alerts(monitor) if alert["status"] == "firing"]
    assert (alert["kind"], alert["severity"]) == ("bias", "warning")


def test_large_scale_drift_is_detected_despite_long_range_dependence():
    rng = np.random.default_rng(1)
    slow_offsets = np.repeat(np.resize([0.6, -0.6, 0, 0.3], 20), 1_000)
    errors = 0.85 * rng.standard_normal(20_000) + slow_offsets
    errors[16_000:] *= 2.5
    sample = Sample(Layout("gaussian", 2), np.tile([0.0, 1.0], (20_000, 1)), errors)
    [alert] = [
        a for a in list_calibration_alerts(ingest_sample(sample)) if a["kind"] == "stale_scale"
    ]
    assert 16_000 < alert["at_unit"] < 18_000


def test_distortion_at_optimal_temperature_raises_high_ece():
    monitor = ingest_sample(draw_drift_sample(factor=0.35, label_noise_rate=0.16))
    alert = get_only_warning(monitor)
    assert queries.build_report(monitor)["window"]["best_temperature"] == pytest.approx(1, abs=0.15)
    assert (alert["kind"], alert["direction"]) == ("high_ece", "distorted")


def test_ece_limit_detects_miscalibration_that_no_chart_tests():
    rng = np.random.default_rng(1)
    confidence = rng.choice([0.56, 0.63, 0.7, 0.76], 40_000)
    accuracy_gap = np.where(np.isin(confidence, [0.56, 0.7]), 0.2, -0.2) * (
        np.arange(40_000) < 20_000
    )
    accuracy_gap *= np.where(confidence > 0.65, -1, 1)
    sign = rng.choice([-1, 1], 40_000)
    is_correct = rng.random(40_000) < confidence + accuracy_gap
    logits = sign * np.log(confidence / (1 - confidence))
    sample = Sample(Layout("binary", 1), logits[:, None], 1.0 * (is_correct == (sign > 0)))
    alert = get_only_warning(ingest_sample(sample))
    assert (alert["kind"], alert["status"]) == ("high_ece", "resolved")
    assert "against a limit of 0.1" in alert["summary"]
    assert (
        list_calibration_alerts(
            ingest_sample(sample, create_simulated_monitor(alerts={"ece_limit": 0.3}))
        )
        == []
    )


@pytest.mark.parametrize(("factor", "expected_text"), [(1.5, "hold 7"), (0.6, "hold 99")])
def test_wrong_interval_coverage_raises_coverage_alert(factor, expected_text):
    alert = get_only_warning(
        ingest_sample(draw_drift_sample(GAUSSIAN, factor=factor).to_intervals())
    )
    assert alert["kind"] == "coverage"
    assert f"90% intervals {expected_text}" in alert["summary"]


def test_coverage_within_tolerance_raises_no_alert_in_million_rows():
    sample = GAUSSIAN.draw_sample(1_000_000, seed=1).to_intervals(0.895)
    assert list_calibration_alerts(ingest_sample(sample, batch_size=100_000)) == []


@pytest.mark.parametrize("task", ["high confidence", "low confidence", "gaussian", "interval"])
@pytest.mark.parametrize(
    ("tolerance", "inside", "outside"), [(1.05, 1.01, 1.17), (1.5, 1.3, 2.2), (1.5, 0.8, 0.45)]
)
def test_tolerance_bounds_factor_for_any_prediction_distribution(task, tolerance, inside, outside):
    spread = {"high confidence": 4.0, "low confidence": 1.2}.get(task)
    stream = Stream(logit_stds=(spread,)) if spread else GAUSSIAN
    has_alerted = []
    for factor in (inside, outside):
        sample = stream.with_drift(factor=factor).draw_sample(100_000, seed=1)
        sample = sample.to_intervals() if task == "interval" else sample
        monitor = ingest_sample(sample, create_simulated_monitor(alerts={"tolerance": tolerance}))
        has_alerted.append(bool(list_calibration_alerts(monitor)))
    assert has_alerted == [False, True]


def test_raising_tolerance_resolves_alert_but_raising_ece_limit_does_not():
    monitor = ingest_sample(draw_drift_sample(factor=1.6))
    for change, status in (({"ece_limit": 0.2}, "firing"), ({"tolerance": 2}, "resolved")):
        monitor.apply_record(
            commands.build_configure_record(
                monitor, {"alerts": change}, monitor.time, replace=False
            )
        )
        ingest_sample(INDEPENDENT.with_drift(factor=1.6).draw_sample(10_000, seed=2), monitor)
        assert get_only_warning(monitor)["status"] == status


def test_delayed_negative_outcomes_raise_no_bias_alert():
    sample, row = INDEPENDENT.draw_sample(80_000, seed=1), np.arange(80_000)
    due = np.where(sample.outcome == 1, row, (row // 20_000 + 1) * 20_000 - 1)
    monitor = ingest_with_delayed_outcomes(sample, due, batch_size=2_000)
    assert queries.build_segment_reports(monitor, 1)[0]["n"] > 50_000
    assert list_calibration_alerts(monitor) == []


def test_drift_is_detected_with_five_percent_of_outcomes():
    sample, row = (
        INDEPENDENT.with_drift(factor=2, start=50_000).draw_sample(100_000, 1),
        np.arange(100_000),
    )
    due = np.where(np.random.default_rng(2).random(100_000) < 0.05, row + 100, np.inf)
    alert = get_only_warning(ingest_with_delayed_outcomes(sample, due, batch_size=2_000))
    assert alert["kind"] == "stale_temperature"
    assert alert["at_unit"] > 2_400
