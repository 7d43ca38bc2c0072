"""Renders monitor summaries as Prometheus metrics. A value of None produces no sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.samples import Sample

from calibrant.report import AlertKind, SegmentReport, Summary

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

type Labels = dict[str, str]
type Samples = Iterable[tuple[Labels, float | None]]
type SampleReader = Callable[[Summary], Samples]


@dataclass(frozen=True)
class MetricDefinition:
    """A metric family: a counter if `name` ends in `_total`, otherwise a gauge."""

    name: str
    help: str
    read_samples: SampleReader

    def build_family(self, summaries: Sequence[Summary]) -> Metric:
        name = f"calibrant_{self.name}"
        metric_type = "counter" if name.endswith("_total") else "gauge"
        family = Metric(name.removesuffix("_total"), self.help, metric_type)
        family.samples = [
            Sample(name, {"monitor": summary["name"], **labels}, value)
            for summary in summaries
            for labels, value in self.read_samples(summary)
            if value is not None
        ]
        return family


def _make_reader(*path: str) -> SampleReader:
    """Return a reader of the value at the key `path`. A dict gives one sample per `level`."""

    def read_samples(summary: Summary) -> Samples:
        value: Any = summary
        for key in path:
            value = value.get(key)
        if isinstance(value, dict):
            return [({"level": level}, number) for level, number in value.items()]
        return [({}, value)]

    return read_samples


def _read_state(summary: Summary) -> Samples:
    return [({"state": summary["state"]}, 1)]


_ALERT_KINDS = get_args(AlertKind)


def _read_alert_firing(summary: Summary) -> Samples:
    firing_kinds = {alert["kind"] for alert in summary["alerts"]}
    return [({"kind": kind}, kind in firing_kinds) for kind in _ALERT_KINDS]


def _read_alert_severity(summary: Summary) -> Samples:
    return [
        ({"kind": alert["kind"], "severity": alert["severity"]}, 1) for alert in summary["alerts"]
    ]


def _get_labelled_segments(summary: Summary) -> Iterable[SegmentReport]:
    """Return one report per label set. Prometheus treats an empty label as an absent one."""
    return {
        frozenset(pair for pair in report["segment"].items() if pair[1]): report
        for report in summary["segments"]
        if report["segment"]
    }.values()


def _read_segment_pressure(summary: Summary) -> Samples:
    return [(report["segment"], report["pressure"]) for report in _get_labelled_segments(summary)]


def _read_segment_firing(summary: Summary) -> Samples:
    return [
        (report["segment"], 1) for report in _get_labelled_segments(summary) if report["firing"]
    ]


STATE_METRIC = MetricDefinition("monitor_state", "1 for the monitor's current state.", _read_state)
MONITOR_METRICS = (
    MetricDefinition(
        "alert_firing", "1 while an alert of this kind is firing, else 0.", _read_alert_firing
    ),
    MetricDefinition(
        "alert_severity", "1 for the severity of each firing alert.", _read_alert_severity
    ),
    MetricDefinition(
        "silenced", "1 while the monitor is silenced, else 0.", _make_reader("silenced")
    ),
    MetricDefinition(
        "predictions_total", "Prediction rows accepted.", _make_reader("counts", "predictions")
    ),
    MetricDefinition("scored_total", "Rows scored.", _make_reader("counts", "scored")),
    MetricDefinition(
        "expired_total", "Rows that never got an outcome.", _make_reader("counts", "expired")
    ),
    MetricDefinition(
        "late_total",
        "Steps that came after their event was scored.",
        _make_reader("counts", "late"),
    ),
    MetricDefinition("duplicates_total", "Rows seen before.", _make_reader("counts", "duplicates")),
    MetricDefinition(
        "conflicts_total", "Rows that contradict earlier ones.", _make_reader("counts", "conflicts")
    ),
    MetricDefinition(
        "crossed_total", "Rows whose quantiles were sorted.", _make_reader("counts", "crossed")
    ),
    MetricDefinition(
        "unmatched_outcomes",
        "Outcomes that have met no prediction so far.",
        _make_reader("counts", "unmatched_outcomes"),
    ),
    MetricDefinition(
        "pending_rows", "Rows waiting to be scored.", _make_reader("counts", "pending")
    ),
    MetricDefinition(
        "open_events", "Events that have not closed.", _make_reader("counts", "open_events")
    ),
    MetricDefinition(
        "last_scored_timestamp_seconds", "When a unit was last scored.", _make_reader("last_scored")
    ),
    MetricDefinition("window_size", "Units in the window.", _make_reader("window", "n")),
    MetricDefinition(
        "window_effective_size",
        "Independent units that the window is worth.",
        _make_reader("window", "effective_n"),
    ),
    MetricDefinition(
        "ece", "Expected calibration error of the top label.", _make_reader("window", "ece")
    ),
    MetricDefinition(
        "ece_debiased", "ECE less its noise floor.", _make_reader("window", "ece_debiased")
    ),
    MetricDefinition(
        "ece_low", "Lower end of the ECE's 95% interval.", _make_reader("window", "ece_low")
    ),
    MetricDefinition(
        "ece_high", "Upper end of the ECE's 95% interval.", _make_reader("window", "ece_high")
    ),
    MetricDefinition(
        "positive_ece", "ECE of the positive class.", _make_reader("window", "positive_ece")
    ),
    MetricDefinition(
        "classwise_ece", "Mean of the classes' ECEs.", _make_reader("window", "classwise_ece")
    ),
    MetricDefinition("nll", "Mean negative log likelihood.", _make_reader("window", "nll")),
    MetricDefinition("brier", "Brier score.", _make_reader("window", "brier")),
    MetricDefinition(
        "accuracy_ratio", "Share of top labels that were right.", _make_reader("window", "accuracy")
    ),
    MetricDefinition(
        "coverage_ratio",
        "Share of outcomes inside the interval.",
        _make_reader("window", "coverage"),
    ),
    MetricDefinition(
        "interval_width", "Mean width of the interval.", _make_reader("window", "width")
    ),
    MetricDefinition(
        "bias",
        "Mean residual, standardised for Gaussian forecasts.",
        _make_reader("window", "bias"),
    ),
    MetricDefinition(
        "crps", "Continuous ranked probability score.", _make_reader("window", "crps")
    ),
    MetricDefinition("pinball", "Mean pinball loss.", _make_reader("window", "pinball")),
    MetricDefinition("mae", "Mean absolute error.", _make_reader("window", "mae")),
    MetricDefinition("temperature", "The deployed temperature.", _make_reader("temperature")),
    MetricDefinition(
        "best_temperature",
        "The temperature that fits the window best.",
        _make_reader("window", "best_temperature"),
    ),
    MetricDefinition("scale", "The deployed scale.", _make_reader("scale")),
    MetricDefinition(
        "best_scale", "The scale that fits the window best.", _make_reader("window", "best_scale")
    ),
    MetricDefinition(
        "conformal_target_ratio", "The conformal target.", _make_reader("conformal", "target")
    ),
    MetricDefinition(
        "conformal_coverage_ratio",
        "Share of outcomes inside the issued set or interval, without unbounded answers.",
        _make_reader("conformal", "coverage"),
    ),
    MetricDefinition(
        "conformal_mean_size",
        "Mean classes in an issued set, or width of an issued interval.",
        _make_reader("conformal", "mean_size"),
    ),
    MetricDefinition(
        "abstention_ratio", "Share of units abstained on.", _make_reader("abstention", "rate")
    ),
    MetricDefinition(
        "segment_pressure", "A segment's highest alarm chart; 1 fires.", _read_segment_pressure
    ),
    MetricDefinition(
        "segment_firing", "1 for a segment that an alert names.", _read_segment_firing
    ),
)


@dataclass(frozen=True)
class _MonitorCollector:
    summaries: Sequence[Summary]

    def collect(self) -> Iterator[Metric]:
        yield STATE_METRIC.build_family(self.summaries)
        # In the error state, no other field of a summary is valid, including the counts.
        healthy_summaries = [summary for summary in self.summaries if summary["state"] != "error"]
        yield from (metric.build_family(healthy_summaries) for metric in MONITOR_METRICS)


def render_metrics(summaries: Iterable[Summary]) -> bytes:
    """Return the metrics of `summaries` in the Prometheus text exposition format."""
    return generate_latest(_MonitorCollector(list(summaries)))
