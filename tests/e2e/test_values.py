"""Values as real programs write them give the right result, or a refusal, on every input path."""

import io
import json
import sys
from datetime import timedelta
from functools import reduce
from itertools import count
from operator import getitem

import numpy as np
import pandas as pd
import pytest

from calibrant import Client, Monitor
from calibrant.cli import main
from calibrant.errors import Invalid
from tests.support.server import Server

CONFIG = """
monitors:
  answers: {classes: [no, yes], conformal: {method: aci, step: 5e-3}}
  booleans: {classes: [TRUE, FALSE]}
  log: {columns: {event: null}}
"""
LOG_LINES = "event,prob,outcome|prediction,.9,1|prediction,.2,0|prediction,.6,0"
BERLIN = {"timezone": "Europe/Berlin"}
MONITOR_NAMES = (f"m{number}" for number in count())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("values")
    (directory / "config.yml").write_text(CONFIG)
    with Server(directory / "data", "--config", directory / "config.yml") as server:
        yield server


def to_csv(lines):
    return lines.replace("|", "\n") + "\n"


@pytest.fixture
def replay_files(monkeypatch, capsys, tmp_path):
    def replay_files(settings, predictions, outcomes=None):
        arguments = ["calibrant", "replay", "--json"]
        for name, value in settings.items():
            arguments += ["--set", f"{name}={json.dumps(value)}"]
        for option, name, lines in (([], "log", predictions), (["--outcomes"], "y", outcomes)):
            if lines:
                (tmp_path / f"{name}.csv").write_text(to_csv(lines))
                arguments += [*option, str(tmp_path / f"{name}.csv")]
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        if exit_info.value.code:
            raise Invalid(" ".join(output.err.split()))
        return json.loads(output.out)

    return replay_files


@pytest.fixture
def post_bodies(server):
    def post_bodies(settings, predictions, outcomes=None):
        url = f"/v1/monitors/{next(MONITOR_NAMES)}"
        responses = [server.http.put(url, json=settings)]
        for kind, lines in (("predictions", predictions), ("outcomes", outcomes)):
            if lines:
                options = {"content": to_csv(lines), "headers": {"content-type": "text/csv"}}
                responses.append(server.http.post(f"{url}/{kind}", **options))
        for response in responses:
            if response.status_code == 422:
                raise Invalid(response.json()["detail"])
            response.raise_for_status()
        server.http.post(f"{url}/flush")
        return server.http.get(url).json()

    return post_bodies


def pass_frames(settings, predictions, outcomes=None):
    monitor = Monitor(**settings)
    for ingest, lines in ((monitor.predictions, predictions), (monitor.outcomes, outcomes)):
        if lines:
            ingest(pd.read_csv(io.StringIO(to_csv(lines)), dtype=str, keep_default_na=False))
    monitor.end_events()
    return monitor.report()


@pytest.fixture(params=["file", "http", "python"])
def ingest(request, replay_files, post_bodies):
    """A function of the settings and of CSV lines joined by `|`, which returns the report."""
    return {"file": replay_files, "http": post_bodies, "python": pass_frames}[request.param]


def select_values(report, paths):
    return {path: reduce(getitem, path.split("."), report) for path in paths}


@pytest.mark.parametrize(
    ("settings", "predictions", "brier"),
    [
        ({}, "prob_yes,prob_no,outcome|.7,.3,TRUE|.3,.7,FALSE", 0.09),
        ({}, "prob_yes,prob_no,outcome|.7,.3,1|.3,.7,0", 0.09),
        ({}, "prob_spam,prob_not_spam,outcome|.7,.3,1", 0.09),
        ({}, "prob_ok,prob_fall,outcome|.3,.7,1|.7,.3,0", 0.09),
        ({}, "prob_ok,prob_fall,outcome|.3,.7,0|.7,.3,1", 0.49),
        ({}, "prob_fraud,prob_legit,outcome|.7,.3,1", 0.09),
        ({}, "prob_fraud,prob_legit,outcome|.7,.3,fraud|.3,.7,legit", 0.09),
        ({"classes": ["fraud", "legit"]}, "prob_fraud,prob_legit,outcome|.7,.3,0", 0.09),
        ({"classes": ["yes", "no"]}, "prob_no,prob_yes,outcome|.3,.7,1|.7,.3,false", 0.09),
        ({"classes": ["TRUE", "FALSE"]}, 'probs,outcome|"[.7, .3]",1', 0.09),
        ({"classes": [True, False]}, 'probs,outcome|"[.7, .3]",true', 0.09),
        ({}, "prob,outcome|70%,1|30 %,0", 0.09),
        ({}, "prob,outcome|1.0000001,1|-1e-9,0", 0),
        ({}, "prob,outcome,end|.7,1,2024-03-01 10:00|.3,0,2024-03-01 11:00", 0.09),
        ({"columns": {"point": None}}, "point,prob,outcome|A3,.7,1", 0.09),
        ({"classes": ["None", "mild"]}, "prob,outcome|.3,None|.9,NA", 0.09),
    ],
)
def test_outcomes_are_scored_against_the_intended_class(ingest, settings, predictions, brier):
    assert ingest(settings, predictions)["total"]["brier"] == pytest.approx(brier, abs=1e-9)


