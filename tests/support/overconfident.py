"""Simulated rows with a true temperature of 3, which fire `stale_temperature` in one request."""

import numpy as np


def draw_overconfident_rows(count=4000, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1.5, count)
    outcomes = rng.random(count) < 1 / (1 + np.exp(-logits))
    return [
        {"logit": 3 * logit, "outcome": outcome}
        for logit, outcome in zip(logits.tolist(), outcomes.tolist(), strict=True)
    ]
