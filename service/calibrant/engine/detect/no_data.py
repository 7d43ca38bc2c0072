"""A timeout on each of a monitor's two input streams."""

import math
from collections.abc import Callable

from calibrant.engine.detect.signals import Detection, MissingInput, Signal
from calibrant.engine.state import Persistent
from calibrant.settings import Settings


class NoDataTimer(Persistent):
    """Signals when predictions or outcomes stop. A stream that never started has not stopped."""

    persistent_fields = ("_row_counts", "_last_seen", "_stopped_streams")

    def __init__(self) -> None:
        self._row_counts = {"predictions": 0, "outcomes": 0}
        self._last_seen: dict[str, float] = {}  # the uptime of each stream's last row
        self._stopped_streams: list[str] = []

    def advance_clock(
        self, uptime: float, count_rows: Callable[[str], int], settings: Settings
    ) -> Detection | None:
        """Return a detection if the set of stopped streams has changed."""
        for stream, previous_count in self._row_counts.items():
            if (count := count_rows(stream)) != previous_count:
                self._row_counts[stream], self._last_seen[stream] = count, uptime
        deadlines = self._compute_deadlines(settings)
        stopped = [stream for stream, deadline in deadlines.items() if deadline <= uptime]
        if stopped == self._stopped_streams:
            return None
        self._stopped_streams = stopped
        if not stopped:
            return Detection(cleared_kinds=("no_data",))
        timeout = settings.alerts.no_data_after or 0
        evidence = MissingInput(streams=tuple(stopped), timeout=timeout)
        return Detection(signals=(Signal("no_data", evidence),))

    def get_next_deadline(self, settings: Settings) -> float:
        """Return the uptime at which another stream times out, or infinity."""
        deadlines = self._compute_deadlines(settings).items()
        running = (at for stream, at in deadlines if stream not in self._stopped_streams)
        return min(running, default=math.inf)

    def _compute_deadlines(self, settings: Settings) -> dict[str, float]:
        timeout = settings.alerts.no_data_after
        # With `outcomes.default`, outcomes are sent only for exceptions and may be rare.
        streams = self._row_counts if settings.outcomes.default is None else ("predictions",)
        return {
            s: self._last_seen[s] + timeout for s in streams if timeout and s in self._last_seen
        }
