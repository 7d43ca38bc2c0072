"""Inject faults into the service under load, then compare it with a fault-free run.

python -m loadtest.faults [--kills 200]
python -m loadtest.faults --cluster
"""

import argparse
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from loadtest.clients import BATCH_BUILDERS, BATCH_SIZE, BATCHES_PER_PHASE, ClientPool
from tests.support.nats import NatsCluster
from tests.support.receiver import Receiver
from tests.support.server import Server


def inject_kills(directory, kill_count, seed=0):
    """SIGKILL a server at random times: mostly under load, sometimes as it starts or stops."""
    rng = random.Random(seed)
    with Receiver() as receiver, Server(directory / "killed", "--webhook", receiver.url) as server:
        with ClientPool([server.url]) as clients:
            clients.wait_for_batches(BATCHES_PER_PHASE - 5)
            startup_seconds = 0.0
            while kill_count:
                clients.wait_for_batches(rng.randrange(6))  # With 0, monitors may still be loading.
                time.sleep(rng.uniform(0, 0.05))
                if rng.random() < 0.1:
                    server.process.terminate()
                    time.sleep(rng.uniform(0, 0.3))
                server.kill()
                kill_count -= 1
                if kill_count and startup_seconds and rng.random() < 0.1:
                    with subprocess.Popen(
                        server.process.args, stderr=subprocess.DEVNULL
                    ) as process:
                        time.sleep(startup_seconds * rng.uniform(0.7, 1.1))
                        process.kill()
                    kill_count -= 1
                print(f"{kill_count} kills remaining ", end="\r", file=sys.stderr)
                start_time = time.monotonic()
                server.start()
                startup_seconds = time.monotonic() - start_time
            clients.wait_for_batches(10)
        return _compare_with_reference(directory, clients, [server], receiver)


def inject_cluster_faults(directory, program="nats-server"):
    """Inject each cluster fault in turn, and record the maximum batch latency during each."""
    with ExitStack() as stack:
        nats = stack.enter_context(NatsCluster(directory / "nats", program=program))
        receiver = stack.enter_context(Receiver())
        flags = *nats.flags, "--webhook", receiver.url
        replicas = [stack.enter_context(Server(directory, *flags)) for _ in range(2)]
        first, second = replicas
        max_latencies = {}
        with ClientPool([first.url, second.url], timeout=5) as clients:

            def wait_for_recovery(fault, batch_count=10):
                clients.wait_for_batches(batch_count)
                max_latencies[fault], clients.max_latency = round(clients.max_latency, 1), 0.0

            wait_for_recovery("no fault", BATCHES_PER_PHASE - 3)
            first.kill()
            wait_for_recovery("a replica killed")
            first.start()

            nats.kill(nats.find_busiest_leader())
            wait_for_recovery("a stream's leader killed")
            nats.start()

            second.process.send_signal(signal.SIGSTOP)
            clients.urls.remove(second.url)
            last_sequence = _fetch_largest_stream_state(nats)["last_seq"]
            while _fetch_largest_stream_state(nats)["first_seq"] <= last_sequence:
                clients.wait_for_batches(3)
            second.process.send_signal(signal.SIGCONT)
            clients.urls.append(second.url)
            wait_for_recovery("a replica frozen past a trim", 20)

            for component in (nats, *replicas):
                component.kill()
            for component in (nats, *replicas):
                component.start()
            wait_for_recovery("everything killed and started")
        statistics = _compare_with_reference(directory, clients, replicas, receiver)
        return statistics | {"longest wait in seconds": max_latencies}


def _fetch_largest_stream_state(nats):
    states = (stream["state"] for stream in nats.fetch_streams().values())
    return max(states, key=lambda state: state["bytes"])


def _compare_with_reference(directory, clients, servers, receiver):
    """Assert that a new embedded server gives the same reports and webhooks for the same batches.

    Returns:
        The statistics of the run with faults, by label.
    """
    with (
        Receiver() as reference_receiver,
        Server(directory / "reference", "--webhook", reference_receiver.url) as reference,
    ):
        with ClientPool([reference.url], clients.acknowledged_counts):
            pass  # Exiting the block waits for all the batches.
        expected = _fetch_reports(reference)
        for server in servers:
            differences = list(_find_differences(_fetch_reports(server), expected))
            assert not differences, "\n".join([*differences, server.log])
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and (
            _has_webhook_backlog(reference)
            or _group_notices(receiver) != _group_notices(reference_receiver)
        ):
            time.sleep(0.1)
        notices, expected = _group_notices(receiver), _group_notices(reference_receiver)
        assert notices == expected, "\n".join(_find_differences(notices, expected, "webhooks"))
    repeat_count = len(receiver.successful_attempts) - len(receiver.notices)
    return {
        "rows": sum(clients.acknowledged_counts.values()) * BATCH_SIZE,
        "requests retried": clients.retry_count,
        "alerts fired or resolved": sum(map(len, notices.values())),
        "webhooks repeated under the same id": repeat_count,
    }


def _fetch_reports(server):
    """Return each monitor's report, without the fields that depend on the server's clock."""
    reports = {name: server.http.get(f"/v1/monitors/{name}").json() for name in BATCH_BUILDERS}
    for report in reports.values():
        del report["last_scored_at"]
        for alert in report["alerts"]:
            del alert["id"], alert["started_at"], alert["resolved_at"]
    return reports


def _group_notices(receiver):
    """Return each monitor's firing and resolved notices in order, deduplicated by webhook id."""
    groups = defaultdict(list)
    for notice in receiver.notices:
        if notice["type"] != "alert.updated":
            alert = notice["data"]
            groups[alert["monitor"]].append((notice["type"], alert["kind"], alert["at_unit"]))
    return groups


def _find_differences(actual, expected, path=""):
    if isinstance(actual, dict) and isinstance(expected, dict):
        for key in actual | expected:
            yield from _find_differences(actual.get(key), expected.get(key), f"{path}/{key}")
    elif actual != expected:
        yield f"{path} is {actual}, expected {expected}"


def _has_webhook_backlog(server):
    return re.search(r"^calibrant_webhook_backlog\S* [1-9]", server.http.get("/metrics").text, re.M)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", action="store_true", help="needs nats-server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.cluster:
            statistics = inject_cluster_faults(Path(directory))
        else:
            statistics = inject_kills(Path(directory), options.kills, options.seed)
    print("The reports and webhooks equal those of a fault-free run.")
    for label, value in statistics.items():
        print(f"{label}: {value}")


if __name__ == "__main__":
    main()
