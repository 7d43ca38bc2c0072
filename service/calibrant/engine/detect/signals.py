"""The output of detectors: what is wrong, where, and the measurements behind it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from calibrant.report import AlertKind

#: The kinds of miscalibration. At most one of them is primary at a time.
CALIBRATION_KINDS: tuple[AlertKind, ...] = (
    "stale_temperature",
    "stale_scale",
    "bias",
    "coverage",
    "high_ece",
)
#: The kinds that describe the deployed calibration, and so end with a deploy.
DRIFT_KINDS: tuple[AlertKind, ...] = (*CALIBRATION_KINDS, "prediction_shift")


@dataclass(frozen=True, kw_only=True)
class StaleFactor:
    """The deployed temperature or scale no longer fits.

    Attributes:
        suggested: The best value for raw rows, or None if there is no plausible one.
        has_curve: Whether a curve is deployed, which a new factor alone would replace.
        may_be_uninformative: Whether the data allow that predictions say nothing about outcomes.
        is_provisional: Whether `suggested` rests on few effectively independent units.
        is_beyond_range: Without `suggested`, whether a fit would still find a best value.
        mean_residual: For a scale, the mean standardised residual if it also indicates a bias.
    """

    name: Literal["temperature", "scale"]
    is_overconfident: bool
    deployed: float
    suggested: float | None
    has_curve: bool
    may_be_uninformative: bool
    is_provisional: bool
    is_beyond_range: bool = False
    mean_residual: float | None = None


@dataclass(frozen=True, kw_only=True)
class ForecastBias:
    """Outcomes lie `mean_residual` standard deviations above the forecasts, on average."""

    is_too_low: bool
    mean_residual: float


@dataclass(frozen=True, kw_only=True)
class ClassBias:
    """The observed frequency of the class `label` differs from the predicted one."""

    is_too_low: bool
    label: str
    observed: float
    predicted: float


@dataclass(frozen=True, kw_only=True)
class Distortion:
    """Accuracy varies with confidence in a way that no temperature corrects."""

    is_top_overconfident: bool


@dataclass(frozen=True, kw_only=True)
class WrongCoverage:
    """The model's own intervals at `level` cover the fraction `observed` of outcomes.

    With `has_zero_spread` it describes only the forecasts whose width or std is 0, and otherwise
    only the others.
    """

    is_overconfident: bool
    level: float
    observed: float
    has_zero_spread: bool = False


@dataclass(frozen=True, kw_only=True)
class HighEce:
    """The calibration error is above `alerts.ece_limit`."""

    ece: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class PredictionShift:
    """The mean confidence, or for numbers the mean log spread, has moved from its baseline."""

    is_confidence: bool
    baseline: float
    current: float


@dataclass(frozen=True, kw_only=True)
class MissingInput:
    """`streams` ("predictions", "outcomes") have had no row for `timeout` seconds."""

    streams: tuple[str, ...]
    timeout: float


@dataclass(frozen=True, kw_only=True)
class UnscoredUnits:
    """Predictions are not being scored. `causes` is a bit mask of the join's cause flags."""

    causes: int


type Evidence = (
    StaleFactor
    | ForecastBias
    | ClassBias
    | Distortion
    | WrongCoverage
    | HighEce
    | PredictionShift
    | MissingInput
    | UnscoredUnits
)


@dataclass(frozen=True)
class Signal:
    """One active problem.

    Attributes:
        is_primary: False if it is informational, or if another signal explains the data better.
        is_overall: False if it is confined to `segments`.
        segments: The indexes of the affected segments, worst first.
        since: The estimated `ts` at which it began.
        possible_cause: The kind of a primary signal about the same units.
        temperature_suspect: A temperature that has not fired but explains the same units best.
    """

    kind: AlertKind
    evidence: Evidence
    is_primary: bool = True
    is_overall: bool = True
    segments: tuple[int, ...] = ()
    since: float | None = None
    possible_cause: AlertKind | None = None
    temperature_suspect: StaleFactor | None = None


class Detection(NamedTuple):
    """The result of one evaluation by one detector.

    Attributes:
        cleared_kinds: The kinds that were active and no longer are. They apply before `signals`.
        signals: The detector's active signals, primary first.
        stop_index: How many of the batch's transitions it had consumed; 0 outside a batch.
        unit_count: The monitor's lifetime count of units at that point. `DetectorSet` sets it.
    """

    cleared_kinds: tuple[AlertKind, ...] = ()
    signals: tuple[Signal, ...] = ()
    stop_index: int = 0
    unit_count: int = 0
