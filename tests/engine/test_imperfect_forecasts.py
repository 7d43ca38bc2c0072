"""Zero spreads, infinite bounds, ties and backlogs, through the in-process `Monitor`."""

import json

import numpy as np
import pytest
from scipy import stats

from calibrant import Monitor
from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.rows import Layout
from calibrant.engine.tasks import build_task
from calibrant.formats.batches import select_rows
from calibrant.settings import Settings
from tests.support.engine import MonitorDriver, build_rows
from tests.support.fitting import answer_rows, interleave_outcomes
from tests.support.imperfect import (
    TASKS,
    compute_issued_coverage,
    get_bounds,
    remove_bounds,
    set_to_zero,
    simulate_forecasts,
)

ROW_COUNT = 12_000
IS_NIGHT = np.arange(ROW_COUNT) % 24 < 12
UNIFORM = np.random.default_rng(7).random((2, ROW_COUNT))
METHODS = ("tracking", "split", "aci")


def answer_columns(columns, **settings):
    """Return a new monitor and its answers, after checking that no reply has NaN or infinity."""
    monitor = Monitor(**settings)
    answers = monitor.answer(columns)
    queries = ("report", "calibration", "blocks", "segments", "risk_coverage")
    json.dumps([answers, *(getattr(monitor, name)() for name in queries)], allow_nan=False)
    return monitor, answers


def list_alerts(monitor):
    return [(alert["kind"], alert["direction"]) for alert in monitor.report()["alerts"]]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", METHODS)
def test_zero_spread_rows_do_not_change_other_answers(task, method):
    columns = simulate_forecasts(task, ROW_COUNT, error_scale=2)
    settings = {"conformal": {"method": method}}
    _, answers = answer_columns(set_to_zero(columns, IS_NIGHT), **settings)
    day_columns = {name: column[~IS_NIGHT] for name, column in columns.items()}
    _, expected = answer_columns(day_columns, **settings)
    answers = np.array(answers)
    assert answers[~IS_NIGHT].tolist() == expected
    assert compute_issued_coverage(expected, day_columns["outcome"]) == pytest.approx(0.9, abs=0.02)
    assert not np.any(get_bounds(answers[IS_NIGHT][9:]))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("error_scale", [0.5, 1, 1.5])
def test_zero_spread_rows_neither_hide_nor_cause_an_alert(task, error_scale):
    monitor, _ = answer_columns(
        set_to_zero(simulate_forecasts(task, ROW_COUNT, error_scale), IS_NIGHT)
    )
    kind = "stale_scale" if task == "gaussian" else "coverage"
    expected = {0.5: [(kind, "underconfident")], 1: [], 1.5: [(kind, "overconfident")]}
    assert list_alerts(monitor) == expected[error_scale]
    (segment,) = monitor.segments()
    if task == "gaussian":
        assert segment["best_scale"] == pytest.approx(error_scale, rel=0.05)
    else:
        day_coverage = 2 * stats.norm.cdf(1.645 / error_scale) - 1
        assert segment["coverage"] == pytest.approx(day_coverage, abs=0.025)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("row_share", "miss_rate", "is_firing"),
    [(0.8, 0.04, False), (0.01, 1, False), (0.3, 0.6, True)],
)
def test_zero_spread_rows_alert_if_their_misses_exceed_tolerance(
    task, row_share, miss_rate, is_firing
):
    is_zero = UNIFORM[0] < row_share
    columns = set_to_zero(simulate_forecasts(task, ROW_COUNT), is_zero)
    columns["outcome"] += is_zero & (UNIFORM[1] < miss_rate)
    monitor, _ = answer_columns(columns)
    assert list_alerts(monitor) == [("coverage", "overconfident")] * is_firing
    for alert in monitor.report()["alerts"]:
        assert "state no uncertainty" in alert["summary"]


