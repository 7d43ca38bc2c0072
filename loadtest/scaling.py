"""Measure how the engine's CPU time and memory grow with each size that users control.

    python -m loadtest.scaling [growth] [limits]

`growth` runs each simulated workload at its usual size and at ten times that. `limits` goes past
each limit. Every run has its own process, with a cap on CPU time and memory, and includes a report
and a restart. Building the requests is not timed. Peak memory is read from Linux's /proc.
"""

import argparse
import asyncio
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from calibrant import formats
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Ingest
from calibrant.engine.warmup import warm_up
from calibrant.errors import Refusal
from calibrant.store import codec
from loadtest.encoding import ARROW, encode_columns
from loadtest.markdown import print_table
from tests.support.engine import START_TIME, MonitorDriver

MAX_CPU_SECONDS = 60
MAX_ADDED_BYTES = 2 * 2**30
BATCH_NUMBERS = 100_000
DEFAULT_OUTCOME = {"outcomes": {"default": 0, "timeout": "1h"}}


class Workload:
    """A monitor, and the CPU time that it has used."""

    def __init__(self):
        self.driver, self.cpu_seconds = MonitorDriver(), 0.0
        self.rng = np.random.default_rng(0)

    @contextmanager
    def measure_cpu(self):
        start = time.process_time()
        try:
            yield
        finally:
            self.cpu_seconds += time.process_time() - start

    def post_predictions(self, class_count=2, **columns):
        row_count, batch_size = len(next(iter(columns.values()))), BATCH_NUMBERS // class_count
        for start in range(0, row_count, batch_size):
            batch = {name: column[start : start + batch_size] for name, column in columns.items()}
            logits = self.rng.normal(0, 0.1, (min(batch_size, row_count - start), class_count))
            batch["logits"] = pa.FixedSizeListArray.from_arrays(logits.ravel(), class_count)
            self.post_batch("predictions", batch)

    def post_outcomes(self, **columns):
        for start in range(0, len(columns["outcome"]), BATCH_NUMBERS):
            batch = {name: each[start : start + BATCH_NUMBERS] for name, each in columns.items()}
            self.post_batch("outcomes", batch)

    def post_batch(self, kind, columns):
        body, monitor = encode_columns(columns, ARROW), self.driver.monitor
        with self.measure_cpu():
            parsed = formats.decode_request(
                body,
                content_type=ARROW,
                kind=kind,
                settings=monitor.settings,
                layout=monitor.layout,
            )
            record = Ingest(time=self.driver.now, rows=parsed.rows, requests=(parsed.request,))
            self.driver.apply_record(record)

    def draw_outcomes(self, count, class_count=2):
        return self.rng.integers(class_count, size=count)

    def restart_monitor(self):
        """Write a snapshot to a file, drop the monitor, and load the snapshot."""

        async def read_chunks(file, sizes):
            for size in sizes:
                yield file.read(size)

        with tempfile.TemporaryFile() as file:
            sizes = [*map(file.write, codec.encode_snapshot(self.driver.monitor.dump_state()))]
            self.driver.monitor = None
            file.seek(0)
            _, state = asyncio.run(codec.decode_snapshot(read_chunks(file, sizes)))
        self.driver.monitor = Monitor.from_state(state)


def run_classes(workload, count):
    ids = np.arange(5_000)
    workload.post_predictions(count, id=ids)
    workload.post_outcomes(id=ids, outcome=workload.draw_outcomes(len(ids), count))


def run_events(workload, count, step_count=5):
    steps = np.arange(count * step_count)
    workload.post_predictions(id=steps, event=steps % count)
    workload.post_outcomes(id=steps, outcome=workload.draw_outcomes(count)[steps % count])


def run_segments(workload, count, class_count=2, unit_count=50, name_length=1):
    sources = np.strings.zfill(np.arange(count).astype(str), name_length).astype(object)
    columns = dict.fromkeys(("source", "segment", "horizon"), np.tile(sources, unit_count))
    outcomes = workload.draw_outcomes(count * unit_count, class_count)
    workload.post_predictions(class_count, outcome=outcomes, **columns)


