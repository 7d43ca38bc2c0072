import numpy as np
import pytest
from scipy.special import log_softmax

from calibrant.stats.head import train_head


@pytest.mark.parametrize("column_count", [1, 4])
def test_head_is_near_optimal_and_deterministic(column_count):
    rng = np.random.default_rng(column_count)
    summary = rng.normal(size=(4_000, column_count, 1)) * 2 + rng.normal(
        size=(4_000, column_count, 5)
    )
    summary[:, :, 4] = 2.3
    true_weights = np.array([0.2, 1.0, 0, -0.5, 0])

    def compute_logits(weights, intercept):
        logits = summary @ weights + intercept
        return np.c_[np.zeros(4_000), logits] if column_count == 1 else logits

    true_logits = compute_logits(true_weights, -1)
    labels = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(axis=1).astype(np.int32)
    weights, intercept = train_head(summary, labels)
    losses = [
        -log_softmax(z, axis=1)[np.arange(4_000), labels].mean()
        for z in (compute_logits(weights, intercept), true_logits)
    ]
    assert losses[0] < losses[1] + 0.005
    assert train_head(summary, labels)[0].tolist() == weights.tolist()
