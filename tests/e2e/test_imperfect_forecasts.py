"""Zero spreads, infinite bounds, ties and backlogs, through a real server's API and pages."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from tests.support.imperfect import (
    TASKS,
    compute_issued_coverage,
    get_bounds,
    remove_bounds,
    set_to_zero,
    simulate_forecasts,
)
from tests.support.server import Server

ROW_COUNT = 8_000


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("imperfect")) as server:
        yield server.http
        assert not re.search("Traceback|Warning", server.log)


def post_csv(http, name, columns, kind="predictions"):
    """Post `columns` as pandas writes them, and return the answers."""
    reply = http.post(
        f"/v1/monitors/{name}/{kind}",
        params={"answer": "true"} if kind == "predictions" else {},
        content=pd.DataFrame(columns).to_csv(index=False),
        headers={"content-type": "text/csv"},
    )
    assert reply.status_code == 200, reply.text
    return reply.json().get("answers")


def get_report(http, name):
    """Return the report, after checking that no reply, series or page has NaN or infinity."""
    for path in ("", "/calibration", "/blocks", "/segments", "/risk-coverage"):
        reply = http.get(f"/v1/monitors/{name}{path}").raise_for_status()
        json.dumps(reply.json(), allow_nan=False)
    assert np.isfinite(list(get_series(http, name).values())).all()
    for path in ("/", f"/monitors/{name}"):
        page = http.get(path).raise_for_status().text
        assert not re.search(r"\b(nan|inf|infinity)\b", page, re.IGNORECASE)
    return http.get(f"/v1/monitors/{name}").json()


def get_series(http, name):
    lines = [line for line in http.get("/metrics").text.splitlines() if f'monitor="{name}"' in line]
    return {line.partition("{")[0]: float(line.rpartition(" ")[2]) for line in lines}


def get_page_stats(http, name):
    return dict(re.findall(r"<dt>([^<]*)</dt><dd>([^<]*)</dd>", http.get(f"/monitors/{name}").text))


@pytest.mark.parametrize("task", TASKS)
def test_solar_forecasts_get_coverage_and_alert_in_any_unit(http, task):
    is_day = np.arange(ROW_COUNT) % 24 >= 12
    columns = set_to_zero(simulate_forecasts(task, ROW_COUNT, error_scale=2), ~is_day)
    kilowatts = post_csv(http, f"{task}-kw", columns)
    megawatts = post_csv(http, f"{task}-mw", {k: v / 1000 for k, v in columns.items()})
    assert np.array(get_bounds(megawatts)) * 1000 == pytest.approx(np.array(get_bounds(kilowatts)))
    day_coverage = compute_issued_coverage(np.array(kilowatts)[is_day], columns["outcome"][is_day])
    assert day_coverage == pytest.approx(0.9, abs=0.01)
    for name in (f"{task}-kw", f"{task}-mw"):
        assert [each["direction"] for each in get_report(http, name)["alerts"]] == ["overconfident"]


@pytest.mark.parametrize("task", ["interval", "quantile"])
@pytest.mark.parametrize("share", [0.3, 1])
def test_infinite_bounds_are_scored(http, task, share):
    name, masks = f"{task}-{share}", np.random.default_rng(1).random((2, ROW_COUNT)) < share
    post_csv(http, name, remove_bounds(simulate_forecasts(task, ROW_COUNT), *masks))
    report = get_report(http, name)
    assert report["total"]["n"] == ROW_COUNT
    assert report["total"]["unbounded"] == {"0.9": masks.any(axis=0).sum()}
    assert (report["total"]["width"]["0.9"] is None) == (share == 1)
    assert report["alerts"] == []


def test_missed_zero_std_is_scored(http):
    post_csv(http, "certain", {"mean": [0, 5, 5], "std": [1, 0, 0], "outcome": [0, 5, 8]})
    total = get_report(http, "certain")["total"]
    assert (total["zero_std"], total["mae"]) == (2, 1)
    assert total["nll"] == pytest.approx(np.log(2 * np.pi) / 2)


def test_coverage_on_a_grid_equals_that_of_issued_bounds(http):
    rng = np.random.default_rng(0)
    point = rng.normal(20, 5, ROW_COUNT).round(1)
    outcome = (point + rng.normal(0, 0.3, ROW_COUNT)).round(1)
    answers = post_csv(http, "grid", {"point": point, "outcome": outcome})
    coverage = get_report(http, "grid")["conformal"]["coverage"]
    assert coverage == compute_issued_coverage(answers, outcome) == pytest.approx(0.9, abs=0.01)


def test_backlog_shows_no_coverage_until_live_traffic(http):
    columns = simulate_forecasts("gaussian", ROW_COUNT)
    outcome, ids = columns.pop("outcome"), np.arange(ROW_COUNT)
    post_csv(http, "backlog", columns | {"id": ids})
    post_csv(http, "backlog", {"id": ids, "outcome": outcome}, "outcomes")
    assert get_report(http, "backlog")["conformal"]["coverage"] is None
    assert "calibrant_conformal_coverage_ratio" not in get_series(http, "backlog")
    stats = get_page_stats(http, "backlog")
    assert (stats["Held"], stats["Judged"], stats["Unbounded"]) == ("\N{EN DASH}", "0", "8,000")
    post_csv(http, "backlog", simulate_forecasts("gaussian", 3_000, seed=1))
    coverage = get_series(http, "backlog")["calibrant_conformal_coverage_ratio"]
    assert coverage == pytest.approx(0.9, abs=0.015)
    assert get_page_stats(http, "backlog")["Held"] == f"{coverage:.1%}"


def test_quantiles_use_the_median_and_show_crossed_rows(http):
    names = ("q_0.09999999999999998", "q_0.5", "q_0.9", "outcome")
    post_csv(http, "median", [dict(zip(names, (3, 4, 20, 4), strict=True))])
    assert "Crossed quantiles" not in get_page_stats(http, "median")
    post_csv(http, "median", [dict(zip(names, (4, 3, 20, 4), strict=True))])
    total = get_report(http, "median")["total"]
    assert (total["mae"], total["coverage"]) == (0, {"0.8": 1})
    assert get_page_stats(http, "median")["Crossed quantiles"] == "1"


def test_page_of_a_single_quantile_shows_the_share_below(http):
    post_csv(http, "single", {"q_0.7": [0] * 5, "outcome": [-1, -1, 1, 1, 1]})
    page = http.get("/monitors/single").text
    assert "40.0% of outcomes were at or below the 70% quantile" in page
