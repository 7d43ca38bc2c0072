"""The types of a monitor's output. An unknown value is None, never 0 or NaN. Times are RFC 3339."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, NotRequired, TypedDict

# These are not `type` statements, which `get_args` and the OpenAPI schema would treat differently.
TaskName = Literal["binary", "multiclass", "gaussian", "quantile", "interval", "point"]
MonitorState = Literal["warming", "ok", "firing", "error"]
AlertKind = Literal[
    "stale_temperature",
    "stale_scale",
    "bias",
    "coverage",
    "high_ece",
    "prediction_shift",
    "no_data",
    "unscored",
]
Action = Literal["deploy", "wait", "inspect", "retrain", "configure"]
Severity = Literal["warning", "info"]
NoticeType = Literal["alert.firing", "alert.updated", "alert.resolved"]
#: Keyed by an interval or quantile level, such as "0.9".
ValuesByLevel = dict[str, float | None]


def format_rfc3339(seconds: float) -> str:
    """Format Unix seconds as an RFC 3339 time in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Counts(TypedDict):
    """Cumulative and current counts. In rows, `predictions = scored + pending + expired + late`."""

    predictions: int
    scored: int
    pending: int
    expired: int
    late: int
    open_events: int
    duplicates: int
    conflicts: int
    unmatched_outcomes: int
    crossed: int


class Bin(TypedDict):
    """One bin of the reliability table. `low` and `high` are the accuracy's 95% interval."""

    lower: float
    upper: float
    count: int
    confidence: float | None
    accuracy: float | None
    low: float | None
    high: float | None


class Frequencies(TypedDict):
    """The fraction of units in each class, in the order of `classes`."""

    classes: list[str]
    observed: list[float]
    expected: list[float]


class Scores(TypedDict, total=False):
    """Scores of a range of units. Which fields are present depends on the task."""

    n: int
    effective_n: float | None
    ece: float | None
    ece_debiased: float | None
    ece_low: float | None
    ece_high: float | None
    positive_ece: float | None
    classwise_ece: float | None
    nll: float | None
    brier: float | None
    accuracy: float | None
    expected_accuracy: float | None
    class_frequencies: Frequencies | None
    reliability: list[Bin]
    coverage: ValuesByLevel
    coverage_low: ValuesByLevel
    coverage_high: ValuesByLevel
    width: ValuesByLevel
    unbounded: dict[str, int]
    zero_std: int
    below: ValuesByLevel
    bias: float | None
    crps: float | None
    pinball: float | None
    pinball_by_quantile: ValuesByLevel
    mae: float | None
    rmse: float | None
    best_temperature: float | None
    best_scale: float | None
    best_low: float | None
    best_high: float | None
    best_note: str | None
    best_outliers: int


Span = TypedDict("Span", {"from": str | None, "to": str | None})


class Block(TypedDict):
    """Consecutive units in the history. Old blocks are merged, so `scores.n` varies."""

    first_unit: int
    span: Span
    deployed: float | None
    scores: Scores


class ConformalReport(TypedDict):
    """The empirical coverage and size of the issued conformal sets or intervals.

    `mean_size` is a number of classes, or a width. Of the `n` answers, the `unbounded` ones hold
    every possible outcome, and are excluded from `coverage`, `mean_size` and `interval_score`.
    """

    method: str
    target: float
    n: int
    coverage: float | None
    mean_size: float | None
    interval_score: float | None
    unbounded: NotRequired[int]


class AbstentionReport(TypedDict):
    """Abstention results. An error is the misclassification rate, or the mean absolute error."""

    threshold: float | None
    n: int
    rate: float | None
    kept_error: float | None
    rejected_error: float | None


class Alert(TypedDict):
    id: str
    monitor: str
    kind: AlertKind
    status: Literal["firing", "resolved"]
    severity: Severity
    summary: str
    action: Action
    direction: str | None
    overall: bool
    segments: list[dict[str, str]]
    at_unit: int
    started_at: str
    resolved_at: str | None
    drift_since: str | None
    deployed: float | None
    suggested: float | None
    expected_accuracy: NotRequired[float]


class Notice(TypedDict):
    """A webhook's body."""

    type: NoticeType
    timestamp: str
    data: Alert


class Report(TypedDict):
    name: str
    task: TaskName | None
    state: MonitorState
    settings: dict[str, Any]
    counts: Counts
    window: Scores
    total: Scores
    span: Span
    conformal: ConformalReport
    abstention: AbstentionReport
    alerts: list[Alert]
    silenced_until: str | None
    last_scored_at: str | None
    error: NotRequired[str]


