"""Crossed quantiles, infinite bounds and a std of 0 in the join."""

import math

import numpy as np
import pytest

from calibrant.engine.join.calibration_set import pool_calibration_set
from calibrant.engine.join.segments import Segments
from calibrant.engine.rows import Layout, Rows, Text
from calibrant.engine.tasks import build_task
from calibrant.settings import Settings
from tests.support.engine import MonitorDriver

QUANTILES = Layout("quantile", 3, (0.1, 0.5, 0.9))
CROSSED = {"q_0.1": 4, "q_0.5": 3, "q_0.9": 9, "outcome": 4}
SORTED = {"q_0.1": 3, "q_0.5": 4, "q_0.9": 9, "outcome": 4}


def build_columns(layout, values, **keys):
    """Return `Rows` with outcome 1. Each of `keys` is a string with one character for each row."""
    row_count = len(values)
    offsets = np.arange(row_count + 1, dtype=np.int32)
    return Rows(
        layout=layout,
        values=np.array(values, np.float64),
        is_logit=np.zeros(row_count, np.bool_),
        outcome=np.ones(row_count),
        ts=np.full(row_count, np.nan),
        end=np.zeros(row_count, np.bool_),
        **{
            name: Text(offsets, np.array([*text.encode()], np.uint8)) for name, text in keys.items()
        },
    )


def pool_rows(rows, **settings):
    settings = Settings.parse_mapping(settings)
    task = build_task(rows.layout, settings)
    return pool_calibration_set(task, settings, rows, Segments()).values.tolist()


def test_crossed_quantiles_score_as_sorted_and_are_counted_once():
    crossed, clean = MonitorDriver(), MonitorDriver()
    crossed.post_rows([CROSSED | {"id": 1}, SORTED | {"id": 2}, CROSSED | {"id": 1}])
    clean.post_rows([SORTED | {"id": 1}, SORTED | {"id": 2}, SORTED | {"id": 1}])
    assert crossed.total == clean.total
    assert (clean.counts["crossed"], crossed.counts) == (0, clean.counts | {"crossed": 1})


def test_steps_are_sorted_before_pooling_without_modifying_input():
    rows = build_columns(QUANTILES, [[3, 2, 1], [1, 2, 7]], event="ee")
    assert pool_rows(rows) == [[1, 2, 5]]
    assert rows.values[0].tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("layout", "values", "expected"),
    [
        (QUANTILES, [[-math.inf, 1, 2], [0, 3, math.inf]], [-math.inf, 2, math.inf]),
        (Layout("gaussian", 2), [[1, 0], [3, 0]], [2, 0]),
    ],
)
def test_pooling_keeps_infinite_bounds_and_zero_std(layout, values, expected):
    assert pool_rows(build_columns(layout, values, event="ee")) == [expected]


def test_repeated_id_with_infinite_bounds_compares_finite_values():
    values = [[-math.inf, median, math.inf] for median in (1, 1, 2)]
    join = MonitorDriver().monitor.join
    join.apply_settings(Settings(), build_task(QUANTILES, Settings()))
    list(join.process_rows(build_columns(QUANTILES, values, id="aaa"), time=0, uptime=0))
    assert (join.get_counter("duplicates"), join.get_counter("conflicts")) == (1, 1)
