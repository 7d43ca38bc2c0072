"""The in-process `Monitor`: the service's engine as a Python object."""

import time
from typing import Any

from msgspec.structs import replace

from calibrant.engine import commands
from calibrant.engine import monitor as engine
from calibrant.engine.records import Flush, Ingest, Tick
from calibrant.engine.report import history, queries
from calibrant.formats.arrow_rows import wrap_arrow_table
from calibrant.formats.header import RowKind
from calibrant.formats.json_rows import decode_json
from calibrant.formats.validation import ParsedRequest, TableValidator
from calibrant.frames import encode_input, join_json_rows
from calibrant.offline.replay import validate_and_apply
from calibrant.report import (
    Answer,
    Block,
    DeviceCalibration,
    FitReport,
    Receipt,
    Report,
    RiskCoverage,
    SegmentReport,
)
from calibrant.settings import validate_monitor_name


class Monitor:
    """A monitor in this process, for notebooks and tests. It stores nothing and sends no webhook.

    It accepts rows as `Client` does, and settings as keywords. An invalid row raises `Invalid` and
    leaves the monitor unchanged. It is not thread-safe.
    """

    def __init__(self, name: str = "monitor", /, **settings: Any) -> None:
        self._engine, _ = commands.create_monitor(
            validate_monitor_name(name), settings, time.time(), use_row_time=True
        )

    def predictions(
        self, data: Any = None, /, *, skip_invalid: bool = False, **columns: Any
    ) -> Receipt:
        return self._ingest_rows(self._parse_rows("predictions", data, columns, skip_invalid))

    def outcomes(
        self, data: Any = None, /, *, skip_invalid: bool = False, **columns: Any
    ) -> Receipt:
        return self._ingest_rows(self._parse_rows("outcomes", data, columns, skip_invalid))

    def answer(self, data: Any = None, /, **columns: Any) -> list[Answer]:
        """Ingest predictions, and return the calibrated answer to each."""
        receipt = self._ingest_rows(self._parse_rows("predictions", data, columns), answer=True)
        return [answer for answer in receipt.get("answers", []) if answer is not None]

    def configure(self, **settings: Any) -> None:
        """Update the given `settings`, and keep the others."""
        self._engine.apply_record(
            commands.build_configure_record(self._engine, settings, time.time(), replace=False)
        )

    def deploy(self, **calibration: Any) -> None:
        self._engine.apply_record(
            commands.build_deploy_record(self._engine, calibration, time.time())
        )

    def fit(
        self,
        data: Any = None,
        /,
        *,
        deploy: bool = False,
        method: str | None = None,
        **columns: Any,
    ) -> FitReport:
        """Fit a calibration on these labelled rows, or else on recent units."""
        has_rows = data is not None or bool(columns)
        rows = self._parse_rows("predictions", data, columns).rows if has_rows else None
        report, record = commands.fit_calibration(self._advance_clock(), rows, time.time(), method)
        if deploy and record:
            validate_and_apply(self._engine, record)
            commands.mark_applied(report, record)
        return report

    def end_events(self) -> None:
        """Close every open event."""
        self._engine.apply_record(Flush(time=time.time()))

    def report(self) -> Report:
        return queries.build_report(self._advance_clock())

    def calibration(self) -> DeviceCalibration:
        """Return the parameters that a device needs to calibrate its own predictions."""
        return queries.build_device_calibration(self._advance_clock())

    def blocks(self, limit: int | None = None) -> list[Block]:
        """Return the score history by block, oldest first."""
        return history.build_history(self._advance_clock(), limit)

    def segments(self, limit: int = 100) -> list[SegmentReport]:
        """Return at most `limit` segment reports, worst first."""
        return queries.build_segment_reports(self._advance_clock(), limit)

    def risk_coverage(self) -> RiskCoverage | None:
        return queries.build_risk_coverage(self._advance_clock())

    def _advance_clock(self) -> engine.Monitor:
        """Process the deadlines that are due, and return the engine."""
        self._engine.apply_record(Tick(time=time.time()))
        return self._engine

    def _parse_rows(
        self, kind: RowKind, data: Any, columns: dict[str, Any], skip_invalid: bool = False
    ) -> ParsedRequest:
        rows = encode_input(data, columns)
        table = (
            decode_json(join_json_rows(rows)) if isinstance(rows, list) else wrap_arrow_table(rows)
        )
        settings, layout = self._engine.settings, self._engine.layout
        validator = TableValidator(kind, settings, layout, skip_invalid=skip_invalid)
        return validator.validate_table(table)

    def _ingest_rows(self, parsed: ParsedRequest, answer: bool = False) -> Receipt:
        request = replace(parsed.request, answer=answer)
        record = Ingest(time=time.time(), rows=parsed.rows, requests=(request,))
        return validate_and_apply(self._engine, record)[0]
