"""The replay and fit commands, run through `main`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import brier_score_loss

from calibrant.cli.options import parse_assignments


def test_brier_matches_scikit_learn_and_calibrated_model_exits_0(run_cli, log):
    report = run_cli("replay log.csv --set temperature=2 --json --fail-on-alert")
    expected = brier_score_loss(log.outcome, expit(log.logit / 2))
    assert report["total"]["brier"] == pytest.approx(expected)
    assert (report["name"], report["counts"]["scored"]) == ("log", len(log))


def test_alert_uses_row_time_and_exits_1_only_with_fail_on_alert(run_cli, log):
    output = run_cli("replay log.csv").out
    assert "stale_temperature (warning, firing)" in output
    assert "2023-11-14" in output
    assert run_cli("replay log.csv --fail-on-alert", expected_status=1).out == output


def test_report_invariant_to_row_order_and_file_format(run_cli, log):
    log.sample(frac=1, random_state=0).to_parquet("log.parquet")
    assert run_cli("replay log.parquet --json") == run_cli("replay log.csv --json")


@pytest.mark.parametrize("options", ["", "--delay 3", "--delay 100000"])
def test_interleaved_events_pool_all_steps(run_cli, log, options):
    log["event"] = log.index % 4 + log.index // 20 * 4
    log.to_csv("log.csv", index=False)
    events = log.assign(prob=expit(log.logit)).groupby("event")[["prob", "outcome"]].mean()
    report = run_cli(f"replay log.csv --json {options}".strip())
    assert report["total"]["n"] == len(events)
    expected = brier_score_loss(events.outcome > 0.5, events.prob)
    assert report["total"]["brier"] == pytest.approx(expected)


def test_separate_outcomes_file_gives_same_totals(run_cli, log):
    single_file_report = run_cli("replay log.csv --json")
    log[["ts", "logit"]].to_csv("log.csv", index=False)
    log[["ts", "outcome"]][::-1].to_csv("readings.csv", sep=";")
    assert (
        run_cli("replay log.csv --outcomes readings.csv --json")["total"]
        == single_file_report["total"]
    )


def test_default_outcome_labels_units_without_outcome(run_cli, log):
    single_file_report = run_cli("replay log.csv --json --set temperature=2")
    log.assign(outcome=log.outcome.where(log.outcome == 1)).to_csv("log.csv", index=False)
    command = "replay log.csv --set temperature=2 --set outcomes.default=0"
    report = run_cli(f"{command} --json --set outcomes.max_pending=1000")
    assert (report["total"], report["alerts"]) == (single_file_report["total"], [])
    assert report["settings"]["outcomes"]["max_pending"] == 1000
    assert "could not adapt" in run_cli(command).out


@pytest.mark.parametrize("key", ["id", "event"])
def test_outcomes_without_ts_are_ordered_after_their_predictions(run_cli, log, key):
    log[key] = np.arange(len(log))
    log.to_csv("log.csv", index=False)
    single_file_report = run_cli("replay log.csv --json")
    log.drop(columns="outcome").to_csv("log.csv", index=False)
    labels = pd.concat([log[[key, "outcome"]], pd.DataFrame({key: [-1], "outcome": [1]})])
    labels.sample(frac=1, random_state=0).to_csv("labels.csv", index=False)
    two_file_report = run_cli(
        "replay log.csv --outcomes labels.csv --json --set outcomes.max_pending=1000"
    )
    assert (two_file_report["total"], two_file_report["conformal"]) == (
        single_file_report["total"],
        single_file_report["conformal"],
    )
    assert two_file_report["counts"]["unmatched_outcomes"] == 1


def test_calibration_file_is_fitted_unless_temperature_is_set(run_cli, log):
    fit_report = run_cli("fit log.csv --json")
    assert fit_report["temperature"] == pytest.approx(2, rel=0.1)
    assert json.dumps(fit_report["calibration"]) in run_cli("fit log.csv").out
    for options, temperature in (("", fit_report["temperature"]), (" --set temperature=3", 3)):
        report = run_cli(f"replay log.csv --calibration log.csv --json{options}")
        assert report["settings"]["temperature"] == pytest.approx(temperature, rel=1e-3)


def test_html_option_writes_page(run_cli, log, tmp_path):
    run_cli("replay log.csv --html out.html")
    assert "stale" in (tmp_path / "out.html").read_text()


def test_replay_without_ts_shows_no_dates(run_cli, log):
    log.drop(columns="ts").to_csv("log.csv", index=False)
    report = run_cli("replay log.csv --json")
    assert (report["span"]["to"], report["alerts"][0]["started_at"]) == (None, None)
    assert "1970-" not in json.dumps(report) + run_cli("replay log.csv --html out.html").out
    page = re.sub(r"(?s)<script.*?</script>", "", Path("out.html").read_text())
    assert "Units scored" in page
    assert not re.search(r"1970-|Jan 1970|UTC", page)


def test_replay_prints_fraction_below_a_single_quantile(run_cli):
    Path("log.csv").write_text("q_0.7,outcome\n" + "5,4\n5,4\n5,6\n5,6\n5,6\n" * 20)
    assert re.search(r"outcomes below q_0.7 +40.0% +40.0%", run_cli("replay log.csv").out)


@pytest.mark.parametrize("command", ["replay", "fit"])
@pytest.mark.parametrize(
    ("predictions", "outcomes", "expected_message"),
    [
        (
            "ts,point\n2024-01-31,1\n2024-02-29,2\n",
            "ts,outcome\n2024-01-01,1\n2024-02-01,2\n",
            "no `ts` in --outcomes matched a prediction: the first outcome has "
            "ts 2024-01-01T00:00:00Z, and the first prediction has ts 2024-01-31T00:00:00Z",
        ),
        ("id,source,point\n7,a,1\n", "id,outcome\n7,1\n", "has id '7' with source 'a'"),
        ("id,point\n7,1\n", "event,outcome\n7,1\n", "the first prediction has no event"),
    ],
)
def test_outcomes_that_match_nothing_are_refused(
    run_cli, command, predictions, outcomes, expected_message
):
    Path("log.csv").write_text(predictions)
    Path("labels.csv").write_text(outcomes)
    assert expected_message in run_cli(f"{command} log.csv --outcomes labels.csv", 2).err


@pytest.mark.parametrize("command", ["replay", "fit"])
def test_rows_that_were_not_scored_as_written_are_printed(run_cli, command):
    Path("log.csv").write_text("id,q_0.1,q_0.9\n1,1,2\n1,1,2\n2,3,2\n3,1,2\n3,1,5\n3,1,6\n4,1,2\n")
    Path("labels.csv").write_text("id,outcome\n1,1\n2,1\n3,1\n7,1\n8,1\n9,1\n")
    error = run_cli(f"{command} log.csv --outcomes labels.csv").err
    expected = {"matched no": 3, "conflicts": 2, "repeat": 1, "crossed": 1}
    for words, count in (expected | ({"expired": 1} if command == "fit" else {})).items():
        assert re.search(rf"{words}[^:]*: {count}\b", error), words


def test_row_numbers_whose_times_disagree_are_not_joined(run_cli, log):
    log[["ts", "logit"]].to_csv("log.csv", index_label="id")
    log[["ts", "outcome"]][1:].reset_index(drop=True).to_csv("labels.csv", index_label="id")
    output = run_cli("replay log.csv --outcomes labels.csv")
    assert "7,999; if `id` only numbers the rows, use --set columns.id=null" in output.err
    assert "Nothing was scored" in output.out
    report = run_cli("replay log.csv --outcomes labels.csv --set columns.id=null --json")
    assert report["counts"]["scored"] == 7_999


def test_fit_prints_how_to_deploy_only_a_better_calibration(run_cli, log):
    assert "To deploy" in run_cli("fit log.csv").out
    assert "To deploy" not in run_cli("fit log.csv --set temperature=2").out


def test_fit_prints_outlier_count(run_cli):
    outcome = np.append(np.random.default_rng(0).normal(size=5_000), 85)
    pd.DataFrame({"mean": 0, "std": 1, "outcome": outcome}).to_csv("log.csv", index=False)
    assert "1 outlier" in " ".join(run_cli("fit log.csv").out.split())


def test_invalid_row_is_reported_escaped_or_skipped(run_cli, tmp_path):
    (tmp_path / "bad.csv").write_text("prob,outcome,\x1b[2J\n0.5,1,\n\x1b[2J,0,\n")
    expected_message = "row 1, column 'prob': '\\x1b[2J' is not a number (line 3)\n"
    assert run_cli("replay bad.csv", expected_status=2) == (
        "",
        f"calibrant: bad.csv: {expected_message}",
    )
    output = run_cli("replay bad.csv --skip-invalid")
    assert f"skipped 1, starting with {expected_message}" in output.err
    assert "\x1b" not in output.out + output.err


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("replay missing.csv", "missing.csv: No such file"),
        ("replay /dev/null", "not a regular file"),
        ("replay log.csv --set temperature", "NAME=VALUE"),
        ("replay log.csv --set events=1 --set events.every=5m", "both 'events' and its field"),
        ("replay log.csv --method platt", "--method requires --calibration"),
        ("replay log.csv --set events.poling=max", "events.poling: there is no such setting"),
        ("replay log.csv --set scale=2", "scale"),
        ("fit log.csv --method magic", "method"),
        ("send log.csv --monitor m --url nowhere", "URL"),
    ],
)
def test_usage_error_prints_one_line_and_exits_2(run_cli, log, command, expected_message):
    [line] = run_cli(command, expected_status=2).err.splitlines()
    assert expected_message in line


def test_parse_assignments_builds_nested_patch():
    assignments = [
        "classes=no,007",
        "events.every=5m",
        "events.pooling=max",
        "columns.q_0.5=median",
        "columns.outcome=true",
        "columns.event=null",
    ]
    assert parse_assignments([*assignments, "ts_format=%d/%m/%Y", "alerts.no_data_after=null"]) == {
        "classes": ["no", "007"],
        "events": {"every": "5m", "pooling": "max"},
        "columns": {"q_0.5": "median", "outcome": "true", "event": None},
        "ts_format": "%d/%m/%Y",
        "alerts": {"no_data_after": None},
    }


@pytest.mark.parametrize(
    ("statement", "forbidden_modules"),
    [
        (
            "from calibrant.cli import app; app(['--help'], standalone_mode=False)",
            {"numpy", "pydantic", "httpx", "fastapi", "asyncio", "rich"},
        ),
        ("from calibrant import Client", {"numba", "scipy", "calibrant.engine"}),
    ],
)
def test_help_and_client_do_not_import_heavy_modules(statement, forbidden_modules):
    code = f"{statement}; import sys; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    loaded_modules = output.splitlines()[-1].split()
    assert not forbidden_modules.intersection(loaded_modules)
