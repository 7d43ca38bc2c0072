"""Exports the current thresholds, for a device that computes its answers locally."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from calibrant.engine.conformal.nonconformity import (
    ONE_SIDED,
    SCORE_KIND_COUNT,
    SET_TIE_MARGIN,
    ZERO_SPREAD,
)
from calibrant.engine.conformal.state import ConformalState
from calibrant.engine.tasks.base import to_finite_or_none
from calibrant.kernels.arrays import Floats, Int64s, Structs
from calibrant.kernels.jit import kernel
from calibrant.stats import conformal


def export_thresholds(
    state: ConformalState, get_segment_label: Callable[[int], dict[str, str]], segment_count: int
) -> dict[str, Any]:
    """Return the shared `Thresholds`, with `segments` for the segments that issue their own."""
    own_indexes = state.segments["stream_indexes"][:segment_count]
    has_own = (
        (own_indexes > 0)
        & (own_indexes < state.control["max_stream_count"])
        & (state.streams["inserted_count"][own_indexes] >= state.config["min_score_count"])
    )
    segments, shared_indexes = np.flatnonzero(has_own.any(axis=1)), np.arange(SCORE_KIND_COUNT)
    indexes = np.vstack([shared_indexes, np.where(has_own, own_indexes, shared_indexes)[segments]])
    has_scores = state.streams["inserted_count"][indexes] > 0
    side_count = state.thresholds.shape[1]
    values = np.empty((indexes.size, side_count))
    # Pass copies, because `compute_thresholds` modifies them and a query must not.
    _compute_threshold_values(
        state.config, state.streams.copy(), state.ensembles.copy(), state.windows,
        state.thresholds[0].copy(), indexes.ravel(), values,
    )  # fmt: skip
    rows = values.reshape(*indexes.shape, side_count).tolist()
    default, *own = map(_format_thresholds, rows, has_scores.tolist(), strict=True)
    if segment_count == 1 and own:  # the only segment's thresholds are shown as the default
        return own[0] | {"segments": []}
    labels = map(get_segment_label, segments.tolist())
    return default | {
        "segments": [{"segment": label} | each for label, each in zip(labels, own, strict=True)]
    }


def _format_thresholds(values: list[list[float]], has_scores: list[bool]) -> dict[str, Any]:
    """`values` is indexed by kind of score and by side, and `has_scores` by kind."""
    if len(values[0]) == 1:
        return {"min_prob": math.exp(min(-values[0][0] - SET_TIE_MARGIN, 1.0))}
    result: dict[str, Any] = _format_bounds(*values[0])
    if has_scores[ZERO_SPREAD]:
        result["zero_spread"] = _format_bounds(*values[ZERO_SPREAD])
    if has_scores[ONE_SIDED]:
        result["one_sided_margin"] = to_finite_or_none(values[ONE_SIDED][0])
    return result


def _format_bounds(upper: float, negated_lower: float) -> dict[str, float | None]:
    return {"lower": to_finite_or_none(-negated_lower), "upper": to_finite_or_none(upper)}


@kernel
def _compute_threshold_values(
    config: Structs,
    streams: Structs,
    ensembles: Structs,
    windows: Floats,
    scratch: Structs,
    stream_indexes: Int64s,
    values: Floats,
) -> None:
    for row in range(len(stream_indexes)):
        index = stream_indexes[row]
        conformal.compute_thresholds(
            config[0], streams[index], ensembles[index], windows[index], scratch
        )
        for side in range(len(scratch)):
            values[row, side] = scratch[side].value
