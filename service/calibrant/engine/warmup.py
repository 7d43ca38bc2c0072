"""Compiling the kernels before the first request."""

from importlib import import_module

import numpy as np

from calibrant.engine import commands
from calibrant.engine.records import Flush, Ingest, Request
from calibrant.engine.report import queries
from calibrant.engine.rows import Layout, Rows, Text

_ROW_COUNT = 1_200


def warm_up() -> None:
    """Run each kind of task once, which compiles its kernels or loads them from the cache."""
    import_module("river.drift")
    ramp, steps = np.linspace(-2, 2, _ROW_COUNT), np.arange(_ROW_COUNT, dtype=np.float64)
    letters = np.resize(np.frombuffer(b"abcde", np.uint8), _ROW_COUNT)
    sources = Text(np.arange(_ROW_COUNT + 1, dtype=np.int32), letters)
    for layout, columns, outcome in (
        (Layout("binary", 1), [ramp], steps % 2),
        (Layout("multiclass", 3), [ramp, -ramp, 0 * ramp], steps % 3),
        (Layout("gaussian", 2), [ramp, ramp + 3], -ramp),
        (Layout("quantile", 2, (0.05, 0.95)), [ramp, ramp + 3], -ramp),
    ):
        outcome[-2] = np.nan  # the last unit is then held
        rows = Rows(
            layout=layout,
            values=np.column_stack(columns),
            is_logit=np.full(_ROW_COUNT, layout.class_count > 0),
            outcome=outcome,
            ts=steps,
            end=np.zeros(_ROW_COUNT, np.bool_),
            source=sources,
        )
        monitor, _ = commands.create_monitor("warm-up", {"window": {"blocks": 5}}, 0.0)
        request = Request(row_count=_ROW_COUNT, answer=True, idempotency_key="key")
        monitor.apply_record(Ingest(time=0.0, rows=rows, requests=(request,)))
        queries.build_summary(monitor)
        monitor.apply_record(Flush(time=0.0))
        monitor.idempotency.get_receipt("key", "")
        queries.build_report(monitor)
        queries.build_device_calibration(monitor)
        factor_name = monitor.task and monitor.task.factor_name
        calibration = {factor_name: 2.0} if factor_name else {}
        monitor.apply_record(commands.build_deploy_record(monitor, calibration, 0.0))
