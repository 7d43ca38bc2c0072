"""The client's buffer and retries, against a scripted HTTP server."""

import json
import ssl
import subprocess
import threading
import time
import tracemalloc
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import numpy as np
import pyarrow as pa
import pytest

from calibrant import Client, Refusal, Undelivered
from calibrant.errors import Busy, Unavailable
from calibrant.retry_after import parse_retry_after

RECEIPT = dict.fromkeys(["accepted", "duplicates", "conflicts", "late", "unmatched"], 0)


class ScriptedHandler(BaseHTTPRequestHandler):
    """Records each request, and replies with the next of `server.statuses`, or else 200."""

    def handle_write(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.headers, body))
        time.sleep(self.server.delay)
        status = next(self.server.statuses, 200)
        if status == "disconnect":
            return
        content = json.dumps(RECEIPT | {"ignored_columns": [], "answers": []}).encode()
        self.send_response(200 if status == "truncate" else status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[:5] if status == "truncate" else content)

    do_POST = do_PUT = do_PATCH = handle_write

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("calibrant.client.connection._MAX_BACKOFF_SECONDS", 0.01)
    with HTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.requests, server.statuses, server.delay = [], iter(()), 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def decode_rows(server):
    return [
        {name: cell for name, cell in row.items() if cell is not None}
        for headers, body in server.requests
        for row in (
            json.loads(body)
            if headers["Content-Type"] == "application/json"
            else pa.ipc.open_stream(body).read_all().to_pylist()
        )
    ]


def build_view_of_large_table(n):
    names = pa.array([f"a long sensor name {i}" for i in range(2_000)])
    columns = {"source": names.dictionary_encode(), "id": names.cast(pa.string_view())}
    return pa.table({"prob": np.full(2_000, 0.5, np.float32), **columns}).slice(n % 2_000, 1)


@pytest.mark.parametrize(
    "build_rows",
    [
        lambda n: {"prob": 0.5, "id": n},
        lambda n: {"prob": np.array([0.5]), "id": np.array([n])},
        lambda n: {"prob": np.array([0.5], np.float32), "ts": np.array([n], "M8[s]")},
        lambda n: {"prob": pa.array(np.zeros(100_000))[:1]},
        build_view_of_large_table,
    ],
)
def test_max_buffer_bounds_allocated_memory(server, build_rows):
    max_buffer = 50_000
    client = Client("m", server.url, timeout=0, max_buffer=max_buffer, linger=60)
    client.predictions(build_rows(0))  # imports and caches
    server.statuses = iter(lambda: 503, None)
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    with suppress(Busy):
        for n in count():
            allocated = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()
            client.predictions(build_rows(n))
    tracemalloc.stop()
    assert n > 40
    assert allocated - arrow_bytes < 1.5 * max_buffer
    with pytest.raises(Undelivered, match=f"{n + 1} rows"):
        client.close()


def test_queued_rows_do_not_change_with_callers_array(server):
    prob = np.full(1_000, 0.25)
    with Client("m", server.url, linger=60) as client:
        client.predictions(pa.table({"prob": prob}))  # shares the array's memory
        prob[:] = 0.75
    assert decode_rows(server) == [{"prob": 0.25}] * 1_000


@pytest.mark.parametrize("call_size", [1, 100])
def test_calls_with_alternating_columns_merge_in_order(server, call_size):
    expected = []
    with Client("m", server.url, linger=60) as client:
        for n in range(60):
            row = [{"prob": n / 60}, {"prob": 0.5, "outcome": n}, {"source": "a", "logit": 1.5}][
                n % 3
            ]
            client.predictions({name: np.full(call_size, cell) for name, cell in row.items()})
            expected += [row] * call_size
            if call_size == 1:
                client.predictions(prob=0.5, id=str(n))
                expected.append({"prob": 0.5, "id": str(n)})
    assert (len(server.requests), decode_rows(server)) == (1, expected)


def test_progress_resets_timeout_of_full_buffer(server):
    """Formats alternate, so the full buffer drains in dozens of requests, outlasting `timeout`."""
    server.delay = 0.05
    with Client("m", server.url, timeout=1, max_buffer=8_000, linger=60) as client:
        for _ in range(18):
            client.predictions(prob=np.zeros(1, np.float32))
            client.predictions(prob=0.5)
    assert decode_rows(server) == [{"prob": 0}, {"prob": 0.5}] * 18


@pytest.mark.parametrize(
    "write",
    [
        lambda client: client.predictions(prob=0.5),
        lambda client: client.outcomes(id=1, outcome=1),
        lambda client: client.answer(prob=0.5),
        lambda client: client.configure(coverage=0.8),
        lambda client: client.deploy(temperature=2),
        lambda client: client.fit(deploy=True),
        lambda client: client.end_events(),
    ],
)
def test_write_is_retried_under_one_idempotency_key(server, write):
    failures = ["disconnect", "truncate", 408, 429, 500, 502, 503, 504, 507]
    server.statuses = iter(failures)
    with Client("m", server.url) as client:
        for _ in range(2):
            write(client)
            client.flush()
    *attempts, second = [(headers["Idempotency-Key"], body) for headers, body in server.requests]
    assert attempts == [attempts[0]] * (len(failures) + 1)
    assert attempts[0][0] not in (None, second[0])


def test_persistent_500_does_not_block_later_rows(server):
    server.statuses = iter([500] * 5)
    with Client("m", server.url) as client:
        client.predictions(prob=0.5)
        with pytest.raises(Undelivered, match="500"):
            client.flush()
        client.predictions(prob=0.25)
    assert decode_rows(server)[4:] == [{"prob": 0.5}, {"prob": 0.25}]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("120", 120),
        (formatdate(0, usegmt=True), 0),
        *((invalid, 0) for invalid in ("", "-1", "nan", "soon", "Sun, 99 Nov 1994 08:49:37 GMT")),
    ],
)
def test_retry_after_is_parsed_in_every_form(monkeypatch, value, expected):
    monkeypatch.setattr(time, "time", lambda: 784_111_740.0)
    assert parse_retry_after(value) == expected


def test_tls_failure_names_its_cause(tmp_path, require_program):
    command = "req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run([require_program("openssl"), *command.split()], cwd=tmp_path, check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with HTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        client = Client("m", f"https://127.0.0.1:{server.server_port}", timeout=0.5)
        with pytest.raises(Unavailable, match=r"self-signed certificate.*SSL_CERT_FILE"):
            client.report()
        client.predictions(prob=0.5)
        with pytest.raises(Undelivered, match="self-signed certificate"):
            client.close()
        server.shutdown()


def test_malformed_token_is_not_echoed():
    with pytest.raises(Refusal, match=r"^token must be one line of ASCII characters$"):
        Client("m", token="secret\nvalue")
