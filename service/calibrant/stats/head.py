"""Trains learned pooling: a logistic regression from an event's summary features to logits."""

import numpy as np
lazy from river import linear_model, optim

from calibrant.kernels.arrays import Floats, Int32s

_SGD_STEP_COUNT = 20_000
#: Principal components with at most this fraction of the largest variance are dropped.
_MIN_VARIANCE_RATIO = 1e-4


def train_head(summary: Floats, labels: Int32s) -> tuple[Floats, float]:
    """Fit ``logit[k] = summary[k] @ weights + intercept``, and return the weights and intercept.

    `summary` has shape (events, columns, features). A single column is the positive class. Several
    columns share their weights, and are trained pairwise: the true class against a random other
    one, on the difference of their summaries. That has the same optimum as softmax regression.
    """
    rng = np.random.default_rng(0)
    event_indexes = np.resize(rng.permutation(len(labels)), _SGD_STEP_COUNT)
    label, column_count = labels[event_indexes], summary.shape[1]
    if column_count == 1:
        x, y = summary[event_indexes, 0], label == 1
    else:
        other_class = (label + rng.integers(1, column_count, _SGD_STEP_COUNT)) % column_count
        y = rng.random(_SGD_STEP_COUNT) < 0.5
        difference = summary[event_indexes, label] - summary[event_indexes, other_class]
        x = difference * np.where(y, 1, -1)[:, None]

    # The features are highly correlated, so SGD converges slowly unless they are whitened.
    mean = x.mean(axis=0) * (column_count == 1)
    variances, directions = np.linalg.eigh(np.cov(x.T))
    is_kept = variances > _MIN_VARIANCE_RATIO * max(variances[-1], 1e-6)
    whitening = directions[:, is_kept] / np.sqrt(variances[is_kept])

    learning_rate = optim.schedulers.InverseScaling(0.5, power=0.5)
    model = linear_model.LogisticRegression(
        optimizer=optim.SGD(learning_rate),
        intercept_lr=learning_rate if column_count == 1 else 0.0,
        l2=1 / len(labels),
    )
    for features, is_positive in zip(((x - mean) @ whitening).tolist(), y.tolist(), strict=True):
        model.learn_one(dict(enumerate(features)), is_positive)
    weights = whitening @ np.array([model.weights[j] for j in range(is_kept.sum())])
    return weights, float(model.intercept - mean @ weights)