def run_repeated_ts(workload, count, outcome_count=1):
    workload.driver.patch_settings(**DEFAULT_OUTCOME)
    times = np.full(count, START_TIME)
    workload.post_predictions(ts=times)
    workload.post_outcomes(ts=times[::10], outcome=np.arange(count // 10) % outcome_count)


def run_repeated_id(workload, count):
    workload.driver.patch_settings(columns={"id": "id"})
    workload.post_predictions(id=np.ones(count, int))
    workload.post_outcomes(id=np.ones(count, int), outcome=workload.draw_outcomes(count))


def run_repeated_end(workload, count):
    workload.driver.patch_settings(events={"pooling": "none"}, **DEFAULT_OUTCOME)
    ones = np.ones(count, int)
    workload.post_predictions(event=ones, end=ones > 0, outcome=workload.draw_outcomes(count))


def run_events_at_one_ts(workload, count):
    """One outcome labels the two steps of each event, of which the later half have closed."""
    steps = np.arange(2 * count)
    is_end, times = steps >= 1.5 * count, np.full(2 * count, START_TIME)
    workload.post_predictions(event=steps % count, ts=times, end=is_end)
    workload.post_outcomes(ts=times[:1], outcome=np.ones(1, int))


def run_early_outcomes(workload, count, class_count=2, prediction_count=None):
    ids = np.arange(count)
    workload.post_outcomes(id=ids, outcome=workload.draw_outcomes(count, class_count))
    workload.post_predictions(class_count, id=ids[-(prediction_count or count) :])


def run_every_kind(workload, count):
    ids = np.arange(count)
    workload.post_predictions(1_000, id=ids, event=ids // 10, ts=START_TIME + ids)
    workload.post_outcomes(id=ids + count, outcome=workload.draw_outcomes(count))


#: The usual size of each workload, and the function that runs it at a size.
GROWTH_WORKLOADS = {
    "Classes, in 5,000 rows": (100, run_classes),
    "Pending events of 5 steps": (20_000, run_events),
    "Steps in each of 100 events": (1_000, lambda workload, n: run_events(workload, 100, n)),
    "Segments of 50 units": (1_000, run_segments),
    "Outcomes before their predictions": (100_000, run_early_outcomes),
    "Predictions at one `ts`, and a tenth as many equal outcomes": (20_000, run_repeated_ts),
    "The same, with alternating outcomes": (20_000, lambda w, n: run_repeated_ts(w, n, 2)),
    "Rows with one `id`": (50_000, run_repeated_id),
    "Ends of one unpooled event": (20_000, run_repeated_end),
    "Events at one `ts`": (20_000, run_events_at_one_ts),
}
LIMIT_WORKLOADS = {
    "Classes": (10_000, run_classes),
    "Pending events of 1,000 logits": (
        42_000,
        lambda w, n: w.post_predictions(1_000, event=np.arange(n)),
    ),
    "Steps of 1,000 logits, 10 an event, and as many early outcomes": (100_000, run_every_kind),
    "Outcomes before a first prediction of 1,000 logits": (
        2_000_000,
        lambda w, n: run_early_outcomes(w, n, 1_000, 100),
    ),
    "Segments of 10 classes, with 256-byte names": (
        120_000,
        lambda w, n: run_segments(w, n, 10, 1, 256),
    ),
}


def read_memory_bytes(name):
    return 1_024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_workload(name, size):
    """Run a workload in this process. Return its CPU seconds, its peak MB and its result."""
    _, run_workload = (GROWTH_WORKLOADS | LIMIT_WORKLOADS)[name]
    warm_up()
    run_events(Workload(), 100)
    max_seconds = int(time.process_time()) + MAX_CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CPU, (max_seconds, max_seconds))
    max_bytes = read_memory_bytes("VmData") + MAX_ADDED_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    workload, initial_bytes = Workload(), read_memory_bytes("VmRSS")
    try:
        run_workload(workload, size)
        with workload.measure_cpu():
            workload.driver.flush()
            workload.restart_monitor()
            counts = workload.driver.counts
        result = ", ".join(
            f"{n:,} {key}" for key, n in counts.items() if n and key != "predictions"
        )
    except Refusal:
        result = "refused"
    return workload.cpu_seconds, (read_memory_bytes("VmHWM") - initial_bytes) / 1e6, result


def measure_in_subprocess(name, size):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(measure_workload, name, size).result()


def measure_growth():
    yield "Size", "Usual", "CPU, ms", "Ten times: CPU ratio", "Peak, MB", "Ten times: peak ratio"
    for name, (size, _) in GROWTH_WORKLOADS.items():
        seconds, megabytes, _ = measure_in_subprocess(name, size)
        large_seconds, large_megabytes, _ = measure_in_subprocess(name, 10 * size)
        yield (
            name,
            size,
            1e3 * seconds,
            f"{large_seconds / seconds:.1f}",
            megabytes,
            f"{large_megabytes / megabytes:.1f}",
        )


def measure_limits():
    yield "Past the limit", "Size", "CPU, ms", "Peak, MB", "Rows"
    for name, (size, _) in LIMIT_WORKLOADS.items():
        seconds, megabytes, result = measure_in_subprocess(name, size)
        yield name, size, 1e3 * seconds, megabytes, result


def main():
    tables = {"growth": measure_growth, "limits": measure_limits}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", choices=tables)
    warm_up()
    for name in parser.parse_args().tables or tables:
        print_table(tables[name]())
        print()


if __name__ == "__main__":
    main()
