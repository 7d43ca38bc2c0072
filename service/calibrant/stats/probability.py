"""Conversions between probabilities and logits, and temperature scaling.

A row of raw `values` has one number per class, or for two classes only the positive one's.
`is_logit` says, row by row, whether those are logits or probabilities.
"""

import math

import numpy as np

from calibrant.kernels.arrays import Bools, Floats
from calibrant.kernels.jit import inline, kernel

#: A raw probability is clipped to [CLIP, 1 - CLIP], but only to take its logit or logarithm.
MIN_PROBABILITY = 1e-6


def convert_to_logits(values: Floats, is_logit: Bools) -> Floats:
    """Return one logit per class. A binary logit x becomes ``[0, x]``."""
    logits = np.empty((len(values), max(values.shape[1], 2)))
    _fill_logits(values, is_logit, logits)
    return logits


def apply_temperature(values: Floats, is_logit: Bools, temperature: float) -> tuple[Floats, Floats]:
    """Return ``softmax(logits / temperature)`` and its logarithm, with one column per class.

    At temperature 1 a raw probability is returned unchanged; only its logarithm is clipped.
    """
    p = np.empty((len(values), max(values.shape[1], 2)))
    log_p = np.empty_like(p)
    fill_softmax = _fill_binary_softmax if values.shape[1] == 1 else _fill_softmax
    fill_softmax(values, is_logit, float(temperature), p, log_p)
    return p, log_p


@inline
def _clip_probability(p: float) -> float:
    return min(max(p, MIN_PROBABILITY), 1.0 - MIN_PROBABILITY)


@inline
def _compute_logit(p: float) -> float:
    return math.log(_clip_probability(p) / _clip_probability(1.0 - p))


@kernel
def _fill_logits(values: Floats, is_logit: Bools, logits: Floats) -> None:
    for i in range(len(values)):
        if values.shape[1] == 1:
            logits[i, 0] = 0.0
            logits[i, 1] = values[i, 0] if is_logit[i] else _compute_logit(values[i, 0])
        else:
            for k in range(values.shape[1]):
                logits[i, k] = (
                    values[i, k] if is_logit[i] else math.log(_clip_probability(values[i, k]))
                )


@kernel
def _fill_softmax(
    values: Floats, is_logit: Bools, temperature: float, p: Floats, log_p: Floats
) -> None:
    class_count = p.shape[1]
    _fill_logits(values, is_logit, log_p)
    for i in range(len(values)):
        max_logit = log_p[i, 0]
        for k in range(1, class_count):
            max_logit = max(max_logit, log_p[i, k])
        total = 0.0
        for k in range(class_count):
            log_p[i, k] = (log_p[i, k] - max_logit) / temperature
            p[i, k] = math.exp(log_p[i, k])
            total += p[i, k]
        log_total, is_unchanged = math.log(total), temperature == 1.0 and not is_logit[i]
        for k in range(class_count):
            log_p[i, k] -= log_total
            p[i, k] = values[i, k] if is_unchanged else p[i, k] / total


@kernel
def _fill_binary_softmax(
    values: Floats, is_logit: Bools, temperature: float, p: Floats, log_p: Floats
) -> None:
    for i in range(len(values)):
        x = values[i, 0]
        if temperature == 1.0 and not is_logit[i]:
            p[i, 0], p[i, 1] = 1.0 - x, x
            log_p[i, 0] = math.log(_clip_probability(1.0 - x))
            log_p[i, 1] = math.log(_clip_probability(x))
        else:
            x = (x if is_logit[i] else _compute_logit(x)) / temperature
            odds, top_class = math.exp(-abs(x)), int(x > 0)
            top_log_p = -math.log(1.0 + odds)
            p[i, top_class], p[i, 1 - top_class] = 1.0 / (1.0 + odds), odds / (1.0 + odds)
            log_p[i, top_class], log_p[i, 1 - top_class] = top_log_p, top_log_p - abs(x)
