"""The score stage's state: sums by block, and the raw units that fits need."""

from copy import deepcopy
from typing import Self

import numpy as np

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.score.blocks import BlockSums
from calibrant.engine.score.recent import UnitRing
from calibrant.engine.score.sample import UnitSample
from calibrant.engine.state import Persistent
from calibrant.engine.tasks import Task
from calibrant.engine.units import DISCARDED, RELEASED, SCORED, UnitBatch, UnitTransitions
from calibrant.kernels.arrays import Bools, Bytes, Int64s, Structs, grow_array
from calibrant.kernels.jit import kernel
from calibrant.settings import WindowSettings

#: The capacity of `Scorer.recent_units`.
RECENT_UNIT_COUNT = 5_000
#: The capacity of `Scorer.window_units` when blocks are cut by time.
_TIME_WINDOW_UNIT_COUNT = 50_000


class Scorer(Persistent):
    """Accumulates units when they are released. A factor is a temperature or a scale.

    That is in prediction order, which does not depend on which outcomes arrive first.

    Attributes:
        blocks: The sums behind the window, the total and the history.
        window_units: The latest raw units of `blocks`, for the window's best factor.
        sample: Raw units from all of `blocks`, for the history's best factors.
        recent_units: The raw units that fits use.
        last_scored_at: The time of the last record that scored a unit.
    """

    schema_version = 3
    persistent_fields = (
        "blocks",
        "window_units",
        "sample",
        "recent_units",
        "_is_held",
        "last_scored_at",
    )

    def __init__(self, task: Task, window: WindowSettings) -> None:
        self._task = task
        self.blocks = BlockSums(task, window)
        self.window_units = self._create_window_ring(window)
        self.sample = UnitSample(task.layout.width)
        self.recent_units = UnitRing(task.layout.width, RECENT_UNIT_COUNT, RELEASED)
        #: By slot, whether the unit was scored since the last deploy and is not yet in `blocks`.
        self._is_held: Bools = np.zeros(0, np.bool_)
        self.last_scored_at: float | None = None

    def update(
        self, units: UnitBatch, calibration: Calibration, now: float, slot_count: int
    ) -> None:
        """Apply a batch. `calibration` is the deployed one, and `now` is the record time."""
        self._is_held = grow_array(self._is_held, slot_count)
        flags = np.empty(len(units.transitions.metadata), np.uint8)
        batch_flags = _select_units(units.transitions.metadata, self._is_held, flags)
        if batch_flags & SCORED:
            self.last_scored_at = now
        if batch_flags & (RELEASED | DISCARDED):
            self.add_scores(units, flags, calibration, now)
            self.recent_units.add_units(units.transitions, flags)

    def add_scores(
        self, units: UnitBatch, flags: Bytes, calibration: Calibration, now: float
    ) -> None:
        """Add `units` to the window, the total and the history; see `BlockSums.add_units`."""
        if self._task.factor_name:
            self.window_units.add_units(units.transitions, flags)
            pooled = calibration.apply_pooling_head(units.transitions)
            self.sample.add_units(pooled, flags, self.blocks.unit_count)
        self.blocks.add_units(units, flags, now)

    def copy_scores(self) -> Self:
        """Return a scorer on which `add_scores` does not change this one."""
        shared = (self._task, self.recent_units, self._is_held)
        return deepcopy(self, {id(value): value for value in shared})

    def list_held_slots(self) -> Int64s:
        return np.flatnonzero(self._is_held)

    def apply_settings(self, window: WindowSettings) -> None:
        """Start an empty window if its shape has changed."""
        if window != self.blocks.window:
            self.blocks.reset_window(window)
            self.window_units = self._create_window_ring(window)

    def reset_totals(self, calibration: Calibration) -> None:
        """Restart the window and the total for a newly deployed `calibration`."""
        self.blocks.reset_totals(calibration.get_factor(self._task))
        self._is_held[:] = False

    def get_window_units(self) -> UnitTransitions:
        """Return the raw units of the current window, or the latest of them."""
        blocks, _ = self.blocks.get_window_blocks()
        first_unit = blocks["first_unit"].min(initial=self.blocks.unit_count)
        units = self.window_units.get_latest_units(self.blocks.unit_count - int(first_unit))
        return select_span(units, blocks) if self.blocks.window.every and len(blocks) else units

    def _create_window_ring(self, window: WindowSettings) -> UnitRing:
        capacity = _TIME_WINDOW_UNIT_COUNT if window.every else window.blocks * window.size
        return UnitRing(self._task.layout.width, capacity, SCORED)


def select_span(units: UnitTransitions, blocks: Structs) -> UnitTransitions:
    """Return the `units` whose `ts` is in the range that `blocks` cover."""
    ts = units.metadata["ts"]
    return units.select_rows((ts >= blocks["start"].min()) & (ts <= blocks["end"].max()))


@kernel
def _select_units(transitions: Structs, is_held: Bools, flags: Bytes) -> int:
    """Update `is_held`, and write the `flags` that say where each transition is added.

    SCORED adds it to the blocks, DISCARDED to the total only, and RELEASED to the recent units.

    Returns:
        The union of the transitions' own flags.
    """
    batch_flags = 0
    for i in range(len(transitions)):
        own_flags, slot = transitions[i]["flags"], transitions[i]["slot"]
        batch_flags |= own_flags
        flags[i] = own_flags & RELEASED
        if own_flags & (RELEASED | DISCARDED):
            if own_flags & SCORED or is_held[slot]:
                flags[i] |= SCORED if own_flags & RELEASED else DISCARDED
            if not own_flags & SCORED:
                is_held[slot] = False
        elif own_flags & SCORED:
            is_held[slot] = True
    return batch_flags