@pytest.mark.parametrize(
    ("settings", "predictions", "outcomes", "expected"),
    [
        (
            {},
            "id,prob,outcome|1,.5,NA|2,.5,NaN|3,.5,NULL|4,.5,None|5,.5,#N/A|6,.5,1",
            None,
            {"counts.scored": 1, "counts.pending": 5},
        ),
        (
            {},
            "id,point|1,5|2,5|3,5",
            "id,outcome|1,NA|2,7|3,NaN",
            {"counts.pending": 2, "total.mae": 2},
        ),
        ({}, "event,prob,outcome|NA,.9,1|NULL,.2,0|e1,.6,0|NA,.1,0", None, {"total.n": 4}),
        ({}, "id,prob,outcome|NA,.9,1|NA,.2,0|NULL,.6,0|NULL,.1,0", None, {"total.n": 4}),
        ({}, "source,id,prob|s1,1,.9|NA,2,.2", "id,outcome|2,0", {"counts.scored": 1}),
        ({}, "source,id,prob|EU,1,.9|NA,2,.2", "source,id,outcome|EU,1,1|,2,0", {"total.n": 1}),
        ({}, "id,prob|100000,.9|12000000,.2", "id,outcome|1e+05,1|1.2E7,0", {"counts.scored": 2}),
        ({"columns": {"event": None}}, LOG_LINES, None, {"total.n": 3}),
        ({"columns": {"event": "event"}}, LOG_LINES, None, {"total.n": 1}),
        ({}, "event,prob,outcome" + "|fall,.9,0" * 30 + "|fall,.9,1" * 30, None, {"total.n": 1}),
        (
            {},
            "source,event,prob,outcome"
            + "".join(f"|bed-{n},fall,.2,0|bed-{n},fall,.9,1" for n in range(12)),
            None,
            {"total.n": 12},
        ),
        (
            {},
            "source,event,id,prob" + "".join(f"|s{n % 50},storm,{n},.5" for n in range(500)),
            None,
            {"counts.pending": 500},
        ),
        ({"events": {"pooling": "none"}}, LOG_LINES, None, {"total.n": 3}),
        (
            {},
            "id,prob_fraud,prob_legit|1,.75,.25",
            "id,outcome|1,1",
            {"total.brier": 0.0625},
        ),
        ({}, "source,prob,outcome|a,.9,1|average,.2,0", None, {"total.n": 2}),
        (
            {},
            "q_0.09999999999999998,q_0.9,outcome|1,3,2|1,3,0",
            None,
            {"total.coverage": {"0.8": 0.5}, "total.width": {"0.8": 2}},
        ),
    ],
)
def test_keys_and_missing_values_give_the_right_counts(
    ingest, settings, predictions, outcomes, expected
):
    assert select_values(ingest(settings, predictions, outcomes), expected) == expected


@pytest.mark.parametrize(
    ("settings", "times", "utc_times"),
    [
        ({}, ["1709287200250", "1709290800000"], ["03-01T10:00:00.25", "03-01T11:00"]),
        ({}, ["1709287200000001", "1709290800000000"], ["03-01T10:00:00.000001", "03-01T11:00"]),
        ({}, ["1709287200000001999"], ["03-01T10:00:00.000001"]),
        (BERLIN, ["20240301T100000Z"], ["03-01T10:00"]),
        ({"ts_format": "%Y%m%d%H"}, ["2024030110"], ["03-01T10:00"]),
        (
            BERLIN,
            [f"2024-10-27 {hour:02}:00" for hour in (1, 2, 2, 3)],
            ["10-26T23:00", "10-27T00:00", "10-27T01:00", "10-27T02:00"],
        ),
    ],
)
def test_times_join_with_the_same_instants_in_utc(ingest, settings, times, utc_times):
    predictions = "ts,point" + "".join(f"|{time},{n}" for n, time in enumerate(times))
    outcomes = "ts,outcome" + "".join(f"|2024-{time}Z,{n}" for n, time in enumerate(utc_times))
    total = ingest(settings, predictions, outcomes)["total"]
    assert (total["n"], total["mae"]) == (len(times), 0)


