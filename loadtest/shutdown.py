"""SIGTERM and restart the service under load from `Client`, and count what each monitor holds.

python -m loadtest.shutdown [--restarts 50]
"""

import argparse
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from calibrant import Client
from calibrant.server.http_server import DRAIN_TIMEOUT_SECONDS
from loadtest.markdown import print_table
from tests.server.sockets import RawConnection, build_head
from tests.support.processes import find_free_ports, is_listening, wait_until
from tests.support.server import Server

#: Each client's monitor, and its rows per call. Four clients keep a backlog at one monitor.
CLIENTS = (("single", 1), ("medium", 500), *[("backlog", 20_000)] * 4)
#: At every such shutdown the backlog outlasts the drain, and a body is half sent.
SLOW_SHUTDOWN_INTERVAL = 5
#: Every such restart is itself interrupted by a SIGTERM, as soon as the port opens.
STARTUP_SIGNAL_INTERVAL = 10


def send_rows(url, monitor_name, rows_per_call, stopped):
    """Send simulated rows until `stopped` is set, and return their number.

    The rows have no `id`, so a request that is applied twice is counted twice.
    """
    rng, row_count = np.random.default_rng(rows_per_call), 0
    with Client(monitor_name, url, timeout=300, max_buffer=2**20) as client:
        while not stopped.wait(0.01):
            prob = rng.random(rows_per_call)
            client.predictions(prob=prob, outcome=rng.random(rows_per_call) < prob)
            row_count += rows_per_call
    return row_count


def stop_slowly(server):
    """SIGTERM `server` and suspend it for its whole drain timeout, as a CPU limit might.

    Returns its exit status, and the status of the response to a half-sent body.
    """
    request = build_head("POST /v1/monitors/single/predictions", length=100) + b'{"prob": 0.5}'
    with RawConnection(server.port, request) as connection:
        server.process.terminate()
        wait_until(lambda: not is_listening(server.port), "the port to close", interval=0.005)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(DRAIN_TIMEOUT_SECONDS)
        server.process.send_signal(signal.SIGCONT)
        response = connection.read_response()
    return server.stop(), response and response.status


def interrupt_startup(server):
    """Start `server`'s command, SIGTERM it once it listens, and return its status and log."""
    command = server.process.args
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        wait_until(lambda: is_listening(server.port), "the port", interval=0.01)
        process.terminate()
        log, _ = process.communicate(timeout=60)
    return process.returncode, log.decode()


def count_requests(server):
    """Return how many posts of rows the access log shows, by status."""
    return Counter(map(int, re.findall(r'/predictions\S* HTTP/1.1" (\d+)', server.log)))


def run_restarts(directory, restart_count, seed=0):
    """Return the results by name. Each name that starts with "failed" should have the value 0."""
    rng, stopped = random.Random(seed), threading.Event()
    stop_seconds, half_sent_statuses, bad_exit_count, startup_logs = [], [], 0, ""
    [port] = find_free_ports(1)
    with (
        Server(directory, "--access-log", port=port) as server,
        ThreadPoolExecutor(len(CLIENTS)) as executor,
    ):
        futures = [executor.submit(send_rows, server.url, *client, stopped) for client in CLIENTS]
        try:
            for restart_index in range(restart_count):
                target = count_requests(server)[200] + rng.randint(3, 30)
                wait_until(lambda: count_requests(server)[200] >= target, "load", interval=0.02)  # noqa: B023
                if restart_index % SLOW_SHUTDOWN_INTERVAL == 1:
                    status, half_sent_status = stop_slowly(server)
                    half_sent_statuses.append(half_sent_status)
                else:
                    start_time = time.monotonic()
                    status = server.stop()
                    stop_seconds.append(time.monotonic() - start_time)
                bad_exit_count += status != 0
                if (restart_index + 1) % STARTUP_SIGNAL_INTERVAL == 0:
                    status, log = interrupt_startup(server)
                    bad_exit_count += status not in (0, 128 + signal.SIGTERM)
                    startup_logs += log
                server.start()
        finally:
            stopped.set()
        sent_counts = Counter()
        for (monitor_name, _), future in zip(CLIENTS, futures, strict=True):
            sent_counts[monitor_name] += future.result()
        held_counts = Counter(
            {
                name: server.http.get(f"/v1/monitors/{name}").json()["counts"]["predictions"]
                for name in sent_counts
            }
        )
        statuses, log = count_requests(server), server.log + startup_logs
    return {
        "restarts": restart_count,
        "rows sent": sent_counts.total(),
        "responses with 200": statuses[200],
        "responses with 503": statuses[503],
        "median ms to exit, if not suspended": 1000 * statistics.median(stop_seconds),
        "longest ms to exit, if not suspended": 1000 * max(stop_seconds),
        "failed: rows lost": (sent_counts - held_counts).total(),
        "failed: rows doubled": (held_counts - sent_counts).total(),
        "failed: responses with 500": statuses[500],
        "failed: half-sent bodies with no 503": sum(status != 503 for status in half_sent_statuses),
        "failed: tracebacks and errors": len(re.findall("Traceback| ERROR ", log)),
        "failed: exit statuses": bad_exit_count,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restarts", type=int, default=50)
    with tempfile.TemporaryDirectory() as directory:
        results = run_restarts(directory, parser.parse_args().restarts)
    print_table([("Measure", "Value"), *results.items()])
    sys.exit(any(value for name, value in results.items() if name.startswith("failed")))


if __name__ == "__main__":
    main()
