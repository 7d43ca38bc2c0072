"""HTTP conformance, connection limits and shutdown on a real server."""

import json
import resource
import subprocess
from contextlib import ExitStack

import pytest

from calibrant.server.throttle import MAX_FAILURE_BURST
from loadtest.shutdown import run_restarts
from tests.server.sockets import RawConnection, build_head
from tests.support.server import Server

TOKEN = "a-token-of-sufficient-length"
AUTHORIZATION = f"authorization: Bearer {TOKEN}"
ROW = {"prob": 0.9, "outcome": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("http"), env={"CALIBRANT_ADMIN_TOKEN": TOKEN}) as server:
        yield server
        assert "Traceback" not in server.log


def test_curl_with_http2_keeps_its_body(server, require_program):
    command = [require_program("curl"), "-s", "--noproxy", "*", "--http2", "-H", AUTHORIZATION]
    command += ["-X", "PUT", "-d", '{"coverage": 0.8}', f"{server.url}/v1/monitors/curl"]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert report["settings"]["coverage"] == 0.8


@pytest.mark.parametrize(
    ("path", "allowed_methods"),
    [
        ("/v1/monitors/m", "GET, HEAD, PUT, PATCH, DELETE"),
        ("/v1/monitors/m/flush", "POST"),
        ("/v1/monitors/m/predictions", "POST"),
        ("/healthz", "GET, HEAD"),
        ("/static/plotly.min.js", "GET, HEAD"),
    ],
)
def test_allow_lists_head_with_get(server, path, allowed_methods):
    response = server.http.options(path)
    assert (response.status_code, response.headers["allow"]) == (405, allowed_methods)


def test_head_has_the_headers_of_get_and_is_counted_under_its_route(server):
    for path in ("/healthz", "/readyz", "/v1/monitors"):
        head, get = server.http.head(path), server.http.get(path)
        assert (head.content, head.headers["content-length"]) == (b"", str(len(get.content)))
        series = f'calibrant_http_requests_total{{method="HEAD",route="{path}",status="200"}} 1'
        assert series in server.http.get("/metrics").text


def test_refused_expect_request_gets_no_100_and_closes(server):
    lines = (AUTHORIZATION, "expect: 100-continue")
    head = build_head("POST /v1/monitors/m/predictions", *lines, length=2**30)
    with RawConnection(server.port, head) as connection:
        assert connection.read_response().status == 413
        assert connection.read_response() is None


def test_sign_in_form_shares_the_limit_on_failed_attempts(server):
    def sign_in(token):
        return server.http.post("/login", data={"token": token})

    assert {sign_in("guess").status_code for _ in range(MAX_FAILURE_BURST)} == {403}
    refusal = next(r for r in map(sign_in, ["guess"] * 50) if r.status_code != 403)
    assert (refusal.status_code, refusal.headers["connection"]) == (429, "close")
    assert "retry-after" in refusal.headers
    assert sign_in(TOKEN).status_code == 303
    assert server.http.get("/v1/monitors").status_code == 200


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="requires Linux")
def test_1100_stalled_connections_do_not_exhaust_1024_descriptors(server):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    head = build_head("POST /v1/monitors/m/predictions", AUTHORIZATION, length=2**24)
    stalled_requests = (b"", head[:20], head, head + bytes(100_000))
    with ExitStack() as stack:
        for index in range(1100):
            stack.enter_context(RawConnection(server.port, stalled_requests[index % 4]))
        rows = json.dumps([ROW] * 20_000).encode()
        post = build_head("POST /v1/monitors/new/predictions", AUTHORIZATION, length=len(rows))
        connection = stack.enter_context(RawConnection(server.port, post + rows))
        assert json.loads(connection.read_response().body)["accepted"] == 20_000
        connection.send_bytes(build_head("GET /static/plotly.min.js"))
        assert len(connection.read_response().body) > 2**20


def test_restarts_under_load_lose_and_double_no_row(tmp_path):
    results = run_restarts(tmp_path, restart_count=2)
    assert results["rows sent"] > 0
    assert {name: count for name, count in results.items() if "failed" in name and count} == {}
