import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.calibration import _TemperatureScaling

from calibrant.stats.calibrators import fit_scale, fit_temperature


def fit_binary_temperature(logits, labels):
    return fit_temperature(np.c_[np.zeros(len(logits)), logits], np.array(labels, np.int32))


def sample_logits(seed, unit_count, class_count, temperature):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2 * temperature, (unit_count, class_count))
    labels = (logits / temperature + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return logits, labels.astype(np.int32)


@pytest.mark.parametrize(("logit", "expected"), [(0.5, 0.4551), (2.0, 1.8205)])
def test_temperature_matches_closed_form_at_75_percent_accuracy(logit, expected):
    assert fit_binary_temperature([logit] * 4, [1, 1, 1, 0]).value == pytest.approx(
        expected, abs=5e-5
    )


@pytest.mark.parametrize(
    ("logits", "labels", "reason"),
    [
        ([2, 2, 2, 2], [1, 0, 0, 0], "no more often"),
        ([2, 2, 2, 2], [1, 1, 1, 1], "same class"),
        ([2, 2, -2, -2], [1, 1, 0, 0], "no prediction was wrong"),
        ([0, 0, 0, 0], [1, 1, 0, 1], "no difference"),
        ([1e100, -1e100, 1, 1], [0, 0, 1, 0], "no more often"),
    ],
)
def test_degenerate_temperature_has_note_and_no_value(logits, labels, reason):
    estimate = fit_binary_temperature(logits, labels)
    assert estimate.value is None
    assert reason in estimate.note


@pytest.mark.parametrize(("unit_count", "class_count"), [(500, 2), (3_000, 3), (30_000, 10)])
def test_temperature_matches_scikit_learn(unit_count, class_count):
    logits, labels = sample_logits(unit_count, unit_count, class_count, 1.7)
    expected = 1 / _TemperatureScaling().fit(logits, labels).beta_
    assert fit_temperature(logits, labels).value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("temperature", [0.002, 0.07, 1.0, 15.0, 400.0])
def test_temperature_converges_at_any_magnitude(temperature):
    logits, labels = sample_logits(1, 2_000, 4, temperature)

    def compute_nll(log_t):
        return -log_softmax(logits / np.exp(log_t), axis=1)[np.arange(2_000), labels].mean()

    expected = minimize_scalar(
        compute_nll, bounds=(-8, 8), method="bounded", options={"xatol": 1e-9}
    )
    assert fit_temperature(logits, labels).value == pytest.approx(np.exp(expected.x), rel=1e-6)


@pytest.mark.parametrize("repeat_count", [1, 20])
def test_confidence_intervals_cover_with_repeated_units(repeat_count):
    temperature_hit_count = scale_hit_count = 0
    for seed in range(200):
        logits, labels = sample_logits(seed, 400, 2, 2.0)
        _, low, high, *_ = fit_temperature(
            logits.repeat(repeat_count, axis=0), labels.repeat(repeat_count)
        )
        temperature_hit_count += low < 2 < high
        _, low, high, *_ = fit_scale(logits[:, 0].repeat(repeat_count))
        scale_hit_count += low < 4 < high
    assert 180 <= temperature_hit_count < 200
    assert 180 <= scale_hit_count < 200


def test_scale_is_root_mean_square_without_overflow():
    assert fit_scale(np.array([3.0, -4.0])).value == pytest.approx(12.5**0.5)
    assert fit_scale(np.array([3e200, -4e200])).value == pytest.approx(12.5**0.5 * 1e200)
    assert fit_scale(np.zeros(5)).note == "every outcome equals its forecast"