@pytest.mark.parametrize("task", TASKS)
def test_results_do_not_depend_on_the_unit(task):
    columns = set_to_zero(simulate_forecasts(task, ROW_COUNT, error_scale=1.5), IS_NIGHT)
    columns["outcome"] += IS_NIGHT * UNIFORM[0]
    if task != "gaussian":
        columns = remove_bounds(columns, False, ~IS_NIGHT & (UNIFORM[1] < 0.3))
    monitor, answers = answer_columns(columns)
    night_answers = np.array(answers)[IS_NIGHT]
    night_coverage = compute_issued_coverage(night_answers, columns["outcome"][IS_NIGHT])
    assert night_coverage == pytest.approx(0.9, abs=0.01)
    for factor in (2.0**-60, 2.0**40):  # powers of 2 scale without rounding
        scaled, scaled_answers = answer_columns({k: v * factor for k, v in columns.items()})
        assert np.array_equal(get_bounds(scaled_answers), np.array(get_bounds(answers)) * factor)
        assert list_alerts(scaled) == list_alerts(monitor) != []


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("error_scale", [0.5, 2])
def test_one_sided_forecasts_get_one_sided_answers_on_target(method, error_scale):
    columns = simulate_forecasts("interval", ROW_COUNT, error_scale)
    columns = remove_bounds(columns, UNIFORM[0] < 0.5, UNIFORM[1] < 0.5)
    monitor, answers = answer_columns(columns, conformal={"method": method})
    lower, upper = get_bounds(answers)
    assert np.isinf(lower[np.isinf(columns["lower"])]).all()
    assert np.isinf(upper[np.isinf(columns["upper"])]).all()
    is_one_sided = np.isinf(columns["lower"]) != np.isinf(columns["upper"])
    assert compute_issued_coverage(
        np.array(answers)[is_one_sided], columns["outcome"][is_one_sided]
    ) == pytest.approx(0.9, abs=0.02)
    report = monitor.report()["conformal"]
    assert report["coverage"] == compute_issued_coverage(answers, columns["outcome"])
    assert report["unbounded"] == (np.isinf(lower) & np.isinf(upper)).sum()
    assert report["mean_size"] == pytest.approx((upper - lower)[np.isfinite(upper - lower)].mean())


@pytest.mark.parametrize("task", ["interval", "quantile"])
@pytest.mark.parametrize(("lower_share", "upper_share"), [(0, 1), (0.5, 0.5), (0.7, 0)])
@pytest.mark.parametrize("error_scale", [0.4, 1, 3])
def test_infinite_bounds_neither_hide_nor_cause_an_alert(
    task, lower_share, upper_share, error_scale
):
    columns = simulate_forecasts(task, ROW_COUNT, error_scale)
    monitor, _ = answer_columns(
        remove_bounds(columns, UNIFORM[0] < lower_share, UNIFORM[1] < upper_share)
    )
    expected = {0.4: ["underconfident"], 1: [], 3: ["overconfident"]}[error_scale]
    assert list_alerts(monitor) == [("coverage", direction) for direction in expected]


