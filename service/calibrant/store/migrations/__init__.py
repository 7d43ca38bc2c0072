"""Upgrades stored data from earlier formats when it is read. Nothing is rewritten in place.

To change what a part stores, raise its `schema_version` and `FORMAT`, and add a step to `STEPS`.
"""

from collections.abc import Callable

from calibrant.engine.state import State
from calibrant.store.migrations import alerts, conformal, detectors, format_1, join, scores

#: By part name and schema version, the function that returns that part's state in the next
#: version. It returns None to discard the state, which is allowed only for a drift detector.
STEPS: dict[tuple[str, int], Callable[[State], State | None]] = {
    ("monitor", 1): dict,
    ("monitor", 2): lambda state: state | {"checkpoints": {"counts": {}, "staged": {}}},
    ("idempotency", 1): join.upgrade_idempotency_1,
    ("idempotency", 2): lambda state: state | {"replies": {}},
    ("join", 1): join.upgrade_join_1,
    ("join", 2): join.upgrade_join_2,
    ("calibrations", 1): dict,
    ("scores", 1): scores.upgrade_scores_1,
    ("scores", 2): scores.upgrade_scores_2,
    ("conformal", 1): conformal.upgrade_conformal_1,
    ("conformal", 2): conformal.upgrade_conformal_2,
    ("detectors", 1): detectors.upgrade_detectors_1,
    ("cusum", 1): detectors.upgrade_cusum_1,
    ("cusum", 2): detectors.upgrade_cusum_2,
    ("shift", 1): detectors.upgrade_shift_1,
    ("alerts", 1): alerts.upgrade_alerts_1,
}


def upgrade_snapshot(snapshot: State, format_version: int) -> State:
    """Return `snapshot`, stored in `format_version`, with each part in its current schema."""
    if format_version == 1:
        snapshot = format_1.split_snapshot(snapshot)
    parts = {name: _upgrade_part(name, state) for name, state in snapshot.items()}
    return {name: state for name, state in parts.items() if state is not None}


def _upgrade_part(name: str, state: State) -> State | None:
    while step := STEPS.get((name, version := state["schema_version"])):
        if (upgraded := step(state)) is None:
            return None
        state = upgraded | {"schema_version": version + 1}
    return state
