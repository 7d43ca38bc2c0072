"""The state machine: the only module that knows the order of the stages."""

import math
from typing import NamedTuple, Self

import msgspec
import numpy as np

from calibrant.engine.alert.manager import AlertManager
from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.calibrate.registry import CalibrationRegistry, apply_calibration
from calibrant.engine.conformal.answers import AnswerCollector
from calibrant.engine.conformal.predictor import ConformalPredictor
from calibrant.engine.detect.detector_set import DetectorSet
from calibrant.engine.join.calibration_set import pool_calibration_set
from calibrant.engine.join.checkpoints import CheckpointStore
from calibrant.engine.join.idempotency import IdempotencyCache
from calibrant.engine.join.join import Join
from calibrant.engine.join.receipts import build_receipts
from calibrant.engine.records import (
    Checkpoint,
    Configure,
    Delivery,
    Deploy,
    Flush,
    Ingest,
    KeyedReply,
    Record,
    Resume,
    Silence,
)
from calibrant.engine.rows import Layout, Rows
from calibrant.engine.score.scorer import Scorer
from calibrant.engine.state import Persistent, State
from calibrant.engine.tasks import Task, build_task
from calibrant.engine.units import UnitBatch
from calibrant.errors import Invalid
from calibrant.kernels.arrays import Bytes
from calibrant.report import Receipt
from calibrant.settings import Settings

#: Added to a deadline, in seconds, to exceed the rounding error between time and uptime.
_DEADLINE_MARGIN = 1e-3


class TaskStages(NamedTuple):
    """The task, and the stages that exist only once the first prediction has determined it."""

    task: Task
    scorer: Scorer
    conformal: ConformalPredictor


