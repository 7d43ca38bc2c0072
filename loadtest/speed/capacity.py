"""Memory, latency, start-up and replay."""

import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from loadtest.encoding import ARROW, encode_columns
from loadtest.speed.load import encode_request, send_requests
from loadtest.speed.workloads import (
    build_requests,
    draw_binary,
    draw_binary_columns,
    draw_unlabelled,
)
from loadtest.usage import get_rss_megabytes, measure_time
from tests.support.server import Server


def _format_percentile(latencies, percentile):
    return f"{np.percentile(latencies, percentile) * 1e3:.1f} ms"


def measure_latency(server):
    yield "Single rows with answers", "Result"
    requests = build_requests(draw_binary, "/v1/monitors/latency/{}?answer=true", 1, 30_000)
    with measure_time() as elapsed:
        send_requests(server.port, requests, connection_count=32)
    peak_rate = len(requests) / elapsed.wall_seconds
    latencies = send_requests(server.port, requests * 3, connection_count=32, rate=peak_rate / 2)
    yield "Peak requests a second, 32 connections", peak_rate
    yield "Median at half of that", _format_percentile(latencies, 50)
    yield "99th percentile", _format_percentile(latencies, 99)
    yield "Slowest", _format_percentile(latencies, 100)


def measure_many_monitors(server):
    yield "1,000 monitors with 10,000 units each", "Result"
    rng = np.random.default_rng(0)

    def generate_batch_per_monitor():
        for index in range(1_000):
            body = encode_columns(draw_binary_columns(rng, np.arange(1_000)), ARROW)
            yield encode_request(f"/v1/monitors/m{index}/predictions", body, ARROW)

    def time_scrape():
        with measure_time() as elapsed:
            server.http.get("/metrics").raise_for_status()
        return f"{elapsed.wall_seconds:.2f} s"

    for _ in range(9):
        send_requests(server.port, generate_batch_per_monitor(), connection_count=4)
    yield "Scrape, with every monitor changed", time_scrape()
    send_requests(server.port, generate_batch_per_monitor(), connection_count=4)
    requests = build_requests(draw_binary, "/v1/monitors/m0/{}", 1, 600)
    with ThreadPoolExecutor(1) as pool:
        latencies = pool.submit(send_requests, server.port, requests, connection_count=4, rate=300)
        yield "The same, beside 300 requests a second", time_scrape()
    yield "Slowest of those requests", _format_percentile(latencies.result(), 100)
    yield "Server memory", f"{get_rss_megabytes(server.process.pid):.0f} MB"
    server.kill()
    with measure_time() as elapsed:
        server.start()
        # A scrape omits the monitors that are still loading.
        while server.http.get("/metrics").text.count("calibrant_monitor_state{") < 1_000:
            pass
    yield "From kill -9 to a full scrape", f"{elapsed.wall_seconds:.1f} s"


def measure_pending_predictions(server):
    yield "Two million pending binary predictions, with ids and times", "Result"
    requests = build_requests(draw_unlabelled, "/v1/monitors/pending/{}", 1_000, 2_000)
    send_requests(server.port, requests[:1])
    initial_memory = get_rss_megabytes(server.process.pid)
    latencies = send_requests(server.port, requests[1:])
    yield "Memory added", f"{get_rss_megabytes(server.process.pid) - initial_memory:.0f} MB"
    yield "Slowest request, which waits for a snapshot", _format_percentile(latencies, 100)


def measure_long_stream(server):
    """Measure the rate over 4 million rows, after the first 1 million and the first 100 million."""
    yield "Rows so far", "Rows a CPU second"
    million_rows = build_requests(draw_binary, "/v1/monitors/ageing/{}", 10_000, 100, ARROW)
    for label, unmeasured_millions in (("1 million", 1), ("100 million", 95)):
        send_requests(server.port, million_rows * unmeasured_millions)
        with measure_time(server.process.pid) as elapsed:
            send_requests(server.port, million_rows * 4)
        yield label, 4e6 / elapsed.cpu_seconds


def measure_startup(_server):
    yield "Start", "Seconds to ready"
    with tempfile.TemporaryDirectory() as directory:
        for label in ("The very first, compiling", "Any later one"):
            start_time = time.perf_counter()
            with Server(Path(directory, "data"), env={"NUMBA_CACHE_DIR": f"{directory}/kernels"}):
                yield label, f"{time.perf_counter() - start_time:.1f}"


def measure_replay(_server):
    yield "`calibrant replay` of a sorted CSV", "Rows a second", "Rows a CPU second", "Peak memory"
    with tempfile.TemporaryDirectory() as directory:
        path, rng = Path(directory, "log.csv"), np.random.default_rng(0)
        for row_count in (1_000_000, 10_000_000):
            pyarrow.csv.write_csv(pa.table(draw_binary_columns(rng, np.arange(row_count))), path)
            yield f"{row_count / 1e6:.0f} million rows", *_replay_file(path, row_count)


def _replay_file(path, row_count):
    """Return rows per second, rows per CPU second and peak memory."""
    start_time, peak_memory = time.perf_counter(), 0
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "calibrant", "replay", path, "--json"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_memory = max(peak_memory, get_rss_megabytes(process.pid))
        time.sleep(0.02)
    assert process.returncode == 0, f"calibrant replay exited with status {process.returncode}"
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    wall_seconds = time.perf_counter() - start_time
    return row_count / wall_seconds, row_count / cpu_seconds, f"{peak_memory:.0f} MB"