class SegmentStatus(TypedDict):
    """The fields of a `SegmentReport` that the detector supplies."""

    n: int
    pressure: float
    firing: list[AlertKind]
    best_temperature: NotRequired[float | None]
    best_scale: NotRequired[float | None]
    coverage: NotRequired[float | None]


class SegmentReport(SegmentStatus):
    """`pressure` is the segment's highest CUSUM statistic over its threshold; it fires at 1."""

    segment: dict[str, str]
    conformal_coverage: NotRequired[float | None]


class Summary(TypedDict):
    """The subset of a report that monitor lists and Prometheus need. It is cheap to build.

    `window` omits the tables. `alerts` holds only firing alerts. `segments` holds the 3 worst, or
    up to 20 that are firing, without their scores.
    """

    name: str
    task: TaskName | None
    state: MonitorState
    counts: Counts
    window: Scores
    temperature: float | None
    scale: float | None
    conformal: ConformalReport
    abstention: AbstentionReport
    alerts: list[Alert]
    segments: list[SegmentReport]
    silenced: bool
    last_scored: float | None


class RiskCoverage(TypedDict):
    """The risk-coverage curve of recent units, and the area under it.

    `risk` is the error among the most certain fraction `coverage` of the units.
    """

    n: int
    coverage: list[float]
    risk: list[float]
    threshold: list[float]
    area: float | None


@dataclass(frozen=True)
class MonitorDetails:
    """Everything that a monitor's page shows, read from one consistent state."""

    SEGMENT_COUNT: ClassVar[int] = 8

    report: Report
    trend: list[Block]
    segments: list[SegmentReport]
    alerts: list[Alert]
    risk: RiskCoverage | None


class Thresholds(TypedDict, total=False):
    """Conformal thresholds.

    A set holds the classes whose probability is at least `min_prob`. An interval runs from
    centre + `lower` * spread to centre + `upper` * spread. A forecast whose spread is 0 adds the
    bounds in `zero_spread` to its centre. One with a single finite bound moves that bound outward
    by `one_sided_margin`.
    """

    segment: dict[str, str]
    min_prob: float
    lower: float | None
    upper: float | None
    zero_spread: dict[str, float | None]
    one_sided_margin: float | None


class DeviceConformal(Thresholds, total=False):
    """The default conformal thresholds, with overrides for individual segments in `segments`."""

    method: str
    target: float
    segments: list[Thresholds]


class DeviceCalibration(TypedDict, total=False):
    """The parameters with which a device computes answers locally. It is a valid deploy body."""

    task: TaskName | None
    method: str
    temperature: float
    scale: float
    curve: dict[str, Any]
    pooling: dict[str, Any]
    abstain_threshold: float | None
    conformal: DeviceConformal


class FitScores(TypedDict, total=False):
    """Scores on the held-out units of a fit. `coverage` and `width` are at `level`."""

    n: int
    ece: float | None
    nll: float | None
    brier: float | None
    level: float | None
    coverage: float | None
    width: float | None
    pinball: float | None


class Candidate(TypedDict):
    """A fitted calibration, with its method's scores on held-out later units and other sources.

    If `calibration` is null, `note` gives the reason.
    """

    method: str
    calibration: dict[str, Any] | None
    note: str | None
    later: FitScores | None
    other_sources: FitScores | None


class FitReport(TypedDict):
    """The result of a fit. `before` is the previous calibration; `calibration` would replace it.

    `temperature` or `scale` is the best-fitting one whichever method is recommended, and `low` and
    `high` are its confidence interval.
    """

    task: TaskName
    n: int
    recommended: str | None
    calibration: dict[str, Any] | None
    degenerate: bool
    better: bool
    note: str
    deployed: bool
    seeded: bool
    outliers: int
    temperature: NotRequired[float | None]
    scale: NotRequired[float | None]
    low: NotRequired[float | None]
    high: NotRequired[float | None]
    bias: NotRequired[float | None]
    before: Candidate
    candidates: list[Candidate]


class Answer(TypedDict, total=False):
    prob: float
    probs: list[float]
    set: list[str | int]
    lower: float | None
    upper: float | None
    abstain: bool


class SkippedRow(TypedDict):
    row: int
    column: str | None
    detail: str


class Receipt(TypedDict):
    """The response to posted rows. `errors` lists the first few that `skip_invalid` skipped."""

    accepted: int
    duplicates: int
    conflicts: int
    late: int
    unmatched: int
    ignored_columns: list[str]
    skipped: NotRequired[int]
    errors: NotRequired[list[SkippedRow]]
    answers: NotRequired[list[Answer | None]]
