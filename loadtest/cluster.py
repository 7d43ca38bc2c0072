"""Compare the CPU cost of a row on the embedded store and on NATS with one to three replicas.

    python -m loadtest.cluster [--rows 12000000]

Twelve monitors take simulated binary rows. Each has its own client, which uses one replica.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np

from loadtest.encoding import ARROW, JSON, encode_columns
from loadtest.markdown import print_table
from loadtest.usage import measure_time
from tests.support.nats import NatsCluster
from tests.support.server import Server

MONITOR_COUNT = 12
#: The content type and batch size of each load.
LOADS = {"JSON, 1,000 a request": (JSON, 1_000), "Arrow, 10,000 a request": (ARROW, 10_000)}


def send_rows(servers, content_type, batch_size, max_row_count):
    """Send equally many full batches to each monitor, and return the number of rows sent."""
    rng, requests_per_monitor = (
        np.random.default_rng(0),
        max_row_count // batch_size // MONITOR_COUNT,
    )
    bodies = []
    for start in range(0, 20 * batch_size, batch_size):
        prob = rng.random(batch_size).round(4)
        ts = 1_700_000_000 + start + np.arange(batch_size)
        outcome = (rng.random(batch_size) < prob).astype(int)
        bodies.append(encode_columns({"ts": ts, "prob": prob, "outcome": outcome}, content_type))

    def run_client(monitor_index):
        server = servers[monitor_index % len(servers)]
        url = f"{server.url}/v1/monitors/m{monitor_index}/predictions"
        headers = {"content-type": content_type}
        with httpx.Client(headers=headers, timeout=60, trust_env=False) as http:
            for index in range(requests_per_monitor):
                http.post(url, content=bodies[index % len(bodies)]).raise_for_status()

    with ThreadPoolExecutor(MONITOR_COUNT) as pool:
        list(pool.map(run_client, range(MONITOR_COUNT)))
    return requests_per_monitor * batch_size * MONITOR_COUNT


def measure_rates(replica_count, row_count):
    """Yield each load's name, and its rows per CPU second of the service and of NATS.

    A `replica_count` of 0 selects the embedded store, for which the NATS rate is None.
    """
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        nats = stack.enter_context(NatsCluster(directory / "nats")) if replica_count else None
        flags = nats.flags if nats else ()
        servers = [
            stack.enter_context(Server(directory, *flags)) for _ in range(replica_count or 1)
        ]
        service_pids = [server.process.pid for server in servers]
        nats_pids = [process.pid for process in nats.processes] if nats else []
        for load, (content_type, batch_size) in LOADS.items():
            send_rows(servers, content_type, batch_size, row_count // 10)  # warm-up
            with measure_time(*service_pids) as service_time, measure_time(*nats_pids) as nats_time:
                sent_count = send_rows(servers, content_type, batch_size, row_count)
            nats_rate = sent_count / nats_time.cpu_seconds if nats else None
            yield load, sent_count / service_time.cpu_seconds, nats_rate


def compare_stores(row_count):
    yield "Load", "Store", "Rows per service CPU second", "Of embedded", "Rows per NATS CPU second"
    embedded_rates = {}
    for replica_count, store in enumerate(("embedded", "1 replica", "2 replicas", "3 replicas")):
        for load, rate, nats_rate in measure_rates(replica_count, row_count):
            ratio = rate / embedded_rates.setdefault(load, rate)
            nats_cell = round(nats_rate, -4) if nats_rate else ""
            yield load, store, round(rate, -4), f"{ratio:.2f}", nats_cell


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=12_000_000, help="rows per measurement")
    row_count = parser.parse_args().rows
    min_row_count = MONITOR_COUNT * max(batch_size for _, batch_size in LOADS.values())
    if row_count < min_row_count:
        parser.error(f"--rows is {row_count}, expected at least {min_row_count}")
    print_table(compare_stores(row_count))


if __name__ == "__main__":
    main()
