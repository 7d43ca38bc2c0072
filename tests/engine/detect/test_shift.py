import numpy as np
import pytest
from scipy.special import expit

from calibrant.engine.report import queries
from loadtest.streams import (
    CALIBRATED_STREAMS,
    GAUSSIAN,
    INDEPENDENT,
    Stream,
    create_simulated_monitor,
    ingest_rows,
)


def ingest_without_outcomes(*samples):
    monitor, start = create_simulated_monitor(), 0
    joined = samples[0]._replace(values=np.concatenate([sample.values for sample in samples]))
    for sample in samples:
        rows = np.arange(start, start + len(sample.values))
        ingest_rows(monitor, joined.build_rows(rows, outcomes=False))
        start += len(rows)
    return monitor


@pytest.mark.parametrize("spread", [1.2, 6.0])
def test_persistent_confidence_shift_raises_one_info_alert_with_expected_accuracy(spread):
    shifted = Stream(logit_stds=(spread,)).draw_sample(30_000, seed=2)
    monitor = ingest_without_outcomes(INDEPENDENT.draw_sample(5_000, seed=1), shifted)
    [alert] = queries.list_alerts(monitor)
    assert (alert["kind"], alert["severity"], alert["status"]) == (
        "prediction_shift",
        "info",
        "firing",
    )
    assert alert["direction"] == ("less confident" if spread < 2.5 else "more confident")
    assert alert["expected_accuracy"] == pytest.approx(expit(abs(shifted.values)).mean(), abs=0.015)
    assert queries.build_report(monitor)["state"] != "firing"


def test_alert_resolves_when_predictions_return_to_baseline():
    baseline, shifted = (
        INDEPENDENT.draw_sample(5_000, seed=1),
        Stream(logit_stds=(1.0,)).draw_sample(3_000, seed=2),
    )
    assert [
        alert["status"]
        for alert in queries.list_alerts(ingest_without_outcomes(baseline, shifted, baseline))
    ] == ["resolved"]


def test_gradual_increase_in_spread_is_detected():
    sample = GAUSSIAN.draw_sample(60_000, seed=1)
    sample.values[:, 1] *= np.linspace(1, 2, 60_000)
    [alert] = queries.list_alerts(ingest_without_outcomes(sample))
    assert (alert["kind"], alert["direction"]) == ("prediction_shift", "less confident")


@pytest.mark.parametrize("name", ["independent", "sticky", "AR 0.99", "Gaussian, AR 0.99"])
def test_stationary_predictions_raise_no_alert(name):
    assert (
        queries.list_alerts(
            ingest_without_outcomes(CALIBRATED_STREAMS[name].draw_sample(100_000, seed=1))
        )
        == []
    )
