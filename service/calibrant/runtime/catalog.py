"""The in-memory index of which monitors exist, and which have notices to send."""

import asyncio

from calibrant.engine.alert.outbox import ORPHAN_OUTBOX_NAME, Backlog
from calibrant.errors import Invalid

MAX_MONITORS = 10_000

#: A restart replays about this many journal bytes over all monitors, unless snapshots are larger.
_RECOVERY_BUDGET_BYTES = 256 * 2**20
_MIN_SNAPSHOT_THRESHOLD, _MAX_SNAPSHOT_THRESHOLD = 256 * 2**10, 8 * 2**20


class MonitorCatalog:
    """Covers every monitor in the store, whether or not this process has loaded it.

    Attributes:
        names: The existing monitors, excluding `ORPHAN_OUTBOX_NAME`.
        backlogs: The outbox backlog of each monitor that has one.
        backlog_changed: Set whenever `backlogs` changes.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.backlogs: dict[str, Backlog] = {}
        self.backlog_changed = asyncio.Event()
        self._positions: dict[str, int] = {}

    def reserve_name(self, name: str) -> None:
        """Count a new monitor toward `MAX_MONITORS`, until `update_monitor` reports on it."""
        if name not in self.names and name != ORPHAN_OUTBOX_NAME:
            if len(self.names) >= MAX_MONITORS:
                raise Invalid(
                    f"cannot create {name!r}: the limit is {MAX_MONITORS:,} monitors; delete one"
                )
            self.names.add(name)

    def update_monitor(
        self, name: str, position: int, *, exists: bool, backlog: Backlog | None
    ) -> None:
        """Record a monitor's state as of `position`, unless a later position is recorded."""
        if position < self._positions.get(name, 0):
            return
        if position:
            self._positions[name] = position
        if exists and name != ORPHAN_OUTBOX_NAME:
            self.names.add(name)
        else:
            self.names.discard(name)
        if backlog != self.backlogs.get(name):
            if backlog is None:
                del self.backlogs[name]
            else:
                self.backlogs[name] = backlog
            self.backlog_changed.set()

    def get_snapshot_interval_bytes(self) -> int:
        """Return the minimum journal bytes between two snapshots of one monitor."""
        bytes_per_monitor = _RECOVERY_BUDGET_BYTES // max(len(self.names), 1)
        return min(max(bytes_per_monitor, _MIN_SNAPSHOT_THRESHOLD), _MAX_SNAPSHOT_THRESHOLD)
