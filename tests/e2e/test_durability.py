"""A real server under SIGKILL, on a full disk, and with a contended data directory."""

import resource

import pytest

from loadtest.faults import inject_kills
from tests.support.processes import run_calibrant
from tests.support.server import Server
from tests.support.service import simulate_binary_rows


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as server:
        yield server


def test_kills_lose_no_rows_or_alerts(tmp_path):
    assert inject_kills(tmp_path, kill_count=3)["alerts fired or resolved"] > 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_full_disk_rejects_rows_until_space_is_available(server):
    """`RLIMIT_FSIZE` simulates a full disk: writes that would grow a file past it fail."""

    def post_rows(key):
        headers = {"idempotency-key": str(key)}
        return server.http.post("/v1/monitors/full/predictions", json=rows, headers=headers)

    rows = simulate_binary_rows(5_000)
    pid, limit = server.process.pid, resource.RLIMIT_FSIZE
    original_limits = resource.prlimit(pid, limit)
    resource.prlimit(pid, limit, (1_000_000, original_limits[1]))
    key, rejection = next((key, reply) for key in range(99) if (reply := post_rows(key)).is_error)
    assert rejection.status_code == 503
    assert "full" in rejection.json()["detail"]
    assert "retry-after" in rejection.headers
    assert server.http.get("/v1/monitors/full").json()["counts"]["scored"] == key * len(rows)

    resource.prlimit(pid, limit, original_limits)
    assert post_rows(key).status_code == 200
    server.kill()
    server.start()
    assert server.http.get("/v1/monitors/full").json()["counts"]["scored"] == (key + 1) * len(rows)


def test_second_server_on_same_data_directory_exits(server):
    result = run_calibrant("serve", "--port", 0, "--data-dir", server.data_dir)
    assert result.returncode == 2
    assert "another calibrant is using" in result.stderr
    assert "Traceback" not in result.stderr
    assert server.http.get("/readyz").status_code == 200
