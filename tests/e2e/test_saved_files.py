"""A log as people save it gives the clean log's result by file, by HTTP and from Python."""

import json
import sys
import uuid

import pandas as pd
import pytest

from calibrant import Client, Monitor
from calibrant.cli import main
from tests.support.saved_files import (
    CLEAN_CSV,
    FRAME,
    NESTED_COLUMNS,
    NESTED_ROWS,
    PART_WRITERS,
    build_arrow_tables,
    build_saved_files,
    build_spark_parts,
)
from tests.support.server import Server

SAVED_FILES = build_saved_files()
PYTHON_INPUTS = build_arrow_tables() | {
    "nested-dicts": (NESTED_ROWS, {"columns": NESTED_COLUMNS}),
    "nested-frame": (pd.DataFrame(NESTED_ROWS), {"columns": NESTED_COLUMNS}),
    "uuid-frame": (FRAME.assign(id=FRAME.id.map(uuid.UUID)), {}),
}
BRIER = ((FRAME.prob - FRAME.outcome) ** 2).mean()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as server:
        yield server


def assert_is_clean(report):
    assert report["counts"]["scored"] == len(FRAME)
    assert report["total"]["brier"] == pytest.approx(BRIER)


def assert_server_has_clean_rows(server, name):
    """The clean log repeats every stored row only if its keys are the same."""
    assert_is_clean(server.http.get(f"/v1/monitors/{name}").json())
    receipt = server.http.post(
        f"/v1/monitors/{name}/predictions", content=CLEAN_CSV, headers={"content-type": "text/csv"}
    ).json()
    assert receipt["duplicates"] == len(FRAME)


@pytest.fixture
def replay_path(monkeypatch, capsys):
    def replay_path(path, settings):
        options = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
        monkeypatch.setattr(sys, "argv", ["calibrant", "replay", str(path), "--json", *options])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == 0, output.err
        return json.loads(output.out)

    return replay_path


@pytest.mark.parametrize("name", SAVED_FILES)
def test_saved_file_is_replayed(replay_path, tmp_path, name):
    (path := tmp_path / name).write_bytes(SAVED_FILES[name].content)
    assert_is_clean(replay_path(path, SAVED_FILES[name].settings))


@pytest.mark.parametrize("part_format", PART_WRITERS)
def test_directory_of_parts_is_replayed(replay_path, tmp_path, part_format):
    for name, content in build_spark_parts(PART_WRITERS[part_format]).items():
        (path := tmp_path / "log" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    assert_is_clean(replay_path(tmp_path / "log", {}))


@pytest.mark.parametrize("name", SAVED_FILES)
def test_saved_file_is_posted(server, name):
    content, content_type, settings = SAVED_FILES[name]
    server.http.put(f"/v1/monitors/{name}", json=settings).raise_for_status()
    response = server.http.post(
        f"/v1/monitors/{name}/predictions", content=content, headers={"content-type": content_type}
    )
    assert response.status_code == 200, response.text
    assert_server_has_clean_rows(server, name)


@pytest.mark.parametrize("name", PYTHON_INPUTS)
def test_python_input_is_ingested(server, name):
    data, settings = PYTHON_INPUTS[name]
    monitor = Monitor(**settings)
    monitor.predictions(data)
    assert_is_clean(monitor.report())
    server.http.put(f"/v1/monitors/{name}", json=settings).raise_for_status()
    with Client(name, server.url) as client:
        client.predictions(data)
    assert_server_has_clean_rows(server, name)
