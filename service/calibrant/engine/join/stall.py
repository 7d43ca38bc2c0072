"""Advances the watermark once outcomes have stopped, so that held units are released.

Releasing them is unbiased unless the missing outcomes are those of a slower class. That shows
without the outcomes: the held units' predictions then differ from the pending units'. The
comparison does not depend on the model being calibrated.
"""

import math
from enum import Enum, auto

import numpy as np

from calibrant.engine.join.state import ORDERED, JoinState
from calibrant.engine.join.watermark import MIN_EXPECTED_OTHERS
from calibrant.kernels.arrays import Floats, Int64s
from calibrant.stats.probability import apply_temperature

#: The wait for a slower class. It spans two daily batches of outcomes.
_SKEWED_TIMEOUT_SECONDS = 2 * 86_400.0
#: A trailing run of one class is plausible while it lacks fewer expected outcomes of others.
_MAX_MISSING_OTHERS = 5
#: The class bias, in logits, that the alarms tolerate.
_BIAS_TOLERANCE = 0.25
_MAX_SAMPLED_VALUES = 1_000_000


class HeldSample(Enum):
    """How the held units compare with the pending units among them."""

    REPRESENTATIVE = auto()
    SKEWED = auto()
    UNKNOWN = auto()


def advance_stalled_watermark(state: JoinState, *, flush: bool) -> None:
    """Skip the pending units that block held ones, or else extend `stall_timeout`."""
    header, entries = state.header[0], state.entries
    ordering = header["ordering"]
    if not header["counters"]["held"]:
        return
    queued = np.flatnonzero(entries["kind"] == ORDERED)
    sequences, is_held = entries["sequence"][queued], entries["is_scored"][queued]
    trailing = queued[is_held & (sequences > ordering["two_class_sequence"])]
    target = ordering[
        "max_sequence" if _is_plausible_run(state, trailing) else "two_class_sequence"
    ]
    timeout = 0.0 if flush else _compute_timeout(state, queued[sequences <= target])
    if header["context"]["uptime"] >= ordering["last_scored_at"] + timeout:
        ordering["watermark"], timeout = max(ordering["watermark"], target), math.inf
    ordering["stall_timeout"] = timeout


def _compute_timeout(state: JoinState, slots: Int64s) -> float:
    """Return how long after the last scored unit the held units among `slots` are released."""
    ordering = state.header[0]["ordering"]
    timeout = 2 * float(max(ordering["max_delay_change"], ordering["previous_max_delay_change"]))
    match compare_held_units(state, slots):
        case HeldSample.REPRESENTATIVE:
            return 0.0
        case HeldSample.SKEWED:
            return max(timeout, _SKEWED_TIMEOUT_SECONDS)
        case HeldSample.UNKNOWN:
            return timeout


def _sample_units(state: JoinState, slots: Int64s) -> tuple[Floats, Floats]:
    """Return the raw probabilities and outcomes (NaN if pending) of a bounded sample of `slots`."""
    slots = slots[:: math.ceil(len(slots) * state.values.shape[1] / _MAX_SAMPLED_VALUES)]
    entries = state.entries[slots]
    p, _ = apply_temperature(state.values[slots], entries["is_logit"].copy(), 1.0)
    return p, np.where(entries["is_scored"], entries["outcome"], np.nan)


def _is_plausible_run(state: JoinState, slots: Int64s) -> bool:
    """Return whether the held units in `slots`, all of one class, can be so by chance."""
    header = state.header[0]
    if not header["config"]["class_count"] or not len(slots):
        return True
    p, outcomes = _sample_units(state, slots)
    expected_others = len(slots) * (1 - p[:, int(outcomes[0])].mean())
    return bool(max(expected_others, header["ordering"]["run_residual"]) < _MAX_MISSING_OTHERS)


def compare_held_units(state: JoinState, slots: Int64s) -> HeldSample:
    """Compare the held units among `slots` with all of them."""
    header = state.header[0]
    held_count = np.count_nonzero(state.entries["is_scored"][slots])
    if 10 * (len(slots) - held_count) <= held_count:
        return HeldSample.REPRESENTATIVE
    if not header["config"]["class_count"] or not held_count:
        return HeldSample.UNKNOWN
    p, outcomes = _sample_units(state, slots)
    is_held = ~np.isnan(outcomes)
    if not is_held.any():
        return HeldSample.UNKNOWN
    held_p, classes = p[is_held], outcomes[is_held].astype(np.int64)
    # Selection by class shifts the mean prediction by the covariance times the bias in logits.
    mean = held_p.mean(axis=0)
    shift = mean - p.mean(axis=0)
    covariance = (held_p[np.arange(len(classes)), classes] - mean[classes]).mean()
    variance = p.var(axis=0) * (1 / len(held_p) - 1 / len(p))
    if (np.abs(shift) + 2 * np.sqrt(variance)).sum() < _BIAS_TOLERANCE * covariance:
        return HeldSample.REPRESENTATIVE
    # A chi-square tail bound: 3.5 standard errors for two classes.
    is_shifted = shift @ shift > 2 * variance.sum() + 20 * variance.max() + np.finfo(float).eps
    # Weak predictions show no shift, but classes that arrive separately form a long run.
    ordering = header["ordering"]
    expected_others = ordering["run_length"] * (classes != ordering["run_class"]).mean()
    is_skewed = is_shifted or expected_others >= MIN_EXPECTED_OTHERS
    return HeldSample.SKEWED if is_skewed else HeldSample.UNKNOWN