def test_degenerate_spreads_do_not_hide_a_prediction_shift():
    columns = simulate_forecasts("interval", ROW_COUNT)
    for column in columns.values():
        column[ROW_COUNT // 2 :] *= 2
    monitor, _ = answer_columns(
        remove_bounds(set_to_zero(columns, IS_NIGHT), UNIFORM[0] < 0.1, False)
    )
    assert [kind for kind, _ in list_alerts(monitor)] == ["prediction_shift"]


def test_scores_leave_out_only_what_is_infinite():
    monitor, _ = answer_columns(
        {"lower": [0, -np.inf, -np.inf], "upper": [2, 1, np.inf], "outcome": [3, 2, 7]}
    )
    total = monitor.report()["total"]
    assert (total["n"], total["mae"], total["bias"]) == (3, 2, 2)
    assert (total["coverage"], total["width"]) == ({"0.9": 1 / 3}, {"0.9": 2})
    assert total["unbounded"] == {"0.9": 2}
    assert total["pinball_by_quantile"] == pytest.approx({"0.05": 0.15, "0.95": 0.95})
    assert monitor.report()["abstention"]["kept_error"] == 2
    assert monitor.risk_coverage()["coverage"] == [1 / 3]


@pytest.mark.parametrize("columns", [("lower", "upper"), ("q_0.1", "q_0.4"), ("q_0.9",)])
def test_forecasts_without_a_finite_bound_have_null_scores(columns):
    bounds = {name: -np.inf if name in ("lower", "q_0.1", "q_0.4") else np.inf for name in columns}
    monitor, answers = answer_columns(
        [bounds | {"outcome": y} for y in range(400)], abstain={"quantile": 0.9}
    )
    report = monitor.report()
    assert answers[-1] == {"lower": None, "upper": None, "abstain": False}
    assert (report["total"]["n"], report["conformal"]["unbounded"]) == (400, 400)
    assert report["total"]["mae"] is report["total"]["pinball"] is None


def test_zero_std_is_left_out_of_only_nll_and_bias():
    monitor, _ = answer_columns({"mean": [0, 5, 5], "std": [2, 0, 0], "outcome": [1, 5, 8]})
    regular, _ = answer_columns({"mean": [0], "std": [2], "outcome": [1]})
    total = monitor.report()["total"]
    assert (total["zero_std"], total["bias"], total["mae"]) == (2, 0.5, 4 / 3)
    assert total["nll"] == pytest.approx(-stats.norm(0, 2).logpdf(1))
    assert total["crps"] == pytest.approx((regular.report()["total"]["crps"] + 3) / 3)
    assert total["coverage"]["0.9"] == 2 / 3


@pytest.mark.parametrize(("unbounded_share", "rate"), [(0.05, 0.1), (0.3, 0.3)])
def test_abstention_quantile_counts_infinite_widths(unbounded_share, rate):
    is_unbounded = UNIFORM[0] < unbounded_share
    columns = remove_bounds(simulate_forecasts("interval", ROW_COUNT), False, is_unbounded)
    monitor, answers = answer_columns(columns, abstain={"quantile": 0.9})
    assert np.array([answer["abstain"] for answer in answers])[is_unbounded][300:].all()
    assert monitor.report()["abstention"]["rate"] == pytest.approx(rate, abs=0.03)


def test_tied_quantiles_of_intermittent_demand_raise_no_alert():
    rng = np.random.default_rng(0)
    rate = rng.choice([0.02, 0.3, 3], ROW_COUNT)
    columns = {f"q_{tau}": stats.poisson.ppf(tau, rate) for tau in (0.05, 0.5, 0.95)}
    monitor, answers = answer_columns(columns | {"outcome": (outcome := rng.poisson(rate))})
    coverage = monitor.report()["conformal"]["coverage"]
    assert coverage == compute_issued_coverage(answers, outcome) >= 0.9
    assert list_alerts(monitor) == []


def test_device_thresholds_reproduce_answers_of_every_kind():
    columns = set_to_zero(simulate_forecasts("interval", ROW_COUNT, 2), IS_NIGHT)
    columns["outcome"] += UNIFORM[0]
    source = np.where(np.arange(ROW_COUNT) < 50, "rare", "common")
    monitor, _ = answer_columns(
        remove_bounds(columns, False, UNIFORM[1] < 0.3) | {"source": source}
    )
    shared = monitor.calibration()["conformal"]
    (own,) = shared["segments"]
    for name, thresholds in (("rare", shared), (own["segment"]["source"], own)):
        answers = monitor.answer(lower=[-1, 0, 0], upper=[1, 0, np.inf], source=name)
        lower, upper = get_bounds(answers)
        zero_spread, margin = thresholds["zero_spread"], thresholds["one_sided_margin"]
        assert lower.tolist() == [thresholds["lower"], zero_spread["lower"], -margin]
        assert upper.tolist() == [thresholds["upper"], zero_spread["upper"], np.inf]


def test_calibration_set_seeds_every_kind_of_threshold():
    monitor = Monitor()
    columns = set_to_zero(simulate_forecasts("interval", ROW_COUNT), IS_NIGHT)
    monitor.fit(remove_bounds(columns, UNIFORM[0] < 0.2, False), deploy=True)
    lower, upper = get_bounds(monitor.answer(lower=[0, -1, -np.inf], upper=[0, 1, 0]))
    assert lower == pytest.approx([0, -1, -np.inf], abs=0.05)
    assert upper == pytest.approx([0, 1, 0], abs=0.05)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("task", ["point", *TASKS])
def test_coverage_on_a_grid_equals_that_of_issued_bounds(task, method):
    columns = simulate_forecasts("gaussian" if task == "point" else task, 4_000)
    columns = {name: np.round(column / 100, 1) for name, column in columns.items()}
    if task == "point":
        columns = {"point": columns["mean"], "outcome": columns["outcome"]}
    monitor, answers = answer_columns(columns, conformal={"method": method})
    coverage = compute_issued_coverage(answers, columns["outcome"])
    assert monitor.report()["conformal"]["coverage"] == coverage > 0.88
    assert monitor.segments()[0]["conformal_coverage"] == coverage


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("temperature", [1, 1.7])
def test_coverage_of_tied_sets_equals_that_of_issued_sets(method, temperature):
    rng = np.random.default_rng(0)
    probs = rng.multinomial(10, [0.6, 0.3, 0.1], 3_000) / 10
    outcome = rng.multinomial(1, probs).argmax(axis=1)
    monitor = Monitor(conformal={"method": method}, temperature=temperature)
    answers = []
    for ids in np.split(np.arange(3_000), 30):
        min_prob = monitor.calibration().get("conformal", {}).get("min_prob", 0)
        answers += monitor.answer(probs=probs[ids], id=ids)
        monitor.outcomes(id=ids, outcome=outcome[ids])
        for answer in answers[-100:]:
            p = np.maximum(answer["probs"], 1e-6)  # clipped and normalised, as a device does
            assert answer["set"] == np.flatnonzero(p / p.sum() >= min_prob).tolist()
    is_covered = [y in answer["set"] for y, answer in zip(outcome, answers, strict=True)]
    report = monitor.report()["conformal"]
    assert (report["unbounded"], report["coverage"]) == (100, np.mean(is_covered[100:]))


@pytest.mark.parametrize("column", ["point", "prob"])
def test_backlog_is_left_out_of_conformal_coverage(column):
    values, outcome = UNIFORM[0], (UNIFORM[1] < UNIFORM[0]).astype(int)
    monitor, (backlog, live) = Monitor(), np.split(np.arange(ROW_COUNT), [9_000])
    monitor.predictions({column: values[backlog], "id": backlog})
    monitor.outcomes(id=backlog, outcome=outcome[backlog])
    report = monitor.report()["conformal"]
    assert (report["n"], report["unbounded"]) == (9_000, 9_000)
    assert report["coverage"] is report["mean_size"] is None
    assert monitor.segments()[0]["conformal_coverage"] is None
    monitor.predictions({column: values[live], "outcome": outcome[live]})
    coverage = monitor.report()["conformal"]["coverage"]
    assert monitor.segments()[0]["conformal_coverage"] == coverage == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    ("quantiles", "median"),
    [
        ({0.1: 3, 0.5: 4, 0.9: 20}, 4),
        ({0.1: -np.inf, 0.5: 4, 0.9: np.inf}, 4),
        ({0.05: 0, 0.25: 3, 0.75: 7, 0.95: 90}, 5),
        ({0.4: 3, 0.9: 8}, 4),
        ({0.7: 3, 0.9: 8}, 3),
        ({0.5: 3, 0.9: 8}, 3),
    ],
)
def test_errors_of_quantiles_are_of_the_median_at_any_coverage(quantiles, median):
    monitor, row = Monitor(), {f"q_{tau}": [value] for tau, value in quantiles.items()}
    for coverage in (0.9, 0.5):
        monitor.configure(coverage=coverage)
        monitor.predictions(row | {"outcome": [4]})
    total, error = monitor.report()["total"], 4 - median
    assert (total["bias"], total["mae"], total["rmse"]) == pytest.approx((error, *[abs(error)] * 2))


