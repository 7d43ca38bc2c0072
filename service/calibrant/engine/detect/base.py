"""The interface of a detector."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from calibrant.engine.detect.signals import Detection
from calibrant.engine.state import Persistent
from calibrant.engine.units import UnitBatch
from calibrant.report import AlertKind
from calibrant.settings import AlertSettings


class Detector(Persistent, ABC):
    """Tests a stream of units for drift. It knows nothing about incidents or wording.

    A detector is replaced by an empty one at each deploy, and a migration may discard its state.
    """

    @abstractmethod
    def update(
        self, units: UnitBatch, settings: AlertSettings, uptime: float
    ) -> Iterable[Detection]:
        """Consume a batch, and yield a detection wherever the active signals may have changed.

        The detections must not depend on how the stream is split into batches.
        """

    @abstractmethod
    def get_active_kinds(self) -> Collection[AlertKind]:
        """Return the kinds of the signals in the last detection."""
