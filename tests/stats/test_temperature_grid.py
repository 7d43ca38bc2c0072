import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from calibrant.stats import temperature_grid
from calibrant.stats.temperature_grid import GRID_SIZE, SAMPLING_INTERVAL, find_best_ratio
from tests.support.jit import build_python_wrapper

accumulate_gradients = build_python_wrapper(temperature_grid.accumulate_gradients)


def sum_gradients(logits, labels):
    log_p, gradients = log_softmax(logits, axis=1), np.zeros(GRID_SIZE)
    for row in log_p:
        accumulate_gradients(gradients, np.empty((2, GRID_SIZE)), row, int(row.argmax()))
    deployed = (np.exp(log_p) * log_p).sum() - log_p[np.arange(len(labels)), labels].sum()
    return gradients / SAMPLING_INTERVAL + deployed


@pytest.mark.parametrize("class_count", [2, 7])
@pytest.mark.parametrize("factor", [0.2, 0.6, 1, 1.4, 3, 11, 40])
def test_best_ratio_minimizes_log_loss(class_count, factor):
    rng = np.random.default_rng(class_count)
    logits = 2 * max(1, factor / 10) * rng.standard_normal((2_000, class_count))
    labels = (rng.random((2_000, 1)) > softmax(logits / factor, axis=1).cumsum(axis=1)).sum(axis=1)

    def compute_log_loss(log_t):
        return -log_softmax(logits / np.exp(log_t), axis=1)[np.arange(2_000), labels].sum()

    expected = np.exp(minimize_scalar(compute_log_loss, bounds=(-5, 5)).x)
    # Interpolation is least exact at low temperatures, and in the last interval of the grid.
    tolerance = 0.015 if 0.5 < factor < 32 else 0.05
    assert find_best_ratio(sum_gradients(logits, labels)) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("labels", [[1, 0, 0, 0], [1, 1, 1, 1]])
def test_best_ratio_is_none_without_finite_optimum(labels):
    assert find_best_ratio(sum_gradients(np.tile([0.0, 2.0], (4, 1)), np.array(labels))) is None
