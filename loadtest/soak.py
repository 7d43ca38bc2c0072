"""Send one monitor a long simulated stream, and measure the server's memory, disk and CPU use.

    python -m loadtest.soak [--rows 100000000] [--unlabelled 0.33]

Rows have ids and come from 100 sources, and each request has an idempotency key. `--unlabelled` is
the fraction that never gets an outcome, which fills the store of pending rows to its limit.
"""

import argparse
import tempfile

import numpy as np
import pyarrow as pa

from loadtest.encoding import ARROW, encode_columns
from loadtest.markdown import print_table
from loadtest.usage import get_rss_megabytes, measure_time
from tests.support.server import Server

BATCH_SIZE = 10_000
INTERVAL_COUNT = 10


def post_batch(server, batch_index, unlabelled_fraction):
    rng = np.random.default_rng(batch_index)
    ids = np.arange(batch_index * BATCH_SIZE, (batch_index + 1) * BATCH_SIZE)
    prob = rng.random(BATCH_SIZE)
    is_positive = rng.random(BATCH_SIZE) < prob
    outcome = pa.array(is_positive, mask=rng.random(BATCH_SIZE) < unlabelled_fraction)
    columns = {"id": ids, "source": ids % 100, "ts": 1.7e9 + ids / 10, "prob": prob}
    server.http.post(
        "/v1/monitors/soak/predictions",
        content=encode_columns(columns | {"outcome": outcome}, ARROW),
        headers={"content-type": ARROW, "idempotency-key": str(batch_index)},
    ).raise_for_status()


def measure_intervals(server, row_count, unlabelled_fraction):
    """Yield a table of peak memory, peak disk use and CPU time per row in each interval."""
    yield "Rows", "Memory, MB", "Disk, MB", "CPU a row, ns"
    pid, batch_count = server.process.pid, row_count // BATCH_SIZE // INTERVAL_COUNT
    for start in range(0, INTERVAL_COUNT * batch_count, batch_count):
        peak_memory = peak_disk = 0
        with measure_time(pid) as elapsed:
            for batch_index in range(start, start + batch_count):
                post_batch(server, batch_index, unlabelled_fraction)
                disk_bytes = sum(path.stat().st_size for path in server.data_dir.iterdir())
                peak_memory = max(peak_memory, get_rss_megabytes(pid))
                peak_disk = max(peak_disk, disk_bytes / 1e6)
        nanoseconds_per_row = 1e9 * elapsed.cpu_seconds / (batch_count * BATCH_SIZE)
        yield (start + batch_count) * BATCH_SIZE, peak_memory, peak_disk, nanoseconds_per_row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--unlabelled", type=float, default=0.0)
    options = parser.parse_args()
    if options.rows < (min_row_count := BATCH_SIZE * INTERVAL_COUNT):
        parser.error(f"--rows is {options.rows}, expected at least {min_row_count}")
    with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
        print_table(measure_intervals(server, options.rows, options.unlabelled))
        print(server.http.get("/v1/monitors/soak").json()["counts"])


if __name__ == "__main__":
    main()
