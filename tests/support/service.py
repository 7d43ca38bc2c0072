"""Runs a `MonitorService` in the test's event loop, and builds its input."""

import asyncio
import time
from contextlib import asynccontextmanager
from inspect import iscoroutinefunction

import msgspec
import numpy as np

from calibrant.runtime.service import MonitorService, Upload


@asynccontextmanager
async def run_service(location, declarations=None):
    service = MonitorService(location, declarations)
    await service.start()
    try:
        yield service
    finally:
        await service.stop()


def build_upload(rows, **options):
    return Upload(msgspec.json.encode(rows), "application/json", **options)


def simulate_binary_rows(row_count, seed=0, temperature=1.0):
    """Return labelled binary rows from a model that is calibrated at `temperature`."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, row_count)
    outcomes = rng.random(row_count) < 1 / (1 + np.exp(-logits))
    return [
        {
            "ts": 1_700_000_000 + seed * row_count + index,
            "logit": round(logit * temperature, 4),
            "outcome": outcome,
        }
        for index, (logit, outcome) in enumerate(
            zip(logits.tolist(), outcomes.tolist(), strict=True)
        )
    ]


def strip_timestamps(report):
    """Return `report` without the fields that depend on the wall clock."""
    time_dependent = ("id", "started_at", "resolved_at")
    alerts = [
        {k: v for k, v in alert.items() if k not in time_dependent} for alert in report["alerts"]
    ]
    return {**report, "alerts": alerts, "last_scored_at": None}


async def wait_until(condition, timeout_seconds=60):
    """Poll `condition`, a sync or async function, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        result = await condition() if iscoroutinefunction(condition) else condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"condition was false for {timeout_seconds} s"
        await asyncio.sleep(0.02)
