"""Helpers that apply a calibration set, or predictions and delayed outcomes in one record."""

import msgspec
import numpy as np

from calibrant import formats
from calibrant.engine import commands
from calibrant.engine.records import Ingest, Request
from calibrant.formats.batches import concatenate_rows, select_rows


def parse_rows(driver, rows, kind="predictions"):
    return formats.decode_request(
        msgspec.json.encode(rows),
        content_type="application/json",
        kind=kind,
        settings=driver.monitor.settings,
        layout=driver.monitor.layout,
    ).rows


def fit_and_deploy(driver, rows, method=None):
    """Fit on labelled rows, deploy the result if there is one, and return the report."""
    report, record = commands.fit_calibration(
        driver.monitor, parse_rows(driver, rows), driver.now, method
    )
    if record:
        driver.apply_record(record)
    return report


def interleave_outcomes(driver, predictions, outcomes, delay):
    """Return `Rows` in which each outcome follows its prediction by `delay` predictions."""
    indexes = np.arange(len(predictions))
    rows = concatenate_rows(
        [parse_rows(driver, predictions), parse_rows(driver, outcomes, "outcomes")]
    )
    return select_rows(rows, np.argsort(np.r_[indexes, indexes + delay + 0.5]))


def answer_rows(driver, rows):
    record = Ingest(
        time=driver.now, rows=rows, requests=(Request(row_count=len(rows), answer=True),)
    )
    return [answer for answer in driver.apply_record(record)[0]["answers"] if answer]
