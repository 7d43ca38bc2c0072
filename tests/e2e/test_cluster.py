"""Real replicas on a real three-node NATS cluster."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection

import httpx
import pytest

from calibrant.store import StoreLocation, streams
from loadtest.faults import inject_cluster_faults
from tests.support.nats import NatsCluster
from tests.support.processes import find_free_ports, run_calibrant, wait_until
from tests.support.server import Server
from tests.support.service import simulate_binary_rows


def test_cluster_faults_lose_no_rows_or_alerts(require_program, tmp_path):
    assert (
        inject_cluster_faults(tmp_path, require_program("nats-server"))["alerts fired or resolved"]
        > 0
    )


def test_backup_restores_to_cluster_and_writes_require_quorum(require_program, tmp_path):
    def post_rows(server, key):
        headers = {"idempotency-key": key}
        return server.http.post(
            "/v1/monitors/m/predictions", json=simulate_binary_rows(500), headers=headers
        )

    with Server(tmp_path / "data") as embedded:
        post_rows(embedded, "first")
        report = embedded.http.get("/v1/monitors/m").json()
        backup = run_calibrant("backup", tmp_path / "backup", "--data-dir", embedded.data_dir)
        assert backup.stdout.startswith("Backed up 1 monitor"), backup.stderr

    with NatsCluster(tmp_path / "nats", program=require_program("nats-server")) as nats:
        restore = run_calibrant("restore", tmp_path / "backup", *nats.flags)
        assert restore.stdout.startswith("Restored 1 monitor into the cluster.\n"), restore.stderr
        with Server(tmp_path / "unused", *nats.flags) as replica:
            assert (
                'calibrant_predictions_total{monitor="m"} 500' in replica.http.get("/metrics").text
            )
            assert post_rows(replica, "first").status_code == 200
            assert replica.http.get("/v1/monitors/m").json() == report

            nats.kill(0, 1)
            rejection = post_rows(replica, "second")
            assert (rejection.status_code, "retry-after" in rejection.headers) == (503, True)
            wait_until(lambda: replica.http.get("/readyz").status_code == 503, "unreadiness")
            assert replica.http.get("/healthz").status_code == 200
            nats.start()
            wait_until(
                lambda: post_rows(replica, "second").status_code == 200, "a successful write"
            )
            wait_until(lambda: replica.http.get("/readyz").status_code == 200, "readiness")
            assert replica.http.get("/v1/monitors/m").json()["counts"]["predictions"] == 1_000


def test_requests_queued_during_failed_startup_get_503(require_program, tmp_path, monkeypatch):
    async def create_store_with_newer_format():
        monkeypatch.setattr(streams, "FORMAT", streams.FORMAT + 1)
        await (await StoreLocation(tmp_path, nats.urls).open_journal()).aclose()

    def is_alive():
        with suppress(httpx.TransportError):
            return httpx.get(f"{replica.url}/healthz", trust_env=False).is_success

    with (
        NatsCluster(tmp_path, 1, program=require_program("nats-server")) as nats,
        ThreadPoolExecutor() as pool,
    ):
        asyncio.run(create_store_with_newer_format())
        nats.processes[0].send_signal(signal.SIGSTOP)
        replica = Server(tmp_path, *nats.flags, port=find_free_ports(1)[0])
        start_future = pool.submit(replica.start)
        wait_until(is_alive, "liveness")
        connection = HTTPConnection("127.0.0.1", replica.port)
        connection.request("GET", "/v1/monitors")
        assert is_alive()
        nats.processes[0].send_signal(signal.SIGCONT)
        with connection.getresponse() as reply:
            assert (reply.status, "retry-after" in reply.headers) == (503, True)
        with pytest.raises(RuntimeError, match="upgrade calibrant"):
            start_future.result()
        assert "Traceback" not in replica.log
        replica.__exit__()
