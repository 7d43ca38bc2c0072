"""The deployed calibration, and the earlier versions that pending units were issued under."""

from dataclasses import fields, replace

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.state import Persistent, State
from calibrant.engine.tasks import Task
from calibrant.engine.units import UnitBatch, UnitTransitions


class CalibrationRegistry(Persistent):
    """Holds a monitor's calibrations. `version` numbers `current`, and rises with each deploy."""

    schema_version = 2

    def __init__(self) -> None:
        self.current = Calibration()
        self.version = 0
        self._previous: dict[int, Calibration] = {}

    def deploy_version(self, calibration: Calibration, pending_versions: set[int]) -> None:
        """Make `calibration` current, and discard earlier versions not in `pending_versions`."""
        versions = self._previous | {self.version: self.current}
        self._previous = {n: old for n, old in versions.items() if n in pending_versions}
        self.current, self.version = calibration, self.version + 1

    def calibrate_units(self, task: Task, transitions: UnitTransitions) -> UnitBatch:
        """Compute forecasts under the current version, and under each unit's issuing version."""
        units = apply_calibration(task, transitions, self.current)
        for version, calibration in self._previous.items():
            mask = transitions.metadata["calibration_version"] == version
            if mask.any():
                issued = apply_calibration(
                    task, transitions.select_rows(mask), calibration
                ).forecast
                columns = {f.name: getattr(units.as_issued, f.name).copy() for f in fields(issued)}
                for name, column in columns.items():
                    column[mask] = getattr(issued, name)
                units = replace(units, as_issued=type(issued)(**columns))
        return units

    def dump_state(self) -> State:
        return {
            "current": self.current.model_dump(mode="json"),
            "version": self.version,
            "previous": [[n, old.model_dump(mode="json")] for n, old in self._previous.items()],
        }

    def load_state(self, state: State) -> None:
        self.current, self.version = Calibration.model_validate(state["current"]), state["version"]
        self._previous = {n: Calibration.model_validate(old) for n, old in state["previous"]}


def apply_calibration(
    task: Task, transitions: UnitTransitions, calibration: Calibration
) -> UnitBatch:
    """Compute the forecasts of `transitions` under one calibration."""
    metadata, values, is_logit, _ = calibration.apply_pooling_head(transitions)
    forecast = task.compute_forecast(values, is_logit, metadata["outcome"], calibration)
    return UnitBatch(transitions, forecast, forecast)
