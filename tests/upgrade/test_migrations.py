import json

import numpy as np
import pytest

from calibrant.engine.alert.advice import build_finding
from calibrant.engine.detect.signals import (
    Distortion,
    ForecastBias,
    HighEce,
    MissingInput,
    PredictionShift,
    Signal,
)
from calibrant.engine.monitor import Monitor
from calibrant.engine.report import queries
from calibrant.store import migrations
from calibrant.store.journal import FORMAT
from calibrant.store.migrations.alerts import upgrade_alert_1, upgrade_fingerprint_1
from calibrant.store.migrations.fields import rename_fields
from tests.support.engine import MonitorDriver, restore_snapshot
from tests.upgrade import scenario
from tests.upgrade.layout import LAYOUT_PATH, describe_layout


@pytest.fixture
def driver():
    driver = MonitorDriver()
    driver.post_rows(scenario.simulate_rows("binary", 0, 2_000, factor=4))
    return driver


def replace_fields(state, select_names):
    """Copy `state`, giving each struct array the fields that `select_names(names)` returns."""
    if isinstance(state, dict):
        return {key: replace_fields(value, select_names) for key, value in state.items()}
    if not (isinstance(state, np.ndarray) and state.dtype.names):
        return state
    names = select_names(state.dtype.names)
    copy = np.zeros(state.shape, [(name, state.dtype[name]) for name in names])
    for name in names:
        copy[name] = state[name]
    return copy


def test_stored_layout_is_that_of_its_format():
    assert describe_layout() == json.loads(LAYOUT_PATH.read_text()), (
        "a change to what is stored needs a new format and a migration: see docs/architecture.md"
    )


def test_every_earlier_schema_version_has_a_step(driver):
    expected = {
        (name, version)
        for name, state in driver.monitor.dump_state().items()
        for version in range(1, state["schema_version"])
    }
    assert migrations.STEPS.keys() == expected


def test_struct_fields_load_by_name_in_any_order(driver):
    reordered = replace_fields(driver.monitor.dump_state(), lambda names: names[::-1])
    assert queries.build_report(restore_snapshot(reordered)) == driver.report


def test_missing_struct_field_is_an_error(driver):
    state = driver.monitor.dump_state()
    state["join"] = replace_fields(state["join"], lambda names: names[1:])
    with pytest.raises(ValueError, match="a stored array has the fields"):
        restore_snapshot(state)


def test_unknown_schema_version_is_an_error(driver):
    state = driver.monitor.dump_state()
    state["join"]["schema_version"] = 99
    with pytest.raises(ValueError, match="part 'join' has schema version 99"):
        restore_snapshot(state)


def test_only_a_drift_detector_may_be_missing(driver):
    state = driver.monitor.dump_state()
    del state["cusum"], state["shift"]
    assert queries.build_report(Monitor.from_state(state)) == driver.report
    del state["scores"]
    with pytest.raises(KeyError, match="scores"):
        Monitor.from_state(state)


def test_steps_run_in_order_of_version(monkeypatch):
    monkeypatch.setitem(migrations.STEPS, ("part", 1), lambda state: {"b": state["a"] + 1})
    monkeypatch.setitem(migrations.STEPS, ("part", 2), lambda state: {"c": state["b"] * 10})
    upgraded = migrations.upgrade_snapshot({"part": {"schema_version": 1, "a": 1}}, FORMAT)
    assert upgraded == {"part": {"schema_version": 3, "c": 20}}


def test_rename_fields_reaches_nested_structs_without_copying():
    array = np.array([(1, (2.0, 3.0))], np.dtype([("a", "u1"), ("b", "f8,f8")], align=True))
    renames = {"old": "new", "old.a": "b", "old.b": "a", "old.b.f1": "last"}
    renamed = rename_fields({"old": array, "kept": 4}, renames)
    assert (renamed["new"]["b"], renamed["new"]["a"]["last"], renamed["kept"]) == (1, 3.0, 4)
    assert np.shares_memory(renamed["new"], array)
    with pytest.raises(KeyError, match="absent"):
        rename_fields({"old": array}, {"old.absent": "x"})


@pytest.mark.parametrize(
    ("kind", "overall", "summary", "action"),
    [
        (
            "stale_scale",
            True,
            "The model is overconfident: deploy scale 2 in place of 1.",
            "deploy",
        ),
        (
            "stale_scale",
            False,
            "The model is overconfident on source a: deploy b: inspect",
            "inspect",
        ),
        ("bias", True, "..no scale fixes this: check the inputs, or retrain the model.", "retrain"),
        ("stale_scale", True, "..underconfident, with too few errors to fit a scale on", "wait"),
        ("unscored", True, "Predictions go unscored: steps arrive after their event", "configure"),
    ],
)
def test_format_1_alert_gets_its_action(kind, overall, summary, action):
    assert (
        upgrade_alert_1({"kind": kind, "overall": overall, "summary": summary})["action"] == action
    )


@pytest.mark.parametrize(
    ("stored", "signal"),
    [
        (
            "1 2 3 , and no scale fixes this: check the model's inputs, or retrain the model",
            Signal("bias", ForecastBias(is_too_low=False, mean_residual=-1), segments=(1, 0)),
        ),
        (
            "0 0 0 , and no temperature fixes this: check the model's inputs and the labels, "
            "then fit an isotonic calibration",
            Signal("high_ece", Distortion(is_top_overconfident=True)),
        ),
        (
            ": read the reliability diagram, and fit the calibration again",
            Signal("high_ece", HighEce(ece=0.2, limit=0.1)),
        ),
        (
            "less confident",
            Signal(
                "prediction_shift", PredictionShift(is_confidence=True, baseline=1, current=0.5)
            ),
        ),
        (
            "No outcomes have arrived for 1h: check what sends them.",
            Signal("no_data", MissingInput(streams=("outcomes",), timeout=3_600)),
        ),
    ],
)
def test_format_1_fingerprint_equals_that_of_the_same_signal(driver, stored, signal):
    finding = build_finding(signal, driver.monitor.join.segments)
    alert = {"kind": signal.kind, "direction": finding.direction}
    assert upgrade_fingerprint_1(stored, alert) == finding.fingerprint