def test_stored_levels_with_rounding_error_form_an_interval():
    task = build_task(Layout("quantile", 3, (1 - 0.9, 0.7 - 0.2, 0.9)), Settings())
    assert task.intervals == {0.8: (0, 2)}
    forecast = task.compute_forecast(np.array([[-np.inf, 4, 20]]), None, None, Calibration())
    assert forecast.centre.tolist() == [4]


@pytest.mark.parametrize("method", METHODS)
def test_mixed_kinds_are_invariant_to_batching_and_restore(method):
    count, rng = 3_000, np.random.default_rng(3)
    columns = set_to_zero(simulate_forecasts("interval", count, 2), rng.random(count) < 0.3)
    columns = remove_bounds(columns, *(rng.random((2, count)) < 0.2))
    columns |= {"id": np.arange(count), "source": rng.integers(4, size=count)}
    outcome = columns.pop("outcome") + (rng.random(count) < 0.5)
    whole, split = (
        MonitorDriver(conformal={"method": method}, abstain={"quantile": 0.5}) for _ in range(2)
    )
    predictions = [
        row | {name: str(row[name]) for name in ("lower", "upper")}  # JSON has no infinity
        for row in build_rows(**columns)
    ]
    outcomes = build_rows(id=columns["id"], source=columns["source"], outcome=outcome)
    rows = interleave_outcomes(whole, predictions, outcomes, rng.uniform(0, 100, count))
    answers = []
    for indexes in np.split(np.arange(2 * count), np.unique(rng.integers(1, 2 * count, 15))):
        answers += answer_rows(split, select_rows(rows, indexes))
        split.reload_from_snapshot()
    assert answers == answer_rows(whole, rows)
    assert split.report == whole.report
