"""Clears the alarms of segments that have stopped sending, such as a removed faulty sensor.

No outcome would ever clear those alarms, and their open incident would suppress the notice of the
next drift.
"""

from calibrant.engine.detect.cusum.chart_set import ChartSet
from calibrant.engine.detect.cusum.update import OVERALL
from calibrant.engine.state import Persistent

#: A segment is inactive only if its share of the units since its last one would have been this
#: many, so that a pause of all segments clears nothing.
_MIN_MISSED_UNITS = 20


class InactivityTracker(Persistent):
    persistent_fields = ("_last_activity",)

    def __init__(self) -> None:
        #: For each segment scope with an active alarm: its unit count, and the overall unit count
        #: and the uptime at which that count was first observed.
        self._last_activity: dict[str, list[float]] = {}

    def reset_inactive_scopes(self, charts: ChartSet, uptime: float, timeout: float | None) -> None:
        """Reset the alarms of each segment that has had no unit for `timeout` seconds."""
        previous, self._last_activity = self._last_activity, {}
        for scope in sorted({alarm.scope for alarm in charts.list_active_alarms()} - {OVERALL}):
            unit_count, activity = charts.get_unit_count(scope), previous.get(str(scope))
            if activity is None or activity[0] != unit_count:
                activity = [unit_count, charts.unit_count, uptime]
            _, overall_count, last_seen = activity
            missed_count = (charts.unit_count - overall_count) * unit_count / overall_count
            if timeout and uptime - last_seen >= timeout and missed_count >= _MIN_MISSED_UNITS:
                charts.reset_alarms(scope)
            else:
                self._last_activity[str(scope)] = activity
