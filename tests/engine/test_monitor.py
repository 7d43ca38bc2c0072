"""Invariants of the monitor state machine, settings changes and idempotent receipts."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.engine import commands
from calibrant.engine.join.idempotency import MAX_DETAIL_BYTES, IdempotencyCache
from calibrant.engine.report import history, queries
from calibrant.errors import Conflict, Invalid
from tests.support.engine import START_TIME, MonitorDriver

PREDICTION_BUILDERS = {
    "binary": lambda x: {"logit": 6 * x[0]},
    "multiclass": lambda x: {"logits": [4 * v for v in x]},
    "gaussian": lambda x: {"mean": x[0], "std": 0.3},
    "quantile": lambda x: {"q_0.05": x[0] - 1, "q_0.5": x[0], "q_0.95": x[0] + 1},
    "interval": lambda x: {"lower": x[0] - 1, "upper": x[0] + 1},
    "point": lambda x: {"point": x[0]},
}


def generate_script(task, rng, min_predictions):
    """Return (kind, rows) pairs: predictions and outcomes with often colliding keys, and waits."""
    class_count = {"binary": 2, "multiclass": 3}.get(task)
    script, prediction_count = [], 0
    while prediction_count < min_predictions:
        kind = rng.choice(["predictions", "outcomes", "wait"], p=[0.6, 0.35, 0.05])
        rows = []
        for _ in range(rng.integers(1, 120) * (kind != "wait")):
            prediction_count += kind == "predictions"
            key_index = max(0, prediction_count + int(rng.integers(-60, 10)))
            keys = {
                "id": key_index,
                "event": key_index // 8,
                "ts": START_TIME - 9_000 + key_index // 2,
            }
            row = {name: key for name, key in keys.items() if rng.random() < 0.4} or {
                "id": key_index
            }
            row |= {"source": key_index % 3, "end": bool(rng.random() < 0.2)}
            if kind == "outcomes" or rng.random() < 0.6:
                row["outcome"] = int(rng.integers(class_count)) if class_count else rng.normal()
            if kind == "predictions":
                row |= PREDICTION_BUILDERS[task](rng.normal(size=3).tolist())
            rows.append(row)
        script.append((kind, rows))
    return script


def run_script(script, config, rng=None):
    """Return every report, answer and alert as JSON. `rng` randomly splits batches and restarts."""
    driver, answers = MonitorDriver(**config), []
    for step, (kind, rows) in enumerate(script):
        if kind == "wait":
            driver.advance_clock(200)
        if step == len(script) // 2 and driver.monitor.task and driver.monitor.task.factor_name:
            driver.deploy_calibration(**{driver.monitor.task.factor_name: 1.5})
        while rows:
            size = int(rng.integers(1, 40)) if rng else len(rows)
            answers += driver.post_rows(rows[:size], kind, answer=kind == "predictions").get(
                "answers", []
            )
            rows = rows[size:]
            if rng and rng.random() < 0.1:
                driver.reload_from_snapshot()
            if rng and rng.random() < 0.1:
                counts = driver.counts
                states = ("scored", "pending", "expired", "late")
                assert counts["predictions"] == sum(counts[state] for state in states)
                assert min(counts.values()) >= 0
    driver.flush()
    monitor = driver.monitor
    reports = (
        queries.build_report(monitor),
        history.build_trend(monitor),
        queries.build_segment_reports(monitor, 9),
        queries.build_risk_coverage(monitor),
    )
    return json.dumps([reports, answers, queries.list_alerts(monitor)], allow_nan=False, indent=1)


@pytest.mark.parametrize("task", PREDICTION_BUILDERS)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**32),
    pooling=st.sampled_from(["mean", "last", "none", "max", "learned"]),
    every=st.sampled_from([None, "10s"]),
    window=st.sampled_from([{"blocks": 6, "size": 7}, {"blocks": 4, "every": "20s"}]),
    outcomes=st.sampled_from([{}, {"max_pending": 25}, {"timeout": "5m", "default": 0}]),
)
def test_results_invariant_to_batching_and_restore(task, seed, pooling, every, window, outcomes):
    if task not in ("binary", "multiclass") and pooling in ("max", "learned"):
        pooling = "mean"
    config = {
        "events": {"pooling": pooling, "every": every},
        "window": window,
        "outcomes": outcomes,
    }
    rng = np.random.default_rng(seed)
    script = generate_script(task, rng, 1_500)
    assert run_script(script, config, rng).splitlines() == run_script(script, config).splitlines()


def test_timeout_frees_every_entry():
    driver = MonitorDriver(outcomes={"timeout": "1h"})
    for kind, rows in generate_script("binary", np.random.default_rng(0), 3_000):
        if rows:
            driver.post_rows(rows, kind)
    driver.advance_clock(3_600)
    gauges = (
        "pending",
        "pending_units",
        "held",
        "event_steps",
        "early_outcomes",
        "events",
        "open_events",
    )
    assert {name: driver.monitor.join.get_counter(name) for name in gauges} == dict.fromkeys(
        gauges, 0
    )


def test_first_rows_determine_task_and_classes():
    driver = MonitorDriver()
    assert (driver.report["task"], driver.report["state"]) == (None, "warming")
    driver.post_rows({"prob_cat": 0.2, "prob_dog": 0.3, "prob_owl": 0.5, "outcome": "owl"})
    assert driver.report["settings"]["classes"] == ["cat", "dog", "owl"]
    with pytest.raises(Invalid):
        driver.post_rows({"point": 1})


def test_put_with_different_settings_conflicts_once_there_is_data():
    driver = MonitorDriver(temperature=2)
    driver.post_rows({"prob": 0.5})
    driver.apply_record(
        commands.build_configure_record(
            driver.monitor, {"temperature": 2}, START_TIME, replace=True
        )
    )
    with pytest.raises(Conflict, match="temperature"):
        commands.build_configure_record(driver.monitor, {}, START_TIME, replace=True)


@pytest.mark.parametrize(
    "change", [{"classes": ["a", "b"]}, {"events": {"pooling": "max"}}, {"segment_by": []}]
)
def test_immutable_setting_change_conflicts_once_there_is_data(change):
    driver = MonitorDriver()
    driver.post_rows({"prob": 0.5})
    with pytest.raises(Conflict):
        driver.patch_settings(**change)


def test_temperature_patch_deploys_and_preserves_other_settings():
    driver = MonitorDriver(alerts={"ece_limit": 0.2})
    driver.post_rows({"prob": 0.9, "outcome": 1})
    driver.patch_settings(temperature=2, alerts={"tolerance": 1.3})
    assert driver.request_answers({"prob": 0.9})[0]["prob"] == pytest.approx(0.75)
    assert driver.total["n"] == 0
    assert driver.report["settings"]["alerts"]["ece_limit"] == 0.2


@pytest.mark.parametrize(
    ("forecast", "before", "after"),
    [
        ({"mean": 0, "std": 1}, ["stale_scale"], ["stale_scale"]),
        ({"q_0.05": -1.6, "q_0.25": -0.7, "q_0.75": 0.7, "q_0.95": 1.6}, ["coverage"], []),
    ],
)
def test_coverage_change_resolves_only_coverage_alerts(forecast, before, after):
    driver = MonitorDriver()
    outcomes = np.random.default_rng(0).normal(0, 3, 6_000).tolist()
    driver.post_rows([{**forecast, "outcome": outcome} for outcome in outcomes])
    assert driver.list_firing_kinds() == before
    driver.patch_settings(coverage=0.5)
    assert driver.list_firing_kinds() == after


def test_idempotent_receipt_survives_restart():
    driver = MonitorDriver()
    receipt = driver.post_rows(
        {"prob": 0.9, "x": 1}, answer=True, idempotency_key="k", digest="body"
    )
    driver.reload_from_snapshot()
    assert driver.monitor.idempotency.get_receipt("k", "body") == receipt
    assert driver.monitor.idempotency.get_receipt("other", "body") is None
    with pytest.raises(Invalid, match="Idempotency-Key"):
        driver.monitor.idempotency.get_receipt("k", "another body")


def test_receipt_keeps_skipped_count_after_details_are_evicted():
    cache = IdempotencyCache()
    counts = {"accepted": 1, "duplicates": 0, "conflicts": 0, "late": 0, "unmatched": 0}
    for key in range(3):
        details = {"ignored_columns": [], "skipped": 2, "answers": ["x" * MAX_DETAIL_BYTES]}
        cache.store_receipt(str(key), "body", counts | details)
    assert cache.get_receipt("0", "body") == counts | {"ignored_columns": [], "skipped": 2}
