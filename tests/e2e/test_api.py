"""The HTTP API of a real server."""

import gzip
import math
import random
import re
import socket
import subprocess
import sys

import pytest
import schemathesis

from tests.support.overconfident import draw_overconfident_rows
from tests.support.server import Server

ROW = {"prob": 0.9, "outcome": 1}
CONFIG = "monitors: {from-file: {classes: [ok, fall], temperature: 1.9}}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("api")
    (directory / "config.yml").write_text(CONFIG)
    with Server(directory / "data", "--config", directory / "config.yml") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture
def monitor_path(request):
    """The path of a monitor that no other test uses."""
    return "/v1/monitors/" + re.sub(r"\W", "-", request.node.name)[-60:].strip("-_")


def assert_problem(reply, status):
    """Assert that `reply` is an RFC 9457 problem document with `status`, and return its body."""
    assert (reply.status_code, reply.json()["status"]) == (status, status), reply.text
    assert reply.headers["content-type"] == "application/problem+json"
    return reply.json()


def test_monitor_create_update_delete(http, monitor_path):
    assert_problem(http.patch(monitor_path, json={}), 404)
    assert http.put(monitor_path, json={"coverage": 0.8}).status_code == 201
    assert http.post(f"{monitor_path}/predictions", json=ROW).json()["accepted"] == 1
    assert http.put(monitor_path, json={"coverage": 0.8}).status_code == 200
    assert_problem(http.put(monitor_path, json={"coverage": 0.7}), 409)
    changed = http.patch(monitor_path, content='{"alerts": {"tolerance": 1.3}}').json()
    settings = changed["settings"]
    assert (settings["coverage"], settings["alerts"]["tolerance"]) == (0.8, 1.3)
    assert changed == http.get(monitor_path).json()
    assert http.delete(monitor_path).status_code == 204
    assert_problem(http.get(monitor_path), 404)


def test_probes_accept_get_and_head(http):
    for path in ("/healthz", "/readyz"):
        assert (http.head(path).status_code, http.get(path).status_code) == (200, 200)


def test_config_file_creates_monitors(http):
    assert http.get("/v1/monitors/from-file").json()["settings"]["temperature"] == 1.9


def test_monitor_list_is_paginated(http):
    for index in range(3):
        http.put(f"/v1/monitors/zz{index}")
    first_page = http.get("/v1/monitors", params={"after": "zz", "limit": 2}).json()
    second_page = http.get("/v1/monitors", params={"after": first_page["next"], "limit": 2}).json()
    listed = [
        (each["name"], each["state"]) for each in first_page["monitors"] + second_page["monitors"]
    ]
    assert listed[:3] == [("zz0", "warming"), ("zz1", "warming"), ("zz2", "warming")]
    assert http.get("/v1/monitors", params={"limit": 1000}).json()["next"] is None


def test_gzipped_csv_with_invalid_row_and_answers(http, monitor_path):
    table = gzip.compress(b"prob,outcome,note\n0.9,1,a\n7,0,b\n0.2,0,c\n")
    options = {
        "content": table,
        "headers": {"content-type": "text/csv", "content-encoding": "gzip"},
    }
    problem = assert_problem(http.post(f"{monitor_path}/predictions", **options), 422)
    assert (problem["row"], problem["column"]) == (1, "prob")
    reply = http.post(f"{monitor_path}/predictions?skip_invalid=true&answer=true", **options).json()
    assert (reply["accepted"], reply["skipped"], reply["ignored_columns"]) == (2, 1, ["note"])
    assert [answer and answer["prob"] for answer in reply["answers"]] == pytest.approx(
        [0.9, None, 0.2]
    )


@pytest.mark.parametrize("value", ["NaN", '"NaN"', "1e999", "true"])
def test_invalid_number_is_rejected_without_state_change(http, monitor_path, value):
    http.post(f"{monitor_path}/predictions", json=ROW)
    before = http.get(monitor_path).json()
    assert_problem(
        http.post(f"{monitor_path}/predictions", content=f'[{{"prob": 1}}, {{"prob": {value}}}]'),
        422,
    )
    assert_problem(http.patch(monitor_path, content=f'{{"temperature": {value}}}'), 422)
    assert http.get(monitor_path).json() == before


