"""Rows per server CPU second, compared with the peers and between workloads."""

import itertools
import os
from functools import partial

import numpy as np

from calibrant import Client
from loadtest.encoding import ARROW, CSV, JSON
from loadtest.speed import peers, workloads
from loadtest.speed.load import send_requests
from loadtest.usage import measure_time

_monitor_names = (f"speed-{index}" for index in itertools.count())


def measure_rate(
    server, workload, batch_size, batch_count, content_type=JSON, connection_count=1, query=""
):
    """Return rows per CPU second on a new monitor, after `batch_count // 10` warm-up batches."""
    monitor_path, warmup_count = f"/v1/monitors/{next(_monitor_names)}", batch_count // 10
    path, total_count = f"{monitor_path}/{{}}{query}", warmup_count + batch_count
    requests = workloads.build_requests(
        workload, path, batch_size, total_count, content_type, seed=None
    )
    first_measured = len(requests) * warmup_count // total_count
    send_requests(server.port, requests[:first_measured], connection_count)
    with measure_time(server.process.pid) as elapsed:
        send_requests(server.port, requests[first_measured:], connection_count)
    counts = server.http.get(monitor_path).json()["counts"]
    assert counts["predictions"] == batch_size * total_count, counts
    server.http.delete(monitor_path)
    return batch_size * batch_count / elapsed.cpu_seconds


def measure_client_rate(server, batch_size, batch_count):
    """Return rows per CPU second of the Python client and the server together."""
    row_count = batch_size * batch_count
    columns = workloads.draw_binary_columns(np.random.default_rng(0), np.arange(row_count))
    batches = [
        {name: column[start : start + batch_size] for name, column in columns.items()}
        for start in range(0, row_count, batch_size)
    ]
    with (
        Client(next(_monitor_names), server.url) as client,
        measure_time(server.process.pid, os.getpid()) as elapsed,
    ):
        for batch in batches:
            client.predictions(**batch)
        client.flush()
    return row_count / elapsed.cpu_seconds


def compare_with_peers(server):
    """The peers accept only JSON, so Arrow is compared with their batches of 1,000 rows."""
    peers.install_evidently()  # Fail before any measurement.
    yield "Path", "Connections", "calibrant", "Baseline", "Ratio", "Evidently", "Ratio"
    # A load is (batch_size, batch_count), followed for calibrant by the content type.
    batched_loads = {
        "JSON, 1,000 rows a request": (1_000, 4_000, JSON),
        "Arrow, 10,000 rows a request": (10_000, 1_000, ARROW),
    }
    for peer_load, connection_count, loads in (
        ((1_000, 1_000), 8, batched_loads),
        ((1_000, 1_000), 1, batched_loads),
        ((1, 10_000), 32, {"Single rows": (1, 40_000, JSON)}),
    ):
        peer_rates = (
            peers.measure_baseline_rate(*peer_load, connection_count),
            peers.measure_evidently_rate(*peer_load, connection_count),
        )
        for label, load in loads.items():
            rate = measure_rate(server, workloads.draw_binary, *load, connection_count)
            peer_cells = (cell for each in peer_rates for cell in (each, f"{rate / each:.1f}x"))
            yield label, connection_count, rate, *peer_cells


def compare_workloads(server):
    batch_counts = {10: 2_000, 1_000: 1_000, 20_000: 50}  # by batch size
    yield "Rows", *(f"{size:,} a request" for size in batch_counts)
    measure_binary = partial(measure_rate, server, workloads.draw_binary)
    plain_rates = {size: measure_binary(size, count) for size, count in batch_counts.items()}
    yield "Plain JSON", *plain_rates.values()
    json_workloads = {
        "Ids, with outcomes in later requests": workloads.draw_late_outcomes,
        "Events of 10 steps": workloads.draw_events,
        "10,000 sources": workloads.draw_many_sources,
        "Text timestamps": workloads.draw_text_timestamps,
        "Gaussian": workloads.draw_gaussian,
        "Three quantiles": workloads.draw_quantiles,
    }
    cases = {
        **{label: partial(measure_rate, server, each) for label, each in json_workloads.items()},
        "CSV": partial(measure_binary, content_type=CSV),
        "`?answer=true`": partial(measure_binary, query="?answer=true"),
        "Python client, with its own CPU": partial(measure_client_rate, server),
    }
    for label, measure_case in cases.items():
        rates = {size: measure_case(size, count) for size, count in batch_counts.items()}
        yield (
            label,
            *(f"{rate:,.0f} ({rate / plain_rates[size]:.2f})" for size, rate in rates.items()),
        )


def compare_class_counts(server):
    yield "Classes", "Logits a second", "With `?answer=true`"
    for class_count in (10, 100, 1_000):
        workload = partial(workloads.draw_multiclass, class_count=class_count)
        row_rates = (
            measure_rate(server, workload, 100_000 // class_count, 50, query=query)
            for query in ("", "?answer=true")
        )
        yield class_count, *(rate * class_count for rate in row_rates)
