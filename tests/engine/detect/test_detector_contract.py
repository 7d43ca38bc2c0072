"""The properties that every `Detector` must have. A new subclass is tested automatically."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from calibrant.engine.detect.base import Detector
from calibrant.engine.detect.signals import DRIFT_KINDS
from loadtest.streams import (
    CALIBRATED_STREAMS,
    GAUSSIAN,
    INDEPENDENT,
    create_simulated_monitor,
    draw_fleet_sample,
    ingest_rows,
)
from tests.support.engine import restore_snapshot

SOURCE_COUNT, ROWS_PER_SOURCE = 3, 12_000
ROW_COUNT = SOURCE_COUNT * ROWS_PER_SOURCE
#: Batches of one row, and of random sizes that are not aligned with any block.
SPLIT_INDEXES = sorted({1, 2, *np.random.default_rng(1).integers(3, ROW_COUNT, 30).tolist()})
STREAMS = {
    "binary": INDEPENDENT,
    "multiclass": CALIBRATED_STREAMS["10 classes"],
    "gaussian": GAUSSIAN,
    "interval": GAUSSIAN,
}


@dataclass
class Trace:
    """The output of one detector over a whole stream.

    Attributes:
        detections: With each `stop_index` counted from the start of the stream.
        active_kinds: `get_active_kinds()` at each detection.
        batch_ends: For each batch, the number of detections so far and `get_active_kinds()`.
        state: The final `dump_state()`.
    """

    detections: list = field(default_factory=list)
    active_kinds: list = field(default_factory=list)
    batch_ends: list = field(default_factory=list)
    state: dict = field(default_factory=dict)


def get_detector(monitor, detector_type):
    [detector] = [d for d in monitor.detectors.drift_detectors.values() if type(d) is detector_type]
    return detector


def convert_arrays_to_lists(value):
    if isinstance(value, dict):
        return {name: convert_arrays_to_lists(part) for name, part in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: value[name].tolist() for name in value.dtype.names}
    return value.tolist() if isinstance(value, np.ndarray) else value


def record_trace(detector_type, sample, split_indexes=(), *, restore=False):
    """Ingest `sample` in batches. With `restore`, reload the monitor after each batch."""
    trace, consumed_count, original_update = Trace(), 0, detector_type.update

    def record_update(detector, units, settings, uptime):
        nonlocal consumed_count
        for detection in original_update(detector, units, settings, uptime):
            stop_index = consumed_count + detection.stop_index
            trace.detections.append(detection._replace(stop_index=stop_index))
            trace.active_kinds.append(set(detector.get_active_kinds()))
            yield detection
        consumed_count += len(units.transitions.metadata)

    monitor = create_simulated_monitor()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detector_type, "update", record_update)
        for indexes in np.split(np.arange(ROW_COUNT), split_indexes):
            ingest_rows(monitor, sample.build_rows(indexes))
            if restore:
                monitor = restore_snapshot(monitor.dump_state())
            detector = get_detector(monitor, detector_type)
            trace.batch_ends.append((len(trace.detections), set(detector.get_active_kinds())))
    trace.state = convert_arrays_to_lists(detector.dump_state())
    return trace


@pytest.fixture(scope="module", params=Detector.__subclasses__(), ids=lambda cls: cls.__name__)
def detector_type(request):
    return request.param


@pytest.fixture(scope="module", params=STREAMS)
def sample(request):
    """A stream whose predictions are rescaled for a period: both a shift and a miscalibration."""
    sample = draw_fleet_sample([STREAMS[request.param]] * SOURCE_COUNT, ROWS_PER_SOURCE, seed=1)
    columns = slice(1, 2) if sample.layout.task == "gaussian" else slice(None)
    sample.values[12_000:18_000, columns] /= 2
    return sample.to_intervals() if request.param == "interval" else sample


@pytest.fixture(scope="module")
def expected(detector_type, sample):
    """The trace of a single request. It must exercise both a signal and its clearing."""
    trace = record_trace(detector_type, sample)
    assert any(detection.signals for detection in trace.detections)
    assert any(detection.cleared_kinds for detection in trace.detections)
    return trace


@pytest.mark.parametrize("restore", [False, True], ids=["batching", "batching and restore"])
def test_detections_and_state_are_invariant(detector_type, sample, expected, restore):
    actual = record_trace(detector_type, sample, SPLIT_INDEXES, restore=restore)
    assert actual.detections == expected.detections
    assert actual.state == expected.state


def test_active_kinds_match_last_detection(detector_type, sample):
    trace = record_trace(detector_type, sample, SPLIT_INDEXES, restore=True)
    signal_kinds = [{signal.kind for signal in each.signals} for each in trace.detections]
    assert trace.active_kinds == signal_kinds
    for detection_count, active_kinds in trace.batch_ends:
        assert active_kinds == (signal_kinds[detection_count - 1] if detection_count else set())


def test_cleared_kinds_are_the_kinds_that_became_inactive(expected):
    previous_kinds = set()
    for detection, active_kinds in zip(expected.detections, expected.active_kinds, strict=True):
        assert set(detection.cleared_kinds) == previous_kinds - active_kinds
        previous_kinds = active_kinds


def test_detections_are_ordered_and_only_first_signal_is_primary(expected):
    stop_indexes = [detection.stop_index for detection in expected.detections]
    assert stop_indexes == sorted(stop_indexes)
    for detection in expected.detections:
        assert all(signal.kind in DRIFT_KINDS for signal in detection.signals)
        assert not any(signal.is_primary for signal in detection.signals[1:])
