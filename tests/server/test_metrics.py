import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from calibrant.engine.report import queries
from calibrant.server import metrics
from loadtest.streams import GAUSSIAN, draw_fleet_sample, ingest_sample
from tests.support.reports import build_alert, build_segment_report, build_summary


def scrape_samples(*summaries):
    families = text_string_to_metric_families(metrics.render_metrics(summaries).decode())
    return [sample for family in families for sample in family.samples]


def select_samples(samples, name):
    return [
        (sample.labels, sample.value) for sample in samples if sample.name == f"calibrant_{name}"
    ]


def test_none_is_omitted_and_zero_is_exported():
    samples = scrape_samples(
        build_summary(name="empty", window={"n": 0, "ece": None, "coverage": {"0.9": None}}),
        build_summary(name="perfect", window={"n": 5, "ece": 0.0}, last_scored=1_790_000_000.25),
    )
    assert select_samples(samples, "ece") == [({"monitor": "perfect"}, 0)]
    assert select_samples(samples, "coverage_ratio") == []
    assert select_samples(samples, "last_scored_timestamp_seconds") == [
        ({"monitor": "perfect"}, 1_790_000_000.25)
    ]
    assert [value for _, value in select_samples(samples, "predictions_total")] == [0, 0]


def test_monitor_in_error_exports_only_its_state():
    (sample,) = scrape_samples(build_summary(state="error"))
    assert (sample.name, sample.labels["state"]) == ("calibrant_monitor_state", "error")


def test_coverage_has_one_series_per_level():
    samples = scrape_samples(build_summary(window={"coverage": {"0.5": 0.4, "0.995": 0.98}}))
    assert select_samples(samples, "coverage_ratio") == [
        ({"monitor": "falls", "level": "0.5"}, 0.4),
        ({"monitor": "falls", "level": "0.995"}, 0.98),
    ]


def test_alert_firing_covers_all_kinds_and_severity_only_firing_ones():
    samples = scrape_samples(
        build_summary(alerts=[build_alert(), build_alert(kind="high_ece", severity="info")])
    )
    firing = {labels["kind"]: value for labels, value in select_samples(samples, "alert_firing")}
    assert (firing["stale_temperature"], firing["high_ece"], firing["no_data"]) == (1, 1, 0)
    severities = {
        labels["kind"]: labels["severity"]
        for labels, _ in select_samples(samples, "alert_severity")
    }
    assert severities == {"stale_temperature": "warning", "high_ece": "info"}


@pytest.mark.parametrize(("factor", "pressure_count", "firing_count"), [(1, 3, 0), (3, 20, 20)])
def test_segment_series_are_bounded(factor, pressure_count, firing_count):
    monitor = ingest_sample(
        draw_fleet_sample([GAUSSIAN.with_drift(factor=factor, start=500)] * 50, 2_500, seed=1)
    )
    samples = scrape_samples(queries.build_summary(monitor))
    assert len(select_samples(samples, "segment_pressure")) == pressure_count
    assert len(select_samples(samples, "segment_firing")) == firing_count


def test_segment_labels_are_escaped_and_deduplicated():
    name = 'a"} 1\ncalibrant_ece{monitor="x\\'
    equivalent_segments = [
        build_segment_report({"source": name}),
        build_segment_report({"source": name, "segment": ""}),
    ]
    samples = scrape_samples(build_summary(segments=equivalent_segments))
    assert [labels["source"] for labels, _ in select_samples(samples, "segment_pressure")] == [name]
    assert select_samples(samples, "ece") == []


def test_docs_list_every_monitor_metric():
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    table = page.partition("## Series of each monitor")[2].partition("\n## ")[0]
    assert set(re.findall(r"`calibrant_(\w+)", table)) == {
        metric.name for metric in (metrics.STATE_METRIC, *metrics.MONITOR_METRICS)
    }


def test_unmatched_outcomes_is_a_gauge():
    assert (
        "# TYPE calibrant_unmatched_outcomes gauge"
        in metrics.render_metrics([build_summary()]).decode()
    )
