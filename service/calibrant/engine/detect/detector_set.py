"""The detect stage's state: runs each detector and merges their detections."""

from collections.abc import Callable, Iterable

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.detect.base import Detector
from calibrant.engine.detect.cusum.check_sets import build_check_set
from calibrant.engine.detect.cusum.detector import CusumDetector
from calibrant.engine.detect.no_data import NoDataTimer
from calibrant.engine.detect.shift import ShiftDetector
from calibrant.engine.detect.signals import Detection, Signal, UnscoredUnits
from calibrant.engine.state import Persistent
from calibrant.engine.tasks import Task
from calibrant.engine.units import RELEASED, UnitBatch
from calibrant.kernels.arrays import Structs
from calibrant.kernels.jit import kernel
from calibrant.report import AlertKind, SegmentStatus
from calibrant.settings import Settings


class DetectorSet(Persistent):
    """A monitor's drift detectors, and the checks on its input.

    Attributes:
        drift_detectors: By the name of their part in a snapshot. A task that states no
            uncertainty has none.
        released_count: How many units have been released in the monitor's lifetime.
    """

    schema_version = 2
    persistent_fields = ("released_count", "_no_data")

    def __init__(self) -> None:
        self.drift_detectors: dict[str, Detector] = {}
        self.released_count = 0
        self._cusum: CusumDetector | None = None
        self._no_data = NoDataTimer()
        self._settings = Settings()

    @property
    def is_warm(self) -> bool:
        """Whether there have been enough units to detect a gross fault."""
        return self._cusum is None or self._cusum.is_warm

    def apply_settings(self, settings: Settings) -> None:
        self._settings = settings

    def reset_drift_detectors(self, task: Task, calibration: Calibration) -> None:
        """Replace the drift detectors with empty ones that test `calibration`."""
        if check_set := build_check_set(task, calibration, self._settings.alerts.tolerance):
            self._cusum = CusumDetector(check_set)
            shift = ShiftDetector(has_classes=task.class_count > 0)
            self.drift_detectors = {"cusum": self._cusum, "shift": shift}

    def update(self, units: UnitBatch, uptime: float) -> list[Detection]:
        """Run the drift detectors on a batch. Return their detections in stream order."""
        metadata, previous_count = units.transitions.metadata, self.released_count
        self.released_count += _count_released(metadata, len(metadata))
        detections = [
            each._replace(unit_count=previous_count + _count_released(metadata, each.stop_index))
            for detector in self.drift_detectors.values()
            for each in detector.update(units, self._settings.alerts, uptime)
        ]
        detections.sort(key=lambda each: each.stop_index)
        return detections

    def detect_unscored(self, changes: Iterable[tuple[int, int]]) -> list[Detection]:
        """Convert the join's (cause flags, unit count) changes to detections."""
        return [
            Detection(signals=(Signal("unscored", UnscoredUnits(causes=causes)),), unit_count=count)
            if causes
            else Detection(cleared_kinds=("unscored",))
            for causes, count in changes
        ]

    def advance_clock(self, uptime: float, get_counter: Callable[[str], int]) -> list[Detection]:
        """Check the input timeouts, given `Join.get_counter`."""
        detection = self._no_data.advance_clock(uptime, get_counter, self._settings)
        return [detection._replace(unit_count=get_counter("units"))] if detection else []

    def get_next_deadline(self) -> float:
        """Return the uptime at which `advance_clock` next detects a change, or infinity."""
        return self._no_data.get_next_deadline(self._settings)

    def get_active_kinds(self) -> set[AlertKind]:
        """Return the kinds that any drift detector currently signals."""
        return {kind for each in self.drift_detectors.values() for kind in each.get_active_kinds()}

    def count_drift_units(self) -> int | None:
        """Estimate how many of the latest units show the primary drift, if it is overall."""
        return self._cusum.count_drift_units() if self._cusum else None

    def rank_segments(self, limit: int, *, brief: bool) -> dict[int, SegmentStatus]:
        """Return statuses by segment index: firing segments, then the worst others, to `limit`.

        With `brief`, estimates are omitted and the number of firing segments is bounded.
        """
        return self._cusum.rank_segments(limit, brief=brief) if self._cusum else {}


@kernel
def _count_released(metadata: Structs, stop_index: int) -> int:
    count = 0
    for index in range(stop_index):
        count += metadata[index].flags & RELEASED != 0
    return count
