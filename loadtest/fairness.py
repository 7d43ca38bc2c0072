"""Measures what load on some monitors costs the others, and what many monitors cost.

    python -m loadtest.fairness [--seconds 20]

All rows are simulated. Each latency is also given as a ratio to one heavy request on the idle
server, and the exit status is 1 if a ratio exceeds `MAX_RATIO`.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from contextlib import contextmanager
from statistics import median

import httpx
import numpy as np
import pyarrow as pa

from loadtest.encoding import ARROW, JSON, encode_columns
from loadtest.markdown import print_table
from loadtest.usage import get_rss_megabytes, measure_time
from tests.support.server import Server

MAX_RATIO = 3
CONNECTION_COUNT, HEAVY_ROW_COUNT = 40, 200_000
FIT_COUNT, CLASS_COUNT, FIT_ROW_COUNT = 20, 100, 10_000
#: About 0.6 MB of JSON, which is too much to be decoded on the event loop.
PROBE_ROW_COUNT = 20_000
_PROBE_INTERVAL_SECONDS = 0.2


def encode_binary_rows(row_count):
    rng = np.random.default_rng(0)
    prob = rng.random(row_count).round(4)
    return encode_columns({"prob": prob, "outcome": (rng.random(row_count) < prob) * 1}, JSON)


def encode_multiclass_rows():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (FIT_ROW_COUNT, CLASS_COUNT))
    outcome = (logits / 1.5 + rng.gumbel(size=logits.shape)).argmax(axis=1)
    column = pa.FixedSizeListArray.from_arrays(logits.ravel(), CLASS_COUNT)
    return encode_columns({"logits": column, "outcome": outcome}, ARROW)


@contextmanager
def run_server():
    with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
        yield server


def create_client(server):
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(base_url=server.url, timeout=600, limits=limits, trust_env=False)


async def time_request(request):
    started_at = time.perf_counter()
    (await request).raise_for_status()
    return time.perf_counter() - started_at


def post_rows(client, name, body, content_type=JSON):
    path = f"/v1/monitors/{name}/predictions"
    return client.post(path, content=body, headers={"content-type": content_type})


async def probe_latencies(server, busy_name, load):
    """Repeat each probe until the awaitable `load` ends, and return its latencies by name."""
    body, load_task = encode_binary_rows(PROBE_ROW_COUNT), asyncio.ensure_future(load)
    async with create_client(server) as client:
        probes = {
            "post to another monitor": lambda: post_rows(client, "other", body),
            "`/metrics`": lambda: client.get("/metrics"),
            "a busy monitor's calibration": lambda: client.get(
                f"/v1/monitors/{busy_name}/calibration"
            ),
            "`/healthz`": lambda: client.get("/healthz"),
        }
        latencies = {name: [] for name in probes}
        while not load_task.done():
            for name, send_probe in probes.items():
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
                latencies[name].append(await time_request(send_probe()))
    await load_task
    return latencies


async def measure_saturation(server, seconds):
    """Return the idle time of one heavy post, and the probes' latencies beside many."""
    body = encode_binary_rows(HEAVY_ROW_COUNT)
    async with create_client(server) as client:
        idle = median([await time_request(post_rows(client, "busy", body)) for _ in range(7)])
        deadline = time.monotonic() + seconds

        async def post_until_deadline():
            while time.monotonic() < deadline:
                if (reply := await post_rows(client, "busy", body)).status_code != 429:
                    reply.raise_for_status()

        load = asyncio.gather(*(post_until_deadline() for _ in range(CONNECTION_COUNT)))
        return idle, await probe_latencies(server, "busy", load)


async def measure_fits(server):
    """Return the idle time of one fit, and the probes' latencies beside one on each monitor."""
    body, names = encode_multiclass_rows(), [f"fit{index}" for index in range(FIT_COUNT)]
    async with create_client(server) as client:

        def time_fit(name):
            return time_request(client.post(f"/v1/monitors/{name}/calibration/fit"))

        for name in names:
            await time_request(post_rows(client, name, body, ARROW))
        idle = median([await time_fit(name) for name in names[:3]])
        return idle, await probe_latencies(server, names[0], asyncio.gather(*map(time_fit, names)))


def generate_fairness_rows(seconds, ratios):
    yield "Beside", "One heavy request, ms", "Probe", "Count", "Median, ms", "Max, ms", "Max ratio"
    with run_server() as server:
        post_rows(server.http, "other", encode_binary_rows(PROBE_ROW_COUNT)).raise_for_status()
        for load_name, measure in (
            (f"{CONNECTION_COUNT} connections", lambda: measure_saturation(server, seconds)),
            (f"{FIT_COUNT} fits", lambda: measure_fits(server)),
        ):
            idle, latencies = asyncio.run(measure())
            for name, times in latencies.items():
                ratios.append(ratio := max(times) / idle)
                milliseconds = 1e3 * median(times), 1e3 * max(times)
                yield load_name, 1e3 * idle, name, len(times), *milliseconds, f"{ratio:.1f}"


def read_used_megabytes(server):
    lines = server.http.get("/metrics").text.splitlines()
    (line,) = (line for line in lines if line.startswith("calibrant_memory_used_bytes"))
    return float(line.split()[1]) / 1e6


def measure_monitors(monitor_count):
    """Return the costs of `monitor_count` monitors with 2,000 rows each, per monitor."""
    body, names = encode_binary_rows(2_000), [f"m{index}" for index in range(monitor_count)]
    with run_server() as server:
        pid = server.process.pid
        post_rows(server.http, "first", body).raise_for_status()
        used, rss = read_used_megabytes(server), get_rss_megabytes(pid)
        with measure_time(pid) as creation:
            for name in names:
                post_rows(server.http, name, body).raise_for_status()
        with measure_time(pid) as first_scrape:
            used = read_used_megabytes(server) - used
        with measure_time(pid) as second_scrape:
            read_used_megabytes(server)
        rss = get_rss_megabytes(pid) - rss
        with measure_time() as shutdown:
            server.stop()
    seconds = [each.cpu_seconds for each in (creation, first_scrape, second_scrape)]
    milliseconds = (1e3 * each / monitor_count for each in (*seconds, shutdown.wall_seconds))
    return *(f"{each:.1f}" for each in milliseconds), *(
        1e3 * each / monitor_count for each in (rss, used)
    )


def generate_scaling_rows():
    yield (
        "Monitors",
        "Create, CPU ms each",
        "Scrape after a write",
        "Scrape unchanged",
        "Shutdown, wall ms each",
        "Resident, kB each",
        "Counted, kB each",
    )
    for monitor_count in (100, 1_000):
        yield monitor_count, *measure_monitors(monitor_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="how long the connections post")
    ratios = []
    print_table(generate_fairness_rows(parser.parse_args().seconds, ratios))
    print()
    print_table(generate_scaling_rows())
    sys.exit(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    main()