def test_request_with_idempotency_key_applies_once(http, monitor_path):
    def post_row(row, key="k"):
        return http.post(f"{monitor_path}/predictions", json=row, headers={"idempotency-key": key})

    assert post_row(ROW).json() == post_row(ROW).json()
    assert_problem(post_row({"prob": 0.1}), 422)
    assert_problem(post_row(ROW, "k" * 257), 422)
    assert http.get(monitor_path).json()["counts"]["predictions"] == 1


def test_flush_closes_open_events(http, monitor_path):
    http.post(f"{monitor_path}/predictions", json={**ROW, "event": "e"})
    assert http.get(monitor_path).json()["counts"]["open_events"] == 1
    assert http.post(f"{monitor_path}/flush").json()["counts"]["scored"] == 1


@pytest.mark.parametrize(
    ("requested_until", "expected_until"),
    [
        ("2999-01-01T12:00:00Z", "2999-01-01T12:00:00Z"),
        ("2999-01-01T12:00:00", "2999-01-01T03:00:00Z"),
        (4_102_444_800, "2100-01-01T00:00:00Z"),
        ("9999-12-31T23:59:59-12:00", "9999-12-31T23:59:59Z"),
        ("2001-01-01T00:00:00Z", None),
        (None, None),
    ],
)
def test_silence_end_time_is_parsed_and_normalized(
    http, monitor_path, requested_until, expected_until
):
    http.put(monitor_path, json={"timezone": "Asia/Tokyo"})
    http.put(f"{monitor_path}/silence", json={"for": "1h"})
    assert (
        http.put(f"{monitor_path}/silence", json={"until": requested_until}).json()[
            "silenced_until"
        ]
        == expected_until
    )
    assert http.delete(f"{monitor_path}/silence").json()["silenced_until"] is None


