"""Alerts on many interleaved simulated sources."""

import msgspec
import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

from calibrant.engine.records import Tick
from calibrant.engine.report import queries
from loadtest.streams import (
    CALIBRATED_STREAMS,
    GAUSSIAN,
    INDEPENDENT,
    create_simulated_monitor,
    draw_fleet_sample,
    ingest_rows,
    ingest_sample,
    list_calibration_alerts,
)
from tests.support.engine import restore_snapshot


@pytest.mark.parametrize("segment_by", [["source"], []])
@pytest.mark.parametrize("name", ["independent", "sticky", "AR 0.99", "sessions"])
@pytest.mark.parametrize("sources", [20, 500])
def test_interleaved_calibrated_sources_raise_no_alert(sources, name, segment_by):
    sample = draw_fleet_sample([CALIBRATED_STREAMS[name]] * sources, 100_000 // sources, seed=1)
    assert (
        list_calibration_alerts(
            ingest_sample(sample, create_simulated_monitor(segment_by=segment_by))
        )
        == []
    )


def test_dependent_segments_of_one_source_raise_no_alert():
    rows = draw_fleet_sample([CALIBRATED_STREAMS["sticky"]] * 50, 2_000, seed=1).build_rows(
        np.arange(100_000)
    )
    monitor = create_simulated_monitor()
    ingest_rows(monitor, msgspec.structs.replace(rows, source=None, segment=rows.source))
    assert list_calibration_alerts(monitor) == []


def test_single_drifting_segment_of_200_is_identified_with_its_temperature():
    streams = [INDEPENDENT] * 200
    streams[17] = INDEPENDENT.with_drift(factor=2, start=1_000)
    monitor = ingest_sample(draw_fleet_sample(streams, 2_500, seed=1), batch_size=50_000)
    [alert] = list_calibration_alerts(monitor)
    assert (alert["kind"], alert["overall"]) == ("stale_temperature", False)
    assert alert["segments"] == [{"source": "017"}]
    assert "on source 017" in alert["summary"]
    assert alert["suggested"] == pytest.approx(2, rel=0.2)

    worst, *others = queries.build_segment_reports(monitor, 200)
    assert (worst["segment"], worst["firing"]) == ({"source": "017"}, ["stale_temperature"])
    assert worst["best_temperature"] == pytest.approx(2, rel=0.2)
    pressures = [report["pressure"] for report in others]
    assert pressures == sorted(pressures, reverse=True)
    assert np.median([report["best_temperature"] for report in others]) == pytest.approx(
        1, abs=0.03
    )
    assert {report["n"] for report in others} == {2_500}


def test_drift_in_one_of_two_segments_is_not_reported_as_overall():
    streams = [INDEPENDENT, INDEPENDENT.with_drift(factor=2, start=5_000)]
    [alert] = list_calibration_alerts(ingest_sample(draw_fleet_sample(streams, 150_000, seed=1)))
    assert (alert["overall"], alert["segments"]) == (False, [{"source": "001"}])


def advance_and_restore(monitor, hours):
    monitor.apply_record(Tick(time=monitor.time + 3_600 * hours))
    return restore_snapshot(monitor.dump_state())


def test_inactive_segment_resolves_and_next_drift_raises_warning():
    drifting_stream = INDEPENDENT.with_drift(factor=2, start=1_000)
    monitor = ingest_sample(draw_fleet_sample([INDEPENDENT] * 4 + [drifting_stream], 4_000, seed=1))
    for seed, hours in enumerate((0, 23, 1), 2):
        assert queries.build_report(monitor)["state"] == "firing"
        monitor = ingest_sample(
            draw_fleet_sample([INDEPENDENT] * 4, 5_000, seed), advance_and_restore(monitor, hours)
        )
    assert queries.build_report(monitor)["state"] == "ok"
    assert not any(report["firing"] for report in queries.build_segment_reports(monitor, 5))

    monitor = ingest_sample(
        draw_fleet_sample([drifting_stream] + [INDEPENDENT] * 4, 4_000, seed=5), monitor
    )
    first, second = list_calibration_alerts(monitor)
    assert (first["status"], first["segments"]) == ("resolved", [{"source": "004"}])
    assert (second["severity"], second["segments"]) == ("warning", [{"source": "000"}])


def test_pause_of_all_segments_resolves_no_alert():
    streams = [INDEPENDENT] * 299 + [INDEPENDENT.with_drift(factor=3, start=0)]
    monitor = create_simulated_monitor()
    for seed in range(100):
        monitor = ingest_sample(draw_fleet_sample(streams, 16, seed), monitor)
        monitor.apply_record(Tick(time=monitor.time + 2 * 86_400))
    [alert] = list_calibration_alerts(monitor)
    assert (alert["status"], alert["segments"]) == ("firing", [{"source": "299"}])


def test_drift_in_all_segments_is_one_overall_incident():
    streams = [INDEPENDENT.with_drift(factor=1.6, start=1_000)] * 20
    [alert] = list_calibration_alerts(ingest_sample(draw_fleet_sample(streams, 6_000, seed=1)))
    assert (alert["overall"], len(alert["segments"])) == (True, 20)
    assert alert["suggested"] == pytest.approx(1.6, rel=0.1)


@pytest.mark.parametrize("use_intervals", [False, True])
def test_number_tasks_identify_drifting_segments(use_intervals):
    drifting_stream = GAUSSIAN.with_drift(factor=2, start=3_000)
    sample = draw_fleet_sample([GAUSSIAN] * 8 + [drifting_stream] * 2, 6_000, seed=1)
    monitor = ingest_sample(sample.to_intervals() if use_intervals else sample)
    [alert] = list_calibration_alerts(monitor)
    assert sorted(label["source"] for label in alert["segments"]) == ["008", "009"]
    assert "also affected" in alert["summary"]
    field, expected = ("coverage", 0.59) if use_intervals else ("best_scale", 2)
    assert queries.build_segment_reports(monitor, 1)[0][field] == pytest.approx(expected, rel=0.08)


def test_first_segment_keeps_its_state_when_second_appears():
    sample = INDEPENDENT.draw_sample(3_100, seed=1)._replace(source=np.arange(3_100) // 3_000)
    counts = {
        r["segment"]["source"]: r["n"]
        for r in queries.build_segment_reports(ingest_sample(sample), 5)
    }
    assert counts == {"000": 3_000, "001": 100}


def serialize_arrays(state):
    if isinstance(state, dict):
        return {name: serialize_arrays(part) for name, part in state.items()}
    return repack_fields(state).tobytes() if isinstance(state, np.ndarray) else state


@pytest.mark.parametrize("stream", [INDEPENDENT, CALIBRATED_STREAMS["10 classes"], GAUSSIAN])
@pytest.mark.parametrize("tolerance", [1.15, 1.3])
def test_alerts_invariant_to_batching_and_restore(stream, tolerance):
    drifting_stream = stream.with_drift(factor=3, bias=1, start=2_000, stop=4_500)
    sample = draw_fleet_sample(
        [stream, drifting_stream, drifting_stream, stream.with_drift(factor=2, start=3_000)],
        9_000,
        seed=1,
    )
    sample.values[24_000:, -1] *= 3
    single_batch = ingest_sample(
        sample, create_simulated_monitor(alerts={"tolerance": tolerance}), batch_size=36_000
    )

    many_batches = create_simulated_monitor(alerts={"tolerance": tolerance})
    split_indexes = np.sort(
        np.random.default_rng(1).choice(np.arange(3, 36_000), 40, replace=False)
    )
    for rows in np.split(np.arange(36_000), [1, 2, *split_indexes]):
        ingest_rows(many_batches, sample.build_rows(rows))
        many_batches = restore_snapshot(many_batches.dump_state())
    assert list_calibration_alerts(single_batch)
    assert queries.list_alerts(many_batches) == queries.list_alerts(single_batch)
    actual, expected = many_batches.dump_state(), single_batch.dump_state()
    for part in ("detectors", "cusum", "shift", "alerts"):
        assert serialize_arrays(actual[part]) == serialize_arrays(expected[part])


def test_all_firing_segments_are_reported_and_alert_lists_at_most_100():
    monitor = ingest_sample(
        draw_fleet_sample([GAUSSIAN.with_drift(factor=3, start=500)] * 300, 2_500, seed=1)
    )
    [alert] = list_calibration_alerts(monitor)
    assert (alert["overall"], len(alert["segments"])) == (True, 100)
    reports = queries.build_segment_reports(monitor, 5)
    assert sum(report["firing"] == ["stale_scale"] for report in reports) == 300
