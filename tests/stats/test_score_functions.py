"""If outcomes follow the prediction, a score has mean 0 and variance `information`."""

import numpy as np
import pytest
from scipy.special import log_softmax

from calibrant.stats import score_functions
from calibrant.stats.score_functions import REGRESSION_SUMS, SCORE
from tests.support.jit import build_python_wrapper

score_distortion = build_python_wrapper(score_functions.score_distortion)
score_temperature = build_python_wrapper(score_functions.score_temperature)

LOG_P = log_softmax(np.random.default_rng(0).normal(0, 1.5, (1, 5)), axis=1)
P, TOP_CLASS = np.exp(LOG_P), int(LOG_P.argmax())


@pytest.mark.parametrize("beta", [1.0, 0.5, 1.3])
def test_temperature_score_has_zero_mean_and_stated_variance(beta):
    scores, probabilities = np.zeros(5, SCORE), np.exp(log_softmax(beta * LOG_P[0]))
    for label in range(5):
        score_temperature(scores[label], P, LOG_P, 0, TOP_CLASS, label, beta)
    assert probabilities @ scores["value"] == pytest.approx(0, abs=1e-12)
    assert probabilities @ scores["value"] ** 2 == pytest.approx(scores["information"][0])


def test_distortion_score_has_zero_mean_and_is_uncorrelated_with_temperature_score():
    temperature, distortion = np.zeros(5, SCORE), np.zeros(5, SCORE)
    for label in range(5):
        expected_gap = score_temperature(temperature[label], P, LOG_P, 0, TOP_CLASS, label, 1.0)
        regression = np.zeros(1, REGRESSION_SUMS)[0]
        score_distortion(
            distortion[label],
            regression,
            temperature[label],
            expected_gap,
            P[0, TOP_CLASS],
            label == TOP_CLASS,
        )
    assert P[0] @ distortion["value"] == pytest.approx(0, abs=1e-12)
    assert P[0] @ (distortion["value"] * temperature["value"]) == pytest.approx(0, abs=1e-8)
    assert P[0] @ distortion["value"] ** 2 == pytest.approx(distortion["information"][0])