class Monitor(Persistent):
    """The state of one model's stream. Its first record must be a `Configure`.

    It is not thread-safe: no query may overlap `apply_record`.

    Attributes:
        time: The latest record time, in Unix seconds.
        downtime: The total seconds that `Resume` records have marked as downtime.
    """

    schema_version = 3
    persistent_fields = ("time", "downtime", "checkpoints")

    def __init__(self, name: str, *, use_row_time: bool = False) -> None:
        """With `use_row_time`, alerts show the `ts` of their units instead of the record time."""
        self.name = name
        self.time = self.downtime = 0.0
        self.settings = Settings()
        self.idempotency = IdempotencyCache()
        self.checkpoints = CheckpointStore()
        self.join = Join()
        self.calibrations = CalibrationRegistry()
        self.stages: TaskStages | None = None
        self.detectors = DetectorSet()
        self.alerts = AlertManager(name, use_row_time=use_row_time)

    @property
    def task(self) -> Task | None:
        return self.stages.task if self.stages else None

    @property
    def layout(self) -> Layout | None:
        return self.stages.task.layout if self.stages else None

    @property
    def uptime(self) -> float:
        """The clock that timeouts use."""
        return self.time - self.downtime

    def resolve_task(self, rows: Rows | None) -> tuple[Task | None, Settings]:
        """Return the task and settings that would apply after `rows`, or raise `Invalid`."""
        if rows is None or rows.layout is None or rows.layout == self.layout:
            return self.task, self.settings
        if self.layout is not None:
            raise Invalid(f"these rows do not fit this monitor, whose task is {self.layout.task}")
        settings = self.settings
        if rows.classes and settings.classes is None:
            settings = settings.apply_patch({"classes": rows.classes})
        return build_task(rows.layout, settings), settings

    def get_next_deadline(self) -> float | None:
        """Return the time at which a `Tick` would next change the state."""
        uptime = min(self.join.get_next_deadline(), self.detectors.get_next_deadline())
        deadline = min(uptime + self.downtime, self.alerts.get_next_deadline())
        return deadline + _DEADLINE_MARGIN if math.isfinite(deadline) else None

    def apply_record(self, record: Record) -> list[Receipt]:
        """Process the due deadlines, then a record that `commands.validate_record` accepts.

        Returns:
            One receipt for each request of an `Ingest`; none for other records.
        """
        if isinstance(record, Resume):
            self.downtime += max(0.0, record.time - self.time)
        self.time = max(self.time, record.time)
        self.alerts.begin_record(self.time)
        receipts = []
        if isinstance(record, Ingest):
            receipts = self._ingest_rows(record)
        elif isinstance(record, Flush) or self.join.get_next_deadline() <= self.uptime:
            self._run_stages(flush=isinstance(record, Flush))
        match record:
            case Configure():
                self._apply_settings(
                    Settings.model_validate(record.settings), record.drift_unit_count
                )
            case Deploy():
                self._initialize_task(record.rows)
                calibration = Calibration.model_validate(record.calibration)
                if record.thresholds_only:
                    self.calibrations.current = calibration
                else:
                    self._deploy_calibration(calibration, record.drift_unit_count)
                self._seed_thresholds(record.rows, record.drift_unit_count)
            case Silence():
                self.alerts.outbox.silenced_until = record.until
            case Checkpoint():
                self.checkpoints.apply_record(record)
            case Delivery():
                self.alerts.apply_delivery(record)
            case KeyedReply():
                self.idempotency.store_reply(record.idempotency_key, record.digest, record.reply)
        if detections := self.detectors.advance_clock(self.uptime, self.join.get_counter):
            self.alerts.update(detections, self.join.segments)
        self.alerts.end_record(self.detectors)
        return receipts

    def _run_stages(
        self,
        rows: Rows | None = None,
        statuses: Bytes | None = None,
        answers: AnswerCollector | None = None,
        *,
        flush: bool = False,
    ) -> None:
        """Join `rows`, and pass each resulting batch through the later stages."""
        join, calibrations, time, uptime = self.join, self.calibrations, self.time, self.uptime
        for transitions in join.process_rows(
            rows, statuses, time=time, uptime=uptime, calibration_version=calibrations.version,
            flush=flush,
        ):  # fmt: skip
            assert self.stages, "transitions come from predictions, which determine the task"
            task, scorer, conformal = self.stages
            units = calibrations.calibrate_units(task, transitions)
            scorer.update(units, calibrations.current, time, join.slot_count)
            thresholds = conformal.update(units, len(join.segments), join.slot_count)
            self.alerts.update(self.detectors.update(units, uptime), join.segments, units)
            if answers:
                answers.collect_answers(task, units, thresholds)
        if changes := join.pop_unscored_changes():
            self.alerts.update(self.detectors.detect_unscored(changes), join.segments)

    def _ingest_rows(self, record: Ingest) -> list[Receipt]:
        rows, requests = record.rows, record.requests
        self._initialize_task(rows)
        statuses = np.zeros(len(rows), np.uint8)
        collector = AnswerCollector(requests) if any(each.answer for each in requests) else None
        self._run_stages(rows, statuses, collector)
        receipts = build_receipts(requests, statuses, collector.answers if collector else [])
        for request, receipt in zip(requests, receipts, strict=True):
            if request.idempotency_key is not None:
                self.idempotency.store_receipt(request.idempotency_key, request.digest, receipt)
                self.checkpoints.commit_staged(request.idempotency_key)
        return receipts

    def _initialize_task(self, rows: Rows | None) -> None:
        if self.stages is None:
            task, self.settings = self.resolve_task(rows)
            self._create_stages(task)

    def _create_stages(self, task: Task | None) -> None:
        self.join.apply_settings(self.settings, task)
        self.detectors.apply_settings(self.settings)
        if task:
            scorer = Scorer(task, self.settings.window)
            scorer.reset_totals(self.calibrations.current)
            conformal = ConformalPredictor(task, self.settings)
            conformal.apply_deploy(self.calibrations.current, None, False)
            self.stages = TaskStages(task, scorer, conformal)
            self._reset_drift_detection(task)

    def _apply_settings(self, settings: Settings, drift_unit_count: int | None) -> None:
        old, self.settings = self.settings, settings
        self.join.apply_settings(settings, self.task)
        self.detectors.apply_settings(settings)
        if self.stages:
            task, scorer, conformal = self.stages
            old_interval = task.primary_interval
            task.set_target_coverage(settings.coverage)
            scorer.apply_settings(settings.window)
            conformal.apply_settings(settings, self.calibrate_recent_units())
            # The detectors' statistics depend on the tolerance and, for a task without a factor, on
            # the interval that they test.
            if settings.alerts.tolerance != old.alerts.tolerance or (
                not task.factor_name and task.primary_interval != old_interval
            ):
                self._reset_drift_detection(task)
        if (old.temperature, old.scale) != (settings.temperature, settings.scale):
            calibration = self.calibrations.current.replace_factors(settings)
            self._deploy_calibration(calibration, drift_unit_count)
            self._seed_thresholds(None, drift_unit_count)
        self._run_stages()  # a lower timeout or limit takes effect immediately

    def _deploy_calibration(self, calibration: Calibration, drift_unit_count: int | None) -> None:
        self.calibrations.deploy_version(calibration, self.join.get_pending_versions())
        factors = {"temperature": calibration.temperature, "scale": calibration.scale}
        self.settings = self.settings.model_copy(update=factors)
        if self.stages:
            self.stages.scorer.reset_totals(calibration)
            if drift_unit_count:
                # A later fit on the units from before the drift would undo this deploy.
                self.stages.scorer.recent_units.retain_latest_units(drift_unit_count)
            self._reset_drift_detection(self.stages.task)

    def _seed_thresholds(self, rows: Rows | None, drift_unit_count: int | None) -> None:
        if self.stages:
            task, _, conformal = self.stages
            calibration = self.calibrations.current
            if rows is None:
                sample = self.calibrate_recent_units(drift_unit_count)
            else:
                posted = pool_calibration_set(task, self.settings, rows, self.join.segments)
                sample = apply_calibration(task, posted, calibration)
            conformal.apply_deploy(calibration, sample, rows is not None)

    def _reset_drift_detection(self, task: Task) -> None:
        self.detectors.reset_drift_detectors(task, self.calibrations.current)
        self.alerts.resolve_drift_incidents()

    def calibrate_recent_units(self, max_count: int | None = None) -> UnitBatch | None:
        """Return the latest released units under the deployed calibration, if there are any."""
        if not self.stages or not len(recent := self.stages.scorer.recent_units):
            return None
        calibration = self.calibrations.current
        return apply_calibration(self.stages.task, recent.get_latest_units(max_count), calibration)

    def dump_state(self) -> State:
        """Return a snapshot: the state of each part by name, with its `schema_version`."""
        own_state = super().dump_state() | {
            "schema_version": self.schema_version,
            "name": self.name,
            "settings": self.settings.model_dump(mode="json"),
            "layout": msgspec.to_builtins(self.layout),
        }
        return {"monitor": own_state} | {
            name: part.dump_state() | {"schema_version": part.schema_version}
            for name, part in self._get_parts().items()
        }

    @classmethod
    def from_state(cls, snapshot: State) -> Self:
        """Restore a migrated snapshot. A drift detector that it lacks starts empty."""
        own_state = snapshot["monitor"]
        monitor = cls(own_state["name"])
        monitor.settings = Settings.model_validate(own_state["settings"])
        layout = msgspec.convert(own_state["layout"], Layout | None)
        # The drift detectors are constructed from the deployed calibration.
        monitor.calibrations.load_state(snapshot["calibrations"])
        monitor._create_stages(build_task(layout, monitor.settings) if layout else None)
        for name, part in ({"monitor": monitor} | monitor._get_parts()).items():
            if name in monitor.detectors.drift_detectors and name not in snapshot:
                continue
            if (version := snapshot[name]["schema_version"]) != part.schema_version:
                raise ValueError(
                    f"part {name!r} has schema version {version}, expected {part.schema_version}"
                )
            part.load_state(snapshot[name])
        return monitor

    def _get_parts(self) -> dict[str, Persistent]:
        """Return the separately versioned parts. Their names are part of the stored format."""
        parts: dict[str, Persistent] = {
            "idempotency": self.idempotency,
            "join": self.join,
            "calibrations": self.calibrations,
            "detectors": self.detectors,
            **self.detectors.drift_detectors,
            "alerts": self.alerts,
        }
        if self.stages:
            parts |= {"scores": self.stages.scorer, "conformal": self.stages.conformal}
        return parts
