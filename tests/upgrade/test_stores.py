"""Stores written by each format's release open whole, and continue as that release did."""

import asyncio
import json
import math
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import nats
import pytest

from calibrant.store.journal import FORMAT
from tests.support.processes import run_calibrant
from tests.support.receiver import Receiver
from tests.support.server import Server
from tests.upgrade import scenario
from tests.upgrade.write_fixtures import index_notices, open_store

#: Fields that depend on the server's clock, for whatever happens after the upgrade.
CLOCK_FIELDS = ("id", "started_at", "resolved_at", "last_scored_at", "last_scored")
#: By a pattern of its path, how far a figure that format 3 redefined may be from the earlier one.
REDEFINED_TOLERANCES = {
    # Coverage leaves out unbounded answers, and is that of the issued bounds on ties.
    r".*conformal[._]coverage": 0.001,
    # That moves the thresholds of `aci`. The median of `quantile` is 0.05 from its midpoint.
    r"\.(quantile|list\.monitors\[7]).*\.(mean_size|interval_score|bias|mae|rmse)": 0.051,
    r"\.(quantile|list\.monitors\[7]).*\.(kept_error|area|risk\[\d+])": 0.003,
    # The interval is computed from a temperature that is fitted without a fixed range.
    r".*\.best_(low|high)": 1e-5,
}
#: Errors of the median and of the midpoint are never averaged, so newer units replace stored ones.
REPLACED_ERRORS = r"\.(quantile|list\.monitors\[7]).*\.(bias|mae|rmse)"


def assert_contains(actual, expected, ignored=(), tolerances=None, path=""):
    """Assert equality, but allow added dict keys, and rounding that differs between CPUs."""
    if isinstance(expected, dict):
        for key in expected.keys() - ignored:
            assert_contains(actual[key], expected[key], ignored, tolerances, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, ignored, tolerances, f"{path}[{index}]")
    elif isinstance(expected, float):
        matches = (value for key, value in (tolerances or {}).items() if re.fullmatch(key, path))
        assert actual == pytest.approx(expected, rel=1e-6, abs=next(matches, 1e-9)), path
    else:
        assert actual == expected, path


def get_open_alert_ids(notices):
    statuses = {notice["data"]["id"]: notice["data"]["status"] for notice in notices}
    return {alert_id for alert_id, status in statuses.items() if status == "firing"}


async def read_stream_formats(url):
    async with await nats.connect(url) as client:
        streams = await client.jetstream().streams_info()
    return {int(stream.config.metadata["format"]) for stream in streams}


def read_formats(directory, nats_flags):
    """Return the formats that a store is marked with."""
    if nats_flags:
        return asyncio.run(read_stream_formats(nats_flags[1]))
    with closing(sqlite3.connect(directory / "journal.sqlite")) as connection:
        return set(connection.execute("PRAGMA user_version").fetchone())


@pytest.mark.parametrize(
    "name", ["sqlite-stopped", "sqlite-crashed", "sqlite-restored", "nats-stopped", "nats-crashed"]
)
def test_store_opens_whole_and_continues(stores, format_version, name, require_program):
    tolerances = REDEFINED_TOLERANCES if format_version < 3 else None
    kind, directory = name.split("-")[0], stores / name
    expected = json.loads((stores / f"{kind}.json").read_text())
    if kind == "nats":
        require_program("nats-server")
    if name == "sqlite-restored":
        assert run_calibrant("restore", stores / "backup", "--data-dir", directory).returncode == 0

    with Receiver() as pager, Receiver() as chat, open_store(directory, kind) as flags:
        config = scenario.write_config(stores / "config", pager, chat)
        with Server(directory, *flags, *config) as server:
            stored = scenario.read_monitors(server.http)
            assert_contains(stored, expected["stored"], tolerances=tolerances)
            assert stored["binary"]["alerts"][0]["action"] == "deploy"
            assert server.http.get("/").status_code == 200

            chat.wait_until(lambda: expected["unsent"].keys() <= index_notices(chat).keys())
            sent = index_notices(chat)
            assert_contains(sent, expected["unsent"])
            assert all("action" in notice["data"] for notice in sent.values())

            assert_contains(scenario.send_after_upgrade(server.http), expected["receipts"])
            server.stop()
            server.start()
            continued = scenario.read_monitors(server.http)
            tolerances = tolerances and {REPLACED_ERRORS: math.inf} | tolerances
            assert_contains(continued, expected["continued"], CLOCK_FIELDS, tolerances)

            for monitor_name in scenario.SETTINGS:
                scenario.call_api(server.http, "DELETE", monitor_name)
            pager.wait_until(lambda: not get_open_alert_ids(expected["paged"] + pager.notices))
            assert "Traceback" not in server.log

        # An older release refuses to start on a store that is marked with a later format.
        assert read_formats(directory, flags) == {FORMAT}


@pytest.mark.parametrize("kind", ["sqlite", "nats"])
def test_backup_and_refused_restore_do_not_mark_the_store(stores, kind, require_program):
    directory = stores / f"{kind}-stopped"
    if kind == "nats":
        require_program("nats-server")
    with open_store(directory, kind) as flags:
        formats, location = read_formats(directory, flags), flags or ("--data-dir", directory)
        assert run_calibrant("backup", stores / "copy", *location).returncode == 0
        assert run_calibrant("restore", stores / "copy", *location).returncode == 2
        assert read_formats(directory, flags) == formats


@pytest.mark.parametrize("detector", ["silent", "delayed", "eager", "discarded"])
def test_paged_incidents_survive_a_change_of_detector(stores, detector):
    """The journal is replayed through a detector that raises other incidents, or none."""
    paged = json.loads((stores / "sqlite.json").read_text())["paged"]
    open_ids = get_open_alert_ids(paged)
    assert len(open_ids) >= 3
    paths = [str(Path(__file__).parent / "other_detector"), os.environ.get("PYTHONPATH", "")]
    env = {"PYTHONPATH": os.pathsep.join(paths), "OTHER_DETECTOR": detector}

    with Receiver() as pager, Receiver() as chat:
        config = scenario.write_config(stores / "config", pager, chat)
        with Server(stores / "sqlite-crashed", *config, env=env) as server:
            replies = scenario.read_monitors(server.http)
            alerts = [alert for name in scenario.SETTINGS for alert in replies[name]["alerts"]]
            statuses = {alert["id"]: alert["status"] for alert in alerts}
            # The extra incident of "eager" opens in the same record as a paged one, so it has that
            # id, and resolves it.
            expected = {"firing", "resolved"} if detector == "eager" else {"firing"}
            assert {statuses[alert_id] for alert_id in open_ids} == expected

            server.stop()
            server.start()
            for name in ("binary", "multiclass", "quantile"):
                scenario.post_rows(server.http, name, 10, 30_000)
            pager.wait_until(lambda: not get_open_alert_ids(paged + pager.notices) & open_ids)
            repeated = [
                notice["data"]["id"] for notice in pager.notices if notice["type"] == "alert.firing"
            ]
            assert not {*repeated} & {notice["data"]["id"] for notice in paged}
            assert f"detector: {detector}" in server.log
            assert "Traceback" not in server.log