def test_fit_is_deployed_only_on_request(http, monitor_path):
    http.post(f"{monitor_path}/predictions", json=draw_overconfident_rows())
    fitted = http.post(f"{monitor_path}/calibration/fit").json()
    assert fitted["temperature"] == pytest.approx(3, rel=0.1)
    assert http.get(f"{monitor_path}/calibration").json()["temperature"] == 1
    posted = draw_overconfident_rows(seed=1)
    deployed = http.post(
        f"{monitor_path}/calibration/fit?deploy=true&method=temperature", json=posted
    )
    assert deployed.json()["temperature"] != fitted["temperature"]
    assert (
        http.get(f"{monitor_path}/calibration").json()["temperature"]
        == deployed.json()["temperature"]
    )
    assert {each["status"] for each in http.get(f"{monitor_path}/alerts").json()["alerts"]} == {
        "resolved"
    }


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "expected_detail"),
    [
        ("GET", "/nowhere", None, 404, "/docs"),
        ("GET", "/static/absent.js", None, 404, "/docs"),
        ("GET", "/v1/monitors/absent/blocks", None, 404, "absent"),
        ("POST", "/v1/monitors/m", None, 405, "GET, HEAD, PUT, PATCH, DELETE"),
        ("GET", "/v1/monitors/m/outcomes", None, 405, "POST"),
        ("GET", "/v1/monitors?limit=0", None, 422, "limit"),
        ("PUT", "/v1/monitors/a b", None, 422, "name"),
        ("PUT", "/v1/monitors/m", "[]", 422, "JSON object"),
        ("PUT", "/v1/monitors/m", '{"a":' + "[" * 100_000, 422, "JSON object"),
        ("PUT", "/v1/monitors/m", '{"temprature": 2}', 422, "temprature"),
        ("PUT", "/v1/monitors/from-file/silence", "{}", 422, "until"),
        ("POST", "/v1/monitors/m/predictions?answer=maybe", "{}", 422, "answer"),
        ("POST", "/v1/monitors/m/predictions", bytes(2**24 + 1), 413, "16 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_are_problem_documents(http, method, path, body, status, expected_detail):
    assert (
        expected_detail
        in assert_problem(http.request(method, path, content=body), status)["detail"]
    )


@pytest.mark.parametrize(
    ("raw_request", "status"),
    [(b"nonsense\r\n\r\n", 400), (b"GET / HTTP/1.1\r\nlong: ".ljust(2**19 + 1, b"x"), 431)],
    ids=["not HTTP", "oversized header"],
)
def test_protocol_errors_are_problem_documents(server, raw_request, status):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(raw_request)
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 %d" % status)
    assert b"application/problem+json" in reply


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("GET", {"host": "calibrant.example"}, 403),
        ("GET", {"host": "127.0.0.1.example:80"}, 403),
        ("GET", {"host": "localhost:1"}, 200),
        ("GET", {"host": "[::1]:1"}, 200),
        ("GET", {"sec-fetch-site": "cross-site"}, 200),
        ("PATCH", {"origin": "https://other.example"}, 403),
        ("PATCH", {"origin": "null"}, 403),
        ("PATCH", {"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ("PATCH", {"sec-fetch-site": "cross-site"}, 403),
        ("PATCH", {"host": "localhost:1", "origin": "http://localhost:1"}, 200),
    ],
)
def test_host_and_origin_are_checked_without_tokens(http, method, headers, status):
    assert http.request(method, "/v1/monitors/from-file", headers=headers).status_code == status


def test_cross_origin_ingest_is_rejected(http, monitor_path):
    cross_origin_headers = {"origin": "https://other.example"}
    assert_problem(
        http.post(f"{monitor_path}/predictions", json=ROW, headers=cross_origin_headers), 403
    )
    assert_problem(http.get(monitor_path), 404)


def test_route_label_is_the_path_template(http):
    for index in range(1000):
        http.get(f"/v1/monitors/absent{index}/segments")
    http.get("/absent")
    scrape = http.get("/metrics")
    assert scrape.status_code == 200
    assert not re.search(r'route="[^"]*absent', scrape.text)
    labels = 'method="GET",route="/v1/monitors/{name}/segments",status="404"'
    assert f"calibrant_http_requests_total{{{labels}}} 1000.0" in scrape.text


def test_openapi_example_report_has_firing_alert(http):
    (report,) = http.get("/openapi.json").json()["components"]["schemas"]["Report"]["examples"]
    assert (report["state"], report["alerts"][0]["kind"]) == ("firing", "stale_temperature")


def test_docs_page_loads_only_local_assets(http):
    page = http.get("/docs").text
    files = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert "://" not in page
    assert [http.get(file).status_code for file in files] == [200] * 3


@pytest.mark.parametrize(
    "build_row",
    [
        lambda x: {"logit": 4 * x, "outcome": x + math.sin(99 * x) > 0},
        lambda x: {"logits": [4 * x, 0, -x], "outcome": int(99 * x) % 3},
        lambda x: {"mean": 0, "std": 0.2, "outcome": x},
        lambda x: {"q_0.1": -0.2, "q_0.5": 0, "q_0.9": 0.2, "outcome": x},
        lambda x: {"lower": -0.2, "upper": 0.2, "outcome": x},
        lambda x: {"point": 0, "outcome": x},
    ],
    ids=["binary", "multiclass", "gaussian", "quantile", "interval", "point"],
)
def test_replies_match_openapi_schema_for_each_task(server, http, monitor_path, build_row):
    document = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    rng = random.Random(0)
    rows = [{**build_row(rng.gauss(0, 1)), "source": n % 2} for n in range(2000)]

    def call_and_validate(method, action, **options):
        reply = http.request(method, monitor_path + action, **options).raise_for_status()
        document["/v1/monitors/{name}" + action][method].validate_response(reply)

    for step in (("PUT", ""), ("POST", "/predictions"), ("POST", "/calibration/fit")):
        call_and_validate(*step, json=rows if "POST" in step else {}, params={"answer": True})
        for action in ("", "/blocks", "/segments", "/alerts", "/risk-coverage", "/calibration"):
            call_and_validate("GET", action)
    call_and_validate("PUT", "/calibration", json=http.get(f"{monitor_path}/calibration").json())


def test_schemathesis_finds_no_server_error_or_schema_mismatch(server, tmp_path):
    """The two acceptance checks are excluded, because validity depends on the monitor's task."""
    options = "--max-examples 10 --seed 1 --phases examples,fuzzing --no-color --exclude-checks"
    result = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *(*options.split(), "positive_data_acceptance,negative_data_rejection"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 23" in result.stdout
