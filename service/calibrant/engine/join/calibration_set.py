"""Pools a posted calibration set into units."""

import math

import numpy as np

from calibrant.engine.join.capacity import UNLIMITED_BYTES
from calibrant.engine.join.join import Join
from calibrant.engine.join.segments import Segments
from calibrant.engine.rows import Rows
from calibrant.engine.tasks import Task
from calibrant.engine.units import SCORED, UnitTransitions
from calibrant.errors import Invalid
from calibrant.settings import OutcomeSettings, Settings


def pool_calibration_set(
    task: Task, settings: Settings, rows: Rows, segments: Segments
) -> UnitTransitions:
    """Run `rows` through a temporary join, and return the scored units in `ts` order."""
    outcomes = OutcomeSettings(max_pending=len(rows) + 1, default=settings.outcomes.default)
    settings = settings.model_copy(update={"outcomes": outcomes})
    join = Join()
    join.segments, join.max_bytes = segments, UNLIMITED_BYTES
    join.apply_settings(settings, task)
    batches = [
        *join.process_rows(rows, time=0, uptime=0),
        *join.process_rows(None, time=0, uptime=math.inf),  # fires every timeout
    ]
    if not join.get_counts()["scored"]:
        raise Invalid("a calibration set needs predictions with their outcomes", column="outcome")
    transitions = UnitTransitions(*map(np.concatenate, zip(*batches, strict=True)))
    scored = np.flatnonzero(transitions.metadata["flags"] & SCORED)
    return transitions.select_rows(
        scored[np.argsort(transitions.metadata["ts"][scored], kind="stable")]
    )
