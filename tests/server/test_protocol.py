"""`HttpProtocol` and `HttpServer` on real sockets. This covers each undocumented uvicorn member."""

import asyncio
import gc
import json
import logging
import socket
import ssl
import subprocess
import threading
import time

import httpx
import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from calibrant.server import http_server, protocol
from calibrant.server.protocol import MAX_HEADER_BYTES
from tests.server.sockets import RawConnection, build_head, serve_in_thread
from tests.support.processes import is_listening, wait_until

UNFINISHED_HEAD = build_head()[:-2]
CHUNKED = "transfer-encoding: chunked"
H2C = ("connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "http2-settings: AAMAAABk")
LARGE_SIZE = 32 * 2**20


class EchoApp:
    """Echoes the body. `/refuse` does not read it, `/wait` blocks, and `/large` sends 32 MiB."""

    def __init__(self):
        self.requests = []
        self.unblocked = threading.Event()

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/refuse":
            return await Response(status_code=413)(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        self.requests.append((dict(scope["headers"]), body))
        if scope["path"] == "/wait":
            await asyncio.to_thread(self.unblocked.wait, 60)
        content = bytes(LARGE_SIZE) if scope["path"] == "/large" else body
        return await Response(content)(scope, receive, send)


@pytest.fixture(scope="module", autouse=True)
def collect_earlier_tasks():
    """asyncio logs a failed task when it is collected, which `app` would blame on its own test."""
    gc.collect()


@pytest.fixture
def app(monkeypatch, caplog):
    monkeypatch.setattr(http_server, "_SWEEP_INTERVAL_SECONDS", 0.02)
    yield EchoApp()
    assert [entry for entry in caplog.get_records("call") if entry.levelno > logging.INFO] == []


@pytest.fixture
def server(app):
    with serve_in_thread(app) as server:
        yield server
        app.unblocked.set()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(protocol, "KEEP_ALIVE_SECONDS", 0.3)


def wait_for_connection_count(server, count):
    connections = server.server._connections
    wait_until(lambda: len(connections) == count, f"{count} connections", interval=0.005)


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (build_head("CONNECT localhost:1"), 400),
        (build_head("POST /", CHUNKED) + b"not a size\r\n", 400),
        (build_head("POST /", *H2C, CHUNKED) + b"not a size\r\n", 400),
        (b"GET /" + b"x" * 2**20, 431),
        (UNFINISHED_HEAD + b"long: " + b"x" * 2**20, 431),
        (build_head("POST /", CHUNKED) + b"0\r\ntrailer: " + b"x" * 2**20, 431),
    ],
    ids=range(9),
)
def test_invalid_request_gets_a_problem_document_and_closes(server, is_reused, data, status):
    with RawConnection(server.port, build_head() * is_reused + data) as connection:
        if is_reused:
            assert connection.read_response().status == 200
        response = connection.read_response()
        assert response.status == json.loads(response.body)["status"] == status
        assert response.headers["date"].endswith("GMT")
        assert connection.read_response() is None


