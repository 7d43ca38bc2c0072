"""What passes between the stages: the lifecycle transitions of units, and their forecasts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calibrant.kernels.arrays import Bools, Floats, Structs

# The flags of a transition. Several may be set, and then apply in this order: a prediction that
# arrives with its outcome is OPENED | ISSUED | FINALIZED | SCORED | RELEASED.

#: The unit is new. ISSUED is always set too.
OPENED = 1
#: A row was answered. The unit is evaluated by this answer unless a later step replaces it.
ISSUED = 2
#: A row was answered that belongs to no unit: a duplicate or a late step.
ANSWERED_ONLY = 4
#: The unit's prediction is final: immediately for a single step, at its first close for an event.
FINALIZED = 8
#: The unit was matched with its outcome.
SCORED = 16
#: The scored unit is next in prediction order, which is the order that detectors need.
RELEASED = 32
#: The unit will never be scored.
EXPIRED = 64
#: In place of RELEASED, for a unit of a biased sample. Each scored unit gets one of the two.
DISCARDED = 128

TRANSITION = np.dtype(
    [
        ("ts", "f8"),
        ("outcome", "f8"),  # NaN unless SCORED or RELEASED
        ("slot", "i4"),  # identifies the unit while it is pending; -1 if it never is
        ("row", "i4"),  # the index of the row that ISSUED or ANSWERED_ONLY answers
        ("segment", "i4"),  # a dense index; see `Segments`
        ("source", "i4"),  # a dense index, independent of `segment_by`
        ("calibration_version", "i4"),  # the version deployed when the unit was last ISSUED
        ("flags", "u1"),
        ("pooled", "?"),  # whether the unit is an event rather than a single step
    ],
    align=True,
)

#: The inputs of learned pooling: four statistics of an event's steps as logits, and log(steps).
POOLING_FEATURES = ("mean", "max", "min", "last", "log_steps")


class UnitTransitions(NamedTuple):
    """The output of the join, with one row for each transition, in order.

    Attributes:
        metadata: A `TRANSITION` struct for each row.
        values: The raw prediction, with shape (rows, width). For an event it is pooled so far.
        is_logit: Whether each row of `values` holds logits.
        summary: Shape (rows, width, `POOLING_FEATURES`) under learned pooling; otherwise empty.
    """

    metadata: Structs
    values: Floats
    is_logit: Bools
    summary: Floats

    def select_rows(self, indexer: slice | NDArray[Any]) -> UnitTransitions:
        """Select rows by slice, mask or indexes."""
        return UnitTransitions._make(column[indexer] if len(column) else column for column in self)


@dataclass(frozen=True, slots=True)
class ClassForecast:
    """Calibrated probabilities and their logarithms, with one column for each class."""

    p: Floats
    log_p: Floats


@dataclass(frozen=True, slots=True)
class NumberForecast:
    """Calibrated forecasts of a number.

    Attributes:
        centre: The mean, the median or the point. A median is not finite if a quantile that it is
            interpolated from is infinite.
        spread: The std, half the width of the primary interval, or 1. It may be 0 or infinite.
        quantiles: One column for each of the task's `quantile_levels`.
        z: A Gaussian's standardised residual. It is finite only with an outcome and a std above 0.
    """

    centre: Floats
    spread: Floats
    quantiles: Floats
    z: Floats


type Forecast = ClassForecast | NumberForecast


@dataclass(frozen=True, slots=True)
class UnitBatch:
    """Transitions with their calibrated forecasts: the input of every stage after calibration.

    Attributes:
        transitions: As the join emitted them, with raw values.
        forecast: Under the deployed calibration.
        as_issued: Under the calibration version with which each unit was answered.
    """

    transitions: UnitTransitions
    forecast: Forecast
    as_issued: Forecast