@pytest.mark.parametrize(
    ("settings", "predictions", "message"),
    [
        ({}, "prob_churn,prob_stay,outcome|.9,.1,1|.2,.8,0", "`classes` setting"),
        ({}, "prob_fraud,prob_legit,outcome|.9,.1,0|.2,.8,1", "`classes` setting"),
        ({}, "event,prob,outcome" + ("|payment,.1,0" * 99 + "|payment,.9,1") * 6, "{event: null}"),
        ({}, "prob_1,prob_2,prob_3,prob_4,outcome|.7,.1,.1,.1,0|.1,.7,.1,.1,1", "class indexes"),
        ({}, LOG_LINES, "`columns: {event: null}`"),
        ({}, "event,prob,outcome" + "|checkout,.9,1|checkout,.2,0" * 10, "{event: null}"),
        ({}, "id,prob" + "".join(f"|model-a,.{n}" for n in range(10, 30)), "{id: null}"),
        ({}, "end,prob|Berlin,.5", "{end: null}"),
        ({}, "point,prob|A3,.5", "{point: null}"),
        ({}, "prob,mean,std|.5,3,1", "{mean: null}"),
        ({}, "id,prob|1.23457E+11,.5", "lost digits"),
        ({"ts_format": "%m/%d/%Y"}, "ts,prob|03/01/2024,.5|25/03/2024,.5", "'25/03/2024'"),
        ({}, "ts,prob|2024030110,.5|2024030111,.5", "could be a date or Unix time"),
        ({"ts_format": "%d/%m %H:%M"}, "ts,prob|01/03 10:00,.5", "ts_format: .*no year"),
        ({}, "prob,outcome|NaN,1", "is not a number"),
    ],
)
def test_ambiguous_input_is_refused_with_its_cause(ingest, settings, predictions, message):
    with pytest.raises(Invalid, match=message):
        ingest(settings, predictions)


@pytest.mark.parametrize(
    "lines", ["point;outcome|1.250;950|1.100;980", "point;outcome|1.250;1|950;1|1.100;1"]
)
def test_possible_thousands_separator_is_refused(replay_files, post_bodies, lines):
    for ingest in (replay_files, post_bodies):
        with pytest.raises(Invalid, match="thousands or a decimal"):
            ingest({}, lines)


def test_event_is_switched_off_by_patch_and_by_the_config_file(server):
    rows = [{"event": "prediction", "prob": 0.9, "outcome": 1}] * 3
    server.http.put("/v1/monitors/patched", json={})
    assert server.http.post("/v1/monitors/patched/predictions", json=rows[0]).status_code == 422
    server.http.patch("/v1/monitors/patched", json={"columns": {"event": None}})
    for name in ("patched", "log"):
        server.http.post(f"/v1/monitors/{name}/predictions", json=rows)
        assert server.http.get(f"/v1/monitors/{name}").json()["total"]["n"] == 3


def test_yaml_class_names_and_exponents_are_read_as_written(server):
    settings = server.http.get("/v1/monitors/answers").json()["settings"]
    assert (settings["classes"], settings["conformal"]["step"]) == (["no", "yes"], 0.005)
    server.http.post("/v1/monitors/booleans/predictions", json={"probs": [0.7, 0.3], "outcome": 1})
    assert server.http.get("/v1/monitors/booleans").json()["total"]["brier"] == pytest.approx(0.09)


@pytest.fixture(params=["Monitor", "Client"])
def monitor(request, server):
    if request.param == "Monitor":
        yield Monitor()
    else:
        with Client(next(MONITOR_NAMES), server.url) as client:
            yield client