def test_header_limit_applies_per_request_and_excludes_the_body(server):
    body = bytes(10 * MAX_HEADER_BYTES)
    head = build_head("POST /", "long: " + "x" * (MAX_HEADER_BYTES // 2), length=len(body))
    with RawConnection(server.port) as connection:
        for _ in range(3):
            connection.send_bytes(head + body)
            assert connection.read_response().body == body


@pytest.mark.parametrize("packet_size", [1, 7, 10_000])
@pytest.mark.parametrize("upgrade_lines", [H2C, ("connection: upgrade", "upgrade: websocket")])
def test_upgrade_is_ignored_and_the_body_is_read(server, upgrade_lines, packet_size):
    data = b"".join(
        [
            build_head("PUT /", *upgrade_lines, length=5) + b"first",
            build_head("GET /", *upgrade_lines),
            build_head("POST /", *upgrade_lines, CHUNKED) + b"3\r\nthi\r\n2\r\nrd\r\n0\r\n\r\n",
            build_head("POST /", length=6) + b"fourth",
            build_head("POST /", *upgrade_lines, "connection: close", length=4) + b"last",
        ]
    )
    with RawConnection(server.port) as connection:
        for start in range(0, len(data), packet_size):
            connection.send_bytes(data[start : start + packet_size])
            time.sleep(0.0001)
        bodies = [response.body for response in iter(connection.read_response, None)]
    assert bodies == [b"first", b"", b"third", b"fourth", b"last"]


@pytest.mark.parametrize("upgrade_lines", [(), H2C])
def test_100_continue_is_sent_once_before_the_body(server, upgrade_lines):
    head = build_head("POST /", *upgrade_lines, "Expect: 100-Continue", length=4)
    with RawConnection(server.port, head) as connection:
        assert connection.read_response().status == 100
        connection.send_bytes(b"body")
        assert connection.read_response().body == b"body"


def test_trailers_are_not_headers(server, app):
    data = build_head("POST /", CHUNKED) + b"1\r\nx\r\n0\r\nauthorization: trailer\r\n\r\n"
    with RawConnection(server.port, data) as connection:
        assert connection.read_response().body == b"x"
    assert b"authorization" not in app.requests[0][0]


@pytest.mark.parametrize("option", ["close", "keep-alive"])
def test_client_that_sends_a_whole_refused_body_reads_the_refusal(server, option):
    head = build_head("POST /refuse", f"connection: {option}", length=LARGE_SIZE)
    with RawConnection(server.port, head + bytes(LARGE_SIZE)) as connection:
        assert connection.read_response().status == 413


def test_pipelined_requests_are_answered_in_order_and_read_on_demand(server):
    bodies = [b"%05d" % index * 400 for index in range(2000)]
    data = b"".join(build_head(length=len(body)) + body for body in bodies)
    with RawConnection(server.port) as connection:
        threading.Thread(target=connection.send_bytes, args=[data]).start()
        wait_for_connection_count(server, 1)
        [server_side] = server.server._connections
        for body in bodies:
            assert connection.read_response().body == body
            assert len(server_side.pipeline) < 200


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize(
    ("data", "statuses"),
    [
        (b"", []),
        (b"\r\n", []),
        (build_head(), [200]),
        (UNFINISHED_HEAD, [408]),
        (build_head() + UNFINISHED_HEAD, [200, 408]),
        (build_head(length=10), [408]),
        (build_head(length=10) + b"half", [408]),
        (build_head("POST /refuse", length=10) + b"half", [413]),
    ],
    ids=range(8),
)
def test_idle_or_half_sent_connection_times_out(server, data, statuses):
    with RawConnection(server.port, data) as connection:
        assert [response.status for response in iter(connection.read_response, None)] == statuses
        wait_for_connection_count(server, 0)


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize("start", [UNFINISHED_HEAD + b"slow: ", build_head(length=10**6)], ids=repr)
def test_one_byte_at_a_time_does_not_prevent_the_timeout(server, start):
    def send_slowly(connection):
        for _ in range(3000):
            connection.send_bytes(b"x")
            time.sleep(0.01)

    with RawConnection(server.port, start) as connection, pytest.raises(ConnectionError):
        send_slowly(connection)


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize("request_count", [1, 3])
def test_client_that_never_reads_its_response_times_out(server, app, request_count):
    with RawConnection(server.port, build_head("GET /large") * request_count) as connection:
        wait_until(lambda: app.requests, "the request", interval=0.005)
        wait_for_connection_count(server, 0)
        assert len(connection.read_response().body) < LARGE_SIZE


@pytest.mark.usefixtures("short_timeouts")
def test_slow_application_is_not_timed_out(server, app):
    with RawConnection(server.port, build_head("GET /wait")) as connection:
        with RawConnection(server.port) as later_connection:
            assert later_connection.read_response() is None
        app.unblocked.set()
        assert connection.read_response().status == 200


def test_body_that_keeps_arriving_outlasts_the_timeout(server, monkeypatch):
    """The test advances the clock, by 15 s for each 16 KiB."""
    now, chunk = time.monotonic(), bytes(16 * 1024)
    for module in (protocol, http_server):
        monkeypatch.setattr(module, "monotonic", lambda: now)
    with RawConnection(server.port, build_head(length=20 * len(chunk))) as connection:
        wait_for_connection_count(server, 1)
        [server_side] = server.server._connections
        for _ in range(20):
            now += 15
            connection.send_bytes(chunk)
            wait_until(lambda: server_side.last_progress_at == now, "the chunk", interval=0.005)  # noqa: B023
        assert connection.read_response().body == 20 * chunk


@pytest.fixture
def tls_server(app, tmp_path, require_program):
    """A server, and a client context that trusts it."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [require_program("openssl"), *options.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    with serve_in_thread(app, tls_cert=cert, tls_key=key) as server:
        yield server, ssl.create_default_context(cafile=cert)


def test_refusal_of_a_large_body_arrives_over_tls(tls_server):
    server, context = tls_server
    with httpx.Client(verify=context, trust_env=False, timeout=60) as client:
        url, headers = f"https://127.0.0.1:{server.port}/refuse", {"connection": "close"}
        assert client.post(url, content=bytes(LARGE_SIZE), headers=headers).status_code == 413


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize("data", [b"", b"\x16\x03\x01\x02\x00", build_head()], ids=range(3))
def test_stalled_or_invalid_tls_handshake_is_closed(tls_server, data):
    server, _ = tls_server
    with RawConnection(server.port, data) as connection:
        while connection.socket.recv(4096):
            pass
        wait_for_connection_count(server, 0)


def test_drain_completes_a_large_response_over_tls(tls_server, monkeypatch):
    monkeypatch.setattr(http_server, "DRAIN_TIMEOUT_SECONDS", 60)
    server, context = tls_server
    with (
        httpx.Client(verify=context, trust_env=False, timeout=60) as client,
        client.stream("GET", f"https://127.0.0.1:{server.port}/large") as response,
    ):
        with RawConnection(server.port) as idle:
            drain = server.start_drain()
            assert idle.read_response() is None
        assert len(response.read()) == LARGE_SIZE
    drain.result(30)


def test_connections_disable_nagles_algorithm(server):
    with RawConnection(server.port, build_head()) as connection:
        connection.read_response()
        [server_side] = server.server._connections
        server_socket = server_side.transport.get_extra_info("socket")
        assert server_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_busy_connections_at_the_limit_are_answered_and_then_closed(server, app, monkeypatch):
    monkeypatch.setattr(http_server, "_get_connection_limit", lambda: 1)
    with RawConnection(server.port, build_head("GET /wait")) as busy:
        wait_until(lambda: app.requests, "the first request", interval=0.005)
        [server_side] = server.server._connections
        with RawConnection(server.port, build_head()) as queued:
            wait_until(lambda: not server_side.cycle.keep_alive, "the eviction", interval=0.005)
            app.unblocked.set()
            assert busy.read_response().headers["connection"] == "close"
            assert queued.read_response().status == 200


def test_drain_completes_a_request_that_arrives_in_time(server, monkeypatch):
    monkeypatch.setattr(http_server, "DRAIN_TIMEOUT_SECONDS", 60)
    with RawConnection(server.port, build_head(length=8) + b"half") as connection:
        with RawConnection(server.port) as idle:
            drain = server.start_drain()
            assert idle.read_response() is None
        assert not is_listening(server.port)
        connection.send_bytes(b"done")
        response = connection.read_response()
    assert (response.body, response.headers["connection"]) == (b"halfdone", "close")
    drain.result(30)


def test_drain_refuses_partial_requests_and_waits_for_running_ones(server, app, monkeypatch):
    monkeypatch.setattr(http_server, "DRAIN_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(http_server, "LINGER_SECONDS", 0.2)
    rejection_started = threading.Event()
    with (
        RawConnection(server.port, build_head("GET /wait")) as running,
        RawConnection(server.port, build_head("GET /large")),
        RawConnection(server.port, UNFINISHED_HEAD) as half_head,
        RawConnection(server.port, build_head(length=8) + b"half") as half_body,
    ):
        wait_until(lambda: len(app.requests) == 2, "the complete requests", interval=0.005)
        drain = server.start_drain(rejection_started.set)
        for connection in (half_head, half_body):
            response = connection.read_response()
            assert (response.status, response.headers["retry-after"]) == (503, "1")
        half_body.send_bytes(b"done")
        wait_for_connection_count(server, 1)
        assert rejection_started.is_set()
        assert not drain.done()
        app.unblocked.set()
        assert running.read_response().status == 200
        drain.result(30)
    assert [body for _, body in app.requests] == [b"", b""]
