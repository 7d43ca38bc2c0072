"""`Idempotency-Key` and `Content-Encoding` on every write."""

import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server
from tests.support.service import simulate_binary_rows

ROWS = simulate_binary_rows(2_000, temperature=3)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as server:
        yield server


def send_write(server, method, path, key, body=None):
    url, headers = f"/v1/monitors/{path}", {"idempotency-key": key}
    return server.http.request(method, url, json=body, headers=headers)


def compress_json(value, file_name=""):
    with gzip.GzipFile(file_name, "wb", fileobj=(buffer := io.BytesIO())) as file:
        file.write(json.dumps(value).encode())
    return buffer.getvalue()


def test_repeated_writes_change_nothing_after_a_crash(server):
    writes = [
        ("PUT", "old", "put", {}),
        ("DELETE", "old", "delete"),
        ("PUT", "m", "put", {"coverage": 0.8}),
        ("PATCH", "m", "patch", {"coverage": 0.7}),
        ("PUT", "m/calibration", "deploy", {"temperature": 1.5}),
        ("POST", "m/calibration/fit?deploy=true", "fit", ROWS),
        ("POST", "m/flush", "flush"),
        ("DELETE", "m/silence", "unsilence"),
        ("PUT", "m/silence", "silence", {"for": "1h"}),
    ]
    first_replies = [send_write(server, *write) for write in writes]
    assert [reply.status_code for reply in first_replies] == [201, 204, 201] + [200] * 6
    assert first_replies[5].json()["deployed"]

    # After these, applying any of `writes` again would change a report.
    for method, path, body in [
        ("PUT", "old", {}),
        ("PATCH", "m", {"coverage": 0.95, "temperature": 7}),
        ("POST", "m/predictions", {"event": "open", "logit": 1}),
        ("PUT", "m/silence", {"for": "9h"}),
    ]:
        server.http.request(method, f"/v1/monitors/{path}", json=body).raise_for_status()
    reports = [server.http.get(f"/v1/monitors/{name}").json() for name in ("old", "m")]
    server.kill()
    server.start()

    repeats = [send_write(server, *write) for write in writes[1:]]
    assert [each.status_code for each in repeats] == [204, 201] + [200] * 6
    assert repeats[4].json() == first_replies[5].json()
    assert [server.http.get(f"/v1/monitors/{name}").json() for name in ("old", "m")] == reports


def test_concurrent_repeats_of_a_fit_deploy_once(server):
    write = ("POST", "concurrent/calibration/fit?deploy=true", "fit", ROWS)
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda _: send_write(server, *write).json(), range(3)))
    assert reports[0]["deployed"]
    assert reports == [reports[0]] * 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("POST predictions", "POST predictions?answer=true"),
        ("POST predictions", "POST predictions?skip_invalid=true"),
        ("POST predictions", "POST calibration/fit?deploy=true"),
        ("POST calibration/fit?deploy=true", "POST calibration/fit?deploy=true&method=platt"),
        ("POST flush", "DELETE silence"),
    ],
)
def test_key_of_another_request_is_refused(server, first, second):
    server.http.post("/v1/monitors/reuse/predictions", json=ROWS[:1])
    replies = [
        send_write(server, method, f"reuse/{path}", second, ROWS[:200])
        for method, path in map(str.split, (first, second))
    ]
    assert [reply.status_code for reply in replies] == [200, 422]
    assert "Idempotency-Key" in replies[1].json()["detail"]


def test_key_ignores_how_the_body_is_compressed(server):
    rows, headers = ROWS[:5], {"idempotency-key": "k"}
    for body in (compress_json(rows, "a.json"), compress_json(rows, "b.json"), json.dumps(rows)):
        reply = server.http.post("/v1/monitors/once/predictions", content=body, headers=headers)
        assert reply.json()["accepted"] == 5
    assert server.http.get("/v1/monitors/once").json()["counts"]["predictions"] == 5


def test_content_encoding_is_honoured_on_put_and_patch(server):
    def send_encoded(method, body, encoding="gzip"):
        headers = {"content-encoding": encoding}
        return server.http.request(method, "/v1/monitors/gzip", content=body, headers=headers)

    for method, coverage in (("PUT", 0.8), ("PATCH", 0.7)):
        reply = send_encoded(method, compress_json({"coverage": coverage}))
        assert reply.json()["settings"]["coverage"] == coverage
    assert send_encoded("PATCH", b"{}").status_code == 422
    assert send_encoded("PATCH", b"{}", "unknown").status_code == 415
    assert send_encoded("PATCH", gzip.compress(b" " * 17 * 2**20)).status_code == 413
