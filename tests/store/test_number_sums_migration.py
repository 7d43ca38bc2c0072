"""Sums in the columns of formats 1 and 2, whose errors were of an interval's midpoint."""

import numpy as np
import pytest

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.rows import Layout
from calibrant.engine.tasks import build_task
from calibrant.engine.units import TRANSITION
from calibrant.settings import Settings
from calibrant.store.migrations.number_sums import upgrade_number_sums_2


@pytest.mark.parametrize(
    ("quantiles", "expected_mae"),
    [({0.1: 3, 0.5: 4, 0.9: 20}, 1), ({0.1: 3, 0.9: 20}, (7.5 + 7.5 + 6.5) / 3)],
)
def test_stored_errors_are_kept_but_never_averaged_with_another_centre(quantiles, expected_mae):
    task = build_task(Layout("quantile", len(quantiles), tuple(quantiles)), Settings())
    # Two units with the outcome 4, whose interval has the midpoint 11.5 and the width 17.
    stored = np.array([[2, -15, 15, 112.5, 0, 0, 0, 2, 34, *[2, 3] * len(quantiles)]])
    histories = {name: {"sums": stored} for name in ("total_history", "lifetime_history")}
    state = {"blocks": {"sums": stored, "evicted_sums": stored[0], **histories}}
    sums = upgrade_number_sums_2(state)["blocks"]["sums"]
    scores = task.compute_scores(sums[0], sums, include_tables=False)
    assert (scores["bias"], scores["mae"], scores["rmse"]) == (-7.5, 7.5, 7.5)
    assert (scores["width"], scores["pinball"]) == ({"0.8": 17}, 1.5)

    transitions = np.zeros(1, TRANSITION)
    transitions["outcome"] = 5
    values = np.array([list(quantiles.values())], float)
    forecast = task.compute_forecast(values, None, transitions["outcome"], Calibration())
    task.accumulate_sums(forecast, transitions, np.zeros(1, np.int32), sums)
    scores = task.compute_scores(sums[0], sums, include_tables=False)
    assert (scores["n"], scores["mae"]) == (3, pytest.approx(expected_mae))