@pytest.mark.parametrize(
    ("settings", "columns", "expected"),
    [
        (
            {"classes": ["ok", "fall"]},
            {"probs": pd.DataFrame({"fall": [0.7], "ok": [0.3]}), "outcome": "fall"},
            {"total.brier": 0.09},
        ),
        (
            {"classes": ["ok", "fall"], "columns": {"probs": "scores"}},
            {"scores": pd.DataFrame({"fall": [0.7], "ok": [0.3]}), "outcome": "fall"},
            {"total.brier": 0.09},
        ),
        (
            {"classes": ["ok", "fall"]},
            {"probs": pd.DataFrame({"p0": [0.3], "p1": [0.7]}), "outcome": "fall"},
            {"total.brier": 0.09},
        ),
        (
            {"classes": ["ok", "fall"]},
            {"probs": pd.DataFrame({".pred_fall": [0.7], ".pred_ok": [0.3]}), "outcome": "fall"},
            {"total.brier": 0.09},
        ),
        ({}, {"probs": pd.DataFrame({1: [0.7], 0: [0.3]}), "outcome": 1}, {"total.brier": 0.09}),
        ({}, {"probs": {"fall": 0.7, "ok": 0.3}, "outcome": "fall"}, {"total.brier": 0.09}),
        (
            {"classes": ["ok", "fall"]},
            {"prob": [0.7, 0.3], "outcome": np.array([["fall"], ["ok"]])},
            {"total.brier": 0.09},
        ),
        (
            {},
            {"id": [1, 2], "prob": [0.7, 0.9], "outcome": np.ma.array([[1], [0]], mask=[0, 1])},
            {"total.brier": 0.09, "counts.pending": 1},
        ),
        (
            {},
            {"prob": pd.Series([0.7, 0.3]), "outcome": pd.Series([1, 0], index=[7, 0])},
            {"total.brier": 0.09},
        ),
        ({}, {"prob": np.float32([1.0000001]), "outcome": 1}, {"total.brier": 0}),
        ({}, {"id": 1, "prob": 0.3, "outcome": pd.NA}, {"counts.pending": 1}),
    ],
)
def test_python_arguments_are_read_by_name(monitor, settings, columns, expected):
    monitor.configure(**settings)
    monitor.predictions(**columns)
    assert select_values(monitor.report(), expected) == pytest.approx(expected)


def test_series_with_one_index_in_two_orders_are_refused(monitor):
    prob, outcome = pd.Series({"a": 0.9, "b": 0.1}), pd.Series({"b": 0, "a": 1})
    with pytest.raises(Invalid, match="same labels at different positions"):
        monitor.predictions(prob=prob, outcome=outcome)


def test_one_hot_frame_of_outcomes_is_refused(monitor):
    with pytest.raises(Invalid, match="must be one column"):
        monitor.predictions(prob=[0.7], outcome=pd.DataFrame({"ok": [0], "fall": [1]}))


def test_frame_with_yes_first_is_reordered_for_a_monitor_without_classes(monitor):
    monitor.predictions(prob=0.7, outcome=1)
    monitor.predictions(probs=pd.DataFrame({"yes": [0.7], "no": [0.3]}), outcome=1)
    assert monitor.report()["total"]["brier"] == pytest.approx(0.09)


def test_frame_that_names_only_some_classes_is_refused(monitor):
    monitor.configure(classes=["ok", "fall"])
    with pytest.raises(Invalid, match=r"probs\.ok"):
        monitor.answer(probs=pd.DataFrame({"fall": [0.7], "fine": [0.3]}))


@pytest.mark.parametrize("build_index", [pd.date_range, pd.period_range])
def test_unnamed_time_index_is_ts(monitor, build_index):
    monitor.predictions(pd.DataFrame({"point": [1, 2]}, build_index("2024-03-01", periods=2)))
    monitor.outcomes(ts="2024-03-02", outcome=5)
    monitor.end_events()
    assert monitor.report()["total"]["mae"] == 3


def test_fractional_and_timedelta_horizons_name_the_same_segments_in_rows_and_columns():
    monitor = Monitor()
    for horizons in ([0.5, 1.0], pd.to_timedelta(["1h", "30min"])):
        monitor.predictions(point=[1, 1], outcome=2, horizon=horizons)
    for horizon in (0.5, 1, timedelta(hours=1), pd.Timedelta("30min"), np.timedelta64(1, "h")):
        monitor.predictions(point=1, outcome=2, horizon=horizon)
    labels = {entry["segment"]["horizon"] for entry in monitor.segments()}
    assert labels == {"0.5", "1", "PT3600S", "PT1800S"}


@pytest.mark.parametrize("default", [True, 1, "yes"])
def test_default_outcome_names_a_class_as_a_posted_one_does(replay_files, default):
    settings = {"classes": ["yes", "no"], "outcomes.default": default}
    report = replay_files(settings, "id,prob_yes,prob_no|1,.7,.3")
    assert report["total"]["brier"] == pytest.approx(0.09)
